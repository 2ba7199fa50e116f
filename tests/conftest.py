import logging
import os
from pathlib import Path

os.environ.setdefault("OMP_NUM_THREADS", "1")  # the small models only lose by more; servers inherit it

import pytest
import torch

import tools.host
from tools.server import running_server

from support import load_small  # isort: skip


def pytest_addoption(parser):
    parser.addoption("--write-compatibility", action="store_true", help="rewrite the tables in docs/compatibility.md")


def pytest_collection_modifyitems(items):
    for item in items:
        for mark in item.iter_markers("gpus"):
            if torch.cuda.device_count() < mark.args[0]:
                item.add_marker(pytest.mark.skip(f"needs {mark.args[0]} CUDA GPU(s)"))


@pytest.fixture(scope="session", autouse=True)
def _nodes_loaded():
    tools.host.node_classes()


@pytest.fixture
def model():
    """The small trained FLUX.1, newly loaded."""
    return load_small()


@pytest.fixture
def log(caplog):
    caplog.set_level(logging.INFO)
    return caplog


@pytest.fixture
def models_folder(tmp_path, monkeypatch):
    monkeypatch.setattr("folder_paths.models_dir", str(tmp_path / "models"))
    return tmp_path / "models" / "flux_steep"


@pytest.fixture(scope="session")
def server():
    with running_server([Path(__file__).parent / "packs" / "small_loaders.py"]) as started:
        yield started


@pytest.fixture(scope="module")
def browser():
    from tools.editor import NoBrowser, chromium

    try:
        with chromium() as started:
            yield started
    except NoBrowser as error:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(str(error))

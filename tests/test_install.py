"""Installs the pack into a clean ComfyUI outside the checkout, the two ways that Manager does, and runs it."""

import os
import shutil
import subprocess
import sys
import zipfile

import pytest

from tools.environment import PACK, chosen_comfyui
from tools.graphs import forecast, report_in, with_statistics
from tools.server import running_server

NAME = "comfyui-flux-steep"
MANAGER = """
import sys
from comfyui_manager.glob.manager_core import cm_global, manager_util, unified_manager
cm_global.pip_overrides = {}  # Manager's start-up script would set this
source, destination = sys.argv[1:]
if source.endswith(".zip"):
    assert manager_util.extract_package_as_zip(source, destination)
    assert unified_manager.execute_install_script(source, destination, instant_execution=True)
else:
    result = unified_manager.repo_install(source, destination, instant_execution=True)
    assert result.result, result.msg
"""


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("home")


def call(home, folder, *command):
    variables = {
        "HOME": str(home),
        "USERPROFILE": str(home),
        "DO_NOT_TRACK": "1",
        "COMFY_NO_TELEMETRY": "1",
        "PIP_NO_INDEX": "1",
    }
    variables |= {"COMFYUI_PATH": str(chosen_comfyui()), "PYTHONPATH": str(chosen_comfyui())}
    done = subprocess.run(
        command, cwd=folder, env=os.environ | variables, capture_output=True, encoding="utf-8", errors="replace"
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.fixture(scope="module")
def repository(home):
    """The working tree as a repository of its own, so that uncommitted work is tested too."""
    copy = home / NAME
    for name in subprocess.check_output(
        ["git", "ls-files", "-co", "--exclude-standard"], cwd=PACK, text=True
    ).splitlines():
        if (PACK / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(PACK / name, copy / name)
    for command in (
        ["init"],
        ["add", "."],
        ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "commit", "-m", "Test"],
    ):
        call(home, copy, "git", *command)
    return copy


@pytest.fixture(scope="module")
def archive(home, repository):
    comfy = [sys.executable, "-m", "comfy_cli", "--skip-prompt", "node"]
    assert "All validation checks passed" in call(home, repository, *comfy, "validate")
    call(home, repository, *comfy, "pack")
    return repository / "node.zip"


def test_the_package_holds_only_what_users_need(archive):
    assert {name.split("/")[0] for name in zipfile.ZipFile(archive).namelist()} == {
        *("__init__.py", "nodes", "steep", "js", "locales", "workflows"),
        *("pyproject.toml", "requirements.txt", "README.md", "CHANGELOG.md", "LICENSE", "icon.png"),
    }


@pytest.mark.parametrize("way", ["archive", "git"])
def test_installs_and_runs(home, repository, archive, tmp_path, way):
    source = str(archive) if way == "archive" else repository.as_uri().replace("file:///", "file://localhost/")
    call(home, tmp_path, sys.executable, "-c", MANAGER, source, str(tmp_path / NAME))
    with running_server([tmp_path / NAME], pack=False) as server:
        assert report_in(server.run(with_statistics(forecast())))["skipped_steps"] == 18
        assert f"/extensions/{NAME}/panels.js" in server.get("/extensions").json()

"""Starts a real ComfyUI server on loopback, and talks to one."""

import io
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import requests
import torch
from PIL import Image

from .environment import PACK, chosen_comfyui
from .small_model import NAMES, SmallModel

Graph = dict[str, dict[str, Any]]  # a workflow in API format


class PromptError(RuntimeError):
    """The server refused a prompt or failed in it."""


@dataclass
class Server:
    url: str
    folder: Path | None = None  # these two are known for a server that we started
    process: "subprocess.Popen[bytes] | None" = None

    def get(self, path: str, **query: Any) -> requests.Response:
        response = requests.get(self.url + path, params=query, timeout=60)
        response.raise_for_status()
        return response

    def post(self, path: str, body: Any) -> requests.Response:
        return requests.post(self.url + path, json=body, timeout=60)

    def queue(self, graph: Graph) -> str:
        # Without a client id, ComfyUI 0.16.3 leaves cached results out of the history.
        response = self.post("/prompt", {"prompt": graph, "client_id": "flux-steep-tools"})
        if not response.ok or response.json()["node_errors"]:
            raise PromptError(response.text)
        return response.json()["prompt_id"]

    def wait(self, prompt_id: str) -> dict[str, Any]:
        """What each node showed, by node id."""
        while not (history := self.get(f"/history/{prompt_id}").json()):
            time.sleep(0.02)
        for kind, details in history[prompt_id]["status"]["messages"]:
            if kind in ("execution_error", "execution_interrupted"):
                raise PromptError(f"{details['node_type']}: {details.get('exception_message', 'interrupted')}")
        return history[prompt_id]["outputs"]

    def run(self, graph: Graph) -> dict[str, Any]:
        return self.wait(self.queue(graph))

    def picture(self, shown: dict[str, Any]) -> Image.Image:
        return Image.open(io.BytesIO(self.get("/view", **shown["images"][0]).content))


def copy_pack(destination: Path) -> None:
    """Copied, not linked: Windows lets few users make links."""
    shutil.copytree(PACK, destination, ignore=shutil.ignore_patterns(".*", "__pycache__", "tests", "tools", "output"))


@contextmanager
def running_server(
    other_packs: Sequence[Path] = (), *, flags: Sequence[str] = (), pack: bool = True
) -> Iterator[Server]:
    """A server with the small models and their nodes, in a folder of its own that goes when it stops."""
    with tempfile.TemporaryDirectory(prefix="flux-steep-", ignore_cleanup_errors=True) as scratch:
        folder = Path(scratch)
        custom_nodes, models = folder / "custom_nodes", folder / "models" / "diffusion_models"
        for each in (custom_nodes, models, folder / "input"):
            each.mkdir(parents=True)
        if pack:
            copy_pack(custom_nodes / "comfyui-flux-steep")
        for name in NAMES:
            shutil.copy(SmallModel(name).file, models)
        for other in [PACK / "tools" / "demo_pack", *other_packs]:
            (shutil.copytree if other.is_dir() else shutil.copy)(other, custom_nodes / other.resolve().name)
        with _serving(folder, flags) as server:
            yield server


@contextmanager
def _serving(folder: Path, flags: Sequence[str]) -> Iterator[Server]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, str(chosen_comfyui() / "main.py"), "--base-directory", str(folder), "--port", str(port)]
    command += ["--disable-api-nodes", "--database-url", "sqlite:///:memory:", *flags]
    command += [] if torch.cuda.is_available() else ["--cpu"]
    variables = {**os.environ, "PYTHONPATH": os.pathsep.join([str(PACK), os.environ.get("PYTHONPATH", "")])}
    log = folder / "server.log"
    with log.open("wb") as output:
        process = subprocess.Popen(command, cwd=folder, env=variables, stdout=output, stderr=subprocess.STDOUT)
    try:
        server = Server(f"http://127.0.0.1:{port}", folder, process)
        while not _answers(server):
            if process.poll() is not None:
                sys.exit(f"ComfyUI did not start:\n{log.read_text(encoding='utf-8', errors='replace')[-3000:]}")
            time.sleep(0.2)
        yield server
    finally:
        process.kill()
        process.wait()


def _answers(server: Server) -> bool:
    try:
        return server.get("/system_stats").ok
    except requests.ConnectionError:
        return False

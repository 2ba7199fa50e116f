"""Opens ComfyUI's editor in headless Chromium."""

import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from playwright.sync_api import Browser, Page, sync_playwright

from .server import Graph, Server

_NO_NETWORK = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--disable-quic", "--disable-gpu"]
_SETTINGS = {
    "Comfy.TutorialCompleted": True,
    "Comfy.Workflow.Persist": False,
    "Comfy.Minimap.Visible": False,
    "Comfy.Locale": "en",
    "Comfy.ColorPalette": "dark",
    "Comfy.VueNodes.Enabled": False,
}


class NoBrowser(RuntimeError):
    pass


@contextmanager
def chromium() -> Iterator[Browser]:
    """The one on PATH, else Playwright's own, which is downloaded once."""
    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if path is None and subprocess.call([sys.executable, "-m", "playwright", "install", "--only-shell", "chromium"]):
        raise NoBrowser("Chromium is not on PATH and could not be downloaded.")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=_NO_NETWORK)


@contextmanager
def editor(browser: Browser, server: Server, settings: dict[str, Any] | None = None, query: str = "") -> Iterator[Page]:
    server.post("/settings", _SETTINGS | (settings or {}))
    with browser.new_context(viewport={"width": 1600, "height": 1000}) as context:
        page = context.new_page()
        page.set_default_timeout(60_000)
        page.goto(f"{server.url}/{query}")
        wait_until_ready(page)
        yield page


def wait_until_ready(page: Page) -> None:
    page.wait_for_function("window.app?.extensionManager?.workflow?.activeWorkflow && window.app.api.clientId")
    page.locator("#splash-loader").wait_for(state="hidden")


def open_workflow(page: Page, file: Path) -> None:
    page.evaluate("(text) => app.loadGraphData(JSON.parse(text))", file.read_text(encoding="utf-8"))


def api_format(page: Page) -> Graph:
    return page.evaluate("async () => JSON.parse(JSON.stringify((await app.graphToPrompt()).output))")

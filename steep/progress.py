"""Tells the editor how a run is going, for display in the cache's own node."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from comfy.model_patcher import ModelPatcher

from .run import Run, with_feature

PROGRESS = "progress"
EVENT = "flux-steep.progress"


def running_server() -> Any:
    """None in programs that use ComfyUI as a library."""
    return getattr(getattr(sys.modules.get("server"), "PromptServer", None), "instance", None)


def with_progress(model: ModelPatcher, node_id: str | None) -> ModelPatcher:
    server = running_server()
    if server is None or node_id is None:
        return model

    def send(**details: Any) -> None:
        if server.client_id is not None:  # None would broadcast into other people's graphs
            server.send_sync(EVENT, {"node": node_id, **details}, server.client_id)

    @contextmanager
    def progress(run: Run) -> Iterator[None]:
        def step_finished(step: int) -> None:
            evaluations = run.record.evaluations
            state = "computed" if not evaluations or evaluations[-1].computed else "skipped"
            send(
                text=f"Step {step + 1} of {run.schedule.steps}: {state}", share=(step + 1) / max(run.schedule.steps, 1)
            )

        run.after_step.append(step_finished)
        run.after_report.append(lambda report: send(text=report["headline"], why=report["why_no_skips"]))
        try:
            yield
        except BaseException:
            send(text="The last run stopped early")
            raise

    return with_feature(model, PROGRESS, progress)

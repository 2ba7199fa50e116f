"""Time every node through the server, on usual inputs and at ten times the steps, batch and tokens."""

import itertools
import time
from collections.abc import Callable
from statistics import median
from typing import Any

from ..graphs import Node, forecast, node, report_in, small_calibration, teacache, with_statistics
from ..machine import hardware
from ..server import Graph, Server, running_server
from .tables import markdown_table

SIZES: dict[str, dict[str, Any]] = {
    "Usual": {},
    "10x steps": {"steps": 280},
    "10x batch": {"batch": 10},
    "10x tokens": {"size": 400},
}
NODES: dict[str, list[Node]] = {
    "Plain": [],
    "TeaCache Apply": [teacache(coefficients="0.1")],  # a constant: two skips in three
    "Forecast Cache": [forecast()],
    "Modulation Offload": [node("SteepModulationOffload", device="cpu")],
    "Text Stream Offload": [node("SteepTextStreamOffload", device="cpu")],
    "Profile Model": [node("SteepProfile")],
}
_seeds = itertools.count()


def fastest(server: Server, graph: Callable[[int], Graph], tries: int = 3) -> tuple[float, dict[str, Any]]:
    """From queueing to the result, with a new seed each time."""
    results = []
    for _ in range(tries):
        start = time.perf_counter()
        shown = server.run(graph(next(_seeds)))
        results.append((time.perf_counter() - start, shown))
    return min(results, key=lambda result: result[0])


def model_node_cell(server: Server, patches: list[Node], size: dict[str, Any]) -> str:
    seconds, shown = fastest(server, lambda seed: with_statistics(*patches, seed=seed, **size))
    report = report_in(shown)
    skips = [step["seconds"] for step in report.get("timeline", ()) if step["skipped_calls"]]
    return f"{seconds:.2f} s" + (
        f"; skip {median(skips) * 1e3:.2f} ms; {report['cache_bytes'] / 1e6:.2f} MB" if skips else ""
    )


def comparing(side: int) -> Callable[[int], Graph]:
    return lambda seed: {
        "picture": node("EmptyImage", width=side, height=side, batch_size=1, color=seed),
        "compare": node("SteepCompare", reference=["picture", 0], image=["picture", 0]),
    }


def main() -> None:
    with running_server() as server:
        rows = [
            [name, *(model_node_cell(server, patches, size) for size in SIZES.values())]
            for name, patches in NODES.items()
        ]
        print(f"Small model, 28 steps, {hardware()}\n\n{markdown_table(['', *SIZES], rows)}\n")
        for size in (128, 400):
            plain, _ = fastest(server, lambda seed: with_statistics(seed=seed, size=size))  # noqa: B023
            seconds, _ = fastest(server, lambda seed: small_calibration(seed=seed, size=size), 2)  # noqa: B023
            print(
                f"Calibrate Cache, {size // 8}x{size // 8} latent: {seconds:.2f} s, "
                f"{seconds / plain / 6:.2f} times its 6 plain pictures"
            )
        for side in (64, 1024, 3200):
            print(f"Compare Pictures, {side}x{side}: {fastest(server, comparing(side))[0]:.2f} s")


if __name__ == "__main__":
    main()

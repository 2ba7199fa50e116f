"""Turns the fidelity benchmark's measurements into its table and chart."""

from dataclasses import dataclass
from pathlib import Path
from statistics import mean

import numpy
from matplotlib.figure import Figure

from .contenders import CALIBRATED, HEADLINE_BUDGETS, OURS
from .tables import markdown_table

SAME_PICTURE_DB = 90  # above this a method skipped nothing


@dataclass(frozen=True)
class Point:
    """One setting of one method, averaged over the prompts."""

    method: str
    label: str
    passes: float
    psnr: float
    seconds: float


def frontier(points: list[Point], method: str) -> list[Point]:
    """The method's settings that no other of its settings beats."""
    best: list[Point] = []
    for point in sorted(points, key=lambda each: (each.passes, -each.psnr)):
        if point.method == method and point.psnr < SAME_PICTURE_DB and (not best or point.psnr > best[-1].psnr):
            best.append(point)
    return best


def cost_at(curve: list[Point], psnr: float, quantity: str = "passes") -> float:
    """What a method needs for this PSNR. Past its best point that is the point's own cost, a lower bound."""
    return float(numpy.interp(psnr, [each.psnr for each in curve], [getattr(each, quantity) for each in curve]))


def headline_points(points: list[Point], method: str) -> list[Point]:
    labels = [f"full_steps {budget}" for budget in HEADLINE_BUDGETS]
    return [point for point in points if point.method == method and point.label in labels]


def table(points: list[Point]) -> str:
    """For each of our two modes, what every other method needs for the same PSNR."""
    tables = []
    for ours in (OURS, CALIBRATED):
        if not (targets := headline_points(points, ours)):
            continue
        rows = [[ours, *(f"{each.passes:.1f}" for each in targets), "1.00", "1.00"]]
        for method in dict.fromkeys(point.method for point in points if point.method not in (OURS, CALIBRATED)):
            if curve := frontier(points, method):
                needed = [
                    ("> " if each.psnr > curve[-1].psnr else "") + f"{cost_at(curve, each.psnr):.1f}"
                    for each in targets
                ]
                ratios = [
                    mean(cost_at(curve, each.psnr, quantity) / getattr(each, quantity) for each in targets)
                    for quantity in ("passes", "seconds")
                ]
                rows.append([method, *needed, *(f"{ratio:.2f}" for ratio in ratios)])
        header = ["Passes needed for", *(f"{each.psnr:.1f} dB" for each in targets), "Passes, ratio", "Time, ratio"]
        tables.append(markdown_table(header, rows))
    return "\n\n".join(tables)


def save_chart(by_steps: dict[int, list[Point]], title: str, file: Path) -> None:
    figure = Figure(figsize=(max(4.6 * len(by_steps), 7.5), 4.8), layout="constrained")
    panels = figure.subplots(1, len(by_steps), sharey=True, squeeze=False)[0]
    for panel, (steps, points) in zip(panels, by_steps.items(), strict=True):
        for index, method in enumerate(dict.fromkeys(point.method for point in points)):
            curve = frontier(points, method)
            style = {"marker": "oD^vs<>PX"[index % 9], "markersize": 4, "linewidth": 2.4 if OURS in method else 1.1}
            panel.plot([each.passes for each in curve], [each.psnr for each in curve], label=method, **style)
        panel.set(title=f"{steps} steps", xlabel="Full model passes", xlim=(0, None))
        panel.grid(alpha=0.3)
    panels[0].set_ylabel("PSNR against the plain picture, dB")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    figure.suptitle(title)
    figure.savefig(file, dpi=90)

"""The caches in the fidelity benchmark, and the settings that each is swept over."""

import itertools
from dataclasses import dataclass, field
from typing import Any

from ..graphs import Node, forecast, node, teacache

OURS, CALIBRATED = "Forecast Cache", "Forecast Cache, calibrated"
HEADLINE_BUDGETS = (6, 8, 10)

Sweep = list[dict[str, list[Any]]]  # each entry stands for all combinations of its values

_THRESHOLDS = [0.02, 0.028, 0.036, 0.045, 0.056, 0.07, 0.09, 0.125, 0.19, 0.3]
_FITTED_THRESHOLDS = [0.03, 0.04, 0.05, 0.062, 0.075, 0.09, 0.11, 0.15, 0.21, 0.3]


def _host_sweep(*windows: tuple[float, float]) -> Sweep:
    return [{"reuse_threshold": _THRESHOLDS, "start_percent": [start], "end_percent": [end]} for start, end in windows]


def _spectrum(
    blend: float, degree: int, ridge: float, warmup: int, tail: int, **spacing: list[float]
) -> dict[str, Any]:
    fixed = {
        "blend_weight": blend,
        "degree": degree,
        "ridge_lambda": ridge,
        "warmup_steps": warmup,
        "tail_actual_steps": tail,
    }
    return {**{name: [value] for name, value in fixed.items()}, **spacing}


# By node id: the best regions of a search of each node's inputs, on the small model's tuning prompts.
SWEEPS: dict[str, Sweep] = {
    "EasyCache": _host_sweep((0.15, 0.95), (0.0, 1.0)),
    "LazyCache": _host_sweep((0.15, 0.95), (0.0, 0.8)),
    "SpectrumApplyFlux": [
        _spectrum(0.25, 3, 0.001, 1, 2, window_size=[2, 3, 4, 5, 7], flex_window=[0]),
        _spectrum(0.5, 3, 0.01, 2, 1, window_size=[2], flex_window=[0.1, 0.25, 0.5, 0.75, 1.5]),
        _spectrum(0.25, 2, 0.1, 2, 1, window_size=[1], flex_window=[0.1, 0.25, 0.5, 1]),
        _spectrum(0.25, 4, 0.01, 5, 1, window_size=[2, 3], flex_window=[0.25]),
        _spectrum(0.0, 3, 0.01, 8, 1, window_size=[2, 3, 4], flex_window=[0]),
    ],
}


@dataclass(frozen=True)
class Setting:
    method: str
    label: str
    patches: list[Node] = field(default_factory=list)
    steps: int | None = None  # where it is not the reference's


def settings_for(
    steps: int, nodes: dict[str, Any], sweeps: dict[str, Sweep], calibration: Any, coefficients: str, short: bool
) -> list[Setting]:
    """`nodes` is the server's description of each peer's node; `calibration` is a link or None."""
    budgets = [k for k in (HEADLINE_BUDGETS if short else (4, *HEADLINE_BUDGETS, 14)) if k < steps]
    ours = [Setting(OURS, f"full_steps {k}", [forecast(full_steps=k)]) for k in budgets]
    if calibration:
        ours += [
            Setting(CALIBRATED, f"full_steps {k}", [forecast(full_steps=k, calibration=calibration)]) for k in budgets
        ]

    fewer = sorted({round(steps * share) for share in (0.15, 0.22, 0.36, 0.5, 0.7, 0.85, 0.95)} - {0, steps})
    peers = [[Setting("Fewer steps", f"{k} steps", steps=k) for k in fewer]]
    # The published polynomial wants far higher thresholds than one fitted to the output's change.
    thresholds = [0.2, 0.25, 0.3, 0.4, 0.6, 0.8] if coefficients == "auto" else _FITTED_THRESHOLDS
    peers.append(
        [
            Setting("TeaCache", _label(inputs), [teacache(coefficients=coefficients, **inputs)])
            for inputs in _combinations([{"threshold": thresholds, "start_percent": [0.0, 0.2]}])
        ]
    )
    for node_id, description in nodes.items():
        tried = [{}, *_combinations(sweeps.get(node_id, []))]
        patches = [node(node_id, **{**_defaults(description), **inputs}) for inputs in tried]
        name = description["display_name"] or node_id
        peers.append([Setting(name, _label(inputs), [patch]) for inputs, patch in zip(tried, patches, strict=True)])
    return ours + [setting for each in peers for setting in (each[:: len(each) // 4 or 1] if short else each)]


def _combinations(sweep: Sweep) -> list[dict[str, Any]]:
    return [dict(zip(grid, values, strict=True)) for grid in sweep for values in itertools.product(*grid.values())]


def _defaults(description: dict[str, Any]) -> dict[str, Any]:
    required = description["input"]["required"].items()
    options = {name: (kind, rest[0] if rest else {}) for name, (kind, *rest) in required if kind != "MODEL"}
    return {
        name: each["default"] if "default" in each else each.get("options", kind)[0]
        for name, (kind, each) in options.items()
    }


def _label(inputs: dict[str, Any]) -> str:
    return ", ".join(f"{name} {value}" for name, value in inputs.items()) or "defaults"

"""What conditions a model call at a given sigma, read without touching the GPU."""

from collections.abc import Hashable, Iterator
from typing import Any

import numpy

Cond = dict[str, Any]


def active_conds(conds: list[Cond] | None, sigma: float) -> list[Cond]:
    return [
        cond
        for cond in conds or ()
        if _within(sigma, cond.get("timestep_start", numpy.inf), cond.get("timestep_end", -numpy.inf))
    ]


def steering(cond: Cond, sigma: float) -> Hashable:
    """Changes when one of the cond's ControlNets switches on or off, or a hook's strength moves."""
    controls = [each.timestep_range is None or _within(sigma, *each.timestep_range) for each in _controls(cond)]
    hooks = cond.get("hooks")
    return tuple(controls), tuple(hook.strength for hook in hooks.hooks) if hooks is not None else ()


def window_of(transformer_options: dict[str, Any]) -> Hashable:
    window = transformer_options.get("context_window")
    return None if window is None else tuple(window.index_list)


def _within(sigma: float, high: float, low: float) -> bool:
    return bool(numpy.float32(low) <= sigma <= numpy.float32(high))  # the host compares in fp32


def _controls(cond: Cond) -> Iterator[Any]:
    control = cond.get("control")
    while control is not None:
        yield control
        control = control.previous_controlnet

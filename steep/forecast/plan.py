"""Which steps run the model."""

import math
from typing import Any

import numpy
from numpy.typing import NDArray

DEFAULT_FULL_STEPS = 10

Floats = NDArray[numpy.floating[Any]]


def settling(latent_area: int) -> float:
    """About how far below 1 sigma is when the composition settles. Larger pictures settle earlier."""
    return 0.1 * (256 / max(latent_area, 256)) ** 0.85


def progress(sigmas: Floats, eps: float) -> Floats:
    """The clock on which a picture develops at an even pace."""
    return numpy.log(1 - sigmas + eps)


def place_passes(clock: Floats, passes: int, max_skips: int = 0) -> list[int]:
    """Steps spread evenly on `clock`, which rises with the step. The first and last are among them."""
    last = len(clock) - 1
    stride = max_skips + 1 if max_skips else last
    passes = min(max(passes, math.ceil(last / stride) + 1), last + 1)
    steps = numpy.arange(last + 1)
    plan = [0]
    for left in range(passes - 1, 0, -1):
        target = clock[plan[-1]] + (clock[last] - clock[plan[-1]]) / left
        step = round(float(numpy.interp(target, clock, steps)))
        earliest = max(plan[-1] + 1, last - (left - 1) * stride)
        latest = min(plan[-1] + stride, last - (left - 1))
        plan.append(min(max(step, earliest), latest))
    return plan

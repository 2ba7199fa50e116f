"""The best plan for every number of passes, by dynamic programming on the velocities' covariance."""

import numpy
from numpy.typing import NDArray

from ..forecast.plan import Floats

FORECAST_SHARE = 0.1  # of a forecast's squared error, which lives on in the pass that was made at the wrong latent


def search_plans(sigmas: Floats, covariance: Floats, eps: float) -> NDArray[numpy.bool_]:
    """Row k marks the steps of the best plan with k + 2 passes. `sigmas` has one entry more than there are steps."""
    steps = len(covariance)
    costs = _gap_costs(sigmas, covariance, eps)
    # best[a, b]: the least error of a plan so far whose last two passes are a and b.
    best = numpy.full((steps, steps), numpy.inf)
    best[0] = costs[0, 0]
    costs[0, 0] = numpy.inf
    choices: list[NDArray[numpy.intp]] = []
    plans = numpy.zeros((steps - 1, steps), bool)
    for plan in plans:
        before, last = int(best[:, -1].argmin()), steps - 1
        plan[[before, last]] = True
        for choice in reversed(choices):
            before, last = choice[before, last], before
            plan[before] = True
        totals = best[:, :, None] + costs
        choices.append(totals.argmin(0))
        best = totals.min(0)
    return plans


def _gap_costs(sigmas: Floats, covariance: Floats, eps: float) -> Floats:
    """[a, b, c]: what the gap from pass b to pass c adds to the picture's squared error, if a is the pass before b."""
    steps = len(covariance)
    sizes = numpy.diff(sigmas)
    # Running sums give the covariance of any gap's displacement with any velocity, and with itself.
    with_velocity = numpy.pad((covariance * sizes).cumsum(1), ((0, 0), (1, 0)))
    with_itself = numpy.pad((with_velocity * sizes[:, None]).cumsum(0), ((1, 0), (0, 0)))
    costs = numpy.full((steps, steps, steps), numpy.inf)
    for start in range(steps - 1):
        before, end = numpy.meshgrid(numpy.arange(max(start, 1)), numpy.arange(start + 1, steps), indexing="ij")
        known = numpy.stack([before, numpy.full_like(end, start), end], -1)
        among = covariance[known[..., None], known[..., None, :]] + 1e-7 * numpy.eye(3)
        towards = with_velocity[known, end[..., None]] - with_velocity[known, start + 1]
        variance = with_itself[end, end] - 2 * with_itself[end, start + 1] + with_itself[start + 1, start + 1]
        forecast, corrected = (variance - _explained(among[..., :n, :n], towards[..., :n]) for n in (2, 3))
        # An error made while the picture is still faint grows as the picture does.
        costs[before, start, end] = (corrected + FORECAST_SHARE * forecast) / (1 - sigmas[end] + eps) ** 2
    return costs


def _explained(among: Floats, towards: Floats) -> Floats:
    return (numpy.linalg.solve(among, towards[..., None])[..., 0] * towards).sum(-1)

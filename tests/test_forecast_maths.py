import random
from itertools import pairwise

import numpy
import pytest

from flux_steep.steep.forecast.plan import place_passes
from flux_steep.steep.forecast.prior import Prior

_TIMES = 1 - numpy.arange(51) / 50
REAL_SIGMAS = 3.158 * _TIMES / (2.158 * _TIMES + 1)  # FLUX.1-dev at 1024x1024
REAL = Prior(128 * 128)


# Searched on real FLUX.1-dev (nanguoyu/Golden-Path-Hypothesis): exhaustively for 9, by hill climbing for 13 and 21.
@pytest.mark.parametrize(
    ("searched", "limit"),
    [
        ([0, 1, 2, 4, 6, 11, 24, 41, 49], 2),
        ([0, 1, 2, 3, 4, 6, 8, 10, 14, 19, 30, 43, 49], 2.5),
        ([*range(12), 13, 15, 17, 19, 24, 30, 38, 46, 49], 3.5),
    ],
)
def test_plans_at_real_size_stay_near_searched_ones(searched, limit):
    plan = place_passes(REAL.clock(REAL_SIGMAS[:-1], len(searched)), len(searched))
    assert numpy.abs(numpy.subtract(plan, searched)).mean() <= limit


# SeaCache's plans on real FLUX.1-dev, and what a linear forecast gained over reuse there (shreeyut1905/KalSea-paper).
@pytest.mark.parametrize(
    ("plan", "published_gain"),
    [
        ([0, 1, 3, 6, 11, 18, 29, 41, 49], -0.77),
        ([0, 1, 2, 4, 6, 9, 13, 18, 25, 33, 41, 47, 49], 0.54),
        ([*range(7), 8, 10, 12, 15, 18, 21, 25, 29, 33, 37, 41, 45, 48, 49], 1.61),
    ],
)
def test_prior_is_as_rough_as_real_flux(plan, published_gain):
    covariance, sizes, errors = REAL.covariance(REAL_SIGMAS[:-1]), numpy.diff(REAL_SIGMAS), numpy.zeros(2)
    for before, start, end in zip(plan, plan[1:], plan[2:], strict=False):
        gap = numpy.arange(start + 1, end)
        for is_linear in (0, 1):
            slope = is_linear * sizes[gap] @ (gap - start) / (start - before)
            miss = numpy.zeros(50)
            miss[gap], miss[start], miss[before] = sizes[gap], -sizes[gap].sum() - slope, slope
            errors[is_linear] += miss @ covariance @ miss / (1 - REAL_SIGMAS[end] + REAL.eps) ** 2
    assert 10 * numpy.log10(errors[0] / errors[1]) == pytest.approx(published_gain, abs=0.4)


def test_any_plan_keeps_its_budget_its_ends_and_its_cap():
    rng = random.Random(0)
    for _ in range(500):
        steps, passes, cap = rng.randint(2, 80), rng.randint(2, 30), rng.choice([0, 0, 1, 2, 5])
        sigmas = numpy.sort([rng.random() for _ in range(steps)])[::-1]
        plan = place_passes(Prior(rng.choice([1, 256, 16384])).clock(sigmas, passes), passes, cap)
        gaps = [later - earlier - 1 for earlier, later in pairwise(plan)]
        assert (plan[0], plan[-1]) == (0, steps - 1)
        assert 0 <= min(gaps) <= max(gaps) <= (cap or steps)
        # Passes past the budget only where one fewer could not keep the cap.
        assert len(plan) == min(passes, steps) or (len(plan) - 2) * (cap + 1) < steps - 1


def test_weights_stay_tame_however_close_the_passes():
    rng = random.Random(0)
    for _ in range(500):
        known = [rng.uniform(0.3, 1)]
        for _ in range(rng.randint(0, 2)):
            known.append(known[-1] - 10 ** rng.uniform(-7, -1))
        prior = Prior(rng.choice([256, 16384]), rng.choice([1, 4, 30]), rng.random() < 0.5)
        assert numpy.abs(prior.weights(known, [known[-1] * rng.uniform(0.05, 1)])).sum() < 100

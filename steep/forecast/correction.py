"""Takes back the error of a gap's forecasts, once the pass that ends the gap shows what they should have been."""

from dataclasses import dataclass

import numpy
from torch import Tensor

from .dynamics import Dynamics
from .history import History, blend
from .prior import Prior

CORRECTION_PASSES = 2  # before the gap; the pass after it makes three


@dataclass(frozen=True)
class Correction:
    error: Tensor  # what x lacks
    response: float  # times the error: how the denoised latent differs at the corrected x
    carry: float  # times the error: what makes this step's update add it to x
    value_shift: float  # times the error: the response in terms of the forecast value


class Corrector:
    """Follows the guided latent, after CFG."""

    def __init__(self, prior: Prior, dynamics: Dynamics, sigmas: list[float]) -> None:
        self.prior, self.dynamics, self.sigmas = prior, dynamics, sigmas
        self.passes = History(CORRECTION_PASSES)
        self.gap: dict[int, float] = {}  # skipped step -> the weight of its value in x
        self.forecast_sum: Tensor | None = None
        self.correction: Correction | None = None  # holds for all evaluations of its step

    def tensors(self) -> list[Tensor | None]:
        return [*self.passes.values, self.forecast_sum, self.correction.error if self.correction else None]

    def skipped(self, step: int, sigma: float, x: Tensor, denoised: Tensor) -> None:
        self.correction = None
        if step in self.gap or not self.passes.values:
            return
        dynamics, span = self.dynamics, self.sigmas[step : step + 2]
        weight = dynamics.gain(*span) * dynamics.scale(self.sigmas[step])
        factor = weight / dynamics.scale(sigma)
        if self.forecast_sum is None:
            self.forecast_sum = denoised * factor
        else:
            if dynamics.noisy:  # each step forgets a part of what came before
                kept = dynamics.kept(*span)
                self.gap = {earlier: share * kept for earlier, share in self.gap.items()}
                self.forecast_sum *= kept
            self.forecast_sum.add_(denoised, alpha=factor)
        self.forecast_sum.sub_(x, alpha=factor * dynamics.slope)
        self.gap[step] = weight

    def computed(self, step: int, sigma: float, x: Tensor, denoised: Tensor) -> Correction | None:
        value = self.dynamics.value(x, denoised, sigma)
        if step != self.passes.step:
            self.correction = self._close_gap(step, sigma, value)
        if self.correction:
            value.add_(self.correction.error, alpha=self.correction.value_shift)
        self.passes.add(step, sigma, value)
        return self.correction

    def _close_gap(self, step: int, sigma: float, value: Tensor) -> Correction | None:
        if self.forecast_sum is None:
            return None
        hindsight = self.prior.weights([*self.passes.sigmas, sigma], [self.sigmas[each] for each in self.gap])
        weights = numpy.array(list(self.gap.values())) @ hindsight
        response = self.prior.response(sigma)
        value_shift = (response - self.dynamics.slope) / self.dynamics.scale(sigma)
        # The new pass moves with the correction that it takes part in; this solves that loop.
        feedback = 1 / max(1 - value_shift * weights[-1], 0.5)
        error = blend([*self.passes.values, value, self.forecast_sum], feedback * numpy.append(weights, -1))
        self.gap, self.forecast_sum = {}, None
        span = self.sigmas[step : step + 2]
        return Correction(error, response, self.dynamics.kept(*span) / self.dynamics.gain(*span), value_shift)

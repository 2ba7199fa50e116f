"""The last few passes, and the forecast from them."""

from collections.abc import Iterable

import torch
from torch import Tensor

from .prior import Prior

FORECAST_PASSES = 3  # a fourth gains nothing measurable


def blend(tensors: Iterable[Tensor], weights: Iterable[float]) -> Tensor:
    (first, first_weight), *rest = zip(tensors, map(float, weights), strict=True)
    total = first * first_weight
    for tensor, weight in rest:
        total.add_(tensor, alpha=weight)
    return total


class History:
    def __init__(self, length: int) -> None:
        self.length = length
        self.sigmas: list[float] = []
        self.values: list[Tensor] = []
        self.step = -1

    def add(self, step: int, sigma: float, value: Tensor) -> None:
        """A step keeps only its last evaluation: two of them lie too close together to give a slope."""
        if step == self.step:
            del self.sigmas[-1], self.values[-1]
        self.sigmas = [*self.sigmas, sigma][-self.length :]
        self.values = [*self.values, value][-self.length :]
        self.step = step

    def forecast(self, prior: Prior, sigma: float, scale: float = 1.0) -> Tensor:
        return blend(self.values, scale * prior.weights(self.sigmas, [sigma])[0])

    def miss(self, prior: Prior, sigma: float, value: Tensor) -> Tensor:
        """The forecast's relative error against a real value."""
        return torch.linalg.vector_norm(self.forecast(prior, sigma).sub_(value)) / torch.linalg.vector_norm(value)

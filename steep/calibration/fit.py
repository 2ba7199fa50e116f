"""A calibration, how recordings become one, and how it stands in for Forecast Cache's default prior."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy
from numpy.typing import NDArray

from ..forecast.plan import Floats, progress
from ..forecast.prior import Prior
from .plan_search import search_plans

SHRINKAGE = 0.05  # the default's share in the covariance, which keeps a few recordings from being taken too literally


@dataclass(frozen=True, eq=False)
class ForecastFit:
    latent_area: int
    cfg: float
    sigmas: Floats  # of the recorded steps, falling
    covariance: Floats  # of their velocities
    plans: NDArray[numpy.bool_]  # row k marks the best k + 2 steps

    @cached_property
    def default(self) -> Prior:
        return Prior(self.latent_area, self.cfg)

    @cached_property
    def excess(self) -> Floats:
        """What the recordings add to the default, in a form that the default carries to any sigma."""
        default = self.default.covariance(self.sigmas)
        inverse = numpy.linalg.inv(default + 1e-9 * numpy.eye(len(default)))
        return inverse @ (self.covariance - default) @ inverse


@dataclass(frozen=True)
class Calibration:
    family: str
    coefficients: tuple[float, ...]  # empty where TeaCache cannot reach the model's blocks
    forecast: ForecastFit | None  # None where the defaults are to be used

    @property
    def coefficients_text(self) -> str:
        return ", ".join(map(repr, self.coefficients)) or "auto"


def fit_forecast(latent_area: int, cfg: float, sigmas: Floats, products: list[Floats]) -> ForecastFit:
    """`products` holds each recording's mean products of velocities, step by step."""
    prior = Prior(latent_area, cfg)
    default, measured = prior.covariance(sigmas[:-1]), numpy.mean(products, 0)
    covariance = SHRINKAGE * default + (1 - SHRINKAGE) * measured * default.trace() / measured.trace()
    return ForecastFit(latent_area, cfg, sigmas[:-1], covariance, search_plans(sigmas, covariance, prior.eps))


@dataclass(frozen=True)
class FittedPrior(Prior):
    fit: ForecastFit = field(kw_only=True)

    def clock(self, sigmas: Floats, passes: int) -> Floats:
        """Ticks once per pass of the searched plan, so that the plan serves other schedules too."""
        fit = self.fit
        even = progress(self._as_recorded(sigmas), fit.default.eps)
        knots = progress(fit.sigmas[fit.plans[min(passes - 2, len(fit.plans) - 1)]], fit.default.eps)
        beyond = (even - even.clip(knots[0], knots[-1])) / numpy.diff(knots).mean()
        return numpy.interp(even, knots, numpy.arange(len(knots))) + beyond

    def covariance(self, sigmas: Floats) -> Floats:
        count = len(sigmas)
        default = self.fit.default.covariance(numpy.append(self._as_recorded(sigmas), self.fit.sigmas))
        towards = default[:count, count:]
        return default[:count, :count] + towards @ self.fit.excess @ towards.T

    def _as_recorded(self, sigmas: Floats) -> Floats:
        """The sigmas at which a picture of the recorded size is as far along as this one."""
        eps = self.fit.default.eps
        share = numpy.log1p((1 - sigmas) / self.eps) / numpy.log1p(1 / self.eps)
        return 1 - eps * numpy.expm1(share * numpy.log1p(1 / eps))

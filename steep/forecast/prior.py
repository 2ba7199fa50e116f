"""What is expected of a model before the run: where passes pay, and how its answers at two sigmas agree.

Forecasts and corrections are the least-squares blends under that expectation, so they extrapolate over a short
gap and damp themselves over a long one. docs/forecast-cache.md says where the constants come from.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy

from .plan import Floats, progress, settling

DRIFT = 0.063  # variance of the velocity's turns, as the model makes up its mind
DRIFT_LENGTH = 0.66  # how long a turn lasts on the progress clock
ROUGHNESS = 0.11  # the part of the drift that has no slope to follow
RESPONSE = 0.65  # the share of a nudge to the latent that the model takes for picture

# The amplitudes of a Gaussian picture's modes, and their shares.
_AMPLITUDES = numpy.geomspace(0.1, 10, 24)
_SHARES = (1 / _AMPLITUDES) / (1 / _AMPLITUDES).sum()


@dataclass(frozen=True)
class Prior:
    latent_area: int
    cfg: float = 1.0
    noisy: bool = False  # forecasts are then of the denoised latent, not of the velocity

    @property
    def eps(self) -> float:
        return settling(self.latent_area)

    @property
    def unrest(self) -> float:
        """Strong guidance makes the trajectory swing from step to step."""
        return 1 + (max(self.cfg - 1, 0) / 2.5) ** 2

    def clock(self, sigmas: Floats, passes: int) -> Floats:
        """Passes are spread evenly on this."""
        return progress(sigmas, self.eps)

    def covariance(self, sigmas: Floats) -> Floats:
        clock = progress(sigmas, self.eps)
        apart = abs(clock[:, None] - clock) / DRIFT_LENGTH
        drift = DRIFT * (1 + apart + ROUGHNESS * self.unrest) * numpy.exp(-apart)
        if self.noisy:
            return drift + 100  # about an unknown level
        sigma = sigmas[:, None]
        exact_velocities = (sigma - (1 - sigma) * _AMPLITUDES**2) / numpy.hypot(sigma, (1 - sigma) * _AMPLITUDES)
        return drift + (exact_velocities * _SHARES) @ exact_velocities.T

    def response(self, sigma: float) -> float:
        """How far the denoised latent moves with a correction to x."""
        return RESPONSE / self.unrest**0.5 / (1 - sigma + self.eps / 2)

    def weights(self, known: Sequence[float], wanted: Sequence[float]) -> Floats:
        """A row for each wanted sigma: how to blend the answers at the known ones."""
        count = len(known)
        matrix = self.covariance(numpy.array([*known, *wanted]))
        return numpy.linalg.solve(matrix[:count, :count] + 1e-7 * numpy.eye(count), matrix[:count, count:]).T

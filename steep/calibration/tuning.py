"""Hands a calibration to Forecast Cache, where it suits the run."""

import logging
from dataclasses import dataclass

from ..families import family_name
from ..forecast.prior import Prior
from ..run import Run
from . import store
from .fit import Calibration, FittedPrior


@dataclass(frozen=True)
class NamedCalibration:
    """What travels along a calibration link."""

    name: str
    calibration: Calibration | None  # None: the file is not on this machine

    @property
    def coefficients_text(self) -> str:
        return self.calibration.coefficients_text if self.calibration else "auto"

    @property
    def summary(self) -> str:
        if self.calibration is None:
            return f'The calibration "{self.name}" is not in models/flux_steep, so the defaults are used.'
        if self.calibration.forecast is None:
            return f'The calibration "{self.name}" holds no better plan, so Forecast Cache uses its defaults.'
        return f'Calibration "{self.name}", for {self.calibration.family}.'

    def __call__(self, run: Run, default: Prior) -> Prior:
        if self.calibration is None:
            run.record.warn(self.summary)
            return default
        if self.calibration.family != family_name(run.patcher):
            raise ValueError(
                f'The calibration "{self.name}" is for {self.calibration.family}, '
                f"and this model is {family_name(run.patcher)}. Calibrate this model, or disconnect it."
            )
        fit = self.calibration.forecast
        if fit and (default.noisy or not 2 / 3 < default.unrest / fit.default.unrest < 3 / 2):
            run.record.warn(
                f'The calibration "{self.name}" is for samplers like euler near cfg {fit.cfg:g}, '
                "so the defaults are used."
            )
            return default
        run.record.note(self.summary)
        return FittedPrior(default.latent_area, default.cfg, fit=fit) if fit else default


def load_calibration(name: str) -> NamedCalibration:
    path = store.path_for(name)
    loaded = NamedCalibration(path.stem, store.read(path) if path.is_file() else None)
    if loaded.calibration is None:
        logging.warning(loaded.summary)
    return loaded

"""Samples uncached pictures, fits to their recordings, and checks the fit on seeds that it has not seen."""

from collections.abc import Callable
from dataclasses import dataclass
from statistics import mean
from typing import Any

import comfy.model_management
import comfy.sample
import comfy.utils
import numpy
from comfy.model_patcher import ModelPatcher
from torch import Tensor

from ..compare import psnr
from ..families import family_name
from ..forecast import patch as forecast
from ..progress import PROGRESS
from ..run import with_feature, without_features
from ..teacache import patch as teacache
from . import store
from .fit import Calibration, FittedPrior, ForecastFit, fit_forecast
from .polynomial_fit import fit_polynomial
from .recording import Recording
from .tuning import NamedCalibration

NAME = "Calibrate Cache"
MIN_STEPS = 8
MAX_COST = 1.85  # in passes, against `runs` plain pictures; it decides how many seeds check the fit

Sampling = Callable[[ModelPatcher, int], Tensor]  # (model, run number) -> latent


@dataclass(frozen=True)
class Job:
    """The inputs of a KSampler, with a list of prompts."""

    positives: list[Any]
    negatives: list[Any]
    latent_image: dict[str, Any]
    seed: int
    steps: int
    cfg: float
    sampler_name: str
    scheduler: str
    denoise: float

    def sample(self, model: ModelPatcher, number: int, callback: Callable[..., None]) -> Tensor:
        seed = (self.seed + number) % 2**64
        latent = comfy.sample.fix_empty_latent_channels(
            model, self.latent_image["samples"], self.latent_image.get("downscale_ratio_spacial")
        )
        prompts = (each[number % len(each)] for each in (self.positives, self.negatives))
        settings = (self.steps, self.cfg, self.sampler_name, self.scheduler, *prompts, latent, self.denoise)
        noise = comfy.sample.prepare_noise(latent, seed)
        mask = self.latent_image.get("noise_mask")
        return comfy.sample.sample(
            model, noise, *settings, noise_mask=mask, callback=callback, disable_pbar=True, seed=seed
        )


def calibrate(model: ModelPatcher, job: Job, runs: int, name: str) -> tuple[NamedCalibration, dict[str, Any]]:
    """The saved calibration, and the figures to show."""
    store.path_for(name)
    forecast.require_flow_model(model, NAME)
    if job.denoise <= 0:
        raise ValueError(f"{NAME} has nothing to record at denoise 0; raise it.")
    if job.latent_image["samples"].is_nested:
        raise ValueError(f"{NAME} cannot record a latent that joins video and audio; use Forecast Cache as it is.")
    model = without_features(model, forecast.NAME, teacache.NAME, PROGRESS)
    budgets = sorted({min(max(round(job.steps * share), 2), cap) for share, cap in ((0.22, 6), (0.3, 8), (0.36, 10))})
    # The last of the runs is the first to check on.
    spare_passes = (MAX_COST * runs - (runs - 1)) * job.steps
    seeds = min(max(int(spare_passes // (job.steps + 2 * sum(budgets))), 2), 4)
    progress = comfy.utils.ProgressBar(job.steps * (runs - 1 + seeds * (1 + 2 * len(budgets))))

    def step_finished(*_: Any) -> None:
        comfy.model_management.throw_exception_if_processing_interrupted()
        progress.update(1)

    def sample(model: ModelPatcher, number: int) -> Tensor:
        latent = job.sample(model, number, step_finished)
        if not latent.isfinite().all():
            raise ValueError(f"{NAME}: the model gave NaN with these settings, so there is nothing to fit.")
        return latent

    recordings = [Recording() for _ in range(runs - 1)]
    for number, recording in enumerate(recordings):
        sample(with_feature(model, NAME, recording), number)
    changes = numpy.array([pair for each in recordings for pair in each.changes]).reshape(-1, 2)
    changes = changes[numpy.isfinite(changes).all(1)]
    coefficients = fit_polynomial(*changes.T) if len(changes) else ()

    fit, checks, verdict = None, [], recordings[0].why_no_products or "The sampler left steps out."
    if products := [each.products for each in recordings if each.products is not None]:
        fit = fit_forecast(recordings[0].latent_area, job.cfg, recordings[0].sigmas, products)
        checks = _check(sample, model, fit, range(runs - 1, runs - 1 + seeds), budgets)
        gain = mean(check["calibrated"] - check["default"] for check in checks)
        verdict = f"On {seeds} new seeds the fit {'gains' if gain > 0 else 'loses'} {abs(gain):.1f} dB."
        fit = fit if gain > 0 else None
    calibration = Calibration(family_name(model), coefficients, fit)
    saved = NamedCalibration(store.write(calibration, name), calibration)
    progress.update_absolute(progress.total)
    taken = "" if saved.name == store.path_for(name).stem else "That name was taken. "
    shown = {
        "summary": f'{taken}Saved as "{saved.name}". {verdict}{"" if fit else " Forecast Cache keeps its defaults."}',
        "name": saved.name,
        "used": fit is not None,
        "checks": checks,
        "changes": changes[:: len(changes) // 500 + 1].tolist(),
        "coefficients": list(coefficients),
    }
    return saved, shown


def _check(
    sample: Sampling, model: ModelPatcher, fit: ForecastFit, numbers: range, budgets: list[int]
) -> list[dict[str, float]]:
    """PSNR of the latent, with its own range as the peak: there is no VAE here."""
    references = {number: sample(model, number).float() for number in numbers}

    def fidelity(full_steps: int, tuner: forecast.Tuner | None) -> float:
        cached = forecast.with_forecast(model, full_steps, 0, tuner)
        return mean(psnr(plain, sample(cached, n), float(plain.max() - plain.min())) for n, plain in references.items())

    return [
        {
            "full_steps": full_steps,
            "default": fidelity(full_steps, None),
            "calibrated": fidelity(full_steps, lambda run, prior: FittedPrior(prior.latent_area, prior.cfg, fit=fit)),
        }
        for full_steps in budgets
    ]

"""Chooses how Forecast Cache treats a run, from its model, schedule and sampler."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import comfy.model_sampling
import numpy
from comfy.model_patcher import ModelPatcher
from torch import Tensor

from ..families import describe
from ..run import Run, with_feature
from ..samplers import Kind, kind_of, sampler_name, why_not_multistep_cfg_pp
from .forecaster import Forecaster
from .plan import place_passes
from .prior import Prior

NAME = "Forecast Cache"
MAX_CFG_PP = 1.5  # above this, repeating a pass does worse than fewer steps

Tuner = Callable[[Run, Prior], Prior]


def with_forecast(model: ModelPatcher, full_steps: int, max_skips: int, tuner: Tuner | None = None) -> ModelPatcher:
    """`tuner` may replace the default prior, as a calibration does."""

    @contextmanager
    def forecast(run: Run) -> Iterator[None]:
        run.start_cache(NAME)
        require_flow_model(run.patcher, NAME)
        kind = kind_of(run.sampler)
        prior = Prior(latent_area(run.noise), float(run.guider.cfg), noisy=kind is not Kind.DETERMINISTIC)
        prior = tuner(run, prior) if tuner else prior
        run.record.why_no_skips = why_in_full(run, full_steps)
        if run.record.why_no_skips:
            yield
            return
        sigmas = numpy.array(run.schedule.sigmas[:-1])
        holds = kind in (Kind.CFG_PP, Kind.FOREIGN)
        if holds:
            run.record.note(f"With {sampler_name(run.sampler)}, skipped steps repeat the last pass; euler gets closer.")
        plan = place_passes(prior.clock(sigmas, full_steps), full_steps, max_skips)
        with Forecaster(run, prior, plan, holds).installed():
            yield

    return with_feature(model, NAME, forecast)


def latent_area(latent: Tensor) -> int:
    """Of one frame. Packed latents hide their size, so they count as a 1024x1024 picture."""
    return math.prod(latent.shape[-2:]) if latent.ndim > 3 else 128 * 128


def require_flow_model(patcher: ModelPatcher, node: str) -> None:
    sampling = patcher.get_model_object("model_sampling")
    image_to_image = getattr(comfy.model_sampling, "IMG_TO_IMG_FLOW", ())
    if not isinstance(sampling, comfy.model_sampling.CONST) or isinstance(sampling, image_to_image):
        raise ValueError(
            f"{node} needs a flow model, such as Flux, Chroma, Qwen-Image, SD3.5 or Wan. "
            f"{describe(patcher)} is not one."
        )


def why_in_full(run: Run, full_steps: int) -> str | None:
    schedule, kind, name = run.schedule, kind_of(run.sampler), sampler_name(run.sampler)
    if schedule.steps <= full_steps:
        return f"full_steps ({full_steps}) is not below the sampler's {schedule.steps} steps; lower it."
    if not (schedule.falls and schedule.sigmas[0] <= 1 and schedule.sigmas[-1] >= 0):
        return "The sigmas do not fall strictly within 1 to 0; use an ordinary scheduler."
    if kind is Kind.OWN_STEPS:
        return f"The sampler {name} chooses its own steps; use another, such as euler."
    if kind is Kind.MULTISTEP_CFG_PP:
        return why_not_multistep_cfg_pp(run.sampler)
    if kind is Kind.CFG_PP and run.guider.cfg > MAX_CFG_PP:
        return f"Skipped steps spoil the picture with {name} above cfg {MAX_CFG_PP}; lower cfg or use euler."
    if kind is Kind.BROWNIAN:
        return f"With {name}, fewer steps get as close as forecasts do; lower the sampler's steps, or use dpmpp_2m."
    return None

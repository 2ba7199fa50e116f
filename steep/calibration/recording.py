"""Watches one uncached run and keeps only small summaries of it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy
import torch
from comfy.patcher_extension import WrapperExecutor, WrappersMP
from torch import Tensor

from ..blocks import Arguments, watching
from ..families import Family, family_of
from ..forecast.dynamics import Dynamics
from ..forecast.patch import latent_area, why_in_full
from ..forecast.plan import Floats
from ..rivals import rival_cache
from ..run import Run
from ..samplers import Kind, kind_of, sampler_name
from ..teacache.gate import relative_change


class Recording:
    """A feature for one run."""

    def __init__(self) -> None:
        self.changes: list[tuple[float, float]] = []  # TeaCache's signal and the output's change, step to step
        self.products: Floats | None = None  # of the guided velocities; None if Forecast Cache cannot use them
        self.why_no_products: str | None = None
        self.sigmas: Floats = numpy.zeros(0)
        self.latent_area = 0

    @contextmanager
    def __call__(self, run: Run) -> Iterator[None]:
        if rival := rival_cache(run.guider.model_options):
            raise ValueError(f"Calibrate Cache needs uncached pictures. Take the model from before {rival}.")
        self.sigmas, self.latent_area = numpy.array(run.schedule.sigmas), latent_area(run.noise)
        self.why_no_products = why_in_full(run, 2)
        if kind_of(run.sampler) is not Kind.DETERMINISTIC:
            self.why_no_products = f"Plans are searched for samplers like euler, not for {sampler_name(run.sampler)}."
        velocities: dict[int, Tensor] = {}
        latest: list[Tensor] = []

        def keep_velocity(executor: WrapperExecutor, x: Tensor, sigmas: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            denoised, sigma = executor(x, sigmas, *args, **kwargs), sigmas[0].item()
            if (step := run.step_at(sigma)) not in velocities:
                velocities[step] = Dynamics(noisy=False).value(x, denoised, sigma).cpu()
            latest[:] = [denoised]
            return denoised

        if not self.why_no_products:
            run.wrap(WrappersMP.PREDICT_NOISE, keep_velocity)
        if family := family_of(run.patcher.get_model_object("diffusion_model")):
            run.wrap(WrappersMP.APPLY_MODEL, _ChangeWatcher(run, family, self.changes).call_model)
        yield
        if len(velocities) == run.schedule.steps:
            self.products = _products(list(velocities.values()), latest[0].cpu())


def _products(velocities: list[Tensor], picture: Tensor) -> Floats:
    """Channels count by their power in the finished picture. In fp64: the fit lives on small differences."""
    total = torch.zeros(len(velocities), len(velocities), dtype=torch.float64)
    for channel in range(picture.shape[1]):
        stack = torch.stack([velocity[:, channel].flatten() for velocity in velocities]).double()
        total += stack @ stack.T * picture[:, channel].square().mean()
    return (total / total.trace()).numpy()


class _ChangeWatcher:
    """Follows the first positive cond that it meets."""

    def __init__(self, run: Run, family: Family, changes: list[tuple[float, float]]) -> None:
        self.run, self.family, self.changes = run, family, changes
        self.uuid: Any = None
        self.evaluation: Any = None
        self.transformer: Any = None
        self.modulated: Tensor | None = None
        self.previous: tuple[Tensor, Tensor] | None = None

    def call_model(self, executor: WrapperExecutor, x: Tensor, sigma: Tensor, *args: Any, **conds: Any) -> Tensor:
        *inputs, options = args
        sides = zip(options.get("uuids", ()), options.get("cond_or_uncond", ()), strict=True)
        places = [place for place, (uuid, side) in enumerate(sides) if side == 0 and self.uuid in (None, uuid)]
        if not places or self.evaluation is self.run.evaluation:
            return executor(x, sigma, *args, **conds)
        self.uuid, self.evaluation = options["uuids"][places[0]], self.run.evaluation
        self.transformer = executor.class_obj.diffusion_model
        with watching(self.transformer, self.family, options, self) as watched:
            denoised = executor(x, sigma, *inputs, watched, **conds)
        if self.modulated is not None:
            velocity = (x - denoised) / sigma[0]
            modulated, velocity = (each.chunk(len(options["uuids"]))[places[0]] for each in (self.modulated, velocity))
            if self.previous and self.previous[0].shape == modulated.shape:
                before = self.previous
                self.changes.append(
                    (relative_change(modulated, before[0]).item(), relative_change(velocity, before[1]).item())
                )
            self.previous, self.modulated = (modulated, velocity), None
        return denoised

    def skips_blocks(self, arguments: Arguments) -> bool:
        if self.modulated is None:
            self.modulated = self.family.first_input(self.transformer, arguments)
        return False

    def at_head(self, tokens: Tensor) -> Tensor:
        return tokens

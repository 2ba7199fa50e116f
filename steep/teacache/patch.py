"""Connects TeaCache's gate to the host's blocks."""

from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import WrapperExecutor, WrappersMP
from torch import Tensor

from ..blocks import Arguments, watching
from ..conds import steering, window_of
from ..families import FAMILIES, Family, Transformer, describe, family_of
from ..invariants import with_invariants
from ..run import Run, with_feature
from ..samplers import Kind, adds_noise, kind_of, sampler_name, why_not_multistep_cfg_pp
from .coefficients import Polynomial, preset
from .gate import Gate, Reason, Settings, relative_change

NAME = "TeaCache Apply"


def with_teacache(model: ModelPatcher, settings: Settings, polynomial: Polynomial | None, on_cpu: bool) -> ModelPatcher:
    """`polynomial` None means auto."""

    @contextmanager
    def teacache(run: Run) -> Iterator[None]:
        if settings.threshold == 0:
            run.leave_cache_off(NAME, "The threshold is 0, which turns the cache off; raise it.")
            yield
            return
        run.start_cache(NAME)
        family = _supported_family(run.patcher)
        cache = _Cache(run, family, settings, _choose_polynomial(run, family, polynomial), on_cpu)
        if kind_of(run.sampler) is Kind.MULTISTEP_CFG_PP:
            run.record.why_no_skips = why_not_multistep_cfg_pp(run.sampler)
            yield
            return
        run.record.threshold = settings.threshold
        run.record.tip = "Forecast Cache usually gets closer to the plain picture for the same number of passes."
        if adds_noise(run.sampler):
            run.record.warn(
                f"The sampler {sampler_name(run.sampler)} adds noise, so skipped steps change the picture "
                "far more than with euler; Forecast Cache copes better."
            )
        run.wrap(WrappersMP.PREDICT_NOISE, cache.evaluate)
        run.wrap(WrappersMP.APPLY_MODEL, cache.call_model)
        try:
            yield
            run.record.why_no_skips = cache.why_no_skips()
        finally:
            cache.histories.clear()

    return with_feature(with_invariants(model) if settings.threshold else model, NAME, teacache)


def _supported_family(patcher: ModelPatcher) -> Family:
    family = family_of(patcher.get_model_object("diffusion_model"))
    if family is None:
        raise ValueError(
            f"{NAME} cannot reach the blocks of {describe(patcher)}. It supports "
            f"{', '.join(each.name for each in FAMILIES)}; Forecast Cache takes any flow model."
        )
    return family


def _choose_polynomial(run: Run, family: Family, given: Polynomial | None) -> Polynomial:
    has_references = any(cond.get("reference_latents") for cond in run.conds())
    if given is None:
        name = family.auto_preset(run.patcher.get_model_object("diffusion_model"), has_references)
        if name is None:
            raise ValueError(
                f"{NAME} has no published coefficients for this {family.name} model. "
                "Fit some with Calibrate Cache, or use Forecast Cache."
            )
        run.record.note(f"Coefficients: {name}, chosen by auto.")
        return preset(name)
    run.record.note(f"Coefficients: {given.preset or 'your own'}.")
    if given.preset == "kontext" and not has_references:
        run.record.warn("The kontext coefficients expect a reference image, and this run has none; use auto.")
    elif given.preset in ("dev", "krea") and has_references:
        run.record.warn(f"The {given.preset} coefficients were not fitted with a reference image; use auto.")
    elif given.preset and given.preset not in family.teacache_presets:
        run.record.warn(f"The {given.preset} coefficients were not fitted to {family.name}; use auto.")
    return given


@dataclass
class _History:
    gate: Gate
    cond: dict[str, Any]
    steering: Hashable = None
    modulated: Tensor | None = None
    residual: Tensor | None = None


class _Cache:
    """One run's histories: one for each cond, and for each time that an evaluation asks for it."""

    def __init__(self, run: Run, family: Family, settings: Settings, polynomial: Polynomial, on_cpu: bool) -> None:
        self.run, self.family, self.settings, self.polynomial, self.on_cpu = run, family, settings, polynomial, on_cpu
        self.histories: dict[tuple[Hashable, int], _History] = {}
        self.asked: Counter[Hashable] = Counter()
        self.reasons: Counter[Reason] = Counter()
        self.least_sum = float("inf")

    def evaluate(self, executor: WrapperExecutor, *args: Any, **kwargs: Any) -> Tensor:
        self.asked.clear()
        denoised = executor(*args, **kwargs)
        self.run.record.held(tensor for each in self.histories.values() for tensor in (each.modulated, each.residual))
        # A cond that sat an evaluation out has a stale history.
        self.histories = {key: each for key, each in self.histories.items() if key[1] <= self.asked[key[0]]}
        return denoised

    def call_model(
        self,
        executor: WrapperExecutor,
        x: Tensor,
        sigma: Tensor,
        concat: Tensor | None,
        context: Tensor | None,
        control: Any,
        options: dict[str, Any],
        **conds: Any,
    ) -> Tensor:
        transformer = executor.class_obj.diffusion_model
        if self.run.evaluation is None or "uuids" not in options or family_of(transformer) is not self.family:
            return executor(x, sigma, concat, context, control, options, **conds)
        histories = self._histories(x, options)
        with watching(transformer, self.family, options, _Call(self, transformer, histories, sigma)) as options:
            return executor(x, sigma, concat, context, control, options, **conds)

    def _histories(self, x: Tensor, options: dict[str, Any]) -> list[_History]:
        histories = []
        conds = {cond["uuid"]: cond for cond in self.run.conds()}
        with self.run.lock:
            for uuid, side in zip(options["uuids"], options["cond_or_uncond"], strict=True):
                cond = (uuid, side, window_of(options), len(x) // len(options["uuids"]), x.shape[1:])
                self.asked[cond] += 1
                fresh = _History(Gate(self.settings, self.polynomial), conds.get(uuid, {}))
                histories.append(self.histories.setdefault((cond, self.asked[cond]), fresh))
        return histories

    def why_no_skips(self) -> str:
        steps, settings = self.run.schedule.steps, self.settings
        if steps < 3:
            return "The first and last step always run; raise the sampler's steps."
        if not self.reasons:
            return "Another pack has replaced the model's forward and leaves out block patches; use Forecast Cache."
        if not any(settings.in_window(step, steps) for step in range(1, steps - 1)):
            return "No step that could be skipped lies between start_percent and end_percent; widen that window."
        if self.reasons[Reason.THRESHOLD]:
            return (
                f"The smallest change in {steps} steps was {self.least_sum:.3g}, not under the threshold "
                f"{settings.threshold:g}; raise the threshold or the sampler's steps."
            )
        if self.reasons[Reason.INVALID]:
            return "The polynomial was negative at every step's change; raise the steps or use other coefficients."
        return "A hook's strength, the prompts or the context windows changed at every step; hold them steady."


class _Call:
    """One model call, which may batch several conds. It skips only if all of them may."""

    def __init__(self, cache: _Cache, transformer: Transformer, histories: list[_History], sigma: Tensor) -> None:
        self.cache, self.transformer, self.histories, self.sigma = cache, transformer, histories, sigma
        self.tokens_in: Tensor | None = None
        self.skip = False

    def skips_blocks(self, arguments: Arguments) -> bool:
        if self.tokens_in is None:
            self.tokens_in = arguments["img"].clone()  # blocks and ControlNets write in place
            self.skip = self._decide(self.cache.family.first_input(self.transformer, arguments))
        return self.skip

    def at_head(self, tokens: Tensor) -> Tensor:
        if self.tokens_in is None or (not self.skip and tokens.shape != self.tokens_in.shape):
            return tokens
        inputs = self.tokens_in.chunk(len(self.histories))
        if self.skip:
            # Not added to `tokens`: ControlNets went on adding to those, and the residual holds their part already.
            for history, part in zip(self.histories, inputs, strict=True):
                assert history.residual is not None
                part += _moved(history.residual, part.device)
            return self.tokens_in
        for history, after, before in zip(self.histories, tokens.chunk(len(inputs)), inputs, strict=True):
            history.residual = self._keep(after - before)
        return tokens

    def _decide(self, modulated: Tensor) -> bool:
        cache, run = self.cache, self.cache.run
        parts = modulated.chunk(len(self.histories))
        measured = [
            relative_change(part, _moved(history.modulated, part.device))
            if history.modulated is not None and history.residual is not None and history.modulated.shape == part.shape
            else None
            for history, part in zip(self.histories, parts, strict=True)
        ]
        # The call's only device synchronisation.
        readings = iter(torch.stack([self.sigma[0].float(), *(m for m in measured if m is not None)]).tolist())
        sigma = next(readings)
        step, reasons = run.step_at(sigma), []
        for history, change in zip(self.histories, measured, strict=True):
            reasons.append(history.gate.judge(None if change is None else next(readings), step, run.schedule.steps))
            before, history.steering = history.steering, steering(history.cond, sigma)
            if change is not None and history.steering != before:
                reasons.append(Reason.STEERING)
        reason = next((each for each in reasons if each is not Reason.SKIP), Reason.SKIP)
        accumulated = max(history.gate.accumulated for history in self.histories)
        for history, part in zip(self.histories, parts, strict=True):
            history.modulated = self._keep(part)
            if reason is not Reason.SKIP:
                history.gate.computed(step)
        with run.lock:
            cache.reasons[reason] += 1
            if reason is Reason.THRESHOLD:
                cache.least_sum = min(cache.least_sum, accumulated)
            evaluation = run.evaluation
            assert evaluation is not None
            evaluation.emptied += reason is Reason.SKIP
            if reason is not Reason.SKIP or not evaluation.reason:
                evaluation.reason, evaluation.measure = reason.value, accumulated
        return reason is Reason.SKIP

    def _keep(self, tensor: Tensor) -> Tensor:
        return _moved(tensor, torch.device("cpu")) if self.cache.on_cpu else tensor


def _moved(tensor: Tensor, device: torch.device) -> Tensor:
    """On CUDA the host need not wait: only later copies in the same queue read the result."""
    return tensor.to(device, non_blocking="cuda" in (device.type, tensor.device.type))

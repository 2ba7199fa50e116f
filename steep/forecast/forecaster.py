"""Connects forecast and correction to the host's sampler: each cond is forecast below CFG, and corrected above it."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from comfy.patcher_extension import WrapperExecutor, WrappersMP
from torch import Tensor

from ..conds import Cond, active_conds, steering, window_of
from ..record import Evaluation
from ..run import Run
from .correction import Corrector
from .dynamics import Dynamics
from .history import FORECAST_PASSES, History
from .prior import Prior

_CHANGED = "the prompts, cfg, a ControlNet or a hook changed"


@dataclass
class _Request:
    """One of an evaluation's requests for a list of conds, such as positive and negative."""

    histories: dict[int, History]  # by place in the list; inactive entries have none
    model_calls: int = 0
    covered: dict[int, Tensor] = field(default_factory=dict)  # the host answers 0 outside every area and mask


@dataclass
class _Moment:
    """The evaluation under way."""

    evaluation: Evaluation
    step: int
    sigma: float
    is_pass: bool
    keys: list[Hashable] = field(default_factory=list)


class Forecaster:
    def __init__(self, run: Run, prior: Prior, plan: list[int], holds: bool) -> None:
        """`holds` repeats the last pass uncorrected, which is safe whatever the sampler does with it."""
        self.run, self.prior, self.plan, self.holds = run, prior, set(plan), holds
        self.dynamics = Dynamics(prior.noisy)
        self.requests: dict[Hashable, _Request] = {}
        self.corrector = self._new_corrector()
        self.moment: _Moment | None = None
        self.last_keys: list[Hashable] = []
        self.pass_is_owed = False

    @contextmanager
    def installed(self) -> Iterator[None]:
        self.run.wrap(WrappersMP.SAMPLER_SAMPLE, self._sample)
        self.run.wrap(WrappersMP.PREDICT_NOISE, self._evaluate)
        self.run.wrap(WrappersMP.CALC_COND_BATCH, self._answer)
        self.run.record.why_no_skips = (
            "The prompts, cfg, a hook's strength or the context windows changed at every step, "
            "leaving nothing to forecast from; hold them steady for a part of the run."
        )
        try:
            yield
        finally:
            self.requests, self.corrector = {}, self._new_corrector()

    def _new_corrector(self) -> Corrector:
        return Corrector(self.prior, self.dynamics, self.run.schedule.sigmas)

    def _sample(
        self,
        executor: WrapperExecutor,
        guider: Any,
        sigmas: Tensor,
        extra_args: dict[str, Any],
        callback: Callable[..., None],
        *args: Any,
    ) -> Tensor:
        def show_uncorrected(step: int, denoised: Tensor, *rest: Any) -> None:
            """The carried error belongs in the next latent, not in the preview."""
            if correction := self.corrector.correction:
                mask, reshape = self.run.denoise_mask, extra_args["model_options"].get("denoise_mask_function")
                if mask is not None and reshape:
                    mask = reshape(sigmas[step][None], mask, extra_options={"model": guider, "sigmas": sigmas})
                carried = correction.error if mask is None else correction.error * mask
                denoised = denoised.sub(carried, alpha=correction.carry)
            callback(step, denoised, *rest)

        return executor(guider, sigmas, extra_args, show_uncorrected, *args)

    def _evaluate(self, executor: WrapperExecutor, x: Tensor, sigmas: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        evaluation = self.run.evaluation
        assert evaluation is not None
        sigma = evaluation.sigma.item()
        if not 0 < sigma <= 1:
            evaluation.reason = "sigma outside the flow's range"
            return executor(x, sigmas, *args, **kwargs)
        step = self.run.step_at(sigma)
        moment = self.moment = _Moment(evaluation, step, sigma, step in self.plan or self.pass_is_owed)
        evaluation.reason = "planned pass" if step in self.plan else _CHANGED if self.pass_is_owed else "forecast"
        self.pass_is_owed = False
        try:
            denoised = executor(x, sigmas, *args, **kwargs)
        finally:
            self.moment = None
        if moment.keys != self.last_keys:  # the guided latent follows another rule from here on
            self.last_keys, self.corrector = moment.keys, self._new_corrector()
            self.requests = {key: self.requests[key] for key in moment.keys}
        if not moment.keys:
            self.run.record.why_no_skips = "Another node replaces the host's evaluation of conds; remove it."
        elif not self.holds:
            denoised = self._correct(moment, x, denoised)
        if moment.is_pass:
            values = (value for history in self._histories() for value in history.values)
            self.run.record.held([*values, *self.corrector.tensors()])
        return denoised

    def _correct(self, moment: _Moment, x: Tensor, denoised: Tensor) -> Tensor:
        if not moment.is_pass:
            self.corrector.skipped(moment.step, moment.sigma, x, denoised)
            return denoised
        correction = self.corrector.computed(moment.step, moment.sigma, x, denoised)
        if correction is None:
            return denoised
        for history in self._histories():
            if history.values[-1].shape == x.shape:  # not a context window's part
                history.values[-1].add_(correction.error, alpha=correction.value_shift)
        return denoised.add(correction.error, alpha=correction.response + correction.carry)

    def _histories(self) -> list[History]:
        return [history for request in self.requests.values() for history in request.histories.values()]

    def _answer(
        self,
        executor: WrapperExecutor,
        model: Any,
        conds: list[list[Cond] | None],
        x: Tensor,
        sigmas: Tensor,
        options: dict[str, Any],
    ) -> list[Tensor]:
        moment = self.moment
        if moment is None:
            return executor(model, conds, x, sigmas, options)
        active = [active_conds(entry, moment.sigma) for entry in conds]
        for cond in (cond for entry in active for cond in entry if cond.get("hooks") is not None):
            # The host advances keyframes only in real calls.
            model.current_patcher.prepare_hook_patches_current_keyframe(sigmas, cond["hooks"], options)
        prompts = tuple(tuple((cond["uuid"], steering(cond, moment.sigma)) for cond in entry) for entry in active)
        window = window_of(options.get("transformer_options", {}))
        key = (len(moment.keys), id(model), prompts, window, x.shape, self.run.guider.cfg)
        request = self.requests.get(key)
        if request is None and not moment.is_pass:
            moment.evaluation.reason = _CHANGED
            # Requests answered before this one got forecasts, so they catch up at the next evaluation.
            moment.is_pass, self.pass_is_owed = not moment.keys, bool(moment.keys)
        moment.keys.append(key)
        if request is not None and not moment.is_pass:
            moment.evaluation.avoided += request.model_calls
            return [self._forecast(request, place, x, moment.sigma) for place in range(len(conds))]

        calls_before = moment.evaluation.calls
        answers = executor(model, conds, x, sigmas, options)
        length = 1 if self.holds else FORECAST_PASSES
        fresh = _Request({place: History(length) for place, entry in enumerate(active) if entry})
        request = self.requests.setdefault(key, fresh)
        request.model_calls = moment.evaluation.calls - calls_before
        for place, history in request.histories.items():
            value = self.dynamics.value(x, answers[place], moment.sigma)
            if moment.evaluation.measure is None and history.values and history.step != moment.step:
                moment.evaluation.measure = history.miss(self.prior, moment.sigma, value)
            history.add(moment.step, moment.sigma, value)
            if all("area" in cond or "mask" in cond for cond in active[place]):
                request.covered[place] = answers[place] != 0
        return answers

    def _forecast(self, request: _Request, place: int, x: Tensor, sigma: float) -> Tensor:
        if place not in request.histories:
            return torch.zeros_like(x)
        denoised = request.histories[place].forecast(self.prior, sigma, self.dynamics.scale(sigma))
        denoised.add_(x, alpha=self.dynamics.slope)
        return denoised.mul_(request.covered[place]) if place in request.covered else denoised

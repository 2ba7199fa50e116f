"""One sampling run: its state, and how features join it.

A node adds a feature to a clone of the model. When sampling starts, each feature is entered with the `Run`,
adds its wrappers to that run alone, and is left when sampling ends, however it ends.
"""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import comfy.model_management
from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import WrapperExecutor, WrappersMP, add_wrapper_with_key, get_wrappers_with_key
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from .clock import Stamp
from .conds import Cond
from .overrides import overriding
from .record import Evaluation, Record, Schedule
from .report import UNKNOWN_LATENT, Report, build_report, log_line
from .rivals import rival_cache

KEY = "flux_steep"
_RUN_KEY = f"{KEY}.run"

Feature = Callable[["Run"], AbstractContextManager[object]]

_REPORTS = WeakIdKeyDictionary()  # from a sampler's result to its report


class Run:
    def __init__(self, guider: Any, noise: Tensor, sampler: Any, sigmas: Tensor, denoise_mask: Tensor | None) -> None:
        self.guider = guider
        self.patcher: ModelPatcher = guider.model_patcher
        self.noise = noise
        self.sampler = sampler
        self.denoise_mask = denoise_mask
        self.schedule = Schedule(sigmas.tolist())
        self.record = Record(self.schedule)
        self.evaluation: Evaluation | None = None  # the one under way
        self.lock = threading.Lock()  # CFG Split calls the model from one thread per device
        self.after_step: list[Callable[[int], None]] = []
        self.after_report: list[Callable[[Report], None]] = []
        self._cache_is_on = False
        self.wrap(WrappersMP.PREDICT_NOISE, self._evaluate)
        self.wrap(WrappersMP.APPLY_MODEL, self._count_call)

    def wrap(self, kind: str, wrapper: Callable[..., Any]) -> None:
        """Add a host wrapper for this run only, inside all that are there already."""
        add_wrapper_with_key(kind, _RUN_KEY, wrapper, self.guider.model_options, is_model_options=True)

    def conds(self) -> list[Cond]:
        """Positive, negative and any others, in one list."""
        return [cond for side in self.guider.conds.values() for cond in side or ()]

    def step_at(self, sigma: float) -> int:
        return self.schedule.step_at(sigma, self.record.steps_finished)

    def start_cache(self, name: str) -> None:
        """Each of two caches would take the other's guesses for the model's answers, so refuse a second."""
        other = self.record.cache if self._cache_is_on else rival_cache(self.guider.model_options)
        if other:
            raise ValueError(f"{name} cannot share a model with {other}. Remove or bypass one of them.")
        self.record.cache, self.record.why_no_skips, self._cache_is_on = name, None, True

    def leave_cache_off(self, name: str, why: str) -> None:
        if not self._cache_is_on:
            self.record.cache, self.record.why_no_skips = name, why

    def _evaluate(self, executor: WrapperExecutor, x: Tensor, sigma: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        evaluation = Evaluation(sigma.flatten()[0], self.record.steps_finished, Stamp(x.device))
        self.record.evaluations.append(evaluation)
        self.evaluation = evaluation
        try:
            return executor(x, sigma, *args, **kwargs)
        finally:
            evaluation.end, self.evaluation = Stamp(x.device), None

    def _count_call(self, executor: WrapperExecutor, *args: Any, **kwargs: Any) -> Tensor:
        with self.lock:
            if self.evaluation is None:
                self.record.stray_calls += 1
            else:
                self.evaluation.calls += 1
        return executor(*args, **kwargs)


def with_feature(model: ModelPatcher, name: str, feature: Feature) -> ModelPatcher:
    """A clone of `model` whose runs enter `feature`. It replaces an earlier feature of the same name."""
    model = model.clone()
    model.model_options.setdefault(KEY, {})[name] = feature
    model.remove_wrappers_with_key(WrappersMP.OUTER_SAMPLE, KEY)
    model.add_wrapper_with_key(WrappersMP.OUTER_SAMPLE, KEY, _sample)
    return model


def feature_of(model: ModelPatcher, name: str) -> Feature | None:
    return model.model_options.get(KEY, {}).get(name)


def without_features(model: ModelPatcher, *names: str) -> ModelPatcher:
    model = model.clone()
    for name in names:
        model.model_options.get(KEY, {}).pop(name, None)
    return model


def report_for(samples: Tensor) -> Report:
    return _REPORTS.get(samples, UNKNOWN_LATENT)


@contextmanager
def _evaluations_seen(run: Run) -> Iterator[None]:
    """Some guiders, such as NAG's, call `predict_noise` directly and so go round the host's wrappers."""
    guider, predict = run.guider, run.guider.predict_noise

    def wrapped(*args: Any, **kwargs: Any) -> Tensor:
        if run.evaluation is not None:
            return predict(*args, **kwargs)
        ours = get_wrappers_with_key(WrappersMP.PREDICT_NOISE, _RUN_KEY, guider.model_options, is_model_options=True)
        return WrapperExecutor.new_class_executor(predict, guider, ours).execute(*args, **kwargs)

    with overriding(guider, wrapped, "predict_noise"):
        yield


def _sample(
    executor: WrapperExecutor,
    noise: Tensor,
    latent: Tensor,
    sampler: Any,
    sigmas: Tensor,
    denoise_mask: Tensor | None = None,
    callback: Callable[..., None] | None = None,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    guider = executor.class_obj
    run = Run(guider, noise, sampler, sigmas, denoise_mask)

    def step_finished(step: int, *details: Any) -> None:
        run.record.steps_finished += 1
        for listener in run.after_step:
            listener(step)
        if callback is not None:
            callback(step, *details)

    with ExitStack() as features:
        features.enter_context(_evaluations_seen(run))
        for feature in guider.model_options.get(KEY, {}).values():
            features.enter_context(feature(run))
        samples = executor(noise, latent, sampler, sigmas, denoise_mask, step_finished, *args, **kwargs)

    if rival := rival_cache(guider.model_options):
        run.record.warn(f"{rival} is on this model, and these figures do not show what it skipped.")
    report = build_report(run.record)
    logging.log(logging.WARNING if report["warnings"] else logging.INFO, log_line(report))
    for listener in run.after_report:
        listener(report)
    # The host would convert the result next, and the new tensor would have no report.
    dtype = getattr(comfy.model_management, "intermediate_dtype", lambda: samples.dtype)()
    samples = samples.to(comfy.model_management.intermediate_device(), dtype)
    _REPORTS[samples] = report
    return samples

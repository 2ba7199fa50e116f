"""Times a few computed steps layer by layer, with stamps in the device's queue and no wait between them."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import pairwise
from statistics import mean
from typing import Any

import comfy.model_management
from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import WrapperExecutor, WrappersMP
from torch import Tensor, nn

from ..clock import Stamp
from ..record import Evaluation
from ..run import Run, with_feature
from .parts import Shares, parts
from .summary import summarise

NAME = "Profile Model"
PROFILED = 4  # computed evaluations; the first pays for the warm-up and is dropped if there are more

Timeline = list[tuple[Stamp, Shares]]  # from each stamp to the next, the time belongs to these shares


def with_profile(model: ModelPatcher) -> ModelPatcher:
    return with_feature(model, NAME, _profile)


@contextmanager
def _profile(run: Run) -> Iterator[None]:
    options = run.guider.model_options
    if "torch_compile_kwargs" in options or run.patcher.get_additional_models_with_key("multigpu"):
        run.record.warn(f"{NAME} cannot time the layers of a compiled or split model; bypass that node to profile.")
        yield
        return
    profiler = _Profiler(run)
    run.wrap(WrappersMP.PREDICT_NOISE, profiler.evaluate)
    run.wrap(WrappersMP.APPLY_MODEL, profiler.call_model)
    yield
    if profiler.timelines:
        run.record.sections["profile"] = profiler.summary()


class _Profiler:
    def __init__(self, run: Run) -> None:
        self.run, self.device = run, run.patcher.load_device
        self.timelines: list[tuple[Evaluation, Timeline]] = []
        self.timeline: Timeline | None = None
        self.nesting: list[Shares] = []
        self.weight_bytes: defaultdict[tuple[str, str], float] = defaultdict(float)
        self.layers: list[tuple[nn.Module, Shares]] = []

    def evaluate(self, executor: WrapperExecutor, *args: Any, **kwargs: Any) -> Tensor:
        evaluation = self.run.evaluation
        if evaluation is None or len(self.timelines) >= PROFILED:
            return executor(*args, **kwargs)
        self.nesting = [{("Rest", "shared"): 1.0}]
        timeline = self.timeline = [(evaluation.start, self.nesting[-1])]
        try:
            denoised = executor(*args, **kwargs)
        finally:
            self.timeline = None
        if evaluation.computed and not evaluation.skipped:
            self.timelines.append((evaluation, [*timeline, (Stamp(self.device), {})]))
        return denoised

    def call_model(self, executor: WrapperExecutor, *args: Any, **conds: Any) -> Tensor:
        if self.timeline is None:
            return executor(*args, **conds)
        *inputs, options = args
        if not self.layers:
            self._find_layers(executor.class_obj.diffusion_model)
        attention = partial(self._attention, options.get("optimized_attention_override"))
        with ExitStack() as hooks:
            for layer, shares in self.layers:
                hooks.enter_context(layer.register_forward_pre_hook(partial(self._enter, shares)))
                hooks.enter_context(layer.register_forward_hook(self._leave))
            return executor(*inputs, {**options, "optimized_attention_override": attention}, **conds)

    def summary(self) -> dict[str, Any]:
        kept = self.timelines[1:] or self.timelines
        seconds: defaultdict[tuple[str, str], float] = defaultdict(float)
        for _, timeline in kept:
            for (start, shares), (end, _) in pairwise(timeline):
                for cell, share in shares.items():
                    seconds[cell] += share * end.seconds_since(start) / len(kept)
        measured = mean(each.end.seconds_since(each.start) for each, _ in kept if each.end)
        return summarise(seconds, self.weight_bytes, measured, self.run.schedule.steps)

    def _find_layers(self, transformer: nn.Module) -> None:
        self.layers = list(parts(transformer))
        for layer, shares in self.layers:
            for cell, share in shares.items():
                self.weight_bytes[cell] += share * comfy.model_management.module_size(layer)
        unsorted = comfy.model_management.module_size(transformer) - sum(self.weight_bytes.values())
        self.weight_bytes["Rest", "shared"] += max(unsorted, 0)
        self.layers += [(block, {("Rest", "single"): 1.0}) for block in getattr(transformer, "single_blocks", ())]

    def _attention(
        self, inner: Callable[..., Tensor] | None, kernel: Callable[..., Tensor], *args: Any, **kwargs: Any
    ) -> Tensor:
        single = any(stream == "single" for _, stream in self.nesting[-1])
        self._enter({("Attention", "single" if single else "shared"): 1.0})
        result = inner(kernel, *args, **kwargs) if inner else kernel(*args, **kwargs)
        self._leave()
        return result

    def _enter(self, shares: Shares, *_: Any) -> None:
        self.nesting.append(shares)
        self._stamp()

    def _leave(self, *_: Any) -> None:
        self.nesting.pop()
        self._stamp()

    def _stamp(self) -> None:
        assert self.timeline is not None
        self.timeline.append((Stamp(self.device), self.nesting[-1]))

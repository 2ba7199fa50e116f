"""Computes once per cond and run what is the same at every step: positions, text projection, pooled and guidance."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import WrapperExecutor, WrappersMP
from torch import Tensor

from .families import family_of, has_foreign_forward
from .overrides import overriding
from .run import KEY, Run, with_feature

MAX_BATCHES = 16  # ways of grouping conds into a call; past this, work is done as usual


def with_invariants(model: ModelPatcher) -> ModelPatcher:
    return with_feature(model, "invariants", _invariants)


@contextmanager
def _invariants(run: Run) -> Iterator[None]:
    memory = _Memory()
    run.wrap(WrappersMP.CALC_COND_BATCH, memory.note_conds)
    run.wrap(WrappersMP.APPLY_MODEL, memory.call_model)
    try:
        yield
        outputs = [output for batch in memory.batches.values() for output in batch.values()]
        run.record.sections["unchanging_bytes"] = sum(output.nbytes for output in outputs)
    finally:
        memory.batches.clear()


class _Memory:
    """Comparing inputs would make the host wait for the GPU, so this steps aside wherever they could differ."""

    def __init__(self) -> None:
        self.batches: dict[Hashable, dict[str, Tensor]] = {}
        self.contents: dict[Hashable, list[Any]] = {}
        self.others_intervene = True

    def note_conds(
        self, executor: WrapperExecutor, model: Any, conds: Any, x: Tensor, sigma: Tensor, options: Any
    ) -> Any:
        for side, entry in enumerate(conds):
            for cond in entry or ():
                parts = [getattr(part, "cond", part) for part in cond["model_conds"].values()]
                before = self.contents.setdefault((cond["uuid"], side), parts)
                if list(map(id, before)) != list(map(id, parts)):  # a guider has swapped the prompt in place
                    self.batches.clear()
                    self.contents[cond["uuid"], side] = parts
        self.others_intervene = "model_function_wrapper" in options or "context_handler" in options
        try:
            return executor(model, conds, x, sigma, options)
        finally:
            self.others_intervene = True

    def call_model(self, executor: WrapperExecutor, x: Tensor, *args: Any, **conds: Any) -> Tensor:
        model, options = executor.class_obj, args[-1]
        family = family_of(model.diffusion_model)
        if family is None or self.others_intervene or _may_vary(model, options):
            return executor(x, *args, **conds)
        key = (id(model), x.shape, *options["uuids"], *options["cond_or_uncond"], repr(options.get("rope_options")))
        if key not in self.batches and len(self.batches) >= MAX_BATCHES:
            return executor(x, *args, **conds)
        outputs = self.batches.setdefault(key, {})
        with ExitStack() as overrides:
            for name, is_written_to in family.invariants.items():
                if module := getattr(model.diffusion_model, name, None):
                    overrides.enter_context(overriding(module, _once(module.forward, outputs, name, is_written_to)))
            return executor(x, *args, **conds)


def _may_vary(model: Any, options: dict[str, Any]) -> bool:
    wrappers = options.get("wrappers", {})
    keys = [key for kind in (WrappersMP.APPLY_MODEL, WrappersMP.DIFFUSION_MODEL) for key in wrappers.get(kind, ())]
    return (
        any(not str(key).startswith(KEY) for key in keys)
        or "post_input" in options.get("patches", {})
        or model.current_patcher.current_hooks is not None
        or has_foreign_forward(model.diffusion_model)
    )


def _once(forward: Callable[..., Tensor], outputs: dict[str, Tensor], name: str, copy: bool) -> Callable[..., Tensor]:
    used = False

    def remembered(*args: Any, **kwargs: Any) -> Tensor:
        nonlocal used
        if used:  # only the model's own, first use in a call is known to repeat
            return forward(*args, **kwargs)
        used = True
        if name not in outputs:
            outputs[name] = forward(*args, **kwargs)
        return outputs[name].clone() if copy else outputs[name]

    return remembered

"""Counts passes on the model itself, so that benchmarks need take no cache's word."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import WrapperExecutor, WrappersMP
from torch import Tensor

from .run import KEY, Run, with_feature

NAME = "Pass Meter"


def with_meter(model: ModelPatcher) -> ModelPatcher:
    model = with_feature(model, NAME, _metering)
    model.add_wrapper_with_key(WrappersMP.DIFFUSION_MODEL, f"{KEY}.meter", _protect_latent)
    return model


@contextmanager
def _metering(run: Run) -> Iterator[None]:
    def count(*_: Any) -> None:
        run.record.sections["passes"] += 1

    run.record.sections["passes"] = 0
    children = run.patcher.get_model_object("diffusion_model").children()
    blocks = max((child for child in children if isinstance(child, torch.nn.ModuleList)), key=len)
    with blocks[-1].register_forward_pre_hook(count):
        yield


def _protect_latent(executor: WrapperExecutor, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """In fp32, EasyCache overwrites a latent that the host still needs. A fair comparison spares it that."""
    return executor(x.clone(), *args, **kwargs)

"""Samples a model in this process, through the host's own sampler."""

from typing import Any

import torch
from torch import Tensor


def sample(
    model: Any,
    positive: list[Any],
    negative: list[Any] | None = None,
    *,
    steps: int = 20,
    sampler: str = "euler",
    scheduler: str = "simple",
    cfg: float = 1.0,
    seed: int = 0,
    latent: Tensor | None = None,
    **options: Any,
) -> Tensor:
    """`options` are those of the host's `sample`, such as `denoise`, `noise_mask`, `sigmas` and `callback`."""
    import comfy.sample

    latent = torch.zeros(len(positive[0][0]), 16, 16, 16) if latent is None else latent
    noise = comfy.sample.prepare_noise(latent, seed)
    arguments = (steps, cfg, sampler, scheduler, positive, negative or positive, latent)
    with torch.inference_mode():
        return comfy.sample.sample(model, noise, *arguments, disable_pbar=True, seed=seed, **options)

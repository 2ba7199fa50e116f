"""A random-weight FLUX.1 of the real width, and timed runs of it."""

import time
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch

from .. import host, random_models
from ..sampling import sample

ON_GPU = host.device().type == "cuda"
DTYPE = torch.bfloat16 if ON_GPU else torch.float32


def real_flux(**changes: Any) -> Any:
    transformer = random_models.transformer("flux", host.device(), DTYPE, **{**random_models.REAL_FLUX, **changes})
    return random_models.load(transformer.state_dict(), dtype=DTYPE)


def patched(model: Any, node_id: str, **inputs: Any) -> Any:
    return host.call_node(node_id, model=model, **inputs)[0]


@dataclass(frozen=True)
class Timing:
    seconds: float  # the whole call, loading included
    step_seconds: list[float]  # empty unless asked for
    report: dict[str, Any]
    latent: torch.Tensor


def timed_run(model: Any, steps: int = 28, side: int = 1024, prompt: int = 0, each_step: bool = False) -> Timing:
    """`each_step` waits for the device after every step, which a normal run does not."""
    from flux_steep.steep.run import report_for

    def now() -> float:
        if ON_GPU:
            torch.cuda.synchronize()
        return time.perf_counter()

    conditioning = random_models.prompt("flux", prompt, tokens=512 if side >= 512 else 4, real_size=True)
    stamps: list[float] = []
    callback = (lambda *_: stamps.append(now())) if each_step else None
    start = now()
    latent = sample(
        model, conditioning, steps=steps, latent=torch.zeros(1, 16, side // 8, side // 8), callback=callback
    )
    return Timing(now() - start, [later - earlier for earlier, later in pairwise(stamps)], report_for(latent), latent)

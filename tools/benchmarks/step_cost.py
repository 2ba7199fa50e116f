"""Measure what skipped and computed steps cost at Flux's real size: 4,096 image and 512 text tokens.

A GPU runs all 57 blocks. A CPU times one block of each kind, then runs the rest of each step around 57 empty blocks.
"""

import time
from statistics import median
from typing import Any

import torch

from ..machine import hardware
from .real_size import DTYPE, ON_GPU, Timing, patched, real_flux, timed_run
from .tables import markdown_table


def empty_the_blocks(model: Any) -> float:
    """Returns the seconds that the blocks of a whole model would take."""
    transformer, seconds = model.model.diffusion_model, []
    double, single = transformer.double_blocks[0], transformer.single_blocks[0]
    for block in (double, single):
        block.register_forward_pre_hook(lambda *_: seconds.append(-time.perf_counter()))
        block.register_forward_hook(lambda *_: seconds.append(seconds.pop() + time.perf_counter()))
    timed_run(model, steps=1)
    double.forward, single.forward = lambda img, txt, **_: (img, txt), lambda img, **_: img
    transformer.double_blocks = torch.nn.ModuleList([double] * 19)
    transformer.single_blocks = torch.nn.ModuleList([single] * 38)
    return 19 * seconds[0] + 38 * seconds[1]


def step_medians(timing: Timing) -> tuple[float, float]:
    """Of computed steps and of skipped ones."""
    computed = [step["computed_calls"] > 0 for step in timing.report["timeline"][1:]]
    pairs = list(zip(timing.step_seconds, computed, strict=True))
    return median(s for s, ran in pairs if ran), median([s for s, ran in pairs if not ran] or [0])


def main(model: Any = None) -> None:
    from flux_steep.steep.invariants import with_invariants

    model = model or (real_flux() if ON_GPU else real_flux(depth=1, depth_single_blocks=1))
    block_seconds = 0 if ON_GPU else empty_the_blocks(model)
    steps = 28 if ON_GPU else 13
    caches = {
        "TeaCache Apply": patched(model, "SteepTeaCache", coefficients="0.1"),  # a constant: two skips in three
        "Forecast Cache": patched(model, "SteepForecastCache", full_steps=10 if ON_GPU else 7),
        "Unchanging work once": with_invariants(model),
    }
    timed_run(model, steps=4)
    rows = []
    for name, cached in caches.items():
        timed_run(cached, steps=4)
        plain = median(timed_run(model, steps, each_step=True).step_seconds)
        timing = timed_run(cached, steps, each_step=True)
        (computed, skipped), full = step_medians(timing), plain + block_seconds
        held = f"{timing.report['cache_bytes'] / 1e6:.1f} + {timing.report.get('unchanging_bytes', 0) / 1e6:.1f} MB"
        skip = f"{skipped * 1e3:.2f} ms, {skipped / full:.4%}" if skipped else ""
        rows.append([name, f"{full * 1e3:.1f} ms", skip, f"{(computed - plain) / full:+.3%}", held])
    print(f"Random-weight FLUX.1, 1024x1024, {DTYPE}, {hardware()}\n")
    print(markdown_table(["", "Plain step", "Skipped step", "Computed step", "Cache + unchanging"], rows))
    if ON_GPU:
        plain, fast = (min(timed_run(each).seconds for _ in range(2)) for each in (model, caches["Forecast Cache"]))
        print(f"\n28 steps: plain {plain:.3f} s, Forecast Cache at 10 {fast:.3f} s, {plain / fast:.2f} times as fast")


if __name__ == "__main__":
    main()

"""Find the link speed at which Text Stream Offload breaks even: simulated, and measured where there are two GPUs."""

from typing import Any

import torch
from scipy.optimize import brentq

from ..machine import hardware
from ..random_models import REAL_FLUX
from ..simulated_gpus import replay, trace
from .real_size import patched, real_flux, timed_run
from .tables import markdown_table

LINK_SPEED = 8e9
_SD35_LARGE = {
    **{"depth": 38, "x_block_self_attn_layers": []},
    "context_embedder_config": {"target": "torch.nn.Linear", "params": {"in_features": 32, "out_features": 38 * 64}},
}
MODELS: dict[str, tuple[str, int, dict[str, Any]]] = {
    "FLUX.1": ("flux", 512, REAL_FLUX),
    "SD3.5 Large": ("sd35", 154, _SD35_LARGE),
}


def simulated_row(name: str, side: int) -> list[Any]:
    recipe, text_tokens, config = MODELS[name]
    plain, _ = replay(trace(recipe, side, text_tokens, False, **config), LINK_SPEED)
    events = trace(recipe, side, text_tokens, True, **config)
    seconds, waited = replay(events, LINK_SPEED)
    even = brentq(lambda speed: replay(events, speed)[0] - plain, 1e7, 1e12, rtol=1e-3)
    sent = sum(event.amount for event in events if event.kind == "send") / config["depth"]
    times = [f"{plain * 1e3:.0f} ms", f"{seconds / plain - 1:+.1%}", f"{waited * 1e3:.1f} ms"]
    return [name, side, *times, f"{sent / 1e6:.2f} MB", f"{even / 1e9:.1f} GB/s"]


def measured_table() -> str:
    model, rows = real_flux(), []
    for side in (512, 1024):
        offloaded = patched(model, "SteepTextStreamOffload", device="gpu:1")
        plain, split = ([timed_run(each, 10, side) for _ in range(2)][-1] for each in (model, offloaded))
        figures = split.report["offload"]
        text = figures["text_stream"]
        changes = (f"{change:+.1%}" for change in (split.seconds / plain.seconds - 1, text["expected_time_change"]))
        rows.append(
            [
                side,
                *changes,
                f"{figures['seconds_waited'] * 100:.1f} ms",
                f"{text['link_bytes_per_second'] / 1e9:.1f} GB/s",
            ]
        )
    return markdown_table(["Size", "Time", "Expected", "Waited a step", "Link"], rows)


def main() -> None:
    print("Simulated: two 4090-class cards in bf16\n")
    header = ["Model", "Size", "Plain step", "Time at 8 GB/s", "Waited", "Copied per block", "Break-even link"]
    print(markdown_table(header, [simulated_row(name, side) for name in MODELS for side in (512, 1024)]))
    if torch.cuda.device_count() > 1:
        print(f"\nMeasured: random-weight FLUX.1, {hardware()}\n\n{measured_table()}")


if __name__ == "__main__":
    main()

"""Measure the offload nodes at Flux's real size: weights moved, Modulation time, and on a GPU memory and time."""

import time
from contextlib import ExitStack
from typing import Any

import torch

from .. import host, random_models
from ..machine import hardware
from ..stand_in_gpu import main_device_as_second
from .real_size import DTYPE, ON_GPU, patched, real_flux, timed_run
from .tables import markdown_table

MODULATION, TEXT = "SteepModulationOffload", "SteepTextStreamOffload"
CARD_BYTES = 22e9


def bytes_loaded(*node_ids: str) -> int:
    """The host loads a full-size model onto the meta device; this counts the parameters that arrive there."""
    import comfy.model_patcher
    import comfy.supported_models

    config = comfy.supported_models.Flux({**random_models.RECIPES["flux"].config, **random_models.REAL_FLUX})
    config.set_inference_dtype(torch.bfloat16, None)
    base = config.get_model({}, device="meta")
    one_number = torch.zeros((), dtype=torch.bfloat16)  # stands for every weight, so no memory is needed
    weights = {key: one_number.expand(each.shape) for key, each in base.diffusion_model.state_dict().items()}
    base.diffusion_model.load_state_dict(weights, assign=True)
    layers = list(base.diffusion_model.modules())
    model = comfy.model_patcher.ModelPatcher(base, torch.device("cpu"), torch.device("cpu"))
    for node_id in node_ids:
        model = patched(model, node_id, device="cpu")
    model.patch_model(torch.device("meta"))
    return sum(each.nbytes for layer in layers for each in layer.parameters(recurse=False) if each.is_meta)


def weights_table() -> str:
    cases = {
        "Plain": (),
        "Modulation Offload": (MODULATION,),
        "Text Stream Offload": (TEXT,),
        "Both": (MODULATION, TEXT),
    }
    loaded = {name: bytes_loaded(*nodes) for name, nodes in cases.items()}
    rows = [[name, f"{size / 1e9:.2f} GB", f"{1 - size / loaded['Plain']:.1%}"] for name, size in loaded.items()]
    return markdown_table(["Full-size FLUX.1, bf16", "Loaded on the main device", "Less"], rows)


def modulation_seconds(model: Any, prompt: int) -> float:
    """All time spent inside the Modulation layers in 28 steps. It does not depend on the picture's size."""
    from flux_steep.steep.clock import Stamp
    from flux_steep.steep.families import family_of

    transformer, stamps = model.get_model_object("diffusion_model"), []
    family = family_of(transformer)
    assert family is not None
    with ExitStack() as hooks:
        for layer in map(model.get_model_object, family.modulation_layers(transformer)):
            for register in (layer.register_forward_pre_hook, layer.register_forward_hook):
                hooks.enter_context(register(lambda *_: stamps.append(Stamp(host.device()))))
        timed_run(model, side=1024 if ON_GPU else 16, prompt=prompt)
    return sum(end.seconds_since(start) for start, end in zip(stamps[::2], stamps[1::2], strict=True))


def modulation_table(model: Any) -> str:
    def row(name: str, model: Any) -> list[str]:
        timed_run(model, steps=2, side=16)
        return [name, *(f"{modulation_seconds(model, prompt=1) * 1e3:.1f} ms" for _ in range(2))]

    rows = [row("The host's calls at each step", model)]
    with main_device_as_second():
        rows.append(row("The table, weights on the same device", patched(model, MODULATION)))
    if ON_GPU:
        rows.append(row("The table, weights streamed from system memory", patched(model, MODULATION, device="cpu")))
        rows.append(["The same products on the CPU instead", f"{cpu_table_seconds(model) * 1e3:.1f} ms", ""])
    return markdown_table(["Modulation time in 28 steps", "New prompt", "Same prompt"], rows)


def cpu_table_seconds(model: Any) -> float:
    state = model.model.diffusion_model.state_dict()
    weights = [weight for key, weight in state.items() if key.endswith(".lin.weight") and weight.is_cpu]
    vectors, start = torch.randn(29, 3072, dtype=DTYPE), time.perf_counter()
    for weight in weights:
        torch.nn.functional.linear(vectors, weight)
    return time.perf_counter() - start


def picture_row(name: str, model: Any) -> list[str]:
    import comfy.model_management

    comfy.model_management.unload_all_models()
    comfy.model_management.soft_empty_cache()
    others = torch.cuda.memory_allocated()
    timed_run(model, steps=2, prompt=9)
    torch.cuda.reset_peak_memory_stats()
    first, again = timed_run(model), timed_run(model)
    peak = (torch.cuda.max_memory_allocated() - others) / 1e9
    waited = again.report.get("offload", {}).get("seconds_waited", 0)
    return [name, f"{peak:.2f} GB", f"{first.seconds:.3f} s", f"{again.seconds:.3f} s", f"{waited * 1e3:.0f} ms"]


def picture_table(model: Any) -> str:
    import comfy.model_management

    low_memory = patched(model, MODULATION, device="cpu")
    rows = [picture_row("Plain", model), picture_row("Modulation Offload, cpu", low_memory)]
    with ExitStack() as stack:
        second = "gpu:1" if torch.cuda.device_count() > 1 else "one GPU playing both parts"
        if second != "gpu:1":
            stack.enter_context(main_device_as_second())
        on_second = patched(model, MODULATION, device="gpu:1")
        rows.append(picture_row(f"Modulation Offload, {second}", on_second))
        rows.append(picture_row(f"Both nodes, {second}", patched(on_second, TEXT, device="gpu:1")))
    comfy.model_management.unload_all_models()
    torch.cuda.empty_cache()
    ballast = torch.empty(max(int(torch.cuda.mem_get_info()[0] - CARD_BYTES), 0), dtype=torch.uint8, device="cuda")
    rows += [picture_row("22 GB card: plain", model), picture_row("22 GB card: Modulation Offload, cpu", low_memory)]
    del ballast
    return markdown_table(
        ["1024x1024, 28 steps", "Peak memory", "New prompt", "Same prompt", "Waited for copies"], rows
    )


def profile_table(model: Any) -> str:
    steps = 6 if ON_GPU else 1
    profile = timed_run(patched(model, "SteepProfile"), steps).report["profile"]
    kinds = dict.fromkeys(row["kind"] for row in profile["rows"])
    rows = [[kind, f"{sum(row['share'] for row in profile['rows'] if row['kind'] == kind):.1%}"] for kind in kinds]
    total, plain = sum(row["seconds"] for row in profile["rows"]), timed_run(model, steps).seconds / steps
    return markdown_table([f"Profile at 1024x1024: {total:.3f} s, against {plain:.3f} s unprofiled", "Share"], rows)


def main(model: Any = None) -> None:
    print(weights_table(), f"\nRandom-weight FLUX.1, {DTYPE}, {hardware()}", sep="\n", flush=True)
    model = model or (real_flux() if ON_GPU else real_flux(depth=1, depth_single_blocks=2))
    for table in (profile_table, picture_table, modulation_table) if ON_GPU else (modulation_table, profile_table):
        print(f"\n{table(model)}", flush=True)


if __name__ == "__main__":
    main()

"""Device choice and placement: on fake GPUs everywhere, and on real ones where there are some."""

import comfy.model_management
import pytest
import torch

from flux_steep.steep.offload import devices, layout
from flux_steep.steep.offload.estimate import Workload, time_change
from flux_steep.steep.offload.link import Link
from support import (
    error,
    forecast,
    load_small,
    lora,
    modulation,
    noise,
    profile,
    report,
    run,
    skipping,
    tea,
    text_stream,
)
from tools import simulated_gpus
from tools.random_models import REAL_FLUX
from tools.simulated_gpus import MAIN, SECOND, replay, trace

CPU = torch.device("cpu")
needs_cuda_build = pytest.mark.skipif(torch.version.cuda is None, reason="fake GPUs need a CUDA build of torch")


@pytest.fixture
def machine(model, monkeypatch):
    """Decides a layout as if there were three GPUs; keywords give the hardware."""

    def decide(requests, free=(9e9, 9e9, 20e9), link_speed=8e9, second_rate=140e12):
        monkeypatch.setattr(devices, "gpus", lambda: [torch.device("cuda", index) for index in range(3)])
        monkeypatch.setattr(devices, "room", lambda gpu: free[gpu.index])
        monkeypatch.setattr(layout, "link_speed", lambda *_: link_speed)
        monkeypatch.setattr(layout, "matmul_rate", lambda device, _: 140e12 if device == MAIN else second_rate)
        model.load_device = MAIN
        return layout.decide(model, requests)

    return decide


@pytest.mark.parametrize(
    ("name", "free", "chosen", "notices"),
    [
        ("auto", (9e9, 9e9, 20e9), "gpu:2", 0),
        ("auto", (20e9, 1e8, 1e8), "cpu", 0),
        ("gpu:1", (9e9, 9e9, 20e9), "gpu:1", 0),
        ("gpu:0", (9e9, 9e9, 20e9), "gpu:2", 1),
        ("gpu:3", (9e9, 9e9, 1e8), "gpu:1", 1),
        ("cpu", (9e9, 9e9, 20e9), "cpu", 0),
    ],
)
def test_modulation_device(machine, name, free, chosen, notices):
    decision = machine({layout.MODULATION: name}, free)
    assert decision.figures["modulation"]["device"] == chosen
    assert len(decision.warnings) == notices


def test_text_auto_declines_a_slow_device_and_a_named_one_is_obeyed(machine):
    assert machine({layout.TEXT: "auto"}, link_speed=1e12).text_device is not None
    for slow in ({"link_speed": 0.5e9}, {"link_speed": 1e12, "second_rate": 1e12}):
        declined = machine({layout.TEXT: "auto"}, **slow)
        assert not declined.layout
        assert "slower" in declined.notes[0]
    assert machine({layout.TEXT: "gpu:1"}, link_speed=0.5e9).text_device == SECOND


def test_text_modulation_goes_where_it_is_used(machine):
    placed = machine({layout.MODULATION: "cpu", layout.TEXT: "gpu:1"}).layout
    assert placed["diffusion_model.double_blocks.0.txt_mod"] == SECOND
    assert placed["diffusion_model.double_blocks.0.img_mod"] is None


@needs_cuda_build
@pytest.mark.parametrize("recipe", ["flux", "sd35"])
def test_text_half_runs_on_the_second_fake_gpu(recipe):
    """Fake tensors raise where devices mix."""
    assert {event.device for event in trace(recipe, 128, 8, offload=False)} == {MAIN}
    assert {event.device for event in trace(recipe, 128, 8, offload=True) if event.kind == "work"} == {MAIN, SECOND}


@needs_cuda_build
def test_copies_are_hidden_at_real_size_and_the_estimate_agrees_with_the_timeline():
    config = {**REAL_FLUX, "depth": 6, "depth_single_blocks": 12}
    plain, split = (trace("flux", 1024, 512, offload, **config) for offload in (False, True))
    assert replay(split, 8e9)[1] < 0.001
    rate = simulated_gpus.OPERATIONS_PER_SECOND
    for speed in (0.5e9, 2e9, 8e9):
        expected = time_change(Workload(3072, 6, 12, 4096, 512, 2, 1.0), rate, rate, speed)
        assert replay(split, speed)[0] / replay(plain, speed)[0] - 1 == pytest.approx(expected, rel=0.35, abs=0.02)


@pytest.mark.parametrize(
    ("source", "target"),
    [
        (CPU, CPU),
        *(pytest.param(*pair, marks=pytest.mark.gpus(1)) for pair in [(MAIN, CPU), (CPU, MAIN), (MAIN, MAIN)]),
        *(pytest.param(*pair, marks=pytest.mark.gpus(2)) for pair in [(MAIN, SECOND), (SECOND, MAIN)]),
    ],
    ids=str,
)
def test_link_delivers_while_the_sender_is_busy_and_reuses_memory(source, target):
    link, base = Link(), noise(512, 512).to(source)
    busy = torch.ones((4096, 4096) if source != CPU else (2, 2), device=source)
    parcels = []
    for index in range(20):
        busy @ busy
        parcels.append(link.send((base + index)[:, ::2], target))
        torch.full_like(base, -1)
    for index, parcel in enumerate(parcels):
        received = link.receive(parcel)
        assert received.device == target
        assert torch.equal(received.cpu(), (base + index)[:, ::2].cpu())
    assert link.bytes_sent == 20 * base.nbytes // 2


@pytest.mark.parametrize("apply", [tea, forecast, modulation, text_stream, profile])
def test_on_a_partly_offloaded_model(model, apply, monkeypatch):
    """The host's low-VRAM mode: half of the layers are cast, and get their LoRA, on each call."""
    expected = run(apply(lora(load_small())))
    load = type(model).partially_load
    monkeypatch.setattr(
        type(model),
        "partially_load",
        lambda self, device, *_, **__: load(self, device, self.model_size() / 2 - self.loaded_size()),
    )
    result = run(apply(lora(model)))
    assert model.model.model_lowvram
    assert error(expected, result) < 1e-3


@pytest.mark.gpus(1)
@pytest.mark.parametrize("cache", [tea, forecast])
def test_caches_return_their_vram(model, cache):
    run(model)
    before = torch.cuda.memory_allocated()
    skipping(run(cache(model)))
    assert torch.cuda.memory_allocated() <= before


@pytest.mark.gpus(1)
def test_modulation_weights_stay_off_the_gpu(model):
    comfy.model_management.unload_all_models()
    run(model)
    plain = torch.cuda.memory_allocated()
    moved = report(run(modulation(model)))["offload"]["modulation"]["weight_bytes"]
    assert torch.cuda.memory_allocated() <= plain - 0.99 * moved


@pytest.mark.gpus(2)
def test_second_gpu_holds_the_layers_until_the_node_is_bypassed(model):
    plain = run(model)
    offloaded = text_stream(modulation(lora(model, 0), "gpu:1"), "gpu:1")
    assert error(plain, run(offloaded)) < 1e-4
    loaded = torch.cuda.memory_allocated(SECOND)
    figures = report(run(offloaded))["offload"]
    run(model)
    assert loaded - torch.cuda.memory_allocated(SECOND) >= sum(
        figures[part]["weight_bytes"] for part in ("modulation", "text_stream")
    )


@pytest.mark.gpus(2)
@pytest.mark.parametrize("apply", [tea, forecast, modulation])
def test_a_model_on_the_second_gpu_puts_nothing_on_the_first(model, apply):
    model.load_device = SECOND
    torch.cuda.reset_peak_memory_stats(MAIN)
    before = torch.cuda.memory_allocated(MAIN)
    assert run(apply(model)).isfinite().all()
    assert torch.cuda.max_memory_allocated(MAIN) <= before

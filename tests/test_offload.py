"""Both offload nodes give the plain picture, wherever the layers live and whatever patches them."""

import gc
import json
import weakref

import comfy.model_management
import comfy.sd
import pytest
import torch
from safetensors.torch import load_file

from graph_parts import cfg_guider, controlled, guided, hooked, identity_patch, sigmas
from packed_weights import load_packed
from support import (
    NEGATIVE,
    OTHER,
    POSITIVE,
    SMALL,
    counting,
    error,
    forecast,
    load_random,
    load_small,
    lora,
    lora_weights,
    modulation,
    node,
    noise,
    report,
    run,
    run_random,
    skipping,
    tea,
    text_stream,
    with_values,
)
from tools import random_models
from tools.benchmarks.offload import MODULATION, TEXT, bytes_loaded
from tools.stand_in_gpu import main_device_as_second

ROUNDING = 1e-5
ARRANGEMENTS = {
    "modulation streamed": modulation,
    "modulation resident": modulation,
    "text": text_stream,
    "both": lambda model: text_stream(modulation(model)),
    "both resident": lambda model: modulation(text_stream(model)),
}


@pytest.fixture(params=ARRANGEMENTS)
def offload(request):
    if "resident" in request.param:
        with main_device_as_second():
            yield ARRANGEMENTS[request.param]
    else:
        yield ARRANGEMENTS[request.param]


def short(model, *prompts, **options):
    return run(model, *prompts, **{"steps": 4, **options})


def table_figures(latent):
    figures = report(latent)["offload"]["modulation"]
    return figures["tables_computed"], figures["on_demand"]


def residences(offloaded):
    return list(offloaded.model_options["flux_steep"]["offload"].places.residences.values())


@pytest.mark.parametrize("family", ["schnell", "fill", "sd35", "qwen"])
def test_equals_plain(offload, family):
    model = load_random(family)
    result = run_random(offload(model), family, steps=4, cfg=2)
    assert report(result)["offload"].get("modulation", {"on_demand": 0})["on_demand"] == 0
    assert error(run_random(model, family, steps=4, cfg=2), result) < ROUNDING


def test_run_again_unload_and_bypass(model, offload):
    plain, offloaded = short(load_small()), offload(model)
    results = [short(offloaded), short(offloaded)]
    comfy.model_management.unload_all_models()
    assert not any(each.patcher.loaded_size() for each in residences(offloaded))
    results.append(short(offloaded))
    assert all(each.patcher.loaded_size() for each in residences(offloaded))
    assert all(error(plain, result) < ROUNDING for result in results)
    assert torch.equal(short(model), plain)
    assert not any(each.patcher.loaded_size() for each in residences(offloaded))


def test_deleting_the_node_frees_its_layers(model):
    offloaded = text_stream(model)
    short(offloaded)
    holder = weakref.ref(residences(offloaded)[0].patcher.model)
    del offloaded
    gc.collect()
    assert holder() is None
    assert torch.equal(short(model), short(load_small()))


def test_loras_before_and_after_and_on_other_branches(model, offload):
    first, second, plain = (short(build(load_small())) for build in (lora, lambda m: lora(m, 0.5, 9), lambda m: m))
    assert error(plain, first) > 100 * ROUNDING
    short(lora(model))  # leaves that LoRA merged into the shared model
    offloaded = offload(model)
    for branch, expected in [(offloaded, plain), (lora(offloaded), first), (lora(offloaded, 0.5, 9), second)] * 2:
        assert error(expected, short(branch)) < ROUNDING
    assert error(first, short(offload(lora(model)))) < ROUNDING
    assert torch.equal(short(lora(model)), first)


def test_hook_loras(model, offload):
    positive = hooked(model, keyframes=[(0, 1.0), (0.3, 0.3)])
    expected = short(lora(load_small()), positive, cfg=2)
    offloaded = offload(lora(model))
    assert error(expected, short(offloaded, positive, cfg=2)) < ROUNDING
    assert error(short(lora(load_small())), short(offloaded)) < ROUNDING


def load_fp8():
    return load_small(torch.float8_e4m3fn)


@torch.inference_mode()
def load_scaled_fp8():
    weights = load_small().model.diffusion_model.state_dict()
    marker = torch.tensor(list(json.dumps({"format": "float8_e4m3fn", "full_precision_matrix_mult": True}).encode()))
    for key in [key for key, weight in weights.items() if "blocks" in key and weight.ndim == 2]:
        scale = weights[key].abs().max() / 400
        weights[key], weights[f"{key}_scale"] = (weights[key] / scale).to(torch.float8_e4m3fn), scale
        weights[key.replace(".weight", ".comfy_quant")] = marker.to(torch.uint8)
    return random_models.load(weights, dtype=torch.float32)


@pytest.mark.parametrize("load", [load_fp8, load_scaled_fp8, load_packed])
def test_quantised_weights_with_a_lora(offload, load):
    model = load()
    model.set_model_compute_dtype(torch.float32)
    expected = short(lora(model))
    plain, offloaded = short(model), offload(model)
    assert error(expected, plain) > 100 * ROUNDING
    assert error(expected, short(lora(offloaded))) < ROUNDING
    assert error(plain, short(offloaded)) < ROUNDING


@pytest.mark.parametrize("cache", [tea, forecast])
def test_with_either_cache(model, offload, cache):
    expected = skipping(run(cache(lora(model)), steps=14))
    assert error(expected, run(cache(offload(lora(model))), steps=14)) < 1e-4
    assert error(expected, run(offload(cache(lora(model))), steps=14)) < 1e-4


def with_attention_patches(model):
    model = model.clone()
    model.set_model_attn1_patch(lambda q, k, v, **_: {"q": q * 0.9, "v": v.flip(-1)})
    model.set_model_attn1_output_patch(lambda attention, _: attention * 0.9)
    return model


def with_patch_that_edits_text_and_vector(model):
    def patch(arguments, extra):
        result = extra["original_block"]({**arguments, "vec": arguments["vec"] * 1.1})
        return {**result, "txt": result["txt"] + result["img"].mean()}

    model = model.clone()
    model.set_model_patch_replace(patch, "dit", "double_block", 1)
    return model


def with_patch_that_calls_layers_itself(model):
    def patch(arguments, extra):
        block = model.model.diffusion_model.double_blocks[0]
        gate = block.txt_mod(arguments["vec"])[1].gate
        return extra["original_block"]({**arguments, "txt": arguments["txt"] + gate * block.txt_mlp(arguments["txt"])})

    patched = model.clone()
    patched.set_model_patch_replace(patch, "dit", "double_block", 0)
    return patched


@pytest.mark.parametrize(
    "patch",
    [
        identity_patch,
        with_attention_patches,
        with_patch_that_edits_text_and_vector,
        with_patch_that_calls_layers_itself,
    ],
)
def test_with_other_packs_patches_a_mask_and_a_controlnet(model, offload, patch):
    positive = with_values(controlled(), attention_mask=-noise(1, 68, 68).abs(), attention_mask_img_shape=(8, 8))
    assert error(short(patch(model), positive), short(patch(offload(model)), positive)) < ROUNDING


def test_a_new_seed_reuses_the_table_and_nothing_else_does(model):
    offloaded = modulation(model)
    assert table_figures(short(offloaded)) == (1, 0)
    assert table_figures(short(offloaded, seed=1)) == (0, 0)
    changes = [
        (lambda each: each, {"positive": OTHER}),
        (lambda each: each, {"positive": with_values(OTHER, guidance=3.51)}),
        (lambda each: each, {"steps": 5}),
        (lora, {"steps": 5}),
        (lambda each: each, {"positive": SMALL.prompt(slice(0, 3)), "cfg": 2}),
    ]
    for patch, options in changes:
        result = short(patch(offloaded), **options)
        assert table_figures(result) == (1, 0)
        assert error(short(patch(load_small()), **options), result) < ROUNDING


def test_sigmas_off_the_schedule_are_computed_on_demand(model):
    result = short(modulation(model), sampler="dpm_2")
    assert table_figures(result) == (1, 3)
    assert error(short(model, sampler="dpm_2"), result) < ROUNDING


def test_a_long_run_is_tabled_in_bounded_parts(model, monkeypatch):
    row_bytes = 4 * 128 * (2 * 12 + 4 * 3 + 2)
    monkeypatch.setattr("flux_steep.steep.offload.modulation.MAX_BYTES", 5 * row_bytes)
    result = run(modulation(model), steps=12)
    assert table_figures(result) == (3, 0)
    assert error(run(model, steps=12), result) < ROUNDING


def test_bf16_finds_its_rows():
    model = load_small(torch.bfloat16)
    result = short(modulation(model), cfg=2)
    assert table_figures(result) == (1, 0)
    assert error(short(model, cfg=2), result) < 0.03


@pytest.mark.parametrize("with_modulation", [False, True])
def test_each_block_copies_only_query_key_value_and_the_attention_output(model, with_modulation):
    offloaded = text_stream(modulation(model) if with_modulation else model)
    text, blocks = 4 * 128 * 4, 2
    per_call = 2 * text + blocks * (4 * text + (0 if with_modulation else 6 * 128 * 4))  # and in and out once
    assert report(short(offloaded))["offload"]["bytes_moved"] == 4 * per_call


def test_the_host_loads_less_of_a_full_size_flux():
    plain = bytes_loaded()
    shares = [1 - bytes_loaded(*nodes) / plain for nodes in ([MODULATION], [TEXT], [MODULATION, TEXT])]
    assert plain == pytest.approx(23.8e9, rel=0.001)
    assert shares == pytest.approx([0.273, 0.181, 0.454], abs=0.001)


def test_running_again_does_not_reload_the_main_model(model, offload):
    offloaded, loads = offload(model), []
    offloaded.add_callback("on_load_after", lambda *_: loads.append(1))
    for seed in range(3):
        short(offloaded, seed=seed)
    assert len(loads) == 1


def test_the_memory_manager_counts_only_what_stays(model):
    offloaded = modulation(model)
    moved = report(short(offloaded))["offload"]["modulation"]["weight_bytes"]
    assert moved > 0
    assert offloaded.loaded_size() == offloaded.model_size() == model.model_size() - moved


@pytest.mark.parametrize("node_id", [MODULATION, TEXT])
def test_an_absent_gpu_acts_as_auto_with_a_notice(model, node_id):
    named, auto = (short(node(node_id, model=model, device=device)) for device in ("gpu:17", "auto"))
    assert "gpu:17 is absent, so it acts as auto" in report(named)["warnings"][0]
    assert report(named)["notes"] == report(auto)["notes"]
    assert error(short(model), named) < ROUNDING


@pytest.mark.parametrize("apply", [modulation, text_stream])
def test_a_model_with_nothing_to_move_passes_through(apply):
    model = load_random("flux2")
    result = run_random(apply(model), "flux2", steps=2)
    assert "moved nothing" in report(result)["notes"][0]
    assert torch.equal(result, run_random(model, "flux2", steps=2))


def test_a_model_that_the_host_loads_afresh_after_the_node(model, offload):
    """Torch compile, hook LoRAs and device selection can all do this."""
    reloaded = offload(lora(model)).clone(model_override=load_small().get_clone_model_override())
    assert error(short(lora(model)), short(reloaded)) < ROUNDING


def test_as_the_second_model_of_a_guider(model, offload):
    def sampled(second):
        inputs = {"model": model, "model_negative": second, "positive": POSITIVE, "negative": NEGATIVE, "cfg": 2.0}
        return guided(node("DualModelGuider", **inputs), sigmas(model, 4))

    assert error(sampled(lora(load_small())), sampled(offload(lora(load_small())))) < ROUNDING


def test_a_saved_model_holds_the_lora_in_every_layer(model, offload, tmp_path):
    @torch.inference_mode()
    def saved(model, name):
        comfy.sd.save_checkpoint(str(tmp_path / name), model)
        return load_file(tmp_path / name)

    expected, offloaded = saved(lora(load_small()), "plain"), lora(offload(model))
    for name in ("before a run", "after a run"):
        torch.testing.assert_close(saved(offloaded, name), expected)
        assert error(short(lora(load_small())), short(offloaded)) < ROUNDING


def test_merging_sees_the_original_weights_after_a_run(model, offload):
    before = {key: patches[0][0].clone() for key, patches in model.get_key_patches("diffusion_model.").items()}
    short(offload(lora(model)))
    after = model.get_key_patches("diffusion_model.")
    assert after.keys() == before.keys()
    assert all(torch.equal(after[key][0][0].cpu(), before[key]) for key in before)


@pytest.mark.parametrize("apply", [modulation, text_stream])
def test_layers_that_another_node_is_tied_to_stay(model, apply):
    def tied(model):
        model = model.clone()
        model.add_object_patch("diffusion_model.double_blocks.0.txt_mod.lin.forward", lambda x: x.repeat(1, 1, 6))
        model.add_object_patch("diffusion_model.double_blocks.0.txt_mlp.forward", torch.tanh)
        return model

    result = short(tied(apply(model)))
    assert "moved nothing" in report(result)["warnings"][0]
    assert torch.equal(result, short(tied(load_small())))


def test_bypass_loras_keep_their_effect(model, offload):
    def bypassed(model):
        return comfy.sd.load_bypass_lora_for_models(model, None, lora_weights(model), 1.0, 0)[0]

    expected, offloaded = short(bypassed(load_small())), offload(model)
    short(offloaded)
    assert torch.equal(expected, short(bypassed(model)))
    assert error(expected, short(bypassed(offloaded))) < ROUNDING
    assert error(expected, short(offload(bypassed(model)))) < ROUNDING


def test_cfg_split_is_refused_before_sampling(model):
    offloaded = modulation(model)
    offloaded.set_additional_models("multigpu", [load_small()])
    with counting(model) as calls, pytest.raises(ValueError, match="CFG Split"):
        guided(cfg_guider(offloaded), sigmas(model))
    assert not calls


def test_a_failed_run_leaves_the_model_usable(model, offload):
    def fail(*_):
        raise torch.OutOfMemoryError

    offloaded, plain = offload(model), short(model)
    attention = model.model.diffusion_model.double_blocks[1].img_attn.proj
    with attention.register_forward_pre_hook(fail), pytest.raises(torch.OutOfMemoryError):
        short(offloaded)
    assert error(plain, short(offloaded)) < ROUNDING
    assert torch.equal(short(model), plain)

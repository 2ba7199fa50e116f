import comfy.samplers
import pytest
import torch

from graph_parts import cfg_guider, controlled, guided, hooked, sigmas
from support import (
    NEGATIVE,
    OTHER,
    POSITIVE,
    SMALL,
    error,
    fidelity,
    forecast,
    load_small,
    node,
    noise,
    pattern,
    report,
    run,
    skipping,
    with_values,
)

FOUR = SMALL.prompt(slice(32, 36))


@pytest.mark.parametrize("full_steps", [20, 21, 1000])
def test_enough_full_steps_is_bit_identical(model, full_steps):
    result = run(forecast(model, full_steps=full_steps))
    assert torch.equal(result, run(model))
    assert "full_steps" in report(result)["why_no_skips"]


def test_max_skips_outranks_full_steps(model):
    assert pattern(run(forecast(model, full_steps=2, max_skips=2), steps=10)) == "CSSCSSCSSC"


@pytest.mark.parametrize(
    ("options", "gain"),
    [
        ({}, 8),
        ({"cfg": 4}, 4),
        ({"sampler": "dpmpp_2m"}, 4),
        ({"sampler": "heun"}, 1),
        ({"sampler": "euler_ancestral"}, 5),
        ({"sampler": "euler_cfg_pp"}, 3),
        ({"denoise": 0.6, "latent": noise(4, 16, 16, 16)}, 8),
        ({"noise_mask": (noise(1, 1, 16, 16) > -1).float(), "latent": noise(4, 16, 16, 16)}, 4),
    ],
    ids=lambda value: (
        " ".join(map(str, value.values() if "sampler" in value else value)) if isinstance(value, dict) else ""
    ),
)
def test_beats_plain_sampling_with_as_few_steps(model, options, gain):
    reference, result = run(model, FOUR, steps=28, **options), run(forecast(model), FOUR, steps=28, **options)
    assert report(result)["computed_steps"] == 10
    assert fidelity(reference, result) > fidelity(reference, run(model, FOUR, steps=10, **options)) + gain


@pytest.mark.parametrize("sampler", ["dpm_fast", "dpmpp_2m_cfg_pp", "euler_cfg_pp", "dpmpp_2m_sde"])
def test_runs_in_full_where_nothing_helps(model, sampler):
    result = run(forecast(model), sampler=sampler, steps=12, cfg=2)
    assert torch.equal(result, run(model, sampler=sampler, steps=12, cfg=2))
    assert sampler in report(result)["why_no_skips"]


def test_unknown_sampler_that_adds_noise_still_gets_a_clean_picture(model):
    def wrapped(*args, **kwargs):
        return comfy.samplers.sampler_object("euler_ancestral").sampler_function(*args, **kwargs)

    reference, result = (
        guided(cfg_guider(each, 1), sigmas(model), comfy.samplers.KSAMPLER(wrapped))
        for each in (model, forecast(model))
    )
    assert "repeat the last pass" in report(result)["notes"][0]
    assert fidelity(reference, result) > 24


def test_a_picture_comes_out_the_same_in_a_batch_as_alone(model):
    together = skipping(run(forecast(model), FOUR))
    assert error(run(forecast(model), SMALL.prompt(32)), together[:1]) < 1e-4


@pytest.mark.parametrize("mask", [None, torch.linspace(0, 1, 16).expand(1, 1, 16, 16)], ids=["whole", "masked"])
def test_previews_do_not_show_the_correction(model, mask):
    def previews(model):
        seen = []
        return seen, run(model, steps=28, noise_mask=mask, callback=lambda _, x0, *__: seen.append(x0.clone()))

    (plain, _), (cached, result) = previews(model), previews(forecast(model, full_steps=8))
    passes = [step for step, letter in enumerate(pattern(result)) if letter == "C"]
    assert max(error(plain[step], cached[step]) for step in passes) < 0.1  # 0.4 with the correction in it


SCHEDULED = node("ConditioningSetTimestepRange", conditioning=POSITIVE, start=0, end=0.45) + node(
    "ConditioningSetTimestepRange", conditioning=OTHER, start=0.45, end=1
)


@pytest.mark.parametrize(
    "build",
    [
        lambda model: (model, SCHEDULED, 1),
        lambda model: (model, controlled(end=0.45), 1),
        lambda model: (model, hooked(model, keyframes=[(0, 1.0), (0.45, 0.0)]), 1),
        lambda model: (node("CFGOverride", model=model, cfg=1, start_percent=0.45, end_percent=1), POSITIVE, 4),
    ],
    ids=["prompt", "ControlNet", "hook", "cfg"],
)
def test_starts_afresh_when_the_conditioning_changes(model, build):
    model, positive, cfg = build(model)
    result = run(forecast(model, full_steps=8), positive, cfg=cfg, steps=28)
    assert [step["step"] for step in report(result)["timeline"] if "changed" in step["reason"]] == [13]
    assert fidelity(run(model, positive, cfg=cfg, steps=28), result) > 33


def test_a_hook_ramp_never_skips_and_says_so(model):
    ramp = hooked(model, keyframes=[(step / 40, 1 - step / 40) for step in range(40)])
    result = run(forecast(model), ramp, steps=14)
    assert "hook's strength" in report(result)["why_no_skips"]
    assert torch.equal(result, run(model, ramp, steps=14))


def test_answers_zero_where_the_host_does(model):
    negatives = []

    def watch(arguments):
        negatives.append(arguments["conds_out"][1].clone())
        return arguments["conds_out"]

    model.set_model_sampler_pre_cfg_function(watch)
    skipping(run(forecast(model)))
    assert not any(negative.any() for negative in negatives)
    left_half = with_values(NEGATIVE, mask=(torch.arange(16) < 8).float().expand(1, 16, 16), mask_strength=1.0)
    skipping(run(forecast(model), negative=left_half, cfg=2))
    assert all(each[..., :8].any() and not each[..., 8:].any() for each in negatives[20:])


def test_holds_under_ten_latents_even_with_cfg(model):
    result = run(forecast(model), cfg=3)
    assert 0 < report(result)["cache_bytes"] / result.nbytes * (16 * 128 * 128 * 4) < 10e6


def test_bf16_keeps_the_gain():
    model = load_small(torch.bfloat16)
    reference = run(model, steps=28)
    assert fidelity(reference, run(forecast(model), steps=28)) > fidelity(reference, run(model, steps=10)) + 5

"""Neither cache leaks between runs, branches, pictures or prompts, or into the host."""

import gc
import json

import comfy.model_management
import comfy.samplers
import pytest
import torch

from support import (
    NEGATIVE,
    SMALL,
    counting,
    each_cache,
    error,
    fidelity,
    forecast,
    load_small,
    node,
    report,
    run,
    skipping,
    tea,
)


def switched_off(cache, model):
    return tea(model, threshold=0) if cache is tea else forecast(model, full_steps=100)


@each_cache
@pytest.mark.parametrize("scale", [1, 2])
def test_second_sampler_equals_fresh(model, cache, scale):
    def second_stage(cached):
        return skipping(run(cached, latent=start, steps=12, denoise=0.4))

    cached = cache(model)
    start = torch.nn.functional.interpolate(skipping(run(cached)), scale_factor=scale)
    assert torch.equal(second_stage(cached), second_stage(cache(load_small())))


@each_cache
def test_bypassing_and_switching_off_give_plain_and_it_comes_back(model, cache):
    plain, cached = run(load_small()), skipping(run(cache(model)))
    assert torch.equal(run(model), plain)
    assert torch.equal(run(switched_off(cache, model)), plain)
    assert torch.equal(skipping(run(cache(model))), cached)


def test_branches_of_one_loader_are_independent(model):
    builders = [tea, lambda model: tea(model, threshold=0.6), forecast, lambda model: model]
    alone = [run(build(load_small())) for build in builders]
    branches = [build(model) for build in builders]
    for index in (0, 1, 2, 3, 1, 3, 0, 2):
        assert torch.equal(run(branches[index]), alone[index])


@each_cache
@pytest.mark.parametrize("cfg", [1, 3])
def test_no_picture_gets_anothers_history(model, cache, cfg):
    two, cached = SMALL.prompt(slice(32, 34)), cache(model)
    plain, result = run(model, two, cfg=cfg), skipping(run(cached, two, cfg=cfg))
    assert all(fidelity(plain[[row]], result[[row]]) > 28 for row in (0, 1))
    assert torch.equal(run(cached, cfg=cfg), run(cache(load_small()), cfg=cfg))


@each_cache
def test_positive_and_negative_keep_their_own_histories(model, cache, monkeypatch):
    cached = tea(model, coefficients="0.05") if cache is tea else cache(model)
    together = skipping(run(cached, cfg=3))
    monkeypatch.setattr(type(model), "get_free_memory", lambda *_: 0)
    apart = run(cached, cfg=3)
    assert report(apart)["skipped_calls"] == 2 * report(together)["skipped_calls"]
    assert error(together, apart) < 1e-4


@each_cache
def test_prompts_of_unequal_length(model, cache):
    longer = [[NEGATIVE[0][0].repeat(1, 2, 1)[:, :7], NEGATIVE[0][1]]]
    result = run(cache(model), negative=longer, cfg=3)
    assert max(step["skipped_calls"] for step in report(result)["timeline"]) == 2
    assert fidelity(run(model, negative=longer, cfg=3), result) > 28


@each_cache
@pytest.mark.parametrize(
    "sigmas",
    [[], [1], [1, 0], [0, 0], [1, 0.9, 0.8, 0.8, 0.7, 0.5, 0.2, 0], [0.1, 0.3, 0.5, 0.7, 0.9], [1.5, 0.9, 0.8, 0.5, 0]],
    ids=str,
)
def test_odd_schedules(model, cache, sigmas):
    cached = forecast(model, full_steps=3) if cache is forecast else cache(model)
    plain, result = (run(each, sigmas=torch.tensor(sigmas, dtype=torch.float32)) for each in (model, cached))
    assert torch.equal(result.isfinite(), plain.isfinite())
    json.dumps(report(result), allow_nan=False)


def live_tensor_bytes():
    gc.collect()
    return sum(each.nbytes for each in gc.get_objects() if type(each) is torch.Tensor and each.numel() >= 4096)


@each_cache
@pytest.mark.parametrize("failure", [comfy.model_management.InterruptProcessingException, torch.OutOfMemoryError])
def test_a_failed_run_leaves_nothing(model, cache, failure):
    cached, calls = cache(model), []
    fresh, plain = run(cache(load_small())), run(model)

    def fail(*_):
        calls.append(1)
        if len(calls) == 5:
            raise failure

    before = live_tensor_bytes()
    with model.model.diffusion_model.single_blocks[1].register_forward_pre_hook(fail), pytest.raises(failure):
        run(cached)
    assert live_tensor_bytes() <= before
    assert torch.equal(run(cached), fresh)
    assert torch.equal(run(model), plain)


@each_cache
def test_leaves_nothing_on_the_shared_model(model, cache):
    def marks():
        modules = model.model.modules()
        return [(sorted(vars(m)), len(m._forward_pre_hooks), len(m._forward_hooks)) for m in modules], repr(
            model.model_options
        )

    run(model)
    before = marks()
    skipping(run(cache(model)))
    assert marks() == before


@each_cache
def test_logs_one_line(model, cache, log):
    figures = report(run(cache(model)))
    lines = [line for line in log.messages if "skipped" in line]
    assert len(lines) == 1
    assert f"{figures['computed_steps']} steps computed, {figures['skipped_steps']} skipped" in lines[0]


@each_cache
@pytest.mark.parametrize(
    "sampler", ["euler", "uni_pc", "heun", "heunpp2", "dpm_2_ancestral", "dpmpp_sde", "sa_solver_pece", "dpm_fast"]
)
def test_counts_equal_a_counter_on_the_blocks(model, cache, sampler):
    with counting(model) as plain:
        run(model, sampler=sampler, steps=14, cfg=2)
    with counting(model) as computed:
        figures = report(run(cache(model), sampler=sampler, steps=14, cfg=2))
    assert figures["computed_calls"] == len(computed)
    assert figures["skipped_calls"] == len(plain) - len(computed)


@each_cache
def test_the_same_node_twice_means_the_later_one(model, cache):
    assert torch.equal(run(cache(switched_off(cache, model))), skipping(run(cache(model))))
    assert torch.equal(run(switched_off(cache, cache(model))), run(model))


@pytest.mark.parametrize("cache", [tea, forecast])
@pytest.mark.parametrize("other", ["EasyCache", "LazyCache", "ours"])
@pytest.mark.parametrize("ours_first", [True, False])
def test_a_second_cache_is_refused_by_name_before_sampling(model, cache, other, ours_first):
    def second(model):
        return node(other, model=model) if other != "ours" else (forecast if cache is tea else tea)(model)

    both = second(cache(model)) if ours_first else cache(second(model))
    with counting(model) as calls, pytest.raises(ValueError, match="cannot share a model") as caught:
        run(both)
    assert all(
        name in str(caught.value) for name in (["TeaCache Apply", "Forecast Cache"] if other == "ours" else [other])
    )
    assert not calls

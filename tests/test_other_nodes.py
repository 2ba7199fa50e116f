"""Details of living beside other nodes that the compatibility table does not show."""

import pytest
import torch

from compatibility_cases import cfg_split, load_sdxl, load_wrapped, own_forward
from graph_parts import identity_patch
from support import (
    counting,
    each_cache,
    error,
    forecast,
    load_random,
    load_small,
    lora,
    modulation,
    node,
    pattern,
    profile,
    report,
    run,
    run_random,
    skipping,
    tea,
    text_stream,
)


@pytest.mark.parametrize("ours_first", [True, False])
def test_block_patches_get_the_same_arguments_on_computed_steps(model, ours_first):
    plain, cached = [], []
    run(identity_patch(model, plain))
    late = lambda each: tea(each, start_percent=0.5)  # noqa: E731
    result = skipping(run(identity_patch(late(model), cached) if ours_first else late(identity_patch(model, cached))))
    assert len(cached) == 3 * pattern(result).count("C")
    for expected, seen in zip(plain[:30], cached[:30], strict=True):
        assert expected.keys() == seen.keys()
        assert all(torch.equal(expected[name], seen[name]) for name in expected)


def test_teacache_says_when_another_forward_keeps_it_out(model):
    assert "replaced the model's forward" in report(run(tea(own_forward(model))))["why_no_skips"]


@pytest.mark.parametrize("apply", [tea, forecast, modulation, text_stream, profile])
def test_keywords_that_we_have_never_seen_reach_the_model_and_its_blocks(model, apply, monkeypatch):
    """Here the host gains a keyword for the transformer and one for its blocks."""
    transformer, seen = model.model.diffusion_model, []
    block_class, forward = type(transformer.double_blocks[0]), type(transformer)._forward
    block_forward, extra_conds = block_class.forward, type(model.model).extra_conds
    constant = pytest.importorskip("comfy.conds").CONDConstant(7)
    monkeypatch.setattr(type(model.model), "extra_conds", lambda *a, **k: {**extra_conds(*a, **k), "novel": constant})
    monkeypatch.setattr(type(transformer), "_forward", lambda *a, novel, **k: seen.append(novel) or forward(*a, **k))
    monkeypatch.setattr(block_class, "forward", lambda *a, novel, **k: seen.append(novel) or block_forward(*a, **k))
    for block in transformer.double_blocks:
        block.register_forward_pre_hook(lambda _, args, kwargs: (args, {**kwargs, "novel": 8}), with_kwargs=True)
    assert error(run(model, steps=2), run(apply(model), steps=2)) < 1e-5
    assert seen == [7, 8, 8] * 4


@each_cache
def test_does_not_wake_nags_own_teacache(model, cache):
    keys = set()

    def watch(executor, *args, **kwargs):
        keys.update(args[-1])
        return executor(*args, **kwargs)

    model.add_wrapper_with_key("diffusion_model", "watch", watch)
    skipping(run(cache(model)))
    assert "uuids" in keys
    assert not keys & {"enable_teacache", "rel_l1_thresh", "coefficients", "cache_device"}


@pytest.mark.parametrize(("key", "name"), [("rel_l1_thresh", "ComfyUI-TeaCache"), ("spectrum_runtime", "Spectrum")])
def test_other_packs_caches_are_refused_by_name(model, key, name):
    model.model_options["transformer_options"][key] = 0.4
    with pytest.raises(ValueError, match=name):
        run(forecast(model))


@pytest.mark.parametrize(
    ("cache", "load", "words"),
    [
        (tea, load_sdxl, "SDXL.*FLUX.1"),
        (tea, load_wrapped, "HiddenTransformer.*FLUX.1"),
        (forecast, load_sdxl, "flow model.*SDXL"),
    ],
)
def test_a_refusal_names_the_model_and_what_is_supported(cache, load, words):
    with pytest.raises(ValueError, match=words):
        run(cache(load()))


@pytest.mark.parametrize("family", ["chroma", "sd35"])
def test_auto_without_a_published_polynomial_says_what_to_do(family):
    with pytest.raises(ValueError, match="Calibrate Cache, or use Forecast Cache"):
        run_random(tea(load_random(family), coefficients="auto"), family)


@pytest.mark.parametrize(("family", "name"), [("flux2", "flux2"), ("qwen", "qwen-image")])
def test_auto_takes_a_familys_published_polynomial(family, name):
    assert name in report(run_random(tea(load_random(family), coefficients="auto"), family, steps=3))["notes"][0]


def test_cfg_split_keeps_a_history_on_each_copy(model):
    split = cfg_split(tea(model, coefficients="0.05"))
    with counting(split) as here, counting(split.get_additional_models_with_key("multigpu")[0]) as there:
        result = skipping(run(split, cfg=3))
    assert len(here) == len(there) == report(result)["computed_calls"] / 2
    assert error(run(tea(load_small(), coefficients="0.05"), cfg=3), result) < 1e-4


@pytest.fixture
def compiled():
    """The host's compile node with a backend that only traces; `graphs` grows with each compilation."""

    def backend(graph, inputs, **_):
        apply.graphs.append(1)
        return graph

    def apply(model):
        return node("TorchCompileModel", model=model, backend=backend)

    apply.graphs = []
    torch._dynamo.reset()
    yield apply
    torch._dynamo.reset()


@pytest.mark.parametrize(
    "ours", [tea, forecast, lambda model: text_stream(modulation(model))], ids=["tea", "forecast", "offload"]
)
def test_torch_compile_with_a_lora_in_each_order_and_no_recompiling(model, compiled, ours):
    """Plain goes first: the compiled code that it leaves must not shut our patches out."""
    assert error(run(load_small(), steps=2), run(compiled(model), steps=2)) < 1e-4
    orders = [
        lambda strength: ours(compiled(lora(model, strength))),
        lambda strength: compiled(lora(ours(model), strength)),
        lambda strength: lora(ours(compiled(model)), strength),
    ]
    for order, strength in zip(orders, (1.0, -1.0, 0.5), strict=True):
        expected, compilations = run(ours(lora(load_small(), strength))), []
        result = run(order(strength), callback=lambda *_, seen=compilations: seen.append(len(compiled.graphs)))
        assert pattern(result) == pattern(expected)
        assert error(expected, result) < 1e-3
        assert compilations[-1] == compilations[5] > 0

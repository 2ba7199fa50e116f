import numpy
import pytest
import torch
from torch.overrides import TorchFunctionMode

from flux_steep.steep.teacache.coefficients import preset
from flux_steep.steep.teacache.gate import Gate, Reason, Settings
from graph_parts import controlled
from support import (
    POSITIVE,
    error,
    fidelity,
    load_random,
    load_small,
    noise,
    pattern,
    report,
    run,
    run_random,
    skipping,
    tea,
    with_values,
)

# IonDen/mlx-teacache: FLUX.1 Krea, 28 steps at 512x512; the input's relative change at steps 1 to 27.
KREA_TRACE = """0.5429 0.1611 0.0982 0.0806 0.0880 0.0759 0.0714 0.0865 0.0719 0.0884 0.0841 0.0927 0.0999 0.0929
0.0973 0.1175 0.1043 0.1119 0.1111 0.1158 0.1254 0.1233 0.1596 0.1446 0.1455 0.1782 0.2264"""
WITH_REFERENCE = with_values(POSITIVE, reference_latents=[noise(1, 16, 8, 8)])


def decisions(name, changes, **settings):
    gate, letters = Gate(Settings(**settings), preset(name)), ""
    for step, change in enumerate([None, *changes]):
        skips = gate.judge(change, step, len(changes) + 1) is Reason.SKIP
        letters += "S" if skips else "C"
        if not skips:
            gate.computed(step)
    return letters


def test_real_krea_trace_gives_its_published_pattern():
    changes = list(map(float, KREA_TRACE.split()))
    assert decisions("krea", changes, threshold=0.30) == "CCCSCSCSCSCSCSCSCSCSCSCCCCCC"


def test_negative_polynomial_forces_a_pass():
    assert preset("kontext")(0.5) < 0
    assert decisions("kontext", [0.02, 0.5, 0.3, 0.02, 0.02, 0.02], threshold=0.22) == "CSCCSSC"


@pytest.mark.parametrize("positive", [POSITIVE, controlled()], ids=["plain", "ControlNet"])
def test_matches_an_independent_statement_of_the_rule(model, positive):
    """The statement runs every block, and throws the result away where the rule says to skip."""
    coefficients, threshold, steps = [30.0, -2.0, 1.0, 0.01], 0.2, 20
    other = load_small()
    transformer, state = other.model.diffusion_model, {"letters": "", "sum": 0}

    def decide(_, inputs):
        now, before, step = inputs[0].clone(), state.get("modulated"), len(state["letters"])
        if step:
            state["sum"] += numpy.polyval(coefficients, float((now - before).abs().mean() / before.abs().mean()))
        skip = 0 < step < steps - 1 and state["sum"] < threshold
        state.update(modulated=now, sum=state["sum"] * skip, letters=state["letters"] + "CS"[bool(skip)])

    def reuse(_, inputs):
        if state["letters"][-1] == "C":
            state["residual"] = inputs[0] - state["tokens"]
        return state["tokens"] + state["residual"], *inputs[1:]

    transformer.img_in.register_forward_hook(lambda _, __, tokens: state.update(tokens=tokens.clone()))
    transformer.double_blocks[0].img_attn.qkv.register_forward_pre_hook(decide)
    transformer.final_layer.register_forward_pre_hook(reuse)
    expected = run(other, positive, steps=steps)
    result = skipping(run(tea(model, coefficients=str(coefficients), threshold=threshold), positive, steps=steps))
    assert pattern(result) == state["letters"]
    assert error(expected, result) < 1e-5


def test_window_includes_both_ends(model):
    result = run(tea(model, threshold=10, start_percent=0.1 + 0.2, end_percent=0.6), steps=10)
    assert pattern(result) == "CCCSSSSCCC"


def test_max_skips(model):
    assert pattern(run(tea(model, threshold=10, max_skips=2), steps=9)) == "CSSCSSCSC"


def test_cache_on_cpu_gives_the_same_picture(model):
    assert torch.equal(run(tea(model, cache_device="cpu")), skipping(run(tea(model))))


@pytest.mark.parametrize(("positive", "name"), [(POSITIVE, "dev"), (WITH_REFERENCE, "kontext")])
def test_auto_goes_by_the_run_and_says_so(model, log, positive, name):
    result = skipping(run(tea(model, coefficients="auto", threshold=0.5), positive))
    assert f"Coefficients: {name}, chosen by auto" in log.text
    assert torch.equal(result, run(tea(model, coefficients=name, threshold=0.5), positive))
    assert not report(result)["warnings"]


@pytest.mark.parametrize(("positive", "name"), [(POSITIVE, "kontext"), (WITH_REFERENCE, "dev"), (POSITIVE, "flux2")])
def test_preset_that_the_run_contradicts_draws_a_warning(model, positive, name):
    assert name in report(run(tea(model, coefficients=name), positive, steps=4))["warnings"][0]


@pytest.mark.parametrize("family", ["schnell", "fill"])
def test_auto_takes_devs_set_for_other_variants(family):
    result = skipping(run_random(tea(load_random(family), coefficients="auto", threshold=0.6), family))
    assert "Coefficients: dev" in report(result)["notes"][0]


@pytest.mark.parametrize("sampler", ["euler_ancestral", "dpmpp_2m_sde"])
def test_noisy_samplers_cost_more_and_draw_a_warning(model, sampler):
    def measure(sampler):
        result = skipping(run(tea(model, coefficients="0.1", threshold=0.15), sampler=sampler))
        return fidelity(run(model, sampler=sampler), result), report(result)["warnings"]

    (noisy, warnings), (quiet, no_warnings) = measure(sampler), measure("euler")
    assert noisy < quiet
    assert "adds noise" in warnings[0]
    assert not no_warnings


@pytest.mark.parametrize(
    ("inputs", "steps", "words"),
    [
        ({"threshold": 0}, 20, "threshold is 0"),
        ({}, 2, "first and last step"),
        ({}, 4, "raise the threshold"),
        ({"start_percent": 0.6, "end_percent": 0.4}, 20, "start_percent and end_percent"),
        ({"coefficients": "dev", "threshold": 0.17}, 20, "not under the threshold 0.17"),
        ({"coefficients": "-1, 0"}, 20, "negative"),
    ],
)
def test_says_why_nothing_was_skipped(model, log, inputs, steps, words):
    result = run(tea(model, **inputs), steps=steps)
    assert words in report(result)["why_no_skips"]
    assert words in log.text
    assert torch.equal(result, run(model, steps=steps))


def test_reads_from_the_device_once_per_model_call(model):
    class Reads(TorchFunctionMode):
        count = 0

        def __torch_function__(self, function, types, args=(), kwargs=None):
            self.count += function.__name__ in ("item", "tolist", "__bool__", "__float__", "cpu", "numpy")
            return function(*args, **(kwargs or {}))

    def reads(model):
        counts = []
        with Reads() as mode:
            run(model, cfg=3, callback=lambda *_: counts.append(mode.count))
        return counts[-1] - counts[0]

    assert reads(tea(model)) - reads(model) == 19


def test_holds_two_token_tensors_per_history(model):
    token_tensor = 64 * 128 * 4
    assert report(run(tea(model), cfg=3))["cache_bytes"] == 2 * 2 * token_tensor

import itertools
import random
import shutil
from pathlib import Path

import comfy.model_management
import numpy
import pytest
import safetensors.numpy
import torch

from flux_steep.steep.calibration import plan_search, store
from flux_steep.steep.calibration.polynomial_fit import fit_polynomial
from flux_steep.steep.forecast.prior import Prior
from support import (
    NEGATIVE,
    SMALL,
    counting,
    fidelity,
    forecast,
    load_random,
    node,
    pattern,
    report,
    run,
    run_random,
    skipping,
    tea,
)
from tools import host, random_models

VERSION_1 = Path(__file__).parent / "data" / "calibration-v1.safetensors"
UNSEEN = SMALL.prompt(slice(32, 40))


def calibrate(model, **inputs):
    defaults = {
        "positive": tuple(SMALL.prompt(index) for index in range(7)),
        "negative": NEGATIVE,
        "latent_image": {"samples": torch.zeros(1, 16, 16, 16)},
    }
    return host.call_node("SteepCalibrate", model=model, **{**defaults, **inputs})


@pytest.fixture
def stored(models_folder):
    models_folder.mkdir(parents=True)
    shutil.copy(VERSION_1, models_folder / "v1.safetensors")
    return node("SteepLoadCalibration", name="v1")


def test_calibrating_beats_the_default_on_unseen_prompts_for_under_twice_the_passes(model, models_folder):
    with counting(model) as calls:
        output = calibrate(forecast(model))
    assert 6 * 28 < len(calls) < 2 * 6 * 28
    assert [check["full_steps"] for check in output.ui["steep_calibration"][0]["checks"]] == [6, 8, 10]
    assert [file.name for file in models_folder.iterdir()] == ["my-model.safetensors"]
    loaded = host.call_node("SteepLoadCalibration", name="my-model")
    assert loaded[1] == output[1] != "auto"
    skipping(run(tea(model, coefficients=loaded[1]), steps=28))
    plain, default, fresh, from_file = (
        run(each, UNSEEN, steps=28, seed=99)
        for each in (
            model,
            forecast(model),
            forecast(model, calibration=output[0]),
            forecast(model, calibration=loaded[0]),
        )
    )
    assert torch.equal(fresh, from_file)
    assert fidelity(plain, fresh) > fidelity(plain, default) + 1


def test_a_fit_that_loses_is_not_used(model, models_folder, monkeypatch):
    monkeypatch.setattr("flux_steep.steep.calibration.fit.search_plans", lambda s, c, e: numpy.tri(11, 12, 1, bool))
    output = calibrate(model, runs=2, steps=12)
    assert "loses" in output.ui["steep_calibration"][0]["summary"]
    assert torch.equal(
        run(forecast(model, calibration=node("SteepLoadCalibration", name="my-model"))), run(forecast(model))
    )


def test_a_noisy_sampler_gets_coefficients_only(model, models_folder):
    shown = calibrate(model, runs=2, steps=8, sampler_name="euler_ancestral").ui["steep_calibration"][0]
    assert "euler_ancestral" in shown["summary"]
    assert (shown["used"], len(shown["coefficients"])) == (False, 5)


def test_a_model_without_known_blocks_gets_a_plan_only(models_folder):
    prompt, latent = random_models.prompt("wan"), {"samples": torch.zeros(1, 16, 2, 8, 8)}
    output = calibrate(load_random("wan"), positive=prompt, negative=prompt, latent_image=latent, runs=2, steps=8)
    assert output[1] == "auto"
    assert output.ui["steep_calibration"][0]["checks"]


def test_cancelling_writes_nothing(model, models_folder):
    calls = itertools.count()
    cancel = lambda *_: comfy.model_management.interrupt_current_processing(next(calls) == 30) or None  # noqa: E731
    hook = model.model.diffusion_model.final_layer.register_forward_hook(cancel)
    with hook, pytest.raises(comfy.model_management.InterruptProcessingException):
        calibrate(model)
    assert not models_folder.exists()


def test_a_version_1_file_keeps_its_meaning(model, stored):
    assert stored.calibration.coefficients == (0.0, 298.895734, -17.4651466, 0.341564294, 0.0295983745)
    assert pattern(run(forecast(model, calibration=stored), steps=28)) == "CSSCSCSSCSSCSSCSSSCSSSCSSCSC"


@pytest.mark.parametrize(
    "options",
    [{"steps": 20}, {"steps": 50}, {"steps": 20, "denoise": 0.6}, {"latent": torch.zeros(8, 16, 24, 24)}],
    ids=str,
)
def test_serves_other_step_counts_and_sizes(model, stored, options):
    plain, default, calibrated = (
        run(each, UNSEEN, **options) for each in (model, forecast(model), forecast(model, calibration=stored))
    )
    assert report(calibrated)["computed_steps"] == 10
    assert not torch.equal(default, calibrated)
    assert fidelity(plain, calibrated) > fidelity(plain, default) - 2


@pytest.mark.parametrize("options", [{"cfg": 6}, {"sampler": "euler_ancestral"}], ids=str)
def test_a_run_of_another_kind_gets_the_defaults(model, stored, options):
    result = run(forecast(model, calibration=stored), **options)
    assert "defaults are used" in report(result)["warnings"][0]
    assert torch.equal(result, run(forecast(model), **options))


def test_another_family_is_refused(stored):
    with pytest.raises(ValueError, match=r"is for FLUX\.1, and this model is SD3\.5"):
        run_random(forecast(load_random("sd35"), calibration=stored), "sd35")


def test_a_missing_file_means_the_defaults_and_a_notice(model, models_folder):
    missing = host.call_node("SteepLoadCalibration", name="someone else's")
    result = run(forecast(model, calibration=missing[0]))
    assert missing[1] == "auto"
    assert "is not in models/flux_steep" in report(result)["warnings"][0]
    assert torch.equal(result, run(forecast(model)))


def test_never_overwrites(stored, models_folder):
    assert [store.write(stored.calibration, name) for name in ("v1", " v1.safetensors", "新 v1.5")] == [
        "v1-2",
        "v1-3",
        "新 v1.5",
    ]
    assert (models_folder / "v1.safetensors").read_bytes() == VERSION_1.read_bytes()
    assert store.names() == ["v1", "v1-2", "v1-3", "新 v1.5"]


@pytest.mark.parametrize("name", ["../up", "/etc/x", "a\\b", "C:x", "..", "", "NUL", "a\0", "x" * 300])
def test_a_name_cannot_leave_the_folder(model, models_folder, name):
    with counting(model) as calls, pytest.raises(ValueError, match="name:"):
        calibrate(model, name=name)
    with pytest.raises(ValueError, match="name:"):
        node("SteepLoadCalibration", name=name)
    assert not calls


def rewritten(version="1", **tensors):
    metadata = {"format": store.FORMAT, "version": version, "family": "FLUX.1"}
    return safetensors.numpy.save({**safetensors.numpy.load(VERSION_1.read_bytes()), **tensors}, metadata)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (lambda: VERSION_1.read_bytes()[:-100], "cut short"),
        (lambda: b"", "cut short"),
        (lambda: (SMALL.file.parent / "shapes.extras.safetensors").read_bytes(), "not a Flux Steep calibration"),
        (lambda: SMALL.file.read_bytes(), "over 1 MB"),
        (lambda: rewritten("2"), "newer Flux Steep"),
        (lambda: rewritten(covariance=numpy.full((28, 28), numpy.nan)), "damaged"),
        (lambda: rewritten(plans=numpy.zeros((3, 3), bool)), "damaged"),
    ],
)
def test_bad_files_get_a_clear_error(stored, models_folder, content, words):
    (models_folder / "bad.safetensors").write_bytes(content())
    with pytest.raises(ValueError, match=f"bad.safetensors .*{words}"):
        node("SteepLoadCalibration", name="bad")


def test_fitted_polynomials_never_fall_or_turn_negative():
    rng = numpy.random.default_rng(0)
    for _ in range(50):
        changes = rng.uniform(0, 10 ** rng.uniform(-2, 0), 40)
        values = numpy.polyval(
            fit_polynomial(changes, rng.uniform(0, 1, 40)), numpy.linspace(0, 50 * changes.max(), 5000)
        )
        assert values[0] >= 0
        assert numpy.diff(values).min() > -1e-6


def test_the_fit_recovers_a_well_behaved_polynomial():
    changes = numpy.linspace(0.02, 0.3, 50)
    outputs = numpy.polyval([40, 0, -1, 0.5, 0.02], changes)
    assert numpy.polyval(fit_polynomial(changes, outputs), changes) == pytest.approx(outputs, abs=1e-3)


def test_the_search_finds_what_trying_every_plan_finds():
    rng = random.Random(0)
    for _ in range(5):
        sigmas = numpy.array([1, *sorted((rng.uniform(0.05, 0.99) for _ in range(8)), reverse=True), 0])
        covariance = Prior(256).covariance(sigmas[:-1])
        costs = plan_search._gap_costs(sigmas, covariance, 0.1)

        def cost(plan, costs=costs):
            return sum(costs[triple] for triple in zip([0, *plan], plan, plan[1:], strict=False))

        for inner, found in enumerate(plan_search.search_plans(sigmas, covariance, 0.1)):
            least = min(cost([0, *middle, 8]) for middle in itertools.combinations(range(1, 8), inner))
            assert cost(numpy.flatnonzero(found).tolist()) == pytest.approx(least, abs=1e-12)

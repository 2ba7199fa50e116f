import pytest
import torch

from support import forecast, load_random, modulation, profile, report, run, run_random, tea, text_stream


def cells(latent):
    return {(row["kind"], row["stream"]): row for row in report(latent)["profile"]["rows"]}


def test_leaves_the_picture_unchanged_and_accounts_for_the_step_and_the_weights(model):
    result = run(profile(model))
    figures, rows = report(result)["profile"], cells(result)
    assert torch.equal(result, run(model))
    assert sum(row["seconds"] for row in rows.values()) == pytest.approx(figures["step_seconds"], rel=0.05)
    assert sum(row["weight_bytes"] for row in rows.values()) == pytest.approx(model.model_size(), rel=0.01)
    assert rows["MLP", "text"]["weight_bytes"] == 2 * 4 * (2 * 4 * 128 * 128 + 5 * 128)
    for kind in ("Projections", "MLP", "Modulation"):
        assert all(rows[kind, stream]["seconds"] > 0 for stream in ("image", "text", "single"))
    assert rows["Attention", "single"]["seconds"] > 0 < rows["Attention", "shared"]["seconds"]


def test_savings_name_the_bytes_that_the_offload_nodes_move(model):
    savings = {each["name"]: each["weight_bytes"] for each in report(run(profile(model)))["profile"]["savings"]}
    assert savings["Modulation Offload"] == report(run(modulation(model)))["offload"]["modulation"]["weight_bytes"]
    assert savings["Text Stream Offload"] == report(run(text_stream(model)))["offload"]["text_stream"]["weight_bytes"]


@pytest.mark.parametrize("other", [tea, forecast, modulation, text_stream])
def test_beside_our_other_nodes(model, other):
    result = run(profile(other(model)))
    assert torch.equal(result, run(other(model)))
    assert {cell: row["weight_bytes"] for cell, row in cells(result).items()} == {
        cell: row["weight_bytes"] for cell, row in cells(run(profile(model))).items()
    }


@pytest.mark.parametrize("family", ["sd35", "flux2", "chroma", "qwen", "wan"])
def test_other_families(family):
    kinds = {kind for kind, _ in cells(run_random(profile(load_random(family)), family, steps=2))}
    assert kinds >= {"Attention", "Projections", "MLP", "Embeddings"}


def test_keeps_another_nodes_attention_kernel(model):
    model.model_options["transformer_options"]["optimized_attention_override"] = lambda run, *a, **k: run(*a, **k) / 2
    assert torch.equal(run(profile(model), steps=3), run(model, steps=3))

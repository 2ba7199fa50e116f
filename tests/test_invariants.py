import itertools

import pytest
import torch

from flux_steep.steep.invariants import with_invariants
from graph_parts import controlled, hooked, tiled
from support import OTHER, POSITIVE, load_random, modulation, node, run, run_random, tea, text_stream


@pytest.mark.parametrize("apply", [tea, modulation, text_stream])
def test_unchanging_work_is_done_once(model, apply):
    transformer, calls = model.model.diffusion_model, []
    for embedder in (transformer.vector_in, transformer.guidance_in):
        embedder.out_layer.register_forward_hook(lambda *_: calls.append(1))
    run(apply(model), steps=6, cfg=2)
    assert len(calls) == (2 + 2 * 2 if apply is modulation else 2)  # the table embeds each prompt as well


@pytest.mark.parametrize("family", ["flux", "flux2", "chroma", "qwen", "sd35"])
def test_is_bit_identical(family):
    model = load_random(family)
    assert torch.equal(*(run_random(each, family, steps=4, cfg=2) for each in (model, with_invariants(model))))


def shifting_positions(model):
    shifts, model = itertools.cycle([1, 2, 3, 4]), model.clone()
    model.set_model_post_input_patch(lambda inputs: {**inputs, "img_ids": inputs["img_ids"] * next(shifts)})
    return model


def fading_guidance(model):
    def fade(executor, x, sigma, *args, guidance, **kwargs):
        return executor(x, sigma, *args, guidance=guidance * sigma, **kwargs)

    model = model.clone()
    model.add_wrapper_with_key("apply_model", "fade", fade)
    return model


@pytest.mark.parametrize("patch", [shifting_positions, fading_guidance, tiled])
def test_steps_aside_for_patches_that_vary_the_inputs(model, patch):
    assert torch.equal(run(patch(model), steps=4), run(patch(with_invariants(model)), steps=4))


def test_with_areas_hooks_and_a_controlnet(model):
    area = node("ConditioningSetArea", conditioning=OTHER, width=64, height=64, x=32, y=0, strength=1.0)
    prompts = controlled(POSITIVE + area + hooked(model, keyframes=[(0, 1.0), (0.3, 0.0)]))
    assert torch.equal(run(model, prompts, steps=4, cfg=2), run(with_invariants(model), prompts, steps=4, cfg=2))

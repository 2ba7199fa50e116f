"""Seeded random graphs on one shared model, so that each also meets whatever the earlier ones left behind."""

import json
import random
from functools import partial, reduce

import comfy.samplers
import pytest
import torch

from compatibility_cases import regional, scheduled
from graph_parts import controlled, identity_patch
from support import (
    POSITIVE,
    counting,
    error,
    forecast,
    load_small,
    lora,
    modulation,
    noise,
    profile,
    report,
    run,
    tea,
    text_stream,
)

SAMPLERS = [name for name in comfy.samplers.SAMPLER_NAMES if name != "dpm_adaptive"]  # that one takes minutes


@pytest.fixture(scope="module")
def shared():
    return load_small()


def random_graph(rng):
    if rng.random() < 0.5:
        settings = {
            "threshold": rng.uniform(0.05, 0.6),
            "start_percent": rng.choice([0, 0.3]),
            "max_skips": rng.choice([0, 1]),
        }
        cache, off = partial(tea, **settings), partial(tea, threshold=0)
    else:
        cache = partial(forecast, full_steps=rng.randint(2, 8), max_skips=rng.choice([0, 0, 2]))
        off = partial(forecast, full_steps=100)
    theirs = rng.sample([partial(lora, strength=rng.uniform(-1, 1)), identity_patch], rng.randint(0, 2))
    ours = [cache, *rng.sample([modulation, text_stream, profile], rng.randint(0, 3))]
    latent = noise(rng.randint(1, 2), 16, *rng.choice([(16, 16), (16, 16), (9, 14)]))
    prompts = [lambda: POSITIVE, scheduled] + (
        [regional, partial(controlled, end=0.5)] if latent.shape[-1] == 16 else []
    )
    options = {
        "positive": rng.choice(prompts)(),
        "latent": latent,
        "noise_mask": rng.choice([None, None, noise(1, 16, 16).sigmoid()]),
        "steps": rng.randint(3, 11),
        "sampler": rng.choice(SAMPLERS),
        "scheduler": rng.choice(comfy.samplers.SCHEDULER_NAMES),
        "cfg": rng.choice([1, 2.5]),
        "denoise": rng.choice([1, 0.6]),
        "seed": rng.randrange(1000),
    }
    return rng.sample(theirs + ours, len(theirs + ours)), theirs, cache, off, options


@pytest.mark.parametrize("seed", range(40))
def test_random_graph(shared, seed):
    everything, theirs, cache, off, options = random_graph(random.Random(seed))

    def sampled(model, patches):
        with counting(model) as calls:
            return run(reduce(lambda each, patch: patch(each), patches, model), **options), len(calls)

    (plain, plain_calls), (result, calls) = sampled(shared, theirs), sampled(shared, everything)
    if not plain.isfinite().all():
        pytest.skip("the host itself gives NaN with this sampler and schedule")
    figures = json.loads(json.dumps(report(result), allow_nan=False))
    assert result.isfinite().all()
    assert (figures["computed_calls"], figures["computed_calls"] + figures["skipped_calls"]) == (calls, plain_calls)
    assert torch.equal(result, sampled(load_small(), everything)[0])
    assert error(plain, sampled(shared, [off if patch is cache else patch for patch in everything])[0]) < 1e-3

"""Short ways to build and run graphs on the real host."""

import functools
from contextlib import contextmanager

import comfy.sd
import comfy.utils
import pytest
import torch

from flux_steep.steep.compare import psnr
from flux_steep.steep.run import report_for
from tools import host, random_models, sampling
from tools.small_model import SmallModel

SMALL = SmallModel()
POSITIVE, OTHER, NEGATIVE = SMALL.prompt(40), SMALL.prompt(41), SMALL.empty_prompt()


def load_small(dtype=torch.float32):
    model = comfy.sd.load_diffusion_model(str(SMALL.file), {"dtype": dtype})
    if dtype == torch.bfloat16:
        model.set_model_compute_dtype(dtype)  # on a CPU the host would compute in fp32
    return model


@functools.cache
def _random_weights(family):
    return random_models.transformer(family).state_dict()


def load_random(family):
    return random_models.load(_random_weights(family), dtype=torch.float32)


def node(node_id, **inputs):
    """A node's first output. Skips the test where this host lacks the node."""
    if node_id not in host.node_classes():
        pytest.skip(f"this ComfyUI has no {node_id}")
    return host.call_node(node_id, **inputs)[0]


def tea(model, **inputs):
    """By default with the change itself as the polynomial, and a threshold that skips about every other step."""
    return node("SteepTeaCache", model=model, **{"coefficients": "1, 0", "threshold": 0.12, **inputs})


def forecast(model, **inputs):
    return node("SteepForecastCache", model=model, **inputs)


def modulation(model, device="cpu"):
    return node("SteepModulationOffload", model=model, device=device)


def text_stream(model, device="cpu"):
    return node("SteepTextStreamOffload", model=model, device=device)


def profile(model):
    return node("SteepProfile", model=model)


each_cache = pytest.mark.parametrize("cache", [tea, forecast])


def run(model, positive=POSITIVE, negative=NEGATIVE, **options):
    return sampling.sample(model, positive, negative, **options)


def run_random(model, family, **options):
    prompts = (random_models.prompt(family, seed) for seed in (0, 1))
    return run(model, *prompts, **{"latent": torch.zeros(1, *random_models.RECIPES[family].latent), **options})


def report(latent):
    return report_for(latent)


def pattern(latent):
    return "".join("C" if step["computed_calls"] else "S" for step in report(latent)["timeline"])


def skipping(latent):
    """The latent, once it is certain that its run skipped something."""
    assert report(latent)["skipped_calls"] > 0
    return latent


def fidelity(reference, latent):
    return psnr(SMALL.decode(reference), SMALL.decode(latent))


def error(reference, latent):
    return float((latent - reference).norm() / reference.norm())


def with_values(conditioning, **values):
    return [[context, {**options, **values}] for context, options in conditioning]


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@contextmanager
def counting(model):
    """A list that grows whenever the transformer's last block really runs."""
    transformer, calls = model.model.diffusion_model, []
    names = ("single_blocks", "transformer_blocks", "joint_blocks", "blocks")
    blocks = next(getattr(transformer, name) for name in names if hasattr(transformer, name))
    with blocks[-1].register_forward_pre_hook(lambda *_: calls.append(1)):
        yield calls


def lora_weights(model, seed=0):
    """A LoRA on every linear layer of the blocks, Modulation included."""
    weights = {}
    for index, (key, weight) in enumerate(model.model.state_dict().items()):
        if "blocks" in key and key.endswith(".weight") and weight.ndim == 2:
            rows, columns = comfy.utils.get_attr(model.model, key).shape
            weights[key.replace(".weight", ".lora_up.weight")] = 0.04 * noise(rows, 2, seed=seed + 2 * index)
            weights[key.replace(".weight", ".lora_down.weight")] = 0.04 * noise(2, columns, seed=seed + 2 * index + 1)
    return weights


def lora(model, strength=1.0, seed=0):
    return comfy.sd.load_lora_for_models(model, None, lora_weights(model, seed), strength, 0)[0]

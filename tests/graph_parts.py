"""What people put around a cache, made of the host's own classes."""

import comfy.controlnet
import comfy.hooks
import comfy.latent_formats
import comfy.ldm.flux.controlnet
import comfy.ops
import comfy.samplers
import torch

from support import NEGATIVE, POSITIVE, lora_weights, node, noise, with_values
from tools import host, random_models


def controlled(positive=POSITIVE, start=0.0, end=1.0, strength=1.0):
    """The prompt with a small random Flux ControlNet."""
    config = {**random_models.RECIPES["flux"].config, "depth": 1, "depth_single_blocks": 1}
    network = comfy.ldm.flux.controlnet.ControlNetFlux(
        latent_input=True, dtype=torch.float32, operations=comfy.ops.manual_cast, **config
    )
    for index, (name, weight) in enumerate(network.state_dict().items()):
        weight.copy_(noise(*weight.shape, seed=index) * (0.002 if "time_in" in name else 0.03))
    network.main_model_double, network.main_model_single = 2, 4
    control = comfy.controlnet.ControlNet(
        network, compression_ratio=1, load_device=host.device(), extra_conds=["y", "guidance"]
    )
    control.set_cond_hint(noise(1, 16, 16, 16), strength, (start, end))
    return with_values(positive, control=control, control_apply_to_uncond=False)


def hooked(model, positive=POSITIVE, keyframes=()):
    """The prompt with a hook LoRA; `keyframes` are pairs of start percent and strength."""
    hooks = comfy.hooks.create_hook_lora(lora_weights(model, seed=500), 1.0, 0.0)
    group = comfy.hooks.HookKeyframeGroup()
    for start, strength in keyframes:
        group.add(comfy.hooks.HookKeyframe(strength, start))
    if keyframes:
        hooks.set_keyframes_on_hooks(group)
    return with_values(positive, hooks=hooks)


def sigmas(model, steps=20):
    return node("BasicScheduler", model=model, scheduler="simple", steps=steps, denoise=1.0)


def guided(guider, schedule, sampler="euler", output=0, **latent):
    """Through SamplerCustomAdvanced."""
    inputs = {
        "noise": node("RandomNoise", noise_seed=0),
        "sampler": comfy.samplers.sampler_object(sampler) if isinstance(sampler, str) else sampler,
        "latent_image": {"samples": torch.zeros(1, 16, 16, 16), **latent},
    }
    return host.call_node("SamplerCustomAdvanced", guider=guider, sigmas=schedule, **inputs)[output]["samples"]


def cfg_guider(model, cfg=3.0):
    return node("CFGGuider", model=model, positive=POSITIVE, negative=NEGATIVE, cfg=cfg)


def identity_patch(model, seen=None):
    """Like PuLID: adds to the image after some double and single blocks."""

    def patch(arguments, extra):
        if seen is not None:
            seen.append({key: value.clone() for key, value in arguments.items() if torch.is_tensor(value)})
        result = extra["original_block"](arguments)
        return {**result, "img": result["img"] + 0.1 * result["img"].roll(1, -1).tanh()}

    model = model.clone()
    for block in (("double_block", 0), ("single_block", 1), ("single_block", 3)):
        model.set_model_patch_replace(patch, "dit", *block)
    return model


def tiled(model):
    """Like a tiling node: calls the model once for each half of the latent, with the same conds."""

    def in_halves(apply_model, call):
        return torch.cat([apply_model(half, call["timestep"], **call["c"]) for half in call["input"].chunk(2, -1)], -1)

    model = model.clone()
    model.set_model_unet_function_wrapper(in_halves)
    return model

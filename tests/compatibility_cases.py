"""The models and graphs of the compatibility table."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import comfy.model_detection
import comfy.model_patcher
import comfy.samplers
import comfy.supported_models
import torch

from graph_parts import cfg_guider, controlled, guided, hooked, identity_patch, sigmas, tiled
from support import NEGATIVE, OTHER, POSITIVE, load_random, load_small, lora, node, noise, run, run_random, with_values
from tools import host

STEPS = 16
PICTURE = noise(1, 16, 16, 16)
RAMP = torch.linspace(0, 1, 16).expand(1, 16, 16)


def steps(model, *prompts, **options):
    return run(model, *prompts, **{"steps": STEPS, **options})


@dataclass(frozen=True)
class Case:
    sample: Callable = steps
    patch: Callable | None = None  # another node on the model: tried before ours and after
    load: Callable = load_small
    tolerance: float = 0.12  # of a cached latent's relative error
    count_slack: float = 1e-9  # where blocks are not in proportion to the reported calls


def random_model(family):
    return Case(partial(run_random, family=family, steps=STEPS), load=partial(load_random, family))


def with_node(node_id, sample=steps, count_slack=1e-9, **inputs):
    return Case(sample, lambda model: node(node_id, model=model, **inputs), count_slack=count_slack)


def with_prompt(build, **options):
    return Case(lambda model: steps(model, build(), **options))


def with_guider(node_id, **inputs):
    return Case(lambda model: guided(node(node_id, model=model, **inputs), sigmas(model, STEPS)))


class HiddenTransformer(torch.nn.Module):
    """Like Nunchaku's wrapper: it has a forward, and blocks that no patch reaches."""

    def __init__(self, transformer):
        super().__init__()
        self.engine, self.dtype = transformer, transformer.dtype

    def forward(self, x, timestep, context, y, guidance, **_):
        return self.engine(x, timestep, context, y, guidance)


def load_wrapped():
    model = load_small()
    model.model.diffusion_model = HiddenTransformer(model.model.diffusion_model)
    return model


def load_sdxl():
    shape = {"in_channels": 4, "out_channels": 4, "image_size": 32, "num_res_blocks": 1, "channel_mult": [1]}
    shape |= {"transformer_depth": 1, "transformer_depth_middle": 1, "use_spatial_transformer": True, "legacy": False}
    shape |= {"model_channels": 64, "context_dim": 32, "attention_resolutions": [1], "num_classes": "sequential"}
    config = comfy.supported_models.SDXL(comfy.model_detection.convert_config({**shape, "adm_in_channels": 16 + 1536}))
    config.set_inference_dtype(torch.float32, None)
    base = config.get_model({})
    for index, weight in enumerate(base.diffusion_model.state_dict().values()):
        weight.copy_(0.02 * noise(*weight.shape, seed=index))
    return comfy.model_patcher.ModelPatcher(base, host.device(), torch.device("cpu"))


def redux():
    style = SimpleNamespace(get_cond=lambda _: 0.3 * noise(1, 9, 32))
    inputs = {"clip_vision_output": None, "strength": 0.5, "strength_type": "attn_bias"}
    return node("StyleModelApply", conditioning=POSITIVE, style_model=style, **inputs)


def regional():
    area = node("ConditioningSetArea", conditioning=OTHER, width=64, height=128, x=64, y=0, strength=1.0)
    return POSITIVE + area + node("ConditioningSetMask", conditioning=OTHER, mask=RAMP.mT)


def scheduled():
    ranges = ((POSITIVE, 0, 0.4), (OTHER, 0.4, 1))
    return [node("ConditioningSetTimestepRange", conditioning=c, start=a, end=b)[0] for c, a, b in ranges]


def chained(model):
    """The report is the second sampler's."""
    schedule = sigmas(model, 2 * STEPS)
    inputs = {"guider": cfg_guider(model, 1), "sampler": node("KSamplerSelect", sampler_name="euler")}
    halfway = {"samples": guided(inputs["guider"], schedule[: STEPS + 1])}
    return node(
        "SamplerCustomAdvanced", noise=node("DisableNoise"), sigmas=schedule[STEPS:], latent_image=halfway, **inputs
    )["samples"]


def own_forward(model):
    """Another pack's forward, which keeps its effect but calls no block patches."""

    def forward(self, *args, **_):
        return 0.9 * type(self).forward_orig(self, *args[:8])

    transformer = model.model.diffusion_model
    transformer.forward_orig = forward.__get__(transformer)
    return model


def cfg_split(model):
    """The host's work units, with a second copy of the model on a second CPU device."""
    node("MultiGPU_WorkUnits", model=model)
    model = model.clone()
    copy = model.deepclone_multigpu(new_load_device=torch.device("cpu", 1))
    copy.is_multigpu_base_clone = True
    model.set_additional_models("multigpu", [copy])
    return model


class DirectGuider(comfy.samplers.CFGGuider):
    """Like NAG's: it goes round the host's wrappers of an evaluation."""

    def __call__(self, *args, **kwargs):
        return self.predict_noise(*args, **kwargs)


def direct_guider(model):
    guider = DirectGuider(model)
    guider.set_conds(POSITIVE, NEGATIVE)
    return guided(guider, sigmas(model, STEPS))


def windows(schedule):
    inputs = {"context_length": 8, "context_overlap": 2, "context_schedule": schedule, "dim": 2}
    return with_node("ContextWindowsManual", **inputs)


real_cfg = partial(steps, cfg=3)
_LAYERS = {"double_layers": "1", "single_layers": "2", "start_percent": 0.2, "end_percent": 0.6}
MODELS = {
    "FLUX.1 dev, Krea": Case(),
    "FLUX.1 schnell": random_model("schnell"),
    "FLUX.1 Kontext": with_prompt(lambda: with_values(POSITIVE, reference_latents=[noise(1, 16, 8, 8)])),
    "FLUX.1 Fill": random_model("fill"),
    "Flux.2": random_model("flux2"),
    "Chroma": random_model("chroma"),
    "Qwen-Image": random_model("qwen"),
    "SD3.5": random_model("sd35"),
    "Wan (video)": random_model("wan"),
    "A wrapper that hides its blocks": Case(load=load_wrapped),
    "SDXL": Case(partial(steps, steps=2, latent=torch.zeros(1, 4, 8, 8)), load=load_sdxl),
}
GRAPHS = {
    "LoRA": Case(patch=lora),
    "Hook LoRA": Case(lambda model: steps(model, hooked(model, keyframes=[(0, 1.0), (0.5, 0.2)]))),
    "ControlNet with a start and an end": Case(
        lambda model: steps(model, controlled(start=0.2, end=0.6)), count_slack=0.1
    ),
    "Redux": with_prompt(redux),
    "Regional prompts": with_prompt(regional, cfg=2),
    "Scheduled prompts": with_prompt(scheduled),
    "Real CFG": Case(real_cfg),
    "Adaptive projected guidance": with_node("APG", real_cfg),
    "Basic guider": with_guider("BasicGuider", conditioning=POSITIVE),
    "Dual CFG guider": with_guider(
        "DualCFGGuider", cond1=POSITIVE, cond2=OTHER, negative=NEGATIVE, cfg_conds=2.0, cfg_cond2_negative=2.0
    ),
    "Perp-Neg guider": with_guider(
        "PerpNegGuider", positive=POSITIVE, negative=OTHER, empty_conditioning=NEGATIVE, cfg=2.0
    ),
    "A guider that goes round wrappers, as NAG's": Case(direct_guider),
    "`euler_cfg_pp`": Case(partial(steps, sampler="euler_cfg_pp"), tolerance=0.35),
    "`dpmpp_2m_cfg_pp`": Case(partial(steps, sampler="dpmpp_2m_cfg_pp"), tolerance=0.35),
    "Skip Layer Guidance": with_node("SkipLayerGuidanceDiT", scale=0.5, count_slack=0.03, **_LAYERS),
    "Skip Layer Guidance, simple": with_node(
        "SkipLayerGuidanceDiTSimple", partial(steps, cfg=1.5), count_slack=0.03, **_LAYERS
    ),
    "Inpainting": Case(partial(steps, latent=PICTURE, noise_mask=(RAMP > 0.4).float())),
    "Differential diffusion": with_node("DifferentialDiffusion", partial(steps, latent=PICTURE, noise_mask=RAMP)),
    "Chained samplers, split sigmas": Case(chained),
    "Tiling wrapper": Case(patch=tiled),
    "Context windows, static": windows("standard_static"),
    "Context windows, moving": windows("looped_uniform"),
    "Block patches, as PuLID's": Case(patch=identity_patch),
    "Another pack's own forward": Case(patch=own_forward),
    "CFG Split": Case(real_cfg, cfg_split),
    "EasyCache": with_node("EasyCache", reuse_threshold=0.0),
}

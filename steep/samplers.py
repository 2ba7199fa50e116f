"""What the caches need to know of the sampler in use."""

from enum import Enum, auto
from typing import Any


class Kind(Enum):
    DETERMINISTIC = auto()
    NOISY = auto()  # draws fresh noise for each step
    BROWNIAN = auto()  # its noise follows one path, whatever the steps
    CFG_PP = auto()  # steps on the negative prediction too, so each step adds guidance
    MULTISTEP_CFG_PP = auto()
    OWN_STEPS = auto()  # does not walk the schedule
    FOREIGN = auto()  # wrapped, or from another pack


_NOISY = ("ancestral", "sde", "ddpm", "lcm", "sa_solver", "seeds")
_OWN_STEPS = ("dpm_fast", "dpm_adaptive", "ar_video", "lcm_upscale")
_HOST_MODULES = ("comfy.k_diffusion.", "comfy.extra_samplers.")


def sampler_name(sampler: Any) -> str:
    function = getattr(sampler, "sampler_function", sampler)
    return getattr(function, "__name__", type(function).__name__).removeprefix("sample_").removesuffix("_function")


def adds_noise(sampler: Any) -> bool:
    options = getattr(sampler, "extra_options", {})
    named_noisy = any(part in sampler_name(sampler).lower() for part in _NOISY)
    return options.get("s_churn", 0) > 0 or (named_noisy and options.get("eta", 1) != 0)


def kind_of(sampler: Any) -> Kind:
    name = sampler_name(sampler)
    if name in _OWN_STEPS:
        return Kind.OWN_STEPS
    if "cfg_pp" in name:
        return Kind.CFG_PP if name.startswith("euler") else Kind.MULTISTEP_CFG_PP
    if not getattr(getattr(sampler, "sampler_function", None), "__module__", "").startswith(_HOST_MODULES):
        return Kind.FOREIGN
    if not adds_noise(sampler):
        return Kind.DETERMINISTIC
    return Kind.BROWNIAN if name.startswith("dpmpp") and "sde" in name else Kind.NOISY


def why_not_multistep_cfg_pp(sampler: Any) -> str:
    return (
        f"Skipped steps spoil the picture with {sampler_name(sampler)}; use euler_cfg_pp or a sampler without cfg_pp."
    )

"""Random-weight models from the host's own classes. They serve for shapes and timing, and say nothing of fidelity."""

import importlib
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from . import host  # noqa: F401


@dataclass(frozen=True)
class Recipe:
    host_class: str
    config: dict[str, Any]
    latent: tuple[int, ...] = (16, 16, 16)
    context_width: int = 32


_FLUX = {
    **{"in_channels": 16, "out_channels": 16, "vec_in_dim": 16, "context_in_dim": 32, "hidden_size": 128},
    **{"mlp_ratio": 4.0, "num_heads": 1, "depth": 2, "depth_single_blocks": 2, "axes_dim": [16, 56, 56]},
    **{"theta": 10000, "patch_size": 2, "qkv_bias": True, "txt_ids_dims": []},
}
_FLUX2 = {
    **{"in_channels": 128, "out_channels": 128, "vec_in_dim": None, "mlp_ratio": 3.0, "axes_dim": [32] * 4},
    **{"patch_size": 1, "qkv_bias": False, "global_modulation": True, "mlp_silu_act": True, "ops_bias": False},
}
_CHROMA = {
    **{"in_channels": 64, "out_channels": 64, "in_dim": 64, "out_dim": 128, "hidden_dim": 64, "n_layers": 2},
}
_SD35 = {
    **{"in_channels": 16, "out_channels": 16, "patch_size": 2, "depth": 3, "input_size": None, "adm_in_channels": 16},
    **{"num_patches": 4096, "pos_embed_max_size": 64, "qk_norm": "rms", "x_block_self_attn_layers": [0]},
    "context_embedder_config": {"target": "torch.nn.Linear", "params": {"in_features": 32, "out_features": 192}},
}
_WAN = {"dim": 128, "ffn_dim": 256, "num_heads": 1, "num_layers": 2}

# The stock loader assumes these widths where it reads the others from the weights.
_ASSUMED = {
    "chroma": ("out_dim", "hidden_dim", "n_layers"),
    "qwen_image": ("num_attention_heads", "joint_attention_dim"),
}
_QWEN = {"num_layers": 2, "num_attention_heads": 1, "joint_attention_dim": 32}

RECIPES = {
    "flux": Recipe("flux.model.Flux", {**_FLUX, "guidance_embed": True}),
    "schnell": Recipe("flux.model.Flux", {**_FLUX, "guidance_embed": False}),
    "fill": Recipe("flux.model.Flux", {**_FLUX, "guidance_embed": True, "in_channels": 96}),
    "flux2": Recipe("flux.model.Flux", {**_FLUX, **_FLUX2, "guidance_embed": True}, (128, 8, 8)),
    "chroma": Recipe("chroma.model.Chroma", {**_FLUX, **_CHROMA}),
    "qwen": Recipe("qwen_image.model.QwenImageTransformer2DModel", _QWEN, (16, 1, 16, 16)),
    "sd35": Recipe("modules.diffusionmodules.mmdit.OpenAISignatureMMDITWrapper", _SD35),
    "wan": Recipe("wan.model.WanModel", _WAN, (16, 5, 8, 8), 4096),
}
REAL_FLUX = {
    **{"hidden_size": 3072, "num_heads": 24, "context_in_dim": 4096, "vec_in_dim": 768},
    **{"depth": 19, "depth_single_blocks": 38},
}


def unfilled(family: str, device: Any, dtype: torch.dtype, **changes: Any) -> Any:
    import comfy.ops

    module, _, name = f"comfy.ldm.{RECIPES[family].host_class}".rpartition(".")
    build = getattr(importlib.import_module(module), name)
    config = {**RECIPES[family].config, **changes}
    return build(**config, device=device, dtype=dtype, operations=comfy.ops.disable_weight_init)


def transformer(family: str, device: Any = "cpu", dtype: torch.dtype = torch.float32, **changes: Any) -> Any:
    model = unfilled(family, device, dtype, **changes)
    torch.manual_seed(0)
    for key, weight in model.state_dict().items():
        if weight.ndim > 1:
            # A weak time embedding keeps neighbouring steps alike, as training does.
            gain = 0.05 if any(part in key for part in ("time", "t_embedder", "guidance_layer.in_proj")) else 1.0
            weight.normal_(0, gain * weight[0].numel() ** -0.5)
        elif "norm" in key or ".ln_" in key:
            weight.fill_(0 if key.endswith("bias") else 1)
        else:
            weight.normal_(0, 0.02)
    return model


def load(weights: dict[str, Tensor], **model_options: Any) -> Any:
    """Through the stock loader, which works the family out from the weights."""
    import comfy.model_detection
    import comfy.sd

    detect = comfy.model_detection.detect_unet_config

    def detect_narrow(*args: Any, **kwargs: Any) -> dict[str, Any]:
        config = detect(*args, **kwargs)
        return config | {name: (_CHROMA | _QWEN)[name] for name in _ASSUMED.get(config.get("image_model"), ())}

    with mock.patch.object(comfy.model_detection, "detect_unet_config", detect_narrow):
        return comfy.sd.load_diffusion_model_state_dict(dict(weights), model_options=model_options)


def prompt(family: str, seed: int = 0, tokens: int = 4, real_size: bool = False) -> list[Any]:
    generator = torch.Generator().manual_seed(seed)
    context_width, pooled_width = (4096, 768) if real_size else (RECIPES[family].context_width, 16)
    pooled = torch.randn(1, pooled_width, generator=generator)
    return [[torch.randn(1, tokens, context_width, generator=generator), {"pooled_output": pooled, "guidance": 3.5}]]

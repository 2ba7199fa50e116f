"""All that differs between model families. A new family is one entry in FAMILIES."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from comfy.ldm.flux.layers import timestep_embedding
from torch import Tensor

Transformer = Any  # one of the host's modules, whose attributes mypy cannot see


@dataclass(frozen=True)
class TextHalf:
    """The text's layers in a double block, by their names there."""

    argument: tuple[str, int]  # the text's name and place among the block's arguments
    result: int  # its place among the block's results
    modulation: str
    projections: tuple[str, ...]  # they give query, key and value
    output: str  # takes the attention's result
    mlp: str
    first_after_attention: str | None  # the image layer that the host calls ahead of `output`, if any
    overlap: float = 1.0  # the share of the image half that the host queues before it needs the text again


@dataclass(frozen=True)
class Family:
    name: str
    host_class: str  # by name, so that a host which lacks one family still loads the pack
    blocks: Mapping[str, str]  # the host's patch key for each kind of block -> the attribute that lists them
    head: str  # the module that takes the last block's image tokens
    modulated_input: Callable[[Any, Tensor, Any], Tensor]  # (first block, its img, its vec): TeaCache's signal
    teacache_presets: tuple[str, ...] = ()  # the published polynomials that were fitted to it
    auto_preset: Callable[[Transformer, bool], str | None] = lambda model, has_references: None
    fits: Callable[[Transformer], bool] = lambda model: True
    invariants: Mapping[str, bool] = field(default_factory=dict)  # module -> whether blocks write into its output
    modulation: tuple[str, ...] = ()  # names within a block, or within the head
    # (transformer, timesteps, one row each of y and guidance, dtype): what every Modulation takes
    conditioning: Callable[[Transformer, Tensor, dict[str, Tensor], torch.dtype], Tensor] | None = None
    text_half: TextHalf | None = None

    def block_layers(self, transformer: Transformer, names: tuple[str, ...]) -> list[str]:
        """The paths of those named layers that exist, in the order in which the model runs."""
        holders = [f"{name}.{i}" for name in self.blocks.values() for i in range(len(getattr(transformer, name)))]
        paths = [f"{holder}.{name}" for holder in [*holders, self.head] for name in names]
        return [f"diffusion_model.{path}" for path in paths if _exists(transformer, path)]

    def modulation_layers(self, transformer: Transformer) -> list[str]:
        return self.block_layers(transformer, self.modulation)

    def first_input(self, transformer: Transformer, arguments: dict[str, Any]) -> Tensor:
        """TeaCache's signal, from the arguments of the first block patch that the host calls."""
        return self.modulated_input(
            getattr(transformer, self.blocks["double_block"])[0], arguments["img"], arguments["vec"]
        )


def _exists(module: Any, path: str) -> bool:
    for name in path.split("."):
        module = getattr(module, name, None)
    return isinstance(module, torch.nn.Module)


def _flux_conditioning(model: Transformer, timesteps: Tensor, prompt: dict[str, Tensor], dtype: torch.dtype) -> Tensor:
    vector = model.time_in(timestep_embedding(timesteps, 256).to(dtype))
    if model.params.guidance_embed and "guidance" in prompt:
        vector = vector + model.guidance_in(timestep_embedding(prompt["guidance"], 256).to(dtype))
    if model.vector_in is not None:
        width = model.params.vec_in_dim
        vector = vector + model.vector_in(prompt["y"][:, :width] if "y" in prompt else vector.new_zeros(1, width))
    return vector


def _sd3_conditioning(model: Transformer, timesteps: Tensor, prompt: dict[str, Tensor], dtype: torch.dtype) -> Tensor:
    vector = model.t_embedder(timesteps, dtype=dtype)
    return vector + model.y_embedder(prompt["y"]) if "y" in prompt and model.y_embedder is not None else vector


def _flux_input(block: Any, img: Tensor, vec: Any) -> Tensor:
    # Flux.2 and Chroma hand their blocks ready-made modulation.
    modulation = block.img_mod(vec)[0] if block.modulation else vec[0][0]
    return torch.addcmul(modulation.shift[:, :1], block.img_norm1(img), 1 + modulation.scale[:, :1])


def _adaptive_norm(normed: Tensor, modulation: Tensor) -> Tensor:
    """`modulation` starts with shift and scale; rows past the batch serve reference tokens."""
    batch, _, width = normed.shape
    return torch.addcmul(modulation[:batch, None, :width], normed, 1 + modulation[:batch, None, width : 2 * width])


_FLUX = "comfy.ldm.flux.model.Flux"
_FLUX_INVARIANTS = {"pe_embedder": False, "txt_in": True, "vector_in": False, "guidance_in": False}
_TWO_KINDS = {"double_block": "double_blocks", "single_block": "single_blocks"}

FAMILIES = (
    Family(
        "FLUX.1",
        _FLUX,
        _TWO_KINDS,
        "final_layer",
        _flux_input,
        teacache_presets=("dev", "kontext", "krea"),
        auto_preset=lambda model, has_references: "kontext" if has_references else "dev",
        fits=lambda model: not model.params.global_modulation,
        invariants=_FLUX_INVARIANTS,
        modulation=("img_mod", "txt_mod", "modulation", "adaLN_modulation"),
        conditioning=_flux_conditioning,
        text_half=TextHalf(("txt", 1), 1, "txt_mod", ("txt_attn.qkv",), "txt_attn.proj", "txt_mlp", "img_attn.proj"),
    ),
    Family(
        "Flux.2",
        _FLUX,
        _TWO_KINDS,
        "final_layer",
        _flux_input,
        teacache_presets=("flux2", "flux2-klein"),
        # dev is the only one with a guidance embedding; klein's published fit explains too little to be a default.
        auto_preset=lambda model, has_references: "flux2" if model.params.guidance_embed else None,
        fits=lambda model: model.params.global_modulation,
        invariants=_FLUX_INVARIANTS,
    ),
    Family(
        "Chroma",
        "comfy.ldm.chroma.model.Chroma",
        _TWO_KINDS,
        "final_layer",
        _flux_input,
        fits=lambda model: hasattr(model, "final_layer"),  # Radiance has another head
        invariants=_FLUX_INVARIANTS,
    ),
    Family(
        "Qwen-Image",
        "comfy.ldm.qwen_image.model.QwenImageTransformer2DModel",
        {"double_block": "transformer_blocks"},
        "norm_out",
        lambda block, img, vec: _adaptive_norm(block.img_norm1(img), block.img_mod(vec)),
        teacache_presets=("qwen-image",),
        auto_preset=lambda model, has_references: "qwen-image",
        invariants={"pe_embedder": False, "txt_in": True},
        modulation=("img_mod", "txt_mod"),
        conditioning=lambda model, steps, prompt, dtype: model.time_text_embed(steps, steps.new_empty(0, dtype=dtype)),
        text_half=TextHalf(
            ("encoder_hidden_states", 1),
            0,
            "txt_mod",
            ("attn.add_q_proj", "attn.add_k_proj", "attn.add_v_proj"),
            "attn.to_add_out",
            "txt_mlp",
            "attn.to_out.0",
        ),
    ),
    Family(
        "SD3.5",
        "comfy.ldm.modules.diffusionmodules.mmdit.MMDiT",
        {"double_block": "joint_blocks"},
        "final_layer",
        lambda block, img, vec: _adaptive_norm(block.x_block.norm1(img), block.x_block.adaLN_modulation(vec)),
        invariants={"context_embedder": True, "y_embedder": False},
        modulation=("context_block.adaLN_modulation", "x_block.adaLN_modulation", "adaLN_modulation"),
        conditioning=_sd3_conditioning,
        text_half=TextHalf(
            ("context", 0),
            0,
            "context_block.adaLN_modulation",
            ("context_block.attn.qkv",),
            "context_block.attn.proj",
            "context_block.mlp",
            None,
            overlap=0.75,
        ),
    ),
)


def uncompiled(transformer: Transformer) -> Transformer:
    return getattr(transformer, "_orig_mod", transformer)


def has_foreign_forward(transformer: Transformer) -> bool:
    """Whether another pack has put a forward of its own on this very model."""
    return any("forward" in name and callable(value) for name, value in vars(uncompiled(transformer)).items())


def family_of(transformer: Transformer) -> Family | None:
    transformer = uncompiled(transformer)
    classes = {f"{kind.__module__}.{kind.__name__}" for kind in type(transformer).__mro__}
    return next((family for family in FAMILIES if family.host_class in classes and family.fits(transformer)), None)


def family_name(patcher: Any) -> str:
    family = family_of(patcher.get_model_object("diffusion_model"))
    return family.name if family else type(patcher.model).__name__


def describe(patcher: Any) -> str:
    """A model's name for messages, such as `SDXL (UNetModel)`."""
    return f"{type(patcher.model).__name__} ({type(uncompiled(patcher.get_model_object('diffusion_model'))).__name__})"

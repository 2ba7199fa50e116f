"""Takes layers out of the main model, so that the host neither counts nor loads them, and runs them elsewhere."""

import copy
import uuid
import weakref
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import comfy.model_management
import comfy.utils
import torch
from comfy.model_patcher import ModelPatcher
from torch import Tensor, nn

from .link import has_streams

# What the host's loaders note on a layer about its place in the main model.
_LOAD_MARKS = ("_v", "_pin", "_prefetch", "comfy_patched_weights", "prev_comfy_cast_weights")


class StandIn(nn.Module):
    """Holds a layer's place. It owns no weights, but shows the layer's keys and tensors to LoRA and merge nodes."""

    source: nn.Module  # the layer, or during a run its resident copy, which is where hook LoRAs must write

    def __init__(self, model: nn.Module, path: str, layer: nn.Module) -> None:
        super().__init__()
        vars(self).update(layer=layer, source=layer, path=path, owner=weakref.ref(model))

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("_", "comfy_", "prev_comfy_")) or name.endswith("_function"):
            raise AttributeError(name)
        return getattr(self.source, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, Tensor):
            setattr(self.source, name, value)
        else:
            vars(self)[name] = value

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        source, in_run = self.source, "forward" in vars(self)
        # Saving reads the loaded transformer's weights, and takes a stand-in's for merged with their LoRAs.
        if not in_run and not source._modules and f"diffusion_model.{kwargs.get('prefix')}" == f"{self.path}.":
            for patcher in comfy.model_management.loaded_models():
                if patcher and patcher.model is self.owner():
                    source = borrow(patcher, self.path, self.layer, torch.device("cpu"))
        return source.state_dict(*args, **kwargs)

    def forward(self, x: Tensor) -> Any:
        """A run overrides this. It is reached where a guider drives a second model by itself."""
        return borrow(self.owner().current_patcher, self.path, self.layer, x.device)(x)


def layer_at(patcher: ModelPatcher, path: str) -> nn.Module:
    layer = patcher.get_model_object(path)
    if isinstance(layer, StandIn):  # possibly of a model that the host has since loaded afresh
        layer = patcher.object_patches_backup.get(path) or comfy.utils.get_attr(patcher.model, path)
    return layer


def weight_bytes(layers: Iterable[nn.Module]) -> int:
    return sum(map(comfy.model_management.module_size, layers))


def stand_ins(patcher: ModelPatcher) -> dict[str, StandIn]:
    return {path: each for path, each in patcher.object_patches.items() if isinstance(each, StandIn)}


def take_out(patcher: ModelPatcher, paths: list[str]) -> None:
    """Make `patcher` load all but these layers. It may be called again with others."""
    current = stand_ins(patcher)
    if set(current) == set(paths) and all(each.owner() is patcher.model for each in current.values()):
        return
    layers = {path: layer_at(patcher, path) for path in paths}
    for path in current:
        del patcher.object_patches[path]
    for path, layer in layers.items():
        patcher.add_object_patch(path, StandIn(patcher.model, path, layer))
    patcher.size = weight_bytes([patcher.model]) - weight_bytes(layers.values())
    # The host reloads a model only when this changes.
    patcher.patches_uuid = uuid.uuid5(patcher.patches_uuid, " ".join(paths))


def put_back(patcher: ModelPatcher) -> None:
    """The host leaves object patches on the shared model, where other branches' nodes would find the stand-ins.

    It installs them again whenever it loads this patcher, and it reloads for any other.
    """
    for path in stand_ins(patcher).keys() & patcher.object_patches_backup.keys():
        comfy.utils.set_attr(patcher.model, path, patcher.object_patches_backup.pop(path))


def borrow(patcher: ModelPatcher, path: str, layer: nn.Module, device: torch.device) -> nn.Module:
    """A throwaway copy of the layer with its LoRAs, which streams its weights to the device of its input."""
    shell = _shell(layer)
    keys = [f"{path}.{name}" for name, _ in shell.named_parameters()]
    if any(key in patcher.patches or key in patcher.weight_wrapper_patches for key in keys):
        helper = _patcher_for({path: shell}, patcher, device)
        for key in keys:
            helper.patch_weight_to_device(key, device_to=device)
            owner, _, name = key.rpartition(".")
            setattr(helper.get_model_object(owner), f"{name}_function", patcher.weight_wrapper_patches.get(key, []))
    return shell


class Residence:
    """Copies of layers that stay loaded on another device, under the host's memory manager."""

    def __init__(self, patcher: ModelPatcher, layers: dict[str, nn.Module], device: torch.device) -> None:
        self.layers = {path: _shell(layer) for path, layer in layers.items()}
        self.patcher = _patcher_for(self.layers, patcher, device)

    def load(self, main: ModelPatcher) -> None:
        _share_patches(main, self.patcher)
        comfy.model_management.load_models_gpu([self.patcher], force_full_load=True)

    def unload(self) -> None:
        self.patcher.detach()


def working_on(device: torch.device) -> AbstractContextManager[Any]:
    """Custom kernels launch on the current device, whatever their tensors say."""
    return torch.cuda.device(device) if has_streams(device) else nullcontext()


def _shell(layer: nn.Module) -> nn.Module:
    """Shares the layer's memory, but can be moved and patched without touching the layer."""
    shell = copy.copy(layer)
    state = vars(shell)
    for name in [name for name in state if name.startswith(_LOAD_MARKS) or name.endswith("_function")]:
        del state[name]
    state["_parameters"] = {name: copy.copy(parameter) for name, parameter in layer._parameters.items()}
    state["_buffers"] = dict(layer._buffers)
    state["_modules"] = {name: _shell(child) for name, child in layer.named_children()}
    if hasattr(shell, "comfy_cast_weights"):
        state.update(comfy_cast_weights=True, weight_function=[], bias_function=[])
    return shell


class FluxSteepOffloadedLayers(nn.Module):
    """The host's log shows this name."""


def _patcher_for(layers: dict[str, nn.Module], main: ModelPatcher, device: torch.device) -> ModelPatcher:
    holder = FluxSteepOffloadedLayers()
    for path, layer in layers.items():
        parent: nn.Module = holder
        *folders, name = path.split(".")
        for folder in folders:
            if not hasattr(parent, folder):
                parent.add_module(folder, nn.Module())
            parent = getattr(parent, folder)
        parent.add_module(name, layer)
    # GGUF patches weights in its own way. Dynamic loading is for weights that need not stay.
    patcher = (ModelPatcher if main.is_dynamic() else type(main))(holder, device, torch.device("cpu"))
    _share_patches(main, patcher)
    return patcher


def _share_patches(main: ModelPatcher, other: ModelPatcher) -> None:
    other.patches, other.weight_wrapper_patches = main.patches, main.weight_wrapper_patches
    other.force_cast_weights, other.patches_uuid = main.force_cast_weights, main.patches_uuid

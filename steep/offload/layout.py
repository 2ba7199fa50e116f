"""Decides which layers go where, and says why."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from comfy.model_patcher import ModelPatcher

from ..conds import Cond
from ..families import FAMILIES, Family, describe, family_of
from .devices import CPU, device_name, named_device, other_gpus_with_room
from .estimate import Workload, matmul_rate, time_change
from .layers import layer_at, weight_bytes
from .link import link_speed
from .modulation import linear_of
from .places import Layout
from .text_stream import text_layer_paths, text_modulation_paths

MODULATION, TEXT = "Modulation Offload", "Text Stream Offload"
MAX_SLOWDOWN = 0.05
TYPICAL_TOKENS = (4096, 512)  # until a run shows the real ones


@dataclass
class Decision:
    layout: Layout = field(default_factory=dict)
    modulation_paths: list[str] = field(default_factory=list)
    text_device: torch.device | None = None
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    figures: dict[str, Any] = field(default_factory=dict)


def decide(patcher: ModelPatcher, requests: dict[str, str], tokens: tuple[int, int] = TYPICAL_TOKENS) -> Decision:
    """`requests` gives each offload node's `device`; `tokens` counts image and text tokens."""
    names = " and ".join(requests)
    if patcher.get_additional_models_with_key("multigpu"):
        raise ValueError(f"{names} cannot be combined with CFG Split, which copies the whole model to each GPU.")
    family = family_of(patcher.get_model_object("diffusion_model"))
    if family is None:
        known = ", ".join(each.name for each in FAMILIES if each.text_half)
        raise ValueError(f"{names} cannot reach the layers of {describe(patcher)}. Supported: {known}.")
    decider = _Decider(patcher, family, MODULATION in requests)
    if TEXT in requests:
        decider.place_text(requests[TEXT], tokens)
    if MODULATION in requests:
        decider.place_modulation(requests[MODULATION])
    if _others_are_tied_to(patcher, list(decider.decision.layout)):
        return Decision(warnings=[f"{names} moved nothing: a bypass LoRA or another node is tied to those layers."])
    return decider.decision


def _others_are_tied_to(patcher: ModelPatcher, paths: list[str]) -> bool:
    """Such patches reach into the original layers, so a copy elsewhere would run without them."""
    inside = tuple(f"{path}." for path in paths)
    return bool(paths and patcher.injections) or any(key.startswith(inside) for key in patcher.object_patches)


class _Decider:
    def __init__(self, patcher: ModelPatcher, family: Family, moves_modulation: bool) -> None:
        self.patcher, self.family, self.moves_modulation = patcher, family, moves_modulation
        self.transformer, self.main = patcher.get_model_object("diffusion_model"), patcher.load_device
        self.decision = Decision()

    def place_modulation(self, name: str) -> None:
        decision, paths = self.decision, self.family.modulation_layers(self.transformer)
        if not paths:
            decision.notes.append(f"{MODULATION} moved nothing: {self.family.name} has next to no such weights.")
            return
        unplaced = [path for path in paths if path not in decision.layout]
        device = self._named(MODULATION, name) or next(iter(self._gpus_with_room(unplaced)), CPU)
        decision.layout |= dict.fromkeys(unplaced, None if device is CPU else device)
        decision.modulation_paths = paths
        size = self._bytes(unplaced)
        decision.figures["modulation"] = {"device": device_name(device), "weight_bytes": size}
        decision.notes.append(f"{MODULATION}: {_gigabytes(size)} on {device_name(device)}.")

    def place_text(self, name: str, tokens: tuple[int, int]) -> None:
        decision, paths = self.decision, text_layer_paths(self.family, self.transformer)
        if not paths:
            decision.notes.append(f"{TEXT} moved nothing: it does not support {self.family.name}.")
            return
        paths += text_modulation_paths(self.family, self.transformer) if self.moves_modulation else []
        named = self._named(TEXT, name)
        changes = {
            each: self._time_change(each, tokens) for each in ([named] if named else self._gpus_with_room(paths))
        }
        if not changes:
            decision.notes.append(f"{TEXT} moved nothing: there is no second GPU with room.")
            return
        device = min(changes, key=changes.__getitem__)
        speed, expected = None, "as fast as before"
        if device != self.main:
            speed, direction = link_speed(self.main, device), "slower" if changes[device] > 0 else "faster"
            expected = f"about {abs(changes[device]):.0%} {direction} over a link of {speed / 1e9:.1f} GB/s"
        if not named and changes[device] > MAX_SLOWDOWN:
            decision.notes.append(f"{TEXT} moved nothing: on {device_name(device)} sampling would be {expected}.")
            return
        decision.layout |= dict.fromkeys(paths, device)
        decision.text_device, size = device, self._bytes(paths)
        figures = {"weight_bytes": size, "link_bytes_per_second": speed, "expected_time_change": changes[device]}
        decision.figures["text_stream"] = {"device": device_name(device), **figures}
        decision.notes.append(f"{TEXT}: {_gigabytes(size)} on {device_name(device)}, expected to be {expected}.")

    def _named(self, node: str, name: str) -> torch.device | None:
        return named_device(name, self.main, lambda notice: self.decision.warnings.append(f"{node}: {notice}"))

    def _bytes(self, paths: list[str]) -> int:
        return weight_bytes(layer_at(self.patcher, path) for path in paths)

    def _gpus_with_room(self, paths: list[str]) -> list[torch.device]:
        placed = self.decision.layout.items()
        return other_gpus_with_room(self.main, lambda gpu: self._bytes(paths + [p for p, on in placed if on == gpu]))

    def _time_change(self, device: torch.device, tokens: tuple[int, int]) -> float:
        if device == self.main:
            return 0.0
        assert self.family.text_half is not None
        counts = {kind: len(getattr(self.transformer, name)) for kind, name in self.family.blocks.items()}
        width = linear_of(layer_at(self.patcher, text_modulation_paths(self.family, self.transformer)[0])).in_features
        dtype = self.patcher.model.manual_cast_dtype or self.patcher.model_dtype()
        blocks = counts["double_block"], counts.get("single_block", 0)
        work = Workload(width, *blocks, *tokens, dtype.itemsize, self.family.text_half.overlap)
        return time_change(
            work, matmul_rate(self.main, dtype), matmul_rate(device, dtype), link_speed(self.main, device)
        )


def tokens_in(noise: torch.Tensor, conds: list[Cond]) -> tuple[int, int]:
    lengths = [cond["cross_attn"].shape[1] for cond in conds if "cross_attn" in cond]
    return math.prod(noise.shape[2:]) // 4, max(lengths, default=TYPICAL_TOKENS[1])


def _gigabytes(size: int) -> str:
    return f"{size / 1e9:.2f} GB" if size >= 1e8 else f"{size / 1e6:.1f} MB"

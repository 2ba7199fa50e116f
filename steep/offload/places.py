"""Where each moved layer lives during a run."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from comfy.model_patcher import ModelPatcher
from torch import nn

from .layers import Residence, borrow, stand_ins, working_on

Layout = dict[str, torch.device | None]  # None: in system memory, and streamed through the main device for each use


class Places:
    """Outlives a run, so that resident layers stay loaded."""

    def __init__(self, patcher: ModelPatcher, layout: Layout) -> None:
        self.layout = layout
        by_path = stand_ins(patcher)
        self.layers = {path: by_path[path].layer for path in layout}
        self.residences: dict[torch.device, Residence] = {}
        self.patcher: ModelPatcher | None = None  # during a run

    def suits(self, patcher: ModelPatcher, layout: Layout) -> bool:
        return layout == self.layout and all(each.layer is self.layers[p] for p, each in stand_ins(patcher).items())

    @contextmanager
    def loaded(self, patcher: ModelPatcher) -> Iterator[None]:
        """Enter this after the main model has loaded: only then are the layers free of other branches' LoRAs."""
        for layer in self.layers.values():
            layer.cpu()  # --highvram and --gpu-only leave them on the main GPU
        for device in {device for device in self.layout.values() if device is not None}:
            if device not in self.residences:
                layers = {path: layer for path, layer in self.layers.items() if self.layout[path] == device}
                self.residences[device] = Residence(patcher, layers, device)
            self.residences[device].load(patcher)
        self.patcher, by_path = patcher, stand_ins(patcher)
        try:
            for residence in self.residences.values():
                for path, layer in residence.layers.items():
                    by_path[path].source = layer
            yield
        finally:
            self.patcher = None
            for stand_in in by_path.values():
                stand_in.source = stand_in.layer

    def unload(self) -> None:
        for residence in self.residences.values():
            residence.unload()

    def is_resident(self, path: str) -> bool:
        return self.layout[path] is not None

    def device(self, path: str) -> torch.device:
        """Where the layer computes."""
        assert self.patcher is not None
        return self.layout[path] or self.patcher.load_device

    @contextmanager
    def using(self, path: str) -> Iterator[nn.Module]:
        device = self.device(path)
        with working_on(device):
            if self.is_resident(path):
                yield self.residences[device].layers[path]
            else:
                yield borrow(self.patcher, path, self.layers[path], device)

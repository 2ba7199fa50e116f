"""A quantised model with the traits of ComfyUI-GGUF's that matter when layers are moved.

Its weights are a tensor subclass that will not be cloned or detached, it reports them as meta tensors, and its own
patcher hangs LoRAs on those tensors for the layer to apply at each call.
"""

import comfy.lora
import comfy.model_patcher
import comfy.ops
import torch

from support import load_small

STEP = 1 / 64


class PackedTensor(torch.Tensor):
    def detach(self, *_):
        return self

    clone = detach

    def to(self, *args, **kwargs):
        moved = super().to(*args, **kwargs)
        vars(moved).update(vars(self))
        return moved


class PackedLinear(comfy.ops.manual_cast.Linear):
    def forward(self, x):
        weight = self.weight.as_subclass(torch.Tensor).to(x) * STEP
        if patches := getattr(self.weight, "patches", None):
            weight = comfy.lora.calculate_weight(patches, weight, "weight")
        return torch.nn.functional.linear(x, weight, self.bias.to(x))

    def _save_to_state_dict(self, destination, prefix, keep_vars):
        destination.update(
            {prefix + name: torch.empty_like(each, device="meta") for name, each in self.named_parameters()}
        )


class PackedPatcher(comfy.model_patcher.ModelPatcher):
    def patch_weight_to_device(self, key, device_to=None, **_):
        weight = self.get_model_object(key)
        if isinstance(weight, PackedTensor):
            weight.patches = self.patches.get(key)


def load_packed():
    model = load_small()
    for name, layer in model.model.named_modules():
        if "blocks" in name and isinstance(layer, torch.nn.Linear):
            layer.__class__ = PackedLinear
            packed = (layer.weight / STEP).round().clamp(-127, 127).to(torch.int8).as_subclass(PackedTensor)
            layer.weight = torch.nn.Parameter(packed, requires_grad=False)
    return PackedPatcher(model.model, model.load_device, model.offload_device)

"""A loader that gives the small model, with stand-ins for its CLIP and VAE, so that real workflows run unchanged."""

import comfy.sd
import torch

from tools.small_model import SmallModel

SMALL = SmallModel()


class Clip:
    def tokenize(self, text):
        return len(text) % 64

    def encode_from_tokens_scheduled(self, tokens):
        return SMALL.prompt(tokens)


class Vae:
    def decode(self, latent):
        return SMALL.decode(latent)

    def encode(self, pixels):
        return torch.nn.functional.interpolate(pixels.mean(-1)[:, None], (16, 16)).repeat(1, 16, 1, 1)


class SmallLoaders:
    RETURN_TYPES = ("MODEL", "CLIP", "VAE")
    FUNCTION = "load"
    CATEGORY = "tests"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {}}

    def load(self):
        return comfy.sd.load_diffusion_model(str(SMALL.file)), Clip(), Vae()


NODE_CLASS_MAPPINGS = {"SmallLoaders": SmallLoaders}

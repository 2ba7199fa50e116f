"""The small trained FLUX.1 models, with their stand-ins for the text encoders and the VAE."""

from pathlib import Path
from typing import Any

import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor

FOLDER = Path(__file__).parent
NAMES = ("shapes", "mosaics")  # defaults are tuned on the first; the second only checks them
TUNING_PROMPTS, REPORT_PROMPTS = range(32), range(32, 64)


class SmallModel:
    def __init__(self, name: str = "shapes") -> None:
        self.file = FOLDER / f"{name}.safetensors"
        self.extras = load_file(FOLDER / f"{name}.extras.safetensors")

    def prompt(self, index: int | slice) -> list[Any]:
        """One of the 64 prompts, or a batch of them."""
        rows = slice(index, index + 1) if isinstance(index, int) else index
        return [[self.extras["context"][rows], {"pooled_output": self.extras["pooled"][rows], "guidance": 3.5}]]

    def empty_prompt(self) -> list[Any]:
        pooled = self.extras["empty_pooled"][None]
        return [[self.extras["empty_context"][None], {"pooled_output": pooled, "guidance": 3.5}]]

    def decode(self, latent: Tensor) -> Tensor:
        """A sampler's result as pictures in the host's layout."""
        from comfy.latent_formats import Flux

        channels = Flux().process_in(latent.float()).movedim(1, -1)
        patches = F.linear(channels, self.extras["decode_weight"], self.extras["decode_bias"])
        return F.pixel_shuffle(patches.movedim(-1, 1), 4).clamp(0, 1).movedim(1, -1)

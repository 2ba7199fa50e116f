"""Whether a second device for the text stream makes a step faster or slower, from arithmetic and measured rates."""

import functools
import time
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Workload:
    """One model call."""

    width: int
    double_blocks: int
    single_blocks: int
    image_tokens: int
    text_tokens: int
    value_bytes: int
    overlap: float  # the share of a block's image half that runs while the text is away

    def half_block(self, tokens: int) -> float:
        """Operations in query, key, value, output and a fourfold MLP."""
        return 2 * 12 * self.width**2 * tokens

    @property
    def attention(self) -> float:
        return 4 * self.width * (self.image_tokens + self.text_tokens) ** 2

    @property
    def bytes_per_block(self) -> int:
        return 4 * self.text_tokens * self.width * self.value_bytes


def time_change(work: Workload, main_rate: float, second_rate: float, link_speed: float) -> float:
    """-0.02 means 2% faster. Rates are operations a second; the link's speed is bytes a second."""
    text, image = work.half_block(work.text_tokens), work.half_block(work.image_tokens)
    step = (work.double_blocks + work.single_blocks) * (text + image + work.attention) / main_rate
    away = text / second_rate + work.bytes_per_block / link_speed
    waited = max(away - work.overlap * image / main_rate, 0)
    return work.double_blocks * (waited - text / main_rate) / step


@functools.cache
def matmul_rate(device: torch.device, dtype: torch.dtype) -> float:
    """Operations a second, measured once."""
    rows, width = (2048, 4096) if device.type == "cuda" else (128, 1024)
    matrix = torch.full((width, width), 1 / width, device=device, dtype=dtype)

    def product() -> float:
        start = time.perf_counter()
        torch.nn.functional.linear(matrix[:rows], matrix)[0, 0].item()
        return time.perf_counter() - start

    return 2 * rows * width**2 / min(product() for _ in range(4))

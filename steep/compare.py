"""How close two batches of pictures are. Pictures are [batch, height, width, channels] in 0..1."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

IDENTICAL_DB = 100.0  # stands for infinity, which JSON lacks
DIFFERENCE_GAIN = 8
_WINDOW, _SPREAD, _STRIP = 11, 1.5, 96


@dataclass(frozen=True)
class Comparison:
    psnr: float
    ssim: float
    difference: Tensor


def compare(reference: Tensor, image: Tensor) -> Comparison:
    """Means over the batch. One reference may serve a whole batch."""
    if reference.shape[1:3] != image.shape[1:3]:
        sizes = [f"{each.shape[2]}x{each.shape[1]}" for each in (reference, image)]
        raise ValueError(f"The reference is {sizes[0]} and the image is {sizes[1]}; they must be the same size.")
    if len(reference) not in (1, len(image)):
        raise ValueError(f"There are {len(reference)} references for {len(image)} images; give one, or one for each.")
    if min(image.shape[1:3]) < _WINDOW:
        raise ValueError(f"SSIM needs pictures of at least {_WINDOW}x{_WINDOW} pixels.")
    reference, image = torch.broadcast_tensors(*(each[..., :3].float().cpu() for each in (reference, image)))
    if not (reference.isfinite().all() and image.isfinite().all()):
        raise ValueError("A picture holds NaN or infinity, so the sampler or the decoder before this node failed.")
    similarity = sum(map(ssim, reference, image)) / len(image)
    return Comparison(psnr(reference, image), similarity, ((reference - image).abs() * DIFFERENCE_GAIN).clamp(max=1))


def psnr(reference: Tensor, image: Tensor, peak: float = 1.0) -> float:
    errors = (reference - image).square().flatten(1).mean(1) / peak**2
    return (-10 * errors.log10()).clamp(max=IDENTICAL_DB).mean().item()


def ssim(reference: Tensor, image: Tensor) -> float:
    """Of one picture, after Wang et al. (2004): a Gaussian window, averaged over places and channels."""
    rows = len(image) - _WINDOW + 1
    # In overlapping strips that fit the CPU's cache.
    strips = (slice(top, top + _STRIP + _WINDOW - 1) for top in range(0, rows, _STRIP))
    return sum(_similarity(reference[strip], image[strip]).mean((0, 2)).sum().item() for strip in strips) / rows


def _similarity(reference: Tensor, image: Tensor) -> Tensor:
    x, y = reference.movedim(-1, 0), image.movedim(-1, 0)
    mean_x, mean_y, squares, product = _blur(torch.cat([x, y, x * x + y * y, x * y])).chunk(4)
    mean_squares, mean_product = mean_x**2 + mean_y**2, mean_x * mean_y
    brightness = (2 * mean_product + 0.01**2) / (mean_squares + 0.01**2)
    structure = (2 * (product - mean_product) + 0.03**2) / (squares - mean_squares + 0.03**2)
    return brightness * structure


def _blur(planes: Tensor) -> Tensor:
    taps = (-0.5 * ((torch.arange(_WINDOW) - _WINDOW // 2) / _SPREAD) ** 2).softmax(0).expand(len(planes), 1, 1, -1)
    return F.conv2d(F.conv2d(planes, taps, groups=len(planes)), taps.mT, groups=len(planes))

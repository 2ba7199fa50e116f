"""Train a small FLUX.1 by rectified flow. It is timed by the clock, so each run gives other weights."""

import argparse
import time
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import Tensor

from ..random_models import transformer
from .pictures import MAKERS


def fit_codec(pictures: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
    """Latents, and the linear decoder for them: the 16 main components of 4x4 patches."""
    patches = F.pixel_unshuffle(pictures, 4).movedim(1, -1)
    mean = patches.mean((0, 1, 2))
    variances, basis = torch.linalg.eigh((patches[:2000] - mean).reshape(-1, 48).T.cov())
    gain = variances[-16:] ** -0.3  # partial whitening: a VAE's channels are far more even than principal components
    gain /= (variances[-16:] * gain**2).mean().sqrt()
    latents = ((patches - mean) @ basis[:, -16:] * gain).movedim(-1, 1)
    return latents, {"decode_weight": basis[:, -16:] / gain, "decode_bias": mean}


class Muon(torch.optim.Optimizer):
    """Orthogonalised momentum in fp32. Torch's own works in bf16, which crawls on a CPU without it."""

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        rate = self.param_groups[0]["lr"]
        for weight in self.param_groups[0]["params"]:
            momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight)).lerp_(weight.grad, 0.05)
            tall = weight.shape[0] > weight.shape[1]
            update = weight.grad.lerp(momentum, 0.95)
            update = (update.T if tall else update) / update.norm().clamp(1e-7)
            for _ in range(5):  # Newton-Schulz
                gram = update @ update.T
                update = 3.4445 * update + (2.0315 * gram @ gram - 4.775 * gram) @ update
            weight.mul_(1 - 0.02 * rate).sub_(update.T if tall else update, alpha=rate * 0.2 * max(weight.shape) ** 0.5)


def pool(context: Tensor) -> Tensor:
    return context.sum(-2)[..., :16] / 2


def train(latents: Tensor, context: Tensor, empty: Tensor, minutes: float, batch: int) -> dict[str, Tensor]:
    model = transformer("flux", device=latents.device, depth=2, depth_single_blocks=4).requires_grad_()
    inner: list[Tensor] = []
    outer: list[Tensor] = []
    for name, parameter in model.named_parameters():
        modulates = ".lin." in name or "final" in name
        parameter.data.mul_(0 if modulates else 1)
        (inner if parameter.ndim == 2 and "blocks" in name and not modulates else outer).append(parameter)
    optimisers = [
        Muon(inner, {"lr": 0.0}),
        torch.optim.AdamW(outer, betas=(0.9, 0.98), weight_decay=0.02, fused=True),
    ]
    start, step = time.time(), 0
    while (done := (time.time() - start) / 60 / minutes) < 1:
        rows = torch.randint(len(latents), (batch,))
        clean, noise = latents[rows], torch.randn_like(latents[rows])
        sigma = (torch.randn(batch) * 1.3 + 0.9).sigmoid()
        text = torch.where(torch.rand(batch, 1, 1) < 0.1, empty, context[rows])
        # The host's blocks add in place, so backward gets copies.
        with torch.autograd.graph.saved_tensors_hooks(lambda saved: saved.detach().clone(), lambda saved: saved):
            noisy = clean.lerp(noise, sigma[:, None, None, None])
            loss = F.mse_loss(model(noisy, sigma, text, pool(text), torch.full((batch,), 3.5)), noise - clean)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        step += 1
        for optimiser in optimisers:
            optimiser.param_groups[0]["lr"] = 3e-3 * min(step / 60, 1, (1 - done) / 0.6)
            optimiser.step()
            optimiser.zero_grad()
        if step % 200 == 1:
            print(f"step {step}, {done:.0%}, loss {loss.item():.4f}", flush=True)
    return {name: weight.half() for name, weight in model.state_dict().items()}


def main() -> None:
    import comfy.model_management

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pictures", choices=MAKERS)
    parser.add_argument("minutes", type=float)
    parser.add_argument("out", type=Path, help="the model's file; its prompts and decoder go beside it")
    parser.add_argument("--batch", type=int, default=48)
    parser.add_argument("--side", type=int, default=64, help="of the pictures, in pixels")
    arguments = parser.parse_args()

    comfy.model_management.in_training = True
    torch.set_default_device(comfy.model_management.get_torch_device())
    torch.set_float32_matmul_precision("high")
    made = [MAKERS[arguments.pictures](1000, arguments.side) for _ in range(40)]
    pictures, words = (torch.cat(parts) for parts in zip(*made, strict=True))
    latents, extras = fit_codec((pictures + 0.015 * torch.randn_like(pictures)).clamp(0, 1))
    vocabulary = torch.randn(64, 32)
    context, empty = vocabulary[F.pad(words, (0, 1), value=63)], vocabulary[63].expand(4, 32)
    save_file(train(latents, context, empty, arguments.minutes, arguments.batch), arguments.out)
    extras |= {"context": context[:64], "pooled": pool(context[:64]), "empty_context": empty}
    extras["empty_pooled"] = pool(empty)
    packed = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in extras.items()}
    save_file(packed, arguments.out.with_suffix(".extras.safetensors"))


if __name__ == "__main__":
    main()

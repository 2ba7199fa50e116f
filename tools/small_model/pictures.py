"""Generated training pictures. Each maker gives [n, 3, side, side] pictures and the three words that name each."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor


def _grid(side: int) -> tuple[Tensor, ...]:
    return torch.meshgrid([torch.linspace(-1, 1, side)] * 2, indexing="ij")


def _uniform(n: int, low: float, high: float) -> Tensor:
    return torch.rand(n, 1, 1) * (high - low) + low


def _pick(options: list[Tensor], choice: Tensor) -> Tensor:
    return torch.stack(options, 1)[torch.arange(len(choice)), choice]


def _cloud(n: int, cells: int, side: int) -> Tensor:
    return F.interpolate(torch.randn(n, 1, cells, cells), side, mode="bicubic")[:, 0]


def shapes(n: int, side: int) -> tuple[Tensor, Tensor]:
    """Two shaded shapes on a patterned ground; the words name shapes, colours and ground, not places."""
    y, x = _grid(side)
    palette = torch.tensor([[18, 3, 2], [2, 14, 4], [3, 6, 18], [19, 17, 2], [18, 18, 18], [14, 4, 16]]) / 20
    ground, angle = torch.randint(4, (n,)), _uniform(n, 0, math.pi)
    ramp = x * angle.cos() + y * angle.sin()
    wave = (ramp * _uniform(n, 8, 16) + _uniform(n, 0, 6.3)).sin()
    horizon = ((y - _uniform(n, -0.4, 0.4)) * 30).tanh()
    tone = _pick([ramp, wave, _cloud(n, 5, side) * 0.6, horizon], ground)
    picture = (0.35 + 0.18 * tone)[:, None] * (torch.rand(n, 3, 1, 1) * 0.7 + 0.6)
    words = [ground]
    for slot in range(2):
        kind, colour = torch.randint(4, (n,)), torch.randint(6, (n,))
        size, angle = _uniform(n, 0.28, 0.5), _uniform(n, 0, 6.3)
        dx, dy = x - _uniform(n, -0.5, 0.5), y - _uniform(n, -0.5, 0.5)
        p, q = dx * angle.cos() + dy * angle.sin(), dy * angle.cos() - dx * angle.sin()
        disc, square = p.hypot(q) - size, p.abs().maximum(q.abs()) - size * 0.8
        ring = (p.hypot(q) - size * 0.8).abs() - size * 0.25
        triangle = (p.abs() * 0.866 + q * 0.5).maximum(-q) - size * 0.55
        inside = (-60 * _pick([disc, square, ring, triangle], kind)).sigmoid()[:, None]
        shade = (0.85 - 0.15 * (dx + dy) / size)[:, None]
        picture = picture.lerp(palette[colour][:, :, None, None] * shade, inside)
        words.append(4 + slot * 24 + kind * 6 + colour)
    return picture, torch.stack(words, 1)


def mosaics(n: int, side: int) -> tuple[Tensor, Tensor]:
    """Warped, textured tiles with dark joints; the words name the tile count, the hue and the texture."""
    y, x = _grid(side)
    count, hue, texture = torch.randint(4, (n,)), torch.randint(12, (n,)), torch.randint(4, (n,))
    x, y = x + 0.12 * _cloud(n, 4, side), y + 0.12 * _cloud(n, 4, side)
    centres = torch.rand(2, n, 9, 1, 1) * 2 - 1
    unused = (torch.arange(9) >= 3 + 2 * count[:, None])[..., None, None]
    nearest = ((x[:, None] - centres[0]).hypot(y[:, None] - centres[1]) + 9 * unused).topk(2, 1, largest=False)
    hues = hue[:, None, None] * math.pi / 6 + 0.8 * torch.randn(n, 1, 9) + torch.arange(3)[:, None] * math.tau / 3
    colours = (0.6 + 0.35 * hues.cos()) * (0.5 + 0.5 * torch.rand(n, 1, 9))
    picture = colours.gather(2, nearest.indices[:, :1].flatten(2).expand(-1, 3, -1)).unflatten(2, (side, side))
    reach, next_reach = nearest.values.unbind(1)
    grain = sum(_cloud(n, cells, side) * cells**-0.5 for cells in (4, 8, 16, 32))
    pattern = _pick([1 - 2 * reach, (reach * 24).sin(), (x * 14).sin() * (y * 14).sin(), grain + 0 * x], texture)
    joints = ((next_reach - reach) * 25).tanh()
    return picture * ((0.85 + 0.2 * pattern) * joints)[:, None], torch.stack([count, 4 + hue, 16 + texture], 1)


MAKERS = {"shapes": shapes, "mosaics": mosaics}

"""Sorts a transformer's layers into kinds of work and streams, by their names."""

import re
from collections.abc import Iterator
from typing import Any

from torch import nn

KINDS = ("Attention", "Projections", "MLP", "Modulation", "Embeddings", "Rest")
STREAMS = ("image", "text", "single", "shared")

Shares = dict[tuple[str, str], float]  # (kind, stream) -> the part of a layer that belongs there

_BLOCK = re.compile(r"\w*blocks\.\d+\.")
_MODULATION = re.compile(r"(_mod|modulation(_img|_txt)?|distilled_guidance_layer)$")
_MLP = re.compile(r"(mlp|ffn|mlp_act)$")
_TEXT = re.compile(r"txt|context|add_")


def stream_of(path: str) -> str:
    if not _BLOCK.match(path):
        return "shared"
    return "single" if path.startswith("single") else "text" if _TEXT.search(path) else "image"


def parts(module: nn.Module, prefix: str = "") -> Iterator[tuple[nn.Module, Shares]]:
    """The outermost layers that do one kind of work."""
    for name, child in module.named_children():
        path, stream = prefix + name, stream_of(prefix + name)
        if _MODULATION.search(path):
            yield child, {("Modulation", stream): 1.0}
        elif stream == "single" and name in ("linear1", "linear2"):
            # One fused layer does both, so its time is shared out by width.
            widths: Any = child.in_features, child.out_features
            share = (3 if name == "linear1" else 1) * min(widths) / max(widths)
            yield child, {("Projections", stream): share, ("MLP", stream): 1 - share}
        elif stream != "shared" and _MLP.search(path):
            yield child, {("MLP", stream): 1.0}
        elif stream != "shared" and hasattr(child, "in_features"):
            yield child, {("Projections", stream): 1.0}
        elif not prefix and re.search(r"_in$|embed", name):
            yield child, {("Embeddings", stream): 1.0}
        else:
            yield from parts(child, f"{path}.")

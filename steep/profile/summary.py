"""A profile as figures, and what each remedy could save at most."""

from collections.abc import Mapping
from typing import Any

from ..forecast.plan import DEFAULT_FULL_STEPS
from .parts import KINDS, STREAMS

Cells = Mapping[tuple[str, str], float]


def summarise(seconds: Cells, weight_bytes: Cells, step_seconds: float, steps: int) -> dict[str, Any]:
    total = sum(seconds.values())
    cells = [(kind, stream) for kind in KINDS for stream in STREAMS]
    rows = [
        {
            "kind": cell[0],
            "stream": cell[1],
            "seconds": seconds.get(cell, 0.0),
            "share": seconds.get(cell, 0.0) / total,
            "weight_bytes": round(weight_bytes.get(cell, 0)),
        }
        for cell in cells
        if seconds.get(cell) or weight_bytes.get(cell)
    ]

    def saving(name: str, kinds: tuple[str, ...], streams: tuple[str, ...] = STREAMS, frees: bool = False) -> Any:
        chosen = [cell for cell in cells if cell[0] in kinds and cell[1] in streams]
        freed = round(sum(weight_bytes.get(cell, 0) for cell in chosen)) if frees else 0
        return {"name": name, "share": sum(seconds.get(cell, 0.0) for cell in chosen) / total, "weight_bytes": freed}

    in_blocks = 1 - seconds.get(("Embeddings", "shared"), 0.0) / total
    skippable = max(1 - DEFAULT_FULL_STEPS / steps, 0)
    savings = [
        {"name": f"Forecast Cache with {DEFAULT_FULL_STEPS} passes", "share": skippable, "weight_bytes": 0},
        {"name": "TeaCache Apply with as many passes", "share": skippable * in_blocks, "weight_bytes": 0},
        saving("Modulation Offload", ("Modulation",), frees=True),
        saving("Text Stream Offload", ("Projections", "MLP"), ("text",), frees=True),
        saving("A faster attention kernel", ("Attention",)),
    ]
    return {"step_seconds": step_seconds, "rows": rows, "savings": savings}

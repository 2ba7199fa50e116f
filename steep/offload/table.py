"""Modulation values for a whole schedule, found again by the conditioning vector that they belong to."""

from collections.abc import Hashable
from dataclasses import dataclass

import torch
from torch import Tensor

from .link import Parcel

MAX_BYTES = 256_000_000  # 120 rows of FLUX.1 in bf16; a longer run is tabled a part at a time


@dataclass
class Table:
    origin: Hashable  # the weights, prompts and sigmas that made it
    vectors: Tensor  # [rows, width]
    values: dict[str, Parcel]  # for each layer, [rows, its output width]

    def rows_for(self, vectors: Tensor) -> Tensor | None:
        """None unless each vector is in the table, to within the rounding of a differently batched product."""
        wanted = vectors.flatten(0, -2).float()
        distances = torch.cdist(wanted, self.vectors.float(), compute_mode="donot_use_mm_for_euclid_dist")
        nearest = distances.min(1)
        tolerance = max(torch.finfo(vectors.dtype).eps, 2e-6) * torch.linalg.vector_norm(wanted, dim=1)
        return nearest.indices if (nearest.values <= tolerance).all() else None

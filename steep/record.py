"""What happened in one sampling run."""

from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from torch import Tensor

from .clock import Stamp


class Schedule:
    """A run's sigmas, and the step that an evaluation belongs to."""

    def __init__(self, sigmas: list[float]) -> None:
        self.sigmas = sigmas
        self.steps = max(len(sigmas) - 1, 0)
        self.falls = all(high > low for high, low in pairwise(sigmas))
        # Samplers reach a schedule point through logarithms and back, so allow for rounding.
        self._edges = [-(low + (high - low) * 0.01) for high, low in pairwise(sigmas)]

    def step_at(self, sigma: float, steps_finished: int) -> int:
        """By sigma where that is unambiguous, else by the sampler's own count."""
        step = bisect_right(self._edges, -sigma) if self.falls else steps_finished
        return max(min(step, self.steps - 1), 0)


@dataclass
class Evaluation:
    """One request from the sampler for a denoised latent. It takes one model call per batch of conds."""

    sigma: Tensor
    steps_finished: int
    start: Stamp
    end: Stamp | None = None
    calls: int = 0  # entered the model
    emptied: int = 0  # entered it, and skipped its blocks
    avoided: int = 0  # never entered it
    reason: str = ""
    measure: float | Tensor | None = None  # the chart's value; a tensor is read only after the run

    @property
    def computed(self) -> int:
        return self.calls - self.emptied

    @property
    def skipped(self) -> int:
        return self.emptied + self.avoided


@dataclass
class Record:
    schedule: Schedule
    evaluations: list[Evaluation] = field(default_factory=list)
    stray_calls: int = 0  # made by a sampler or guider that goes round the host's evaluation
    steps_finished: int = 0
    cache: str | None = None
    threshold: float | None = None
    cache_bytes: int = 0
    why_no_skips: str | None = None  # the cause and the setting to change; shown only if nothing was skipped
    tip: str | None = None  # for the panel, not for every line of the log
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    sections: dict[str, Any] = field(default_factory=dict)  # other features' figures, ready for JSON

    def held(self, tensors: Iterable[Tensor | None]) -> None:
        """What the cache holds now; the record keeps the peak."""
        self.cache_bytes = max(self.cache_bytes, sum(tensor.nbytes for tensor in tensors if tensor is not None))

    def note(self, sentence: str) -> None:
        if sentence not in self.notes:
            self.notes.append(sentence)

    def warn(self, sentence: str) -> None:
        if sentence not in self.warnings:
            self.warnings.append(sentence)

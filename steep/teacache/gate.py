"""TeaCache's rule: when a step may reuse the last residual."""

import math
from dataclasses import dataclass
from enum import Enum

import torch
from torch import Tensor

from .coefficients import Polynomial


class Reason(str, Enum):
    FIRST = "first step of this prompt"
    LAST = "last step"
    WINDOW = "outside the window from start_percent to end_percent"
    CAP = "max_skips reached"
    STEERING = "a ControlNet or a hook changed"
    INVALID = "the polynomial is negative or undefined at this change"
    THRESHOLD = "the change reached the threshold"
    SKIP = "the change stayed under the threshold"


@dataclass(frozen=True)
class Settings:
    threshold: float
    start_percent: float = 0.0
    end_percent: float = 1.0
    max_skips: int = 0

    def in_window(self, step: int, steps: int) -> bool:
        # Saved workflows carry float noise such as 0.30000000000000004.
        return self.start_percent - 1e-9 <= step / steps <= self.end_percent + 1e-9


def relative_change(current: Tensor, previous: Tensor) -> Tensor:
    """Summed in fp32, since fp16 would overflow."""
    return (current - previous).abs_().sum(dtype=torch.float32) / previous.abs().sum(dtype=torch.float32)


@dataclass
class Gate:
    """The running sum of one cond."""

    settings: Settings
    polynomial: Polynomial
    accumulated: float = 0.0
    computed_step: int = -1

    def judge(self, change: float | None, step: int, steps: int) -> Reason:
        """`change` is None where there is no earlier input to compare with."""
        if change is None:
            return Reason.FIRST
        rescaled = self.polynomial(change)
        valid = 0 <= rescaled < math.inf
        self.accumulated += rescaled if valid else 0.0
        if step in (0, steps - 1):
            return Reason.LAST if step else Reason.FIRST
        if not self.settings.in_window(step, steps):
            return Reason.WINDOW
        if not valid:
            return Reason.INVALID
        if self.accumulated >= self.settings.threshold:
            return Reason.THRESHOLD
        return Reason.CAP if 0 < self.settings.max_skips < step - self.computed_step else Reason.SKIP

    def computed(self, step: int) -> None:
        self.accumulated, self.computed_step = 0.0, step

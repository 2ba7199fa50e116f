"""Runs the real Text Stream code on two fake GPUs, and replays its operations and waits with stated times.

Fake tensors hold no values, but refuse to mix devices, so a trace also proves the placement.
"""

from collections import defaultdict
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from . import random_models

MAIN, SECOND = torch.device("cuda:0"), torch.device("cuda:1")
# An RTX 4090 peaks at 165 TFLOP/s in bf16 and 1 TB/s; these are stated, not measured.
OPERATIONS_PER_SECOND, BYTES_PER_SECOND, COPY_LATENCY = 140e12, 900e9, 30e-6


@dataclass(frozen=True)
class Event:
    kind: str  # work, mark, send or receive
    device: torch.device  # where it works, or where the copy starts or ends
    amount: float = 0  # seconds of work, or bytes
    after: int | None = None  # the index of the mark or send that it waits for


class _Recorder(TorchDispatchMode):
    """Stands in for the link, and notes every operation on the way."""

    def __init__(self) -> None:
        super().__init__()
        self.events: list[Event] = []

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operation(*args, **(kwargs or {}))
        tensors = [each for each in tree_leaves((result, args)) if isinstance(each, Tensor)]
        name = operation.__name__
        if isinstance(next(iter(tree_leaves(result)), None), Tensor) and not operation.is_view and "empty" not in name:
            formula = flop_registry.get(operation.overloadpacket)
            operations = formula(*args, **(kwargs or {}), out_val=result) if formula else 0
            seconds = max(operations / OPERATIONS_PER_SECOND, sum(each.nbytes for each in tensors) / BYTES_PER_SECOND)
            self.events.append(Event("work", tensors[0].device, seconds))
        return result

    def attention(self, kernel: Any, query: Tensor, *args: Any, **_: Any) -> Tensor:
        """As one fused kernel: without a GPU, torch would pick its slowest."""
        tokens = query.shape[-2]
        self.events.append(Event("work", query.device, 4 * query.numel() * tokens / OPERATIONS_PER_SECOND))
        return query.new_empty(len(query), tokens, query[0].numel() // tokens)

    def mark(self, device: torch.device) -> int:
        self.events.append(Event("mark", device))
        return len(self.events) - 1

    def send(self, tensor: Tensor, target: torch.device, ready: int | None = None) -> tuple[Tensor, int]:
        self.events.append(Event("send", tensor.device, tensor.nbytes, ready))
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=target), len(self.events) - 1

    def receive(self, parcel: tuple[Tensor, int]) -> Tensor:
        self.events.append(Event("receive", parcel[0].device, after=parcel[1]))
        return parcel[0]

    def move(self, tensor: Tensor, target: torch.device, ready: int | None = None) -> Tensor:
        return self.receive(self.send(tensor, target, ready))


def trace(recipe: str, side: int, text_tokens: int, offload: bool, **config: Any) -> list[Event]:
    """One model call. With `offload`, the text half is on the second device and its Modulation on the first."""
    from flux_steep.steep.families import family_of
    from flux_steep.steep.offload.text_stream import TextStream, text_layer_paths

    with FakeTensorMode(), torch.no_grad():
        on_main, on_second = (
            random_models.unfilled(recipe, device, torch.bfloat16, **config) for device in (MAIN, SECOND)
        )
        family = family_of(on_main)
        assert family is not None
        layers = {
            p: on_second.get_submodule(p.removeprefix("diffusion_model.")) for p in text_layer_paths(family, on_main)
        }
        text_width = config.get("context_in_dim", 32)
        shapes = {
            "x": (1, 16, side // 8, side // 8),
            "context": (1, text_tokens, text_width),
            "y": (1, config.get("vec_in_dim", 16)),
        }
        x, context, y = (torch.empty(shape, device=MAIN, dtype=torch.bfloat16) for shape in shapes.values())
        recorder: Any = _Recorder()
        stream = TextStream(family, on_main, recorder, (MAIN, SECOND), lambda path, x: layers[path](x), None)
        with stream.installed() if offload else nullcontext(), recorder:
            on_main(
                x,
                torch.empty(1, device=MAIN),
                context=context,
                y=y,
                transformer_options={"optimized_attention_override": recorder.attention},
            )
    return recorder.events


def replay(events: list[Event], link_speed: float) -> tuple[float, float]:
    """The call's seconds, and how many of them the main device stood waiting. Each direction has its own lane."""
    clocks: defaultdict[torch.device, float] = defaultdict(float)
    lanes: defaultdict[torch.device, float] = defaultdict(float)
    done: list[float] = []
    waited = 0.0
    for event in events:
        ready = clocks[event.device] if event.after is None else done[event.after]
        if event.kind == "send":
            ready = lanes[event.device] = max(ready, lanes[event.device]) + COPY_LATENCY + event.amount / link_speed
        elif event.kind == "receive":
            waited += max(ready - clocks[MAIN], 0) if event.device == MAIN else 0
            clocks[event.device] = max(clocks[event.device], ready)
        else:
            clocks[event.device] += event.amount
        done.append(ready)
    return clocks[MAIN], waited

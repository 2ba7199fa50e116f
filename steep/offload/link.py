"""The one path by which tensors go from one device to another, without holding up either."""

import functools
import time
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..clock import Stamp

Mark = Any  # a point in a device's queue; None on a device that has no queue


@dataclass
class Parcel:
    tensor: Tensor
    arrival: Mark = None


class Link:
    """Copies run on side streams, ordered by events. It also keeps the run's tally."""

    def __init__(self) -> None:
        self.bytes_sent = 0
        self._waits: list[tuple[Stamp, Stamp]] = []
        self._lanes: dict[tuple[torch.device, str], torch.cuda.Stream] = {}

    def mark(self, device: torch.device) -> Mark:
        """Now, in the device's own queue."""
        return torch.cuda.current_stream(device).record_event() if has_streams(device) else None

    def send(self, tensor: Tensor, target: torch.device, ready: Mark = None) -> Parcel:
        """`ready` lets the copy start at an earlier point than the end of the source's queue."""
        self.bytes_sent += tensor.nbytes
        source = tensor.device
        if not has_streams(source):
            return (
                self._upload(Parcel(tensor.pin_memory()), target) if has_streams(target) else Parcel(tensor.to(target))
            )
        outward = self._lane(source, "out")
        outward.wait_event(ready or self.mark(source))
        tensor.record_stream(outward)
        with torch.cuda.stream(outward):
            if _are_peers(source, target):
                with torch.cuda.stream(inward := self._lane(target, "in")):
                    return Parcel(tensor.to(target, non_blocking=True), inward.record_event())
            pinned = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
            staged = Parcel(pinned.copy_(tensor, non_blocking=True), outward.record_event())
        return self._upload(staged, target) if has_streams(target) else staged

    def receive(self, parcel: Parcel) -> Tensor:
        """A GPU's queue waits for the copy. The host waits only if the CPU is the one to use it."""
        if parcel.arrival is not None:
            device = parcel.tensor.device
            before = Stamp(device)
            if has_streams(device):
                torch.cuda.current_stream(device).wait_event(parcel.arrival)
                parcel.tensor.record_stream(torch.cuda.current_stream(device))
            else:
                parcel.arrival.synchronize()
            self._waits.append((before, Stamp(device)))
            parcel.arrival = None
        return parcel.tensor

    def move(self, tensor: Tensor, target: torch.device, ready: Mark = None) -> Tensor:
        return self.receive(self.send(tensor, target, ready))

    def seconds_waited(self, device: torch.device) -> float:
        """How long `device` stood still for copies. Call it once the run is over."""
        return sum(after.seconds_since(before) for before, after in self._waits if before.device == device)

    def _upload(self, staged: Parcel, target: torch.device) -> Parcel:
        inward = self._lane(target, "in")
        if staged.arrival is not None:
            inward.wait_event(staged.arrival)
        with torch.cuda.stream(inward):
            return Parcel(staged.tensor.to(target, non_blocking=True), inward.record_event())

    def _lane(self, device: torch.device, direction: str) -> torch.cuda.Stream:
        if (device, direction) not in self._lanes:
            self._lanes[device, direction] = torch.cuda.Stream(device)
        return self._lanes[device, direction]


@functools.cache
def link_speed(source: torch.device, target: torch.device) -> float:
    """Bytes a second, measured once on a round trip of about one block's traffic."""
    link, load = Link(), torch.ones(8_000_000, dtype=torch.uint8, device=source)

    def round_trip() -> float:
        start = time.perf_counter()
        link.move(link.move(load, target), source)[:1].cpu()
        return time.perf_counter() - start

    return 2 * load.nbytes / min(round_trip() for _ in range(4))


def has_streams(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_available()


def _are_peers(source: torch.device, target: torch.device) -> bool:
    return has_streams(target) and source != target and torch.cuda.can_device_access_peer(source.index, target.index)

"""Time stamps that are true on a GPU and never make the host wait for it."""

import time

import torch


class Stamp:
    """The moment at which `device` gets to this point of its queue."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.wall = time.perf_counter()
        self.event = None
        if device.type == "cuda":
            self.event = torch.cuda.Event(enable_timing=True)
            self.event.record(torch.cuda.current_stream(device))

    def seconds_since(self, earlier: "Stamp") -> float:
        """Waits for the device, so call it once the run is over."""
        if self.event is None or earlier.event is None:
            return self.wall - earlier.wall
        self.event.synchronize()
        return earlier.event.elapsed_time(self.event) / 1000

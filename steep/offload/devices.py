"""Turns a node's `device` into a device."""

import re
from collections.abc import Callable

import comfy.model_management
import torch

CPU = torch.device("cpu")
SPARE_BYTES = 1_000_000_000


def device_options() -> list[str]:
    return ["auto", "cpu", *(f"gpu:{index}" for index in range(max(len(gpus()), 2)))]


def check_device_name(name: str) -> bool | str:
    """Any gpu:N passes, so that a shared workflow opens on a machine with fewer cards."""
    return bool(re.fullmatch(r"auto|cpu|gpu:\d{1,3}", name)) or f'device "{name[:40]}" is not auto, cpu or gpu:N.'


def gpus() -> list[torch.device]:
    count = 0 if comfy.model_management.cpu_mode() else torch.cuda.device_count()
    return [torch.device("cuda", index) for index in range(count)]


def device_name(device: torch.device | None) -> str:
    return f"gpu:{device.index}" if device is not None and device.type == "cuda" else "cpu"


def named_device(name: str, main: torch.device, notify: Callable[[str], None]) -> torch.device | None:
    """None where the choice is left to auto."""
    if (problem := check_device_name(name)) is not True:
        raise ValueError(problem)
    if name in ("auto", "cpu"):
        return CPU if name == "cpu" else None
    index = int(name.removeprefix("gpu:"))
    device = next((gpu for gpu in gpus() if gpu.index == index), None)
    if device is None or device == main:
        notify(f"{name} is {'absent' if device is None else 'the main GPU'}, so it acts as auto.")
        return None
    return device


def other_gpus_with_room(main: torch.device, needed: Callable[[torch.device], int]) -> list[torch.device]:
    """The roomiest first."""
    spare = {gpu: room(gpu) - needed(gpu) - SPARE_BYTES for gpu in gpus() if gpu != main}
    return sorted((gpu for gpu in spare if spare[gpu] >= 0), key=lambda gpu: -spare[gpu])


def room(gpu: torch.device) -> int:
    """Counts what the host could unload, or our own layers would make the card look full on the next run."""
    loaded = sum(
        each.loaded_size() for each in comfy.model_management.loaded_models() if each and each.load_device == gpu
    )
    return comfy.model_management.get_free_memory(gpu) + loaded

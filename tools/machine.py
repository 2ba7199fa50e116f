"""Names the hardware that a figure was measured on."""

import platform
from pathlib import Path

import torch


def hardware() -> str:
    if torch.cuda.is_available():
        return torch.cuda.get_device_name()
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    name = next((line.partition(":")[2].strip() for line in lines if "model name" in line), platform.processor())
    return f"{name} CPU, {torch.get_num_threads()} thread(s)"

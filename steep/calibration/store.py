"""Calibration files under the host's models folder. docs/calibration.md describes the format."""

import re
import tempfile
from pathlib import Path
from typing import Any

import folder_paths
import numpy
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from ..teacache.coefficients import MAX_NUMBERS
from .fit import Calibration, ForecastFit

FORMAT, VERSION = "flux-steep-calibration", 1
SUFFIX = ".safetensors"
MAX_BYTES = 1_000_000
MAX_STEPS = 150

_FORECAST_TENSORS = ("latent_area", "cfg", "sigmas", "covariance", "plans")
_UNSAFE_NAME = re.compile(r'[<>:"/\\|?*\x00-\x1f]|^\.|\.$|^(con|prn|aux|nul|com\d|lpt\d)(\.|$)', re.IGNORECASE)


def folder() -> Path:
    return Path(folder_paths.models_dir, "flux_steep")


def names() -> list[str]:
    return sorted(file.stem for file in folder().glob(f"*{SUFFIX}"))


def path_for(name: str) -> Path:
    stem = name.strip().removesuffix(SUFFIX)
    if not stem or _UNSAFE_NAME.search(stem):
        raise ValueError(f'name: "{name[:80]}" is not a plain file name. Leave out folders and < > : " / \\ | ? *')
    if len(stem.encode()) > 200:
        raise ValueError("name: it is over the limit of 200 bytes.")
    return folder() / (stem + SUFFIX)


def write(calibration: Calibration, name: str) -> str:
    """Returns the name that it got: a number is added where the wanted one is taken."""
    wanted = path_for(name)
    wanted.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=wanted.parent) as scratch:
        whole = Path(scratch, "calibration")
        whole.write_bytes(_encode(calibration))
        path, number = wanted, 1
        while True:
            try:
                path.touch(exist_ok=False)  # claims the name, even against another server
                return whole.replace(path).stem
            except FileExistsError:
                number += 1
                path = wanted.with_stem(f"{wanted.stem}-{number}")


def read(path: Path) -> Calibration:
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"{path.name} is over {MAX_BYTES // 10**6} MB, so it is not a Flux Steep calibration.")
    try:
        with safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != FORMAT:
                raise ValueError(f"{path.name} is not a Flux Steep calibration.")
            if metadata.get("version", "").isdecimal() and int(metadata["version"]) > VERSION:
                raise ValueError(f"{path.name} was written by a newer Flux Steep. Update the pack.")
            calibration = _decode(metadata, {key: file.get_tensor(key) for key in file.keys()})  # noqa: SIM118
    except (SafetensorError, KeyError, TypeError):
        calibration = None
    if calibration is None:
        raise ValueError(f"{path.name} is cut short or damaged. Copy it again, or calibrate again.")
    return calibration


def _encode(calibration: Calibration) -> bytes:
    tensors: dict[str, Any] = {"coefficients": numpy.array(calibration.coefficients, float)}
    if fit := calibration.forecast:
        tensors |= {name: numpy.array(getattr(fit, name), order="C") for name in _FORECAST_TENSORS}
    return save(tensors, {"format": FORMAT, "version": str(VERSION), "family": calibration.family})


def _decode(metadata: dict[str, str], tensors: dict[str, Any]) -> Calibration | None:
    coefficients = tensors["coefficients"]
    finite = all(numpy.isfinite(tensor).all() for tensor in tensors.values())
    if not finite or metadata["version"] != str(VERSION) or coefficients.ndim != 1 or len(coefficients) > MAX_NUMBERS:
        return None
    fit = None
    if len(tensors) > 1:
        area, cfg, *arrays = (tensors[name] for name in _FORECAST_TENSORS)
        fit = ForecastFit(int(area), float(cfg), *arrays)
        if not _is_sound(fit):
            return None
    return Calibration(metadata["family"], tuple(coefficients.tolist()), fit)


def _is_sound(fit: ForecastFit) -> bool:
    steps = fit.sigmas.size
    shapes = (fit.sigmas.shape, fit.covariance.shape, fit.plans.shape, fit.plans.dtype)
    return bool(
        2 <= steps <= MAX_STEPS
        and shapes == ((steps,), (steps, steps), (steps - 1, steps), numpy.dtype(bool))
        and (numpy.diff([1 + 1e-9, *fit.sigmas, 0]) < 0).all()
        and (fit.plans.sum(1) == numpy.arange(2, steps + 1)).all()
        and numpy.linalg.eigvalsh(fit.covariance).min() > -1e-9
    )

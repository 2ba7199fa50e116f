"""TeaCache's polynomials: the published ones, and those that people paste."""

import math
import re
import unicodedata
from dataclasses import dataclass

MAX_NUMBERS = 16
MAX_CHARACTERS = 2000
UNRESOLVED = "From an old TeaCache node:"  # starts a message that migration leaves in place of coefficients

# Highest power first. docs/teacache.md gives each one's source.
PRESETS = {
    "dev": (498.651651, -283.781631, 55.8554382, -3.82021401, 0.264230861),
    "kontext": (-1046.55119, 312.563399, -16.9500694, 0.410995971, 0.0374537863),
    "krea": (24.180377, -45.419121, 26.202134, -3.579235, 0.401407),
    "qwen-image": (-12.954227, 8.883805, -0.936384, 1.453882, 0.0),
    "flux2": (104.58236, -6.87605554, -0.0861659379, 0.0537600252),
    "flux2-klein": (-1841.022166, 848.441714, -131.355447, 8.179510, 0.0),
}
_OTHER_NAMES = {"flux": "dev", "flux-dev": "dev", "flux-kontext": "kontext", "flux-krea": "krea"}

_DASHES = str.maketrans(dict.fromkeys("\u2212\u2010\u2011\u2012\u2013\u2014", "-") | dict.fromkeys("\u200b\ufeff"))
_ASSIGNMENT = re.compile(r"""^["']?[a-z_][\w.-]*["']?\s*[=:]""", re.IGNORECASE)
_WRAPPING = re.compile(r"\b(?:(?:np|numpy|torch)\.)?(?:array|poly1d|tensor|float(?:32|64))\s*\(|dtype\s*=\s*[\w.]+")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.ASCII | re.IGNORECASE)


@dataclass(frozen=True)
class Polynomial:
    coefficients: tuple[float, ...]
    preset: str | None = None

    def __call__(self, x: float) -> float:
        value = 0.0
        for coefficient in self.coefficients:
            value = value * x + coefficient
        return value


def preset(name: str) -> Polynomial:
    return Polynomial(PRESETS[name], name)


def parse_coefficients(text: str) -> Polynomial | None:
    """None stands for `auto`."""
    if len(text) > MAX_CHARACTERS:
        raise ValueError(f"coefficients: {len(text)} characters is over the limit of {MAX_CHARACTERS}.")
    if text.startswith(UNRESOLVED):
        raise ValueError(f"{text} To go on with this node, then set coefficients to auto.")
    text = unicodedata.normalize("NFKC", text).translate(_DASHES).strip()
    name = re.sub(r"[\s_]+", "-", text.strip("\"'").lower())
    if name in ("auto", ""):
        return None
    if _OTHER_NAMES.get(name, name) in PRESETS:
        return preset(_OTHER_NAMES.get(name, name))

    bare = re.sub(r"""[\[\](){}"']""", " ", _WRAPPING.sub(" ", _ASSIGNMENT.sub("", text)))
    # "1,5 2,5" could be two numbers or four.
    if (decimal := re.search(r"\S*\d,\d\S*", bare)) and "." not in bare and re.search(r"\d,?[\s;]+[-+\d]", bare):
        raise ValueError(
            f'coefficients: "{decimal[0]}" may have a decimal comma. Use points, and ", " between numbers.'
        )
    parts = re.findall(r"[^\s,;]+", bare)
    for part in parts or [text]:
        if not _NUMBER.fullmatch(part) or not math.isfinite(float(part)):
            raise ValueError(
                f'coefficients: "{part[:40]}" is not a finite number. '
                f"Give auto, a preset ({', '.join(PRESETS)}) or numbers, highest power first."
            )
    if len(parts) > MAX_NUMBERS:
        raise ValueError(f"coefficients: {len(parts)} numbers is over the limit of {MAX_NUMBERS}.")
    return Polynomial(tuple(map(float, parts)))

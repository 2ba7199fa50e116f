"""Reads the nodes of ComfyUI-TeaCache, in every layout that it has had, as TeaCache Apply."""

from dataclasses import dataclass, field
from typing import Any

from ..teacache.coefficients import UNRESOLVED

_FIRST_LAYOUTS = {
    2: ("model_type", "rel_l1_thresh"),
    3: ("model_type", "rel_l1_thresh", "steps"),
    4: ("enable_teacache", "model_type", "rel_l1_thresh", "steps"),
}
# Node type -> the number of saved values -> their names in API format.
LAYOUTS = {
    "TeaCacheForImgGen": _FIRST_LAYOUTS,
    "TeaCacheForVidGen": _FIRST_LAYOUTS,
    "TeaCache": {
        3: ("model_type", "rel_l1_thresh", "max_skip_steps"),
        4: ("model_type", "rel_l1_thresh", "start_percent", "end_percent"),
        5: ("model_type", "rel_l1_thresh", "start_percent", "end_percent", "cache_device"),
    },
}
# Old name -> new name and highest value. Links into these inputs are kept.
NUMBERS = {
    "rel_l1_thresh": ("threshold", 10),
    "start_percent": ("start_percent", 1),
    "end_percent": ("end_percent", 1),
    "max_skip_steps": ("max_skips", 3),
}
# Old name -> new name and what each old value becomes.
_CHOICES = {
    "model_type": ("coefficients", {"flux": "dev", "flux-kontext": "kontext"}),
    "cache_device": ("cache_device", {"cuda": "model", "cpu": "cpu"}),
}


@dataclass
class Converted:
    inputs: dict[str, Any]  # in the order of TeaCache Apply's widgets
    notices: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


def convert_saved(node_type: str, values: Any) -> Converted:
    """From the `widgets_values` of a saved graph."""
    names = LAYOUTS[node_type].get(len(values)) if isinstance(values, list) else None
    if names is None:
        return _finish(Converted(_defaults(), problems=[f"The saved values {values!r:.80} fit no known layout."]))
    return convert(dict(zip(names, values, strict=True)))


def convert(old: dict[str, Any]) -> Converted:
    """From named inputs, as in API format, where a list is a link."""
    old, result = dict(old), Converted(_defaults())
    if old.get("start_percent") in (2, 3):
        old["max_skip_steps"], old["start_percent"] = old["start_percent"], 0
        result.notices.append(f"start_percent held an older version's skip cap, now max_skips {old['max_skip_steps']}.")
    elif old.get("start_percent") == 1:
        result.notices.append(
            "start_percent is 1, which skips nothing. If you meant a skip cap, set it to 0 and max_skips to 1."
        )

    for name, (new_name, highest) in NUMBERS.items():
        value = _tidy(old.get(name, result.inputs[new_name]))
        if isinstance(value, list) or (isinstance(value, int | float) and 0 <= value <= highest):
            result.inputs[new_name] = value
        else:
            result.problems.append(f"{name} was {value!r:.40}, outside 0 to {highest}; set {new_name}.")
    for name, (new_name, meanings) in _CHOICES.items():
        if name not in old:
            continue
        if isinstance(old[name], list):
            result.problems.append(f"{name} came by a link; set {new_name} here.")
        elif str(old[name]) in meanings:
            result.inputs[new_name] = meanings[old[name]]
        else:
            advice = "replace this node with Forecast Cache" if name == "model_type" else f"set {new_name}"
            result.problems.append(f"{name} was {old[name]!r:.40}, which TeaCache Apply does not have; {advice}.")

    enabled = old.get("enable_teacache", True)
    if not isinstance(enabled, bool):
        result.problems.append(f"enable_teacache was {enabled!r:.40}; set threshold to 0 for off.")
    elif not enabled:
        result.notices.append(f"It was switched off, so threshold is 0 in place of {result.inputs['threshold']}.")
        result.inputs["threshold"] = 0
    return _finish(result)


def _defaults() -> dict[str, Any]:
    window = {"start_percent": 0, "end_percent": 1}
    return {"threshold": 0.4, "coefficients": "dev", **window, "max_skips": 0, "cache_device": "model"}


def _tidy(value: Any) -> Any:
    """Takes off float noise, and reads numbers that an API client sent as text, as the host would."""
    if isinstance(value, str) and value.strip().replace(".", "", 1).isdecimal():
        value = float(value)
    return round(value, 9) if isinstance(value, float) else value


def _finish(result: Converted) -> Converted:
    """A problem is written into the node, where it stops the workflow until someone has read it."""
    if result.problems:
        result.inputs["coefficients"] = f"{UNRESOLVED} {' '.join(result.problems)}"
    return result

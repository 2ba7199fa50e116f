"""Recognises other packs' step caches by the marks they leave in a model's options."""

from typing import Any

_TRANSFORMER_OPTIONS = {
    "rel_l1_thresh": "TeaCache (ComfyUI-TeaCache)",
    "magcache_thresh": "MagCache",
    "spectrum_runtime": "Spectrum",
}
_WRAPPER_MODULES = {"fbcache": "First Block Cache (WaveSpeed)"}


def rival_cache(model_options: dict[str, Any]) -> str | None:
    options = model_options.get("transformer_options", {})
    if "easycache" in options:
        return getattr(options["easycache"], "name", "EasyCache")  # LazyCache uses the same key
    module = getattr(model_options.get("model_function_wrapper"), "__module__", "")
    names = [name for key, name in _TRANSFORMER_OPTIONS.items() if key in options]
    names += [name for part, name in _WRAPPER_MODULES.items() if part in module]
    return names[0] if names else None

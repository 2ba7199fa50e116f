"""Importing this starts the real ComfyUI in this process, and makes the pack importable as `flux_steep`."""

import asyncio
import functools
import importlib.util
import os
import sys
from typing import Any

import torch

from .environment import PACK, chosen_comfyui

sys.path.insert(0, str(chosen_comfyui()))  # first, or the pack's nodes/ would hide the host's nodes.py

from comfy.cli_args import args

args.cpu = not torch.cuda.is_available() or "STEEP_CPU" in os.environ
args.use_pytorch_cross_attention = True

_spec = importlib.util.spec_from_file_location("flux_steep", PACK / "__init__.py")
assert _spec and _spec.loader
sys.modules["flux_steep"] = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(sys.modules["flux_steep"])


@functools.cache
def node_classes() -> dict[str, Any]:
    """The host's nodes and ours, by id."""
    import nodes

    asyncio.run(nodes.init_builtin_extra_nodes())
    ours = {each.GET_SCHEMA().node_id: each for each in sys.modules["flux_steep.nodes"].NODES}
    return {**nodes.NODE_CLASS_MAPPINGS, **ours}


def call_node(node_id: str, /, **inputs: Any) -> Any:
    """Run a node as the server would, with defaults for the inputs left out. Returns its outputs."""
    from comfy_api.latest import io

    node = node_classes()[node_id]
    for name, (kind, *rest) in node.INPUT_TYPES().get("required", {}).items():
        options = rest[0] if rest else {}
        choices = kind if isinstance(kind, list) else options.get("options", [])
        if name not in inputs and ("default" in options or choices):
            inputs[name] = options["default"] if "default" in options else choices[0]
    with torch.inference_mode():
        if not issubclass(node, io.ComfyNode):
            return getattr(node(), node.FUNCTION)(**inputs)
        if node.INPUT_IS_LIST:
            inputs = {name: value if isinstance(value, tuple) else [value] for name, value in inputs.items()}
        return node.PREPARE_CLASS_CLONE({"hidden_inputs": {}}).EXECUTE_NORMALIZED(**inputs)


def device() -> torch.device:
    import comfy.model_management

    return comfy.model_management.get_torch_device()

"""API-format graphs for the tests that go through a server."""

import copy

from tools.graphs import node

_LOADER_OUTPUTS = {"UNETLoader": 0, "DualCLIPLoader": 1, "VAELoader": 2, "CheckpointLoaderSimple": 0}

# The layouts that ComfyUI-TeaCache has saved, and TeaCache Apply's values for each.
OLD_LAYOUTS = [
    (
        "TeaCacheForImgGen",
        {"enable_teacache": True, "model_type": "flux", "rel_l1_thresh": 0.4, "steps": 25},
        [0.4, "dev", 0, 1, 0, "model"],
    ),
    (
        "TeaCacheForImgGen",
        {"enable_teacache": False, "model_type": "flux", "rel_l1_thresh": 0.4, "steps": 30},
        [0, "dev", 0, 1, 0, "model"],
    ),
    ("TeaCacheForImgGen", {"model_type": "flux", "rel_l1_thresh": 0.5, "steps": 30}, [0.5, "dev", 0, 1, 0, "model"]),
    ("TeaCacheForImgGen", {"model_type": "flux", "rel_l1_thresh": 0.6}, [0.6, "dev", 0, 1, 0, "model"]),
    ("TeaCache", {"model_type": "flux", "rel_l1_thresh": 0.9, "max_skip_steps": 1}, [0.9, "dev", 0, 1, 1, "model"]),
    (
        "TeaCache",
        {"model_type": "flux", "rel_l1_thresh": 0.4, "start_percent": 0.3, "end_percent": 0.7},
        [0.4, "dev", 0.3, 0.7, 0, "model"],
    ),
    (
        "TeaCache",
        {
            "model_type": "flux-kontext",
            "rel_l1_thresh": 0.22000000000000003,
            "start_percent": 0.2,
            "end_percent": 0.9,
            "cache_device": "cpu",
        },
        [0.22, "kontext", 0.2, 0.9, 0, "cpu"],
    ),
    (
        "TeaCache",
        {"model_type": "flux", "rel_l1_thresh": 2, "start_percent": 3, "end_percent": 1},
        [2, "dev", 0, 1, 3, "model"],
    ),
]


def on_the_small_model(workflow):
    """A real workflow with only its loaders, its size and its input picture swapped."""
    graph = {key: copy.deepcopy(each) for key, each in workflow.items() if each["class_type"] not in _LOADER_OUTPUTS}
    for each in graph.values():
        for name, value in each["inputs"].items():
            if isinstance(value, list) and value[0] not in graph:
                each["inputs"][name] = ["small", value[1] + _LOADER_OUTPUTS[workflow[value[0]]["class_type"]]]
        if each["class_type"] == "EmptySD3LatentImage":
            each["inputs"] |= {"width": 128, "height": 128}
    return graph | {"small": node("SmallLoaders")}

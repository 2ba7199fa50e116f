"""Builds workflows in API format: the small model's, and several variants of any workflow's sampler side by side."""

import copy
from collections.abc import Sequence
from typing import Any

from .server import Graph

Node = dict[str, Any]
SAMPLERS = ("KSampler", "KSamplerAdvanced", "SamplerCustom", "SamplerCustomAdvanced")


def node(class_type: str, /, **inputs: Any) -> Node:
    return {"class_type": class_type, "inputs": inputs}


def teacache(**inputs: Any) -> Node:
    defaults = {"threshold": 0.25, "coefficients": "auto", "start_percent": 0, "end_percent": 1, "max_skips": 0}
    return node("SteepTeaCache", **{**defaults, "cache_device": "model", **inputs})


def forecast(**inputs: Any) -> Node:
    return node("SteepForecastCache", **{"full_steps": 10, "max_skips": 0, **inputs})


def small_workflow(name: str = "shapes", prompt: int = 32, size: int = 128, batch: int = 1, **sampler: Any) -> Graph:
    """`size` is in Flux's pixels; the small decoder's pictures are half that."""
    links = {"model": ["model", 0], "positive": ["prompt", 0], "negative": ["prompt", 1], "latent_image": ["latent", 0]}
    settings = {"seed": prompt, "steps": 28, "cfg": 1.0, "sampler_name": "euler", "scheduler": "simple", "denoise": 1.0}
    return {
        "model": node("UNETLoader", unet_name=f"{name}.safetensors", weight_dtype="default"),
        "prompt": node("SteepDemoPrompt", small_model=name, prompt=prompt, count=1),
        "latent": node("EmptySD3LatentImage", width=size, height=size, batch_size=batch),
        "sampler": node("KSampler", **{**links, **settings, **sampler}),
        "decode": node("SteepDemoDecode", samples=["sampler", 0], small_model=name),
    }


def with_statistics(*patches: Node, **options: Any) -> Graph:
    """The small workflow with these model nodes, named patch0 and on, and Cache Statistics as `statistics`."""
    graph, source = small_workflow(**options), "model"
    for index, patch in enumerate(patches):
        graph[f"patch{index}"] = node(patch["class_type"], **patch["inputs"], model=[source, 0])
        source = f"patch{index}"
    graph["sampler"]["inputs"]["model"] = [source, 0]
    graph["statistics"] = node("SteepStatistics", latent=["sampler", 0])
    graph["decode"]["inputs"]["samples"] = ["statistics", 0]
    return graph | {"save": node("SaveImage", images=["decode", 0], filename_prefix="FluxSteep")}


def report_in(shown: dict[str, Any], key: str = "statistics") -> dict[str, Any]:
    return shown[key]["steep_report"][0]


def small_calibration(name: str = "shapes", size: int = 128, **inputs: Any) -> Graph:
    """Calibrates on the first tuning prompts, with seeds that no benchmark reports on."""
    graph = small_workflow(name, prompt=0, size=size, seed=1000)
    graph["prompt"]["inputs"]["count"] = 7
    graph["calibrate"] = node("SteepCalibrate", **{**graph.pop("sampler")["inputs"], "runs": 6, "name": name, **inputs})
    del graph["decode"]
    return graph


class Variants:
    """A workflow's loaders and prompts, with a copy of its sampler and decoder for each variant.

    Variant `name` shows its report at `name.report`, its comparison with the first variant at `name.compare`,
    and its picture at `name.picture`.
    """

    def __init__(self, workflow: Graph) -> None:
        samplers = [key for key, each in workflow.items() if each["class_type"] in SAMPLERS]
        if len(samplers) != 1:
            raise ValueError(f"The workflow needs exactly one of {', '.join(SAMPLERS)}; it has {len(samplers)}.")
        self.workflow, self.sampler = workflow, samplers[0]
        decoders = [
            key
            for key, each in workflow.items()
            if "Decode" in each["class_type"] and self.sampler in _upstream(workflow, key)
        ]
        if not decoders:
            raise ValueError("The workflow needs a decoder after its sampler.")
        self.decoder = decoders[0]
        inputs = workflow[self.sampler]["inputs"]
        self.parts = [self.sampler, *(inputs[name][0] for name in ("guider", "sigmas", "noise") if name in inputs)]
        self.graph: Graph = {key: workflow[key] for key in _upstream(workflow, self.sampler)}
        for source in _sources(workflow[self.decoder], but="samples"):
            self.graph |= {key: workflow[key] for key in [source, *_upstream(workflow, source)]}
        self.reference: str | None = None

    def setting(self, *names: str) -> Any:
        """The value that the sampler, or its scheduler or noise, has for one of these inputs."""
        inputs = [self.workflow[key]["inputs"] for key in self.parts]
        return next((each[name] for each in inputs for name in names if name in each), None)

    def add(self, name: str, patches: Sequence[Node] = (), picture: bool = False, **settings: Any) -> None:
        """`patches` go on the model in order; `settings` replace inputs of the same name."""
        own = {key: f"{name}.{key}" for key in self.parts}
        for key in self.parts:
            copied = self.graph[own[key]] = copy.deepcopy(self.workflow[key])
            for input_name, value in copied["inputs"].items():
                is_own = isinstance(value, list) and value[0] in own
                copied["inputs"][input_name] = [own[value[0]], value[1]] if is_own else settings.get(input_name, value)
        sampler = self.graph[own[self.sampler]]["inputs"]
        consumer = self.graph[sampler["guider"][0]]["inputs"] if "guider" in sampler else sampler
        for index, patch in enumerate([node("SteepPassMeter"), *patches]):
            self.graph[f"{name}.patch{index}"] = node(patch["class_type"], **patch["inputs"], model=consumer["model"])
            consumer["model"] = [f"{name}.patch{index}", 0]
        self.graph[f"{name}.report"] = node("SteepStatistics", latent=[own[self.sampler], 0])
        decoder = self.graph[f"{name}.image"] = copy.deepcopy(self.workflow[self.decoder])
        decoder["inputs"]["samples"] = [f"{name}.report", 0]
        image = [f"{name}.image", 0]
        if self.reference is not None:
            self.graph[f"{name}.compare"] = node("SteepCompare", reference=[f"{self.reference}.image", 0], image=image)
        self.reference = self.reference or name
        if picture:
            self.graph[f"{name}.picture"] = node("PreviewImage", images=image)


def _sources(each: Node, but: str = "") -> list[str]:
    return [value[0] for name, value in each["inputs"].items() if isinstance(value, list) and name != but]


def _upstream(graph: Graph, key: str) -> set[str]:
    found: set[str] = set()
    waiting = _sources(graph[key])
    while waiting:
        if (source := waiting.pop()) not in found:
            found.add(source)
            waiting += _sources(graph[source])
    return found

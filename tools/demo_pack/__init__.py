"""Stand-ins for the text encoders and the VAE, and a fault to inject. Only the tools' servers load these."""

from typing import Any

import torch
from comfy_api.latest import ComfyExtension, io

from tools.small_model import NAMES, SmallModel

WEB_DIRECTORY = "./js"


def _model_input() -> io.Combo.Input:
    return io.Combo.Input("small_model", options=list(NAMES))


class Prompt(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SteepDemoPrompt",
            display_name="Small Model Prompt",
            category="Flux Steep/demo",
            inputs=[
                _model_input(),
                io.Int.Input("prompt", default=32, min=0, max=63),
                io.Int.Input("count", default=1, min=1, max=64, tooltip="A list of this many prompts in a row."),
            ],
            outputs=[
                io.Conditioning.Output(display_name="positive", is_output_list=True),
                io.Conditioning.Output(display_name="negative"),
            ],
        )

    @classmethod
    def execute(cls, small_model: str, prompt: int, count: int) -> io.NodeOutput:
        model = SmallModel(small_model)
        return io.NodeOutput([model.prompt((prompt + offset) % 64) for offset in range(count)], model.empty_prompt())


class Decode(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SteepDemoDecode",
            display_name="Small Model Decode",
            category="Flux Steep/demo",
            inputs=[io.Latent.Input("samples"), _model_input()],
            outputs=[io.Image.Output()],
        )

    @classmethod
    def execute(cls, samples: dict[str, Any], small_model: str) -> io.NodeOutput:
        return io.NodeOutput(SmallModel(small_model).decode(samples["samples"]))


class OutOfMemory(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SteepDemoOutOfMemory",
            is_dev_only=True,
            inputs=[io.Model.Input("model"), io.Float.Input("below_sigma")],
            outputs=[io.Model.Output()],
        )

    @classmethod
    def execute(cls, model: Any, below_sigma: float) -> io.NodeOutput:
        def fail(arguments: dict[str, Any], extra: dict[str, Any]) -> Any:
            if arguments["transformer_options"]["sigmas"][0] < below_sigma:
                raise torch.OutOfMemoryError("injected")
            return extra["original_block"](arguments)

        model = model.clone()
        model.set_model_patch_replace(fail, "dit", "double_block", 1)
        return io.NodeOutput(model)


class DemoNodes(ComfyExtension):
    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        return [Prompt, Decode, OutOfMemory]


async def comfy_entrypoint() -> DemoNodes:
    return DemoNodes()

from comfy.model_patcher import ModelPatcher
from comfy_api.latest import io

from ..steep.meter import with_meter
from .common import CATEGORY


class PassMeter(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SteepPassMeter",
            display_name="Pass Meter",
            category=CATEGORY,
            description="For the benchmark: counts the real model passes. Put it before any cache.",
            is_dev_only=True,
            inputs=[io.Model.Input("model", tooltip="The model to count on.")],
            outputs=[io.Model.Output(tooltip="The same model.")],
        )

    @classmethod
    def execute(cls, model: ModelPatcher) -> io.NodeOutput:
        return io.NodeOutput(with_meter(model))

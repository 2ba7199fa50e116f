from comfy.model_patcher import ModelPatcher
from comfy_api.latest import io

from ..steep.profile.patch import with_profile
from .common import CATEGORY


class Profile(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SteepProfile",
            display_name="Profile Model",
            category=CATEGORY,
            description="Adds to Cache Statistics where a computed step's time goes. The picture stays the same.",
            inputs=[io.Model.Input("model", tooltip="The model to profile.")],
            outputs=[io.Model.Output(tooltip="The same model, timed.")],
        )

    @classmethod
    def execute(cls, model: ModelPatcher) -> io.NodeOutput:
        return io.NodeOutput(with_profile(model))

from comfy_api.latest import io

from ..steep.offload.devices import check_device_name, device_options
from .common import CATEGORY


class OffloadNode(io.ComfyNode):
    """What the two offload nodes share."""

    @staticmethod
    def offload_schema(node_id: str, name: str, description: str, device_tooltip: str) -> io.Schema:
        return io.Schema(
            node_id=node_id,
            display_name=name,
            category=CATEGORY,
            description=description,
            inputs=[
                io.Model.Input("model", tooltip="A FLUX.1, SD3.5 or Qwen-Image model."),
                io.Combo.Input("device", device_options(), default="auto", tooltip=device_tooltip),
            ],
            outputs=[io.Model.Output(tooltip="The model with those layers moved.")],
        )

    @classmethod
    def validate_inputs(cls, device: str | None) -> bool | str:
        return device is None or check_device_name(device)  # None: it comes by a link

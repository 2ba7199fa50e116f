from comfy_api.latest import io, ui
from torch import Tensor

from ..steep.compare import DIFFERENCE_GAIN, compare
from .common import CATEGORY


class Compare(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SteepCompare",
            display_name="Compare Pictures",
            category=CATEGORY,
            description="Measures how far a cached picture is from the plain one.",
            is_output_node=True,
            inputs=[
                io.Image.Input("reference", tooltip="The picture made without a cache."),
                io.Image.Input("image", tooltip="The picture made with it, from the same seed."),
            ],
            outputs=[
                io.Float.Output(display_name="PSNR", tooltip="In dB; higher is closer, and 100 means identical."),
                io.Float.Output(display_name="SSIM", tooltip="1 means identical."),
                io.Image.Output(
                    display_name="difference", tooltip=f"The difference, {DIFFERENCE_GAIN} times as bright."
                ),
            ],
        )

    @classmethod
    def execute(cls, reference: Tensor, image: Tensor) -> io.NodeOutput:
        result = compare(reference, image)
        figures = {"psnr": result.psnr, "ssim": result.ssim, "gain": DIFFERENCE_GAIN}
        shown = {**ui.PreviewImage(result.difference, cls=cls).as_dict(), "steep_comparison": [figures]}
        return io.NodeOutput(result.psnr, result.ssim, result.difference, ui=shown)

from comfy.model_patcher import ModelPatcher
from comfy_api.latest import io

from ..steep.offload.layout import TEXT
from ..steep.offload.patch import with_offload
from .offload_node import OffloadNode


class TextStreamOffload(OffloadNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return cls.offload_schema(
            "SteepTextStreamOffload",
            TEXT,
            "Runs the text half of the double blocks, 18% of FLUX.1, on a second GPU. It buys memory more than speed.",
            "Where the text half lives and computes. auto takes a second GPU if that is at most 5% slower.",
        )

    @classmethod
    def execute(cls, model: ModelPatcher, device: str) -> io.NodeOutput:
        return io.NodeOutput(with_offload(model, TEXT, device))

from comfy.model_patcher import ModelPatcher
from comfy_api.latest import io

from ..steep.offload.layout import MODULATION
from ..steep.offload.patch import with_offload
from .offload_node import OffloadNode


class ModulationOffload(OffloadNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return cls.offload_schema(
            "SteepModulationOffload",
            MODULATION,
            "Keeps the Modulation weights, 27% of FLUX.1, off the main GPU. The picture stays the same.",
            "Where the weights live. auto takes a second GPU with room, else system memory.",
        )

    @classmethod
    def execute(cls, model: ModelPatcher, device: str) -> io.NodeOutput:
        return io.NodeOutput(with_offload(model, MODULATION, device))

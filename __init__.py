"""Flux Steep: the entry point that ComfyUI loads."""

from comfy_api.latest import ComfyExtension, io

from .nodes import NODES
from .steep.migration import routes
from .steep.progress import running_server

WEB_DIRECTORY = "./js"


class FluxSteep(ComfyExtension):
    async def on_load(self) -> None:
        from nodes import NODE_CLASS_MAPPINGS  # the host's module, not our folder

        if server := running_server():
            routes.install(server, NODE_CLASS_MAPPINGS)

    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        return NODES


async def comfy_entrypoint() -> FluxSteep:
    return FluxSteep()

"""Converts old nodes in API prompts as they arrive, and for the editor when it opens a graph."""

import logging
from typing import Any

from aiohttp import web

from .old_nodes import LAYOUTS, NUMBERS, convert, convert_saved

NEW_TYPE = "SteepTeaCache"


def install(server: Any, installed_types: dict[str, Any]) -> None:
    """`installed_types` is the host's live table: the old pack may load after this one."""

    def is_orphan(node_type: Any) -> bool:
        return isinstance(node_type, str) and node_type in LAYOUTS and node_type not in installed_types

    def migrate_prompt(request: dict[str, Any]) -> dict[str, Any]:
        for key, node in request.get("prompt", {}).items():
            if is_orphan(node.get("class_type")):
                old = node.get("inputs", {})
                converted = convert(old)
                model = {"model": old["model"]} if "model" in old else {}
                node.update(class_type=NEW_TYPE, inputs=model | converted.inputs)
                logging.info(" ".join([f"Flux Steep: node {key} runs as TeaCache Apply.", *converted.notices]))
        return request

    async def for_prompt(request: web.Request) -> web.Response:
        return web.json_response(migrate_prompt({"prompt": await request.json()})["prompt"])

    async def for_saved_node(request: web.Request) -> web.Response:
        node = await request.json()
        if not is_orphan(node.get("type")):
            return web.json_response(None)
        converted = convert_saved(node["type"], node.get("widgets_values"))
        renamed = {"model": "model", **{old: new for old, (new, _) in NUMBERS.items()}}
        return web.json_response({**vars(converted), "type": NEW_TYPE, "renamed": renamed})

    server.add_on_prompt_handler(migrate_prompt)
    server.routes.post("/flux-steep/migrate/prompt")(for_prompt)
    server.routes.post("/flux-steep/migrate/node")(for_saved_node)

import json
from typing import Any

from comfy_api.latest import io

from ..steep.run import report_for
from .common import CATEGORY


class Statistics(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SteepStatistics",
            display_name="Cache Statistics",
            category=CATEGORY,
            description="Shows what the cache did in the run that made this latent.",
            is_output_node=True,
            inputs=[io.Latent.Input("latent", tooltip="Straight from a sampler's first output.")],
            outputs=[
                io.Latent.Output(tooltip="The same latent."),
                io.String.Output(display_name="report", tooltip="The report as JSON."),
            ],
        )

    @classmethod
    def execute(cls, latent: dict[str, Any]) -> io.NodeOutput:
        report = report_for(latent["samples"])
        return io.NodeOutput(latent, json.dumps(report), ui={"steep_report": [report]})

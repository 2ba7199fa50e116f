from typing import Any

import comfy.samplers
from comfy_api.latest import io

from ..steep.calibration.calibrate import MIN_STEPS, Job, calibrate
from ..steep.calibration.store import MAX_STEPS
from .common import CATEGORY, calibration_outputs

AS_SAMPLED = "As in the sampler that you will use."


class Calibrate(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SteepCalibrate",
            display_name="Calibrate Cache",
            category=CATEGORY,
            description="Samples a few uncached pictures, and fits both caches to this model.",
            is_input_list=True,
            is_output_node=True,
            inputs=[
                io.Model.Input("model", tooltip="The model, with the LoRAs that you will use."),
                io.Conditioning.Input("positive", tooltip="A typical prompt, or a list of them to use in turn."),
                io.Conditioning.Input("negative", tooltip="The negative prompt, or a list of them."),
                io.Latent.Input("latent_image", tooltip="A latent of the size that you will use."),
                io.Int.Input(
                    "seed",
                    default=0,
                    min=0,
                    max=2**64 - 1,
                    control_after_generate=False,
                    tooltip="The first run's seed; each further run takes the next.",
                ),
                io.Int.Input("steps", default=28, min=MIN_STEPS, max=MAX_STEPS, tooltip=AS_SAMPLED),
                io.Float.Input("cfg", default=1.0, min=0.0, max=100.0, step=0.1, tooltip=AS_SAMPLED),
                io.Combo.Input("sampler_name", comfy.samplers.KSampler.SAMPLERS, default="euler", tooltip=AS_SAMPLED),
                io.Combo.Input("scheduler", comfy.samplers.KSampler.SCHEDULERS, default="simple", tooltip=AS_SAMPLED),
                io.Float.Input("denoise", default=1.0, min=0.0, max=1.0, step=0.01, tooltip=AS_SAMPLED),
                io.Int.Input("runs", default=6, min=2, max=64, tooltip="How many uncached pictures to learn from."),
                io.String.Input("name", default="my-model", tooltip="The file's name in models/flux_steep."),
            ],
            outputs=calibration_outputs(),
        )

    @classmethod
    def execute(cls, positive: list[Any], negative: list[Any], **lists: list[Any]) -> io.NodeOutput:
        inputs = {name: values[0] for name, values in lists.items()}
        model, runs, name = (inputs.pop(key) for key in ("model", "runs", "name"))
        saved, shown = calibrate(model, Job(positive, negative, **inputs), runs, name)
        return io.NodeOutput(saved, saved.coefficients_text, ui={"steep_calibration": [shown]})

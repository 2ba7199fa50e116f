from comfy.model_patcher import ModelPatcher
from comfy_api.latest import io

from ..steep.forecast.patch import Tuner, with_forecast
from ..steep.forecast.plan import DEFAULT_FULL_STEPS
from ..steep.progress import with_progress
from .common import CATEGORY, MAX_STEPS, Calibration, max_skips_input


class ForecastCache(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SteepForecastCache",
            display_name="Forecast Cache",
            category=CATEGORY,
            description="Runs the model on a few planned steps, and forecasts and corrects the rest.",
            inputs=[
                io.Model.Input("model", tooltip="Any flow model: Flux, Chroma, Qwen-Image, SD3.5, Wan and others."),
                io.Int.Input(
                    "full_steps",
                    default=DEFAULT_FULL_STEPS,
                    min=2,
                    max=MAX_STEPS,
                    tooltip="How many of the sampler's steps run the model. Fewer is faster; more is closer.",
                ),
                max_skips_input(),
                Calibration.Input("calibration", optional=True, tooltip="From Calibrate Cache or Load Calibration."),
            ],
            outputs=[io.Model.Output(tooltip="The model with the cache.")],
            hidden=[io.Hidden.unique_id],
            not_idempotent=True,  # or the host would reuse a result that reports to another node's panel
        )

    @classmethod
    def execute(
        cls, model: ModelPatcher, full_steps: int, max_skips: int, calibration: Tuner | None = None
    ) -> io.NodeOutput:
        model = with_forecast(model, full_steps, max_skips, calibration)
        return io.NodeOutput(with_progress(model, cls.hidden.unique_id))

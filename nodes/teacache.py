from comfy.model_patcher import ModelPatcher
from comfy_api.latest import io

from ..steep.progress import with_progress
from ..steep.teacache.coefficients import parse_coefficients
from ..steep.teacache.gate import Settings
from ..steep.teacache.patch import with_teacache
from .common import CATEGORY, max_skips_input


class TeaCache(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SteepTeaCache",
            display_name="TeaCache Apply",
            category=CATEGORY,
            description="Skips the transformer blocks on steps where their input has hardly changed.",
            inputs=[
                io.Model.Input("model", tooltip="A FLUX.1, Flux.2, Chroma, Qwen-Image or SD3.5 model."),
                io.Float.Input(
                    "threshold",
                    default=0.25,
                    min=0.0,
                    max=10.0,
                    step=0.01,
                    tooltip="How much change may add up before a step is computed. Higher is faster; 0 is off.",
                ),
                io.String.Input(
                    "coefficients",
                    default="auto",
                    tooltip="auto, a preset (dev, kontext, krea, qwen-image, flux2, flux2-klein), "
                    "or a polynomial's numbers, highest power first.",
                ),
                io.Float.Input(
                    "start_percent",
                    default=0.0,
                    min=0.0,
                    max=1.0,
                    step=0.01,
                    tooltip="No step is skipped before this share of the run.",
                ),
                io.Float.Input(
                    "end_percent",
                    default=1.0,
                    min=0.0,
                    max=1.0,
                    step=0.01,
                    tooltip="No step is skipped after this share of the run.",
                ),
                max_skips_input(),
                io.Combo.Input(
                    "cache_device",
                    options=["model", "cpu"],
                    default="model",
                    tooltip="Where the cached tensors live. cpu saves about 50 MB of VRAM per prompt and is slower.",
                ),
            ],
            outputs=[io.Model.Output(tooltip="The model with the cache.")],
            hidden=[io.Hidden.unique_id],
            not_idempotent=True,  # or the host would reuse a result that reports to another node's panel
        )

    @classmethod
    def validate_inputs(cls, coefficients: str | None) -> bool | str:
        """Refuses bad text before any model loads. None: it comes by a link."""
        try:
            parse_coefficients(str(coefficients or ""))
        except ValueError as error:
            return str(error)
        return True

    @classmethod
    def execute(
        cls,
        model: ModelPatcher,
        threshold: float,
        coefficients: str,
        start_percent: float,
        end_percent: float,
        max_skips: int,
        cache_device: str,
    ) -> io.NodeOutput:
        settings = Settings(threshold, start_percent, end_percent, max_skips)
        model = with_teacache(model, settings, parse_coefficients(coefficients), cache_device == "cpu")
        return io.NodeOutput(with_progress(model, cls.hidden.unique_id))

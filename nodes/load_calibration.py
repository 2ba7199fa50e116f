from comfy_api.latest import io

from ..steep.calibration import store
from ..steep.calibration.tuning import load_calibration
from .common import CATEGORY, calibration_outputs


class LoadCalibration(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SteepLoadCalibration",
            display_name="Load Calibration",
            category=CATEGORY,
            description="Loads a file that Calibrate Cache wrote.",
            inputs=[io.Combo.Input("name", store.names() or ["my-model"], tooltip="A file in models/flux_steep.")],
            outputs=calibration_outputs(),
        )

    @classmethod
    def validate_inputs(cls, name: str) -> bool:
        return True  # a shared workflow may name a file that this machine lacks

    @classmethod
    def fingerprint_inputs(cls, name: str) -> int:
        path = store.path_for(name)
        return path.stat().st_mtime_ns if path.is_file() else 0

    @classmethod
    def execute(cls, name: str) -> io.NodeOutput:
        loaded = load_calibration(name)
        return io.NodeOutput(loaded, loaded.coefficients_text, ui={"steep_calibration": [{"summary": loaded.summary}]})

"""What several nodes' schemas share."""

from comfy_api.latest import io

CATEGORY = "Flux Steep"
Calibration = io.Custom("STEEP_CALIBRATION")
MAX_STEPS = 10000  # the limit of the host's own samplers


def max_skips_input() -> io.Int.Input:
    return io.Int.Input(
        "max_skips", default=0, min=0, max=MAX_STEPS, tooltip="The most steps skipped in a row. 0 sets no cap."
    )


def calibration_outputs() -> list[io.Output]:
    return [
        Calibration.Output(display_name="calibration", tooltip="For Forecast Cache."),
        io.String.Output(display_name="coefficients", tooltip="For TeaCache Apply."),
    ]

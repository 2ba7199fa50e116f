from comfy_api.latest import io

from .calibrate import Calibrate
from .compare import Compare
from .forecast_cache import ForecastCache
from .load_calibration import LoadCalibration
from .modulation_offload import ModulationOffload
from .pass_meter import PassMeter
from .profile import Profile
from .statistics import Statistics
from .teacache import TeaCache
from .text_stream_offload import TextStreamOffload

NODES: list[type[io.ComfyNode]] = [
    TeaCache,
    ForecastCache,
    Statistics,
    Compare,
    ModulationOffload,
    TextStreamOffload,
    Profile,
    Calibrate,
    LoadCalibration,
    PassMeter,
]

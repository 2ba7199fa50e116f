"""The one entry to the tools: sets up what they need, then runs one of them in that environment."""

import argparse
import os
import subprocess
import sys

from . import environment

COMMANDS = {
    "demo": ["tools.demo"],
    "test": ["pytest"],
    "lint": ["tools.lint"],
    "benchmark": ["tools.benchmarks.fidelity"],
    "benchmark-samplers": ["tools.benchmarks.samplers"],
    "benchmark-cost": ["tools.benchmarks.step_cost"],
    "benchmark-offload": ["tools.benchmarks.offload"],
    "benchmark-timeline": ["tools.benchmarks.text_timeline"],
    "benchmark-server": ["tools.benchmarks.through_server"],
    "benchmark-endurance": ["tools.benchmarks.endurance"],
    "export-workflows": ["tools.export_workflows"],
    "train": ["tools.small_model.train"],
}


def main() -> int:
    parser = argparse.ArgumentParser("python -m tools", add_help=False, allow_abbrev=False)
    parser.add_argument("command", choices=COMMANDS)
    parser.add_argument("--comfyui", default=environment.NEWEST, help="a ComfyUI folder, or a version to fetch")
    arguments, rest = parser.parse_known_args()
    variables = {**os.environ, "STEEP_COMFYUI": str(environment.prepare(arguments.comfyui))}
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, [str(environment.PACK), os.environ.get("PYTHONPATH")]))
    command = [str(environment.python()), "-m", *COMMANDS[arguments.command], *rest]
    try:
        return subprocess.call(command, env=variables)
    except KeyboardInterrupt:
        return 130


sys.exit(main())

"""Measure PSNR against full model passes, for our caches and their peers, through a ComfyUI server."""

import argparse
import json
import sys
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import mean, median
from typing import Any

import requests

from ..graphs import Variants, node, report_in, small_calibration, small_workflow
from ..machine import hardware
from ..picture_grid import save_grid
from ..server import Graph, PromptError, Server, running_server
from ..small_model import NAMES, REPORT_PROMPTS
from .contenders import HEADLINE_BUDGETS, SWEEPS, Setting, Sweep, settings_for
from .curves import Point, save_chart, table

GRID_ROWS = 3


@dataclass
class Bench:
    server: Server
    cases: list[tuple[Graph, int]]  # a workflow and a seed
    peers: dict[str, Any]
    sweeps: dict[str, Sweep]
    calibration: str | None
    short: bool

    def graph(self, case: int, steps: int, settings: list[Setting], pictures: bool = False) -> Graph:
        workflow, seed = self.cases[case]
        variants = Variants(workflow)
        variants.add("plain", picture=pictures, steps=steps, seed=seed, noise_seed=seed)
        for index, each in enumerate(settings):
            variants.add(f"v{index}", each.patches, pictures, steps=each.steps or steps, seed=seed, noise_seed=seed)
        return variants.graph | self._calibration_node()

    def settings(self, steps: int) -> list[Setting]:
        link, coefficients = None, "auto"
        if self.calibration:
            probe = {**self._calibration_node(), "text": node("PreviewAny", source=["calibration", 1])}
            link, coefficients = ["calibration", 0], self.server.run(probe)["text"]["text"][0]
        return settings_for(steps, self.peers, self.sweeps, link, coefficients, self.short)

    def measure(self, steps: int, settings: list[Setting]) -> list[Point]:
        results = []
        for case in range(len(self.cases)):
            print(f"{steps} steps: picture {case + 1} of {len(self.cases)}, {len(settings)} settings", file=sys.stderr)
            results.append(self.server.run(self.graph(case, steps, settings)))
        return [_average(each, f"v{index}", results) for index, each in enumerate(settings)]

    def save_pictures(self, steps: int, settings: list[Setting], points: list[Point], file: Path) -> None:
        """Each method at its best setting among those nearest to the default number of passes."""
        chosen: dict[str, Setting] = {}
        ranked = sorted(
            zip(points, settings, strict=True),
            key=lambda pair: (round(abs(pair[0].passes - HEADLINE_BUDGETS[-1])), -pair[0].psnr),
        )
        for point, setting in ranked:
            chosen.setdefault(point.method, setting)
        rows = []
        for case in range(min(GRID_ROWS, len(self.cases))):
            shown = self.server.run(self.graph(case, steps, list(chosen.values()), pictures=True))
            rows.append([(self.server.picture(shown["plain.picture"]), f"Plain\n{steps} steps")])
            for index, setting in enumerate(chosen.values()):
                point = _average(setting, f"v{index}", [shown])
                label = f"{point.method}\n{point.passes:.0f} passes, {point.psnr:.1f} dB"
                rows[-1].append((self.server.picture(shown[f"v{index}.picture"]), label))
        save_grid(rows, "PSNR against the plain picture in each row", file)

    def _calibration_node(self) -> Graph:
        return {"calibration": node("SteepLoadCalibration", name=self.calibration)} if self.calibration else {}


def _average(setting: Setting, name: str, results: list[dict[str, Any]]) -> Point:
    reports = [report_in(shown, f"{name}.report") for shown in results]
    psnr = mean(shown[f"{name}.compare"]["steep_comparison"][0]["psnr"] for shown in results)
    passes, seconds = mean(each["passes"] for each in reports), median(each["seconds"] for each in reports)
    return Point(setting.method, setting.label, passes, psnr, seconds)


def find_peers(server: Server, sweeps: dict[str, Sweep], packs: list[Path]) -> dict[str, Any]:
    """The nodes that have a sweep, and the model-to-model nodes of the packs given."""
    described = server.get("/object_info").json()
    if "SteepPassMeter" not in described:
        sys.exit(f"Flux Steep is not installed on {server.url}.")
    modules = {f"custom_nodes.{pack.resolve().name}" for pack in packs}
    if failed := modules - {each["python_module"] for each in described.values()}:
        sys.exit(f"{', '.join(failed)} did not load on this ComfyUI.")
    return {
        node_id: each
        for node_id, each in described.items()
        if node_id in sweeps
        or (each["python_module"] in modules and each["output"] == ["MODEL"] and "model" in each["input"]["required"])
    }


def read_workflow(file: Path) -> Graph:
    workflow = json.loads(file.read_bytes())
    if not isinstance(workflow, dict) or not all(isinstance(n, dict) and "class_type" in n for n in workflow.values()):
        raise ValueError(f"{file} is not in API format. In the editor, choose File, Export (API).")
    if not isinstance(Variants(workflow).setting("steps"), int):
        raise ValueError("The workflow's sampler or scheduler needs a number of steps typed into it.")
    return _without_caches(workflow)


def _without_caches(workflow: Graph) -> Graph:
    caches = ("SteepTeaCache", "SteepForecastCache", *SWEEPS)
    for each in workflow.values():
        while (link := each["inputs"].get("model")) and workflow[link[0]]["class_type"] in caches:
            each["inputs"]["model"] = workflow[link[0]]["inputs"]["model"]
    return workflow


def run(server: Server, options: argparse.Namespace) -> None:
    sweeps = SWEEPS | (json.loads(options.sweeps.read_bytes()) if options.sweeps else {})
    if options.workflow:
        workflow = read_workflow(options.workflow)
        cases = [(workflow, seed) for seed in range(options.pictures or 4)]
        step_counts, subject = options.steps or [Variants(workflow).setting("steps")], options.workflow.name
    else:
        cases = [(small_workflow(options.model, prompt), prompt) for prompt in REPORT_PROMPTS[: options.pictures]]
        step_counts, subject = options.steps or [20, 28, 50], f"Small trained FLUX.1 ({options.model})"
    short = options.short or (bool(options.workflow) and not options.full)
    bench = Bench(server, cases, find_peers(server, sweeps, options.pack), sweeps, options.calibration, short)
    device = server.get("/system_stats").json()["devices"][0]["name"] if options.server else hardware()
    title = f"{subject}, {len(cases)} pictures, {device}"

    options.out.mkdir(parents=True, exist_ok=True)
    by_steps, sections = {}, [f"# {title}"]
    for steps in step_counts:
        if not options.workflow:
            shown = server.run(small_calibration(options.model, steps=steps))["calibrate"]["steep_calibration"][0]
            bench.calibration = shown["name"]
        settings = bench.settings(steps)
        by_steps[steps] = bench.measure(steps, settings)
        bench.save_pictures(steps, settings, by_steps[steps], options.out / f"pictures-{steps}.png")
        sections.append(f"## {steps} steps\n\n{table(by_steps[steps])}")
    save_chart(by_steps, title, options.out / "chart.png")
    every_point = {steps: [asdict(point) for point in points] for steps, points in by_steps.items()}
    (options.out / "points.json").write_text(json.dumps(every_point, indent=1), encoding="utf-8")
    (options.out / "table.md").write_text("\n\n".join(sections) + "\n", encoding="utf-8")
    print("\n\n".join([*sections, f"Wrote the chart, table, points and pictures to {options.out}"]))


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m tools benchmark", description=__doc__)
    parser.add_argument("--steps", type=int, nargs="+", help="default: 20 28 50, or the workflow's own")
    parser.add_argument("--pictures", type=int, help="default: 32, or 4 seeds of a workflow")
    parser.add_argument("--model", choices=NAMES, default=NAMES[0], help="which small model")
    parser.add_argument("--pack", type=Path, action="append", default=[], help="another cache pack's folder")
    parser.add_argument("--sweeps", type=Path, help='JSON: {"NodeId": [{"input": [values, ...]}, ...]}')
    parser.add_argument("--server", help="a running ComfyUI that has this pack, such as http://127.0.0.1:8188")
    parser.add_argument("--workflow", type=Path, help="a workflow in API format, for --server")
    parser.add_argument("--calibration", help="the name of a calibration on that server")
    parser.add_argument("--short", action="store_true", help="about four settings a peer; a workflow's default")
    parser.add_argument("--full", action="store_true", help="every setting; the small model's default")
    parser.add_argument("--out", type=Path, default=Path("output/benchmark"))
    options = parser.parse_args(arguments)
    if options.server and not options.workflow:
        parser.error("--server needs --workflow")
    address = options.server and (options.server if "://" in options.server else f"http://{options.server}").rstrip("/")
    try:
        with nullcontext(Server(address)) if address else running_server(options.pack) as server:
            run(server, options)
    except (ValueError, OSError, PromptError, requests.RequestException) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()

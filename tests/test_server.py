"""The pack as an API user meets it, on a real server."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

from prompts import OLD_LAYOUTS, on_the_small_model
from tools import demo, host
from tools.benchmarks import fidelity
from tools.environment import PACK
from tools.graphs import forecast, node, report_in, teacache, with_statistics
from tools.server import PromptError, running_server

TEA_INPUTS = ("threshold", "coefficients", "start_percent", "end_percent", "max_skips", "cache_device")
RELEASED_PROMPTS = json.loads((Path(__file__).parent / "data" / "released-prompts.json").read_bytes())


def test_nodes_have_the_fixed_ids_and_inputs():
    expected = {
        "SteepTeaCache": "model threshold coefficients start_percent end_percent max_skips cache_device",
        "SteepForecastCache": "model full_steps max_skips calibration",
        "SteepStatistics": "latent",
        "SteepCompare": "reference image",
        "SteepModulationOffload": "model device",
        "SteepTextStreamOffload": "model device",
        "SteepProfile": "model",
        "SteepCalibrate": "model positive negative latent_image seed steps cfg "
        "sampler_name scheduler denoise runs name",
        "SteepLoadCalibration": "name",
    }
    for node_id, names in expected.items():
        inputs = host.node_classes()[node_id].GET_SCHEMA().inputs
        assert [each.id for each in inputs] == names.split()
        assert all(each.tooltip for each in inputs)


def test_loads_without_test_packages_or_the_hosts_other_model_helpers():
    script = """
import sys
for name in ("skimage", "matplotlib", "playwright", "gguf", "pytest"):
    sys.modules[name] = None
import tools.host, comfy.sd, importlib
for name in [name for name in sys.modules if name.startswith("comfy.ldm.") and ".flux" not in name]:
    sys.modules[name] = None
for name in [name for name in sys.modules if name.startswith("flux_steep.")]:
    del sys.modules[name]
print(*(each.GET_SCHEMA().node_id for each in importlib.import_module("flux_steep.nodes").NODES))
"""
    loaded = subprocess.check_output([sys.executable, "-c", script], cwd=PACK, text=True).split()
    assert set(loaded) >= {name for name in host.node_classes() if name.startswith("Steep")}


def test_each_statistics_node_shows_its_own_sampler_also_from_the_hosts_cache(server):
    graph = with_statistics(forecast(full_steps=7), seed=11)
    second = {**graph["sampler"]["inputs"], "steps": 9, "denoise": 0.5, "latent_image": ["statistics", 0]}
    graph |= {"second": node("KSampler", **second), "later": node("SteepStatistics", latent=["second", 0])}
    graph["json"] = node("PreviewAny", source=["statistics", 1])
    shown = server.run(graph)
    assert [report_in(shown, key)["skipped_steps"] for key in ("statistics", "later")] == [21, 2]
    assert json.loads(shown["json"]["text"][0]) == report_in(shown)
    graph["added"] = node("SteepStatistics", latent=["later", 0])
    again = server.run(graph)
    assert (report_in(again), report_in(again, "added")) == (report_in(shown), report_in(shown, "later"))


def test_an_unknown_latent_gets_a_sentence(server):
    graph = with_statistics(forecast())
    graph["flip"] = node("LatentFlip", samples=["sampler", 0], flip_method="x-axis: vertically")
    graph["statistics"]["inputs"]["latent"] = ["flip", 0]
    assert list(report_in(server.run(graph))) == ["headline"]


def test_bad_coefficients_are_refused_before_anything_runs(server):
    with pytest.raises(PromptError, match="oops"):
        server.queue(with_statistics(teacache(coefficients="1, oops")))


@pytest.mark.parametrize("node_id", ["SteepModulationOffload", "SteepTextStreamOffload"])
def test_any_gpu_number_validates_and_other_words_do_not(server, node_id):
    assert "acts as auto" in report_in(server.run(with_statistics(node(node_id, device="gpu:17"))))["warnings"][0]
    with pytest.raises(PromptError, match="not auto, cpu or gpu:N"):
        server.queue(with_statistics(node(node_id, device="tpu")))


@pytest.mark.parametrize(("old_type", "old", "new"), OLD_LAYOUTS)
def test_old_prompts_keep_their_meaning(server, old_type, old, new):
    prompt_id = server.queue(with_statistics(node(old_type, **old), steps=8))
    assert report_in(server.wait(prompt_id))["cache"] == "TeaCache Apply"
    ran = server.get(f"/history/{prompt_id}").json()[prompt_id]["prompt"][2]["patch0"]
    assert ran["inputs"] == {"model": ["model", 0], **dict(zip(TEA_INPUTS, new, strict=True))}


@pytest.mark.parametrize(
    ("old", "words"),
    [
        ({"model_type": "wan2.1_t2v_14B"}, "wan2.1_t2v_14B.*Forecast Cache"),
        ({"rel_l1_thresh": 25}, "rel_l1_thresh was 25.*set threshold"),
        ({"start_percent": 30}, "start_percent was 30"),
        ({"end_percent": "cuda"}, "end_percent was"),
    ],
)
def test_old_prompts_that_cannot_be_kept_say_what_to_change(server, old, words):
    with pytest.raises(PromptError, match=words):
        server.queue(with_statistics(node("TeaCache", **{"model_type": "flux", "rel_l1_thresh": 0.4, **old})))


def test_the_old_packs_nodes_are_left_alone_where_it_is_installed(tmp_path):
    old_pack = tmp_path / "zz_old_pack.py"
    old_pack.write_text(
        "from comfy_extras.nodes_tcfg import TCFG\nNODE_CLASS_MAPPINGS = {'TeaCache': TCFG}\n", encoding="utf-8"
    )
    with running_server([old_pack]) as server:
        assert "No statistics" in report_in(server.run(with_statistics(node("TeaCache"), steps=2)))["headline"]
        assert (
            server.post("/flux-steep/migrate/node", {"type": "TeaCache", "widgets_values": ["flux", 0.4, 3]}).json()
            is None
        )


@pytest.mark.parametrize("release", RELEASED_PROMPTS)
def test_prompts_saved_with_a_released_version_still_run(server, release):
    assert report_in(server.run(RELEASED_PROMPTS[release]))["skipped_steps"] > 0


def test_demo_writes_its_picture(server, tmp_path, capsys):
    demo.write_picture(server, 32, 0, tmp_path / "demo.png")
    printed = capsys.readouterr().out
    assert "Plain: 28 passes" in printed
    assert "Forecast Cache: 10 passes" in printed
    assert Image.open(tmp_path / "demo.png").width > 900


def custom_sampler_workflow():
    graph = with_statistics(teacache())
    graph["guider"] = node("BasicGuider", model=["patch0", 0], conditioning=["prompt", 0])
    graph["sigmas"] = node("BasicScheduler", model=["model", 0], scheduler="simple", steps=12, denoise=1)
    graph |= {"noise": node("RandomNoise", noise_seed=5), "euler": node("KSamplerSelect", sampler_name="euler")}
    links = {name: [name, 0] for name in ("guider", "sigmas", "noise")}
    return graph | {"sampler": node("SamplerCustomAdvanced", **links, sampler=["euler", 0], latent_image=["latent", 0])}


def shipped_workflow():
    return on_the_small_model(json.loads((PACK / "workflows" / "api" / "flux-dev-forecast-cache.json").read_bytes()))


@pytest.mark.parametrize("workflow", [custom_sampler_workflow, shipped_workflow])
def test_benchmark_on_a_users_server_and_workflow(server, tmp_path, workflow):
    (tmp_path / "workflow.json").write_text(json.dumps(workflow()), encoding="utf-8-sig")
    options = {
        "--server": server.url,
        "--workflow": tmp_path / "workflow.json",
        "--pictures": 1,
        "--steps": 12,
        "--out": tmp_path,
    }
    fidelity.main([str(word) for pair in options.items() for word in pair])
    points = json.loads((tmp_path / "points.json").read_bytes())["12"]
    assert [point["passes"] for point in points if point["method"] == "Forecast Cache"] == [6, 8, 10]
    assert min(point["passes"] for point in points if point["method"] == "EasyCache") < 12
    assert all(name in (tmp_path / "table.md").read_text() for name in ("Fewer steps", "TeaCache", "LazyCache"))
    assert all(Image.open(tmp_path / name).width > 600 for name in ("chart.png", "pictures-12.png"))

"""The pack in the real editor, in headless Chromium."""

import base64
import json
import re

import pytest
from PIL import Image
from playwright.sync_api import expect

from prompts import OLD_LAYOUTS, on_the_small_model
from tools import demo, host
from tools.editor import api_format, editor, open_workflow, wait_until_ready
from tools.environment import PACK
from tools.export_workflows import WORKFLOWS
from tools.graphs import forecast, node, small_calibration, teacache, with_statistics

expect.set_options(timeout=60_000)
PUBLIC_NODES = [name for name in host.node_classes() if name.startswith("Steep") and name != "SteepPassMeter"]


@pytest.fixture(scope="module")
def shared_page(browser, server):
    with editor(browser, server) as page:
        yield page


@pytest.fixture
def page(shared_page):
    errors = []
    shared_page.on("pageerror", listener := lambda error: errors.append(error.stack))
    yield shared_page
    shared_page.remove_listener("pageerror", listener)
    assert not [stack for stack in errors if "flux-steep" in stack]


def load(page, graph):
    numbers = {key: str(number) for number, key in enumerate(graph, 1)}
    text = re.sub(r'"(\w+)"(?=: \{"class_type"|, \d\])', lambda match: f'"{numbers[match[1]]}"', json.dumps(graph))
    page.evaluate("(graph) => app.loadApiJson(graph, 'test')", json.loads(text))


def look_at(page, node_type):
    page.evaluate(
        """(type) => {
          const node = app.rootGraph.findNodesByType(type)[0];
          node.pos = [-1500, 0];
          app.canvas.ds.scale = 1;
          app.canvas.ds.offset = [1900, 150];
          app.canvas.setDirty(true, true);
        }""",
        node_type,
    )


def queue(page):
    page.evaluate("() => app.queuePrompt(0)")


def panel(page, text):
    return page.locator(".steep-panel", has_text=text)


def saved(page):
    return page.evaluate("() => JSON.parse(JSON.stringify(app.rootGraph.serialize()))")


def values_of(graph, node_type):
    return [each["widgets_values"] for each in graph["nodes"] if each["type"] == node_type]


def drop(page, name, mime, content):
    transfer = page.evaluate_handle(
        """([name, type, content]) => {
          const transfer = new DataTransfer();
          transfer.items.add(new File([Uint8Array.from(atob(content), (c) => c.charCodeAt(0))], name, { type }));
          return transfer;
        }""",
        [name, mime, base64.b64encode(content).decode()],
    )
    page.locator("#graph-canvas").dispatch_event("drop", {"dataTransfer": transfer, "clientX": 90, "clientY": 600})
    page.wait_for_function(
        "(name) => app.extensionManager.workflow.activeWorkflow.filename.startsWith(name)", arg=name.split(".")[0]
    )


def test_add_from_search_connect_queue_read_save_reload_and_drop(browser, server):
    with editor(browser, server) as page:
        graph = with_statistics(seed=21)
        graph["decode"]["inputs"]["samples"] = graph.pop("statistics")["inputs"]["latent"]
        load(page, graph)
        for left, name in enumerate(["Forecast Cache", "Cache Statistics"]):
            page.evaluate(
                "(left) => { app.canvas.ds.offset = [-3000 * left, 0]; app.canvas.draw(true, true); }",
                left + 1,
            )
            page.mouse.dblclick(700, 500)
            page.get_by_placeholder("Add a node").fill(name)
            page.locator("#results-list").get_by_text(name, exact=True).first.click()
            expect(page.get_by_placeholder("Add a node")).to_be_hidden()
            page.mouse.move(400, 300, steps=3)
            page.mouse.click(400, 300)  # sets the new node down
            page.wait_for_timeout(600)  # or the next clicks would count with this one
        page.evaluate(
            """() => {
              const one = (type) => app.rootGraph.findNodesByType(type)[0];
              const types = ["UNETLoader", "SteepForecastCache", "KSampler", "SteepStatistics", "SteepDemoDecode"];
              const chain = types.map(one);
              chain.slice(1).forEach((node, index) => chain[index].connect(0, node, 0));
            }"""
        )
        look_at(page, "SteepStatistics")
        before = api_format(page)
        page.get_by_test_id("queue-button").click()
        expect(panel(page, "speed-up, estimated")).to_contain_text("10 steps computed, 18 skipped")
        expect(panel(page, "x faster")).to_contain_text("10 steps computed, 18 skipped")  # in the cache's own node
        assert "steep_panel" not in json.dumps([before, api_format(page), saved(page)])
        assert values_of(saved(page), "SteepForecastCache") == [[10, 0]]
        assert not any(values_of(saved(page), "SteepStatistics"))

        workflow = saved(page)
        page.wait_for_function("() => Object.values(app.nodeOutputs).some((output) => output.images)")
        picture = server.get(
            "/view", **page.evaluate("() => Object.values(app.nodeOutputs).find((o) => o.images).images[0]")
        )
        page.reload()
        wait_until_ready(page)
        for file in [
            ("dropped.json", "application/json", json.dumps(workflow).encode()),
            ("picture.png", "image/png", picture.content),
        ]:
            drop(page, *file)
            assert values_of(saved(page), "SteepForecastCache") == [[10, 0]]
            queue(page)
            expect(panel(page, "speed-up, estimated")).to_contain_text("10 steps computed")


@pytest.mark.parametrize("vue", [False, True], ids=["canvas nodes", "Vue nodes"])
def test_panel_follows_the_theme_resizes_and_answers_the_pointer(browser, server, vue):
    with editor(browser, server, {"Comfy.VueNodes.Enabled": vue}) as page:
        load(page, with_statistics(teacache(threshold=0.4), node("SteepProfile")))
        look_at(page, "SteepStatistics")
        queue(page)
        shown = panel(page, "threshold 0.4")
        expect(shown).to_contain_text("Forecast Cache usually gets closer")
        expect(shown).to_contain_text("Could save at most")
        page.wait_for_function(
            "(e) => e.clientHeight > 400 && e.scrollHeight <= e.clientHeight + 1", arg=shown.element_handle()
        )
        shown.locator(".steep-strip").hover(position={"x": 3, "y": 10})
        expect(shown.locator(".steep-detail")).to_have_text(
            re.compile(r"Step 1 · sigma 1.000 · .* ms · .*computed: first step")
        )

        width = shown.bounding_box()["width"]
        page.evaluate(
            """() => {
              const [node] = app.rootGraph.findNodesByType("SteepStatistics");
              node.setSize([700, node.size[1]]);
              app.canvas.setDirty(true, true);
            }"""
        )
        page.wait_for_function("([e, width]) => e.clientWidth > width + 100", arg=[shown.element_handle(), width])
        dark = shown.evaluate("(e) => getComputedStyle(e).backgroundColor")
        page.evaluate("() => app.extensionManager.setting.set('Comfy.ColorPalette', 'light')")
        expect(shown).not_to_have_css("background-color", dark)


def test_a_long_run_shows_progress_and_draws_a_handful_of_elements(page):
    load(page, with_statistics(forecast(full_steps=100), steps=500))
    page.evaluate(
        "window.texts = []; app.api.addEventListener('flux-steep.progress', (e) => texts.push(e.detail.text))"
    )
    queue(page)
    shown = panel(page, "speed-up, estimated")
    expect(shown).to_contain_text("100 steps computed, 400 skipped")
    assert shown.locator("*").count() < 50
    assert {"Step 1 of 500: computed", "Step 499 of 500: skipped"} <= set(page.evaluate("texts"))


@pytest.mark.parametrize("cache", [forecast(full_steps=9), teacache(threshold=0.7)], ids=["forecast", "teacache"])
def test_progress_reaches_its_node_after_another_workflow_used_the_same_settings(page, server, cache):
    server.run(with_statistics(cache, seed=1))
    load(page, with_statistics(cache, seed=2))
    queue(page)
    expect(panel(page, "x faster")).to_have_count(1)


def test_says_why_nothing_was_skipped_and_sets_text_as_text(page):
    graph = with_statistics(forecast(calibration=["load", 0]), steps=4) | {
        "load": node("SteepLoadCalibration", name="a&amp;b")
    }
    load(page, graph)
    queue(page)
    shown = panel(page, "Nothing was skipped")
    expect(shown).to_contain_text("full_steps (10) is not below the sampler's 4 steps")
    expect(shown).to_contain_text('"a&amp;b"')


def test_comparison_and_calibration_panels(page):
    graph = with_statistics(forecast()) | {"calibrate": small_calibration(steps=10, runs=2)["calibrate"]}
    graph["compare"] = node("SteepCompare", reference=["decode", 0], image=["decode", 0])
    load(page, graph)
    queue(page)
    expect(panel(page, "SSIM")).to_contain_text("identical")
    expect(panel(page, "Latent PSNR to expect").locator("path.steep-line")).to_have_count(1)


def old_graph(page, old_type, values, **fields):
    load(page, with_statistics(teacache()))
    graph = saved(page)
    old = next(each for each in graph["nodes"] if each["type"] == "SteepTeaCache")
    old.update(type=old_type, widgets_values=values, properties={"cnr_id": "teacache"}, **fields)
    return graph, old


def open_graph(page, graph):
    page.evaluate("(graph) => app.loadGraphData(graph)", graph)


def cache_inputs(page):
    return next(each["inputs"] for each in api_format(page).values() if each["class_type"] == "SteepTeaCache")


def test_old_layouts_open_with_their_meaning(page):
    for old_type, old, new in OLD_LAYOUTS:
        open_graph(page, old_graph(page, old_type, list(old.values()))[0])
        assert values_of(saved(page), "SteepTeaCache") == [new]
        assert "model" in cache_inputs(page)
        load(page, with_statistics(node(old_type, **old)))
        assert values_of(saved(page), "SteepTeaCache") == [new]


def test_an_old_node_keeps_its_bypass_and_its_linked_threshold(page):
    open_graph(page, old_graph(page, "TeaCache", ["flux", 0.4, 3], mode=4)[0])
    assert [each["mode"] for each in saved(page)["nodes"] if each["type"] == "SteepTeaCache"] == [4]

    graph, old = old_graph(page, "TeaCacheForImgGen", ["flux", 0.4, 30])
    for link, (name, kind) in enumerate([("steps", "Int"), ("rel_l1_thresh", "Float")], 100):
        source = {**old, "id": link, "type": f"Primitive{kind}", "widgets_values": [1], "inputs": []}
        graph["nodes"].append(source | {"outputs": [{"name": kind.upper(), "type": kind.upper(), "links": [link]}]})
        graph["links"].append([link, link, 0, old["id"], len(old["inputs"]), kind.upper()])
        old["inputs"] = [*old["inputs"], {"name": name, "type": kind.upper(), "widget": {"name": name}, "link": link}]
    open_graph(page, graph)
    assert (cache_inputs(page)["threshold"], cache_inputs(page)["max_skips"]) == (["101", 0], 0)


def test_an_old_video_node_says_what_to_change(page):
    open_graph(page, old_graph(page, "TeaCache", ["hunyuan_video", 0.15, 3])[0])
    expect(page.get_by_text("replace this node with Forecast Cache").first).to_be_visible()
    assert "hunyuan_video" in cache_inputs(page)["coefficients"]


@pytest.mark.parametrize("file", WORKFLOWS, ids=lambda file: file.stem)
def test_shipped_workflow_opens_matches_its_api_copy_and_runs(page, server, file):
    assert file.stem in server.get("/workflow_templates").json()["comfyui-flux-steep"]
    assert server.get(f"/api/workflow_templates/comfyui-flux-steep/{file.stem}.jpg").content
    for each in json.loads(file.read_bytes())["nodes"]:
        assert (each["properties"].get("cnr_id") == "comfyui-flux-steep") == each["type"].startswith("Steep")
        files = [value for value in each.get("widgets_values") or () if str(value).endswith(".safetensors")]
        assert files == [model["name"] for model in each["properties"].get("models", ())]
    open_workflow(page, file)
    graph = api_format(page)
    assert graph == json.loads((file.parent / "api" / file.name).read_bytes())
    Image.new("RGBA", (128, 128), (200, 80, 20, 0)).save(server.folder / "input" / "example.png")
    (report,) = (
        each["steep_report"][0] for each in server.run(on_the_small_model(graph)).values() if "steep_report" in each
    )
    assert report["skipped_steps"] > 0 or "profile" in report


def test_help_and_labels_in_english_and_chinese(browser, server):
    for language in ("en", "zh"):
        labels = json.loads((PACK / "locales" / language / "nodeDefs.json").read_bytes())
        assert sorted(labels) == sorted(PUBLIC_NODES)
        for node_id in PUBLIC_NODES:
            schema = host.node_classes()[node_id].GET_SCHEMA()
            assert list(labels[node_id]["inputs"]) == [each.id for each in schema.inputs]
            assert server.get(f"/extensions/comfyui-flux-steep/docs/{node_id}.md").text.startswith(
                f"# {schema.display_name}"
            )
    with editor(browser, server, {"Comfy.Locale": "zh"}) as page:
        assert page.evaluate("() => LiteGraph.createNode('SteepForecastCache').title") == "预测缓存"


def test_the_demos_address_opens_its_workflow(browser, server):
    server.run(demo.demo_graph(32, 0))
    with editor(browser, server, query="?demo") as page:
        page.wait_for_function("() => app.rootGraph.findNodesByType('SteepForecastCache').length")
        queue(page)
        expect(panel(page, "How far each forecast missed")).to_contain_text("10 steps computed")

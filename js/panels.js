// Gives our nodes their panels, and keeps each panel up to date.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { calibrationView } from "./calibration.js";
import { figure, html } from "./elements.js";
import { statisticsView } from "./statistics.js";

const MARGIN = 8;

function comparisonView({ psnr, ssim, gain }) {
  const figures = [figure(psnr >= 100 ? "identical" : `${psnr.toFixed(1)} dB`, "PSNR"), figure(ssim.toFixed(4), "SSIM"), figure(`${gain}×`, "difference shown")];
  return [html("div", "steep-figures", ...figures)];
}

function progressView({ text, share, why }) {
  const bar = share !== undefined && Object.assign(html("progress"), { value: share });
  return [html("p", "", text), bar, why && html("p", "steep-note", why)].filter(Boolean);
}

// `output` names the entry of the node's result to show. A panel that `grows` takes the node's spare height;
// `below` leaves room for the editor's own picture preview.
const cachePanel = { view: progressView, empty: "No run yet", height: 44, width: 330 };
const PANELS = {
  SteepStatistics: { output: "steep_report", view: statisticsView, empty: "Run the workflow to see what the cache did.", height: 290, width: 440, grows: true },
  SteepCompare: { output: "steep_comparison", view: comparisonView, empty: "Run the workflow to compare.", height: 50, width: 330, below: 260 },
  SteepCalibrate: { output: "steep_calibration", view: calibrationView, empty: "Run the workflow to calibrate.", height: 28, width: 400, grows: true },
  SteepLoadCalibration: { output: "steep_calibration", view: calibrationView, empty: "Not loaded yet", height: 28, width: 330 },
  SteepTeaCache: cachePanel,
  SteepForecastCache: cachePanel,
};

const showers = new WeakMap(); // node -> the function that fills its panel

function addPanel(node, panel) {
  const element = html("div", "steep-panel", html("p", "steep-note", panel.empty));
  let needed = panel.height;
  const height = () => needed + 2 * MARGIN;
  const options = { serialize: false, hideOnZoom: false, margin: MARGIN, getMinHeight: height, getMaxHeight: panel.grows ? undefined : height };
  node.addDOMWidget("steep_panel", "steep_panel", element, options).serialize = false;
  node.setSize([Math.max(node.size[0], panel.width), node.computeSize()[1] + (panel.below ?? 0)]);

  const makeRoom = () => {
    if (element.scrollHeight <= element.clientHeight + 1 || element.clientWidth < 100) return;
    needed = element.scrollHeight;
    node.setSize([node.size[0], Math.max(node.size[1], node.computeSize()[1])]);
    node.setDirtyCanvas(true, true);
  };
  new ResizeObserver(makeRoom).observe(element);
  showers.set(node, (data) => {
    element.replaceChildren(...panel.view(data));
    makeRoom();
  });
}

function showOutput(node, output) {
  // A node that got a list shows its last result.
  const data = output?.[PANELS[node?.comfyClass]?.output]?.at(-1);
  if (data) showers.get(node)(data);
}

// Inside subgraphs, a result is filed under "subgraph uuid:id", and a running node is known as "outer:inner".
function findNode(id) {
  const [first, ...rest] = String(id).split(":");
  const start = app.rootGraph.subgraphs.has(first) ? { subgraph: app.rootGraph.subgraphs.get(first) } : app.rootGraph.getNodeById(first);
  return rest.reduce((outer, inner) => outer?.subgraph?.getNodeById(inner), start);
}

app.registerExtension({
  name: "FluxSteep.Panels",

  setup() {
    document.head.append(Object.assign(html("link"), { rel: "stylesheet", href: new URL("panels.css", import.meta.url) }));
    api.addEventListener("flux-steep.progress", ({ detail }) => {
      const node = findNode(detail.node);
      if (PANELS[node?.comfyClass] === cachePanel) showers.get(node)(detail);
    });
  },

  nodeCreated(node) {
    if (!Object.hasOwn(PANELS, node.comfyClass)) return;
    addPanel(node, PANELS[node.comfyClass]);
    const onExecuted = node.onExecuted;
    node.onExecuted = function (output) {
      onExecuted?.apply(this, arguments);
      showOutput(this, output);
    };
  },

  // Results that the editor restores, from history or with a workflow's tab.
  onNodeOutputsUpdated(outputs) {
    for (const [id, output] of Object.entries(outputs)) showOutput(findNode(id), output);
  },
});

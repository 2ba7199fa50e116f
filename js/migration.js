// Opens ComfyUI-TeaCache's nodes as TeaCache Apply. The server knows what their values mean; this edits the graph.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";

const isOrphan = (type) => String(type).startsWith("TeaCache") && !(type in LiteGraph.registered_node_types);

async function ask(route, body) {
  const response = await api.fetchApi(`/flux-steep/migrate/${route}`, { method: "POST", body: JSON.stringify(body) });
  return response.json();
}

// Links are arrays in a workflow's own graph, and objects in its subgraphs.
const linkId = (link) => link.id ?? link[0];

function keepLinks(graph, node, renamed) {
  const dropped = (node.inputs ?? []).filter((input) => !(input.name in renamed) && input.link != null);
  const survives = (id) => !dropped.some((input) => input.link === id);
  graph.links = (graph.links ?? []).filter((link) => survives(linkId(link)));
  for (const output of graph.nodes.flatMap((each) => each.outputs ?? [])) output.links &&= output.links.filter(survives);

  node.inputs = (node.inputs ?? []).filter((input) => input.name in renamed);
  node.inputs.forEach((input, slot) => {
    input.name = renamed[input.name];
    delete input.label;
    delete input.localized_name;
    if (input.widget) input.widget = { name: input.name };
    const link = graph.links.find((each) => linkId(each) === input.link);
    if (link) link[Array.isArray(link) ? 4 : "target_slot"] = slot;
  });
  return dropped.filter((input) => input.name !== "steps").map((input) => `The link into ${input.name} was replaced by its last value.`);
}

async function migrateNode(graph, node) {
  const converted = await ask("node", { type: node.type, widgets_values: node.widgets_values });
  if (!converted) return;
  const notices = [...converted.notices, ...keepLinks(graph, node, converted.renamed), ...converted.problems];
  if (node.title === node.type) delete node.title;
  node.type = converted.type;
  node.widgets_values = Object.values(converted.inputs);
  node.properties = { "Node name for S&R": converted.type, cnr_id: "comfyui-flux-steep" };
  app.extensionManager.toast.add({
    severity: converted.problems.length ? "error" : notices.length ? "warn" : "info",
    summary: `Node ${node.id} is now TeaCache Apply`,
    detail: notices.join(" ") || "Its settings keep their meaning.",
    life: notices.length ? undefined : 6000,
  });
}

app.registerExtension({
  name: "FluxSteep.Migration",

  async beforeConfigureGraph(workflow) {
    for (const graph of [workflow, ...(workflow.definitions?.subgraphs ?? [])]) {
      for (const node of (graph.nodes ?? []).filter((each) => isOrphan(each.type))) await migrateNode(graph, node);
    }
  },

  // The editor has no hook for graphs in API format.
  init() {
    const load = app.loadApiJson;
    app.loadApiJson = function (prompt, ...rest) {
      if (!Object.values(prompt).some((node) => isOrphan(node.class_type))) return load.call(this, prompt, ...rest);
      return ask("prompt", prompt).then((migrated) => load.call(this, migrated, ...rest));
    };
  },
});

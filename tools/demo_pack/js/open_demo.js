// With ?demo in the address, opens the workflow that the demo has just run.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";

let opened = !new URLSearchParams(location.search).has("demo");

app.registerExtension({
  name: "FluxSteep.Demo",
  // The editor loads its own first graph at start-up, so wait for that one and replace it.
  afterConfigureGraph() {
    if (opened) return;
    opened = true;
    setTimeout(async () => {
      const history = await (await api.fetchApi("/history?max_items=1")).json();
      await app.loadApiJson(Object.values(history)[0].prompt[2], "Flux Steep demo");
    });
  },
});

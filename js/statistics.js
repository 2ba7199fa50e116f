// Cache Statistics: a run's report as a panel.
import { duration, figure, html, percent, size, table } from "./elements.js";
import { timelineView } from "./timeline.js";

const unique = (values) => [...new Set(values)];
const total = (rows, name) => rows.reduce((sum, row) => sum + row[name], 0);

function offloadView({ modulation, text_stream: text, bytes_moved: moved, seconds_waited: waited }) {
  const weights = (part, name) => part && figure(size(part.weight_bytes), `${name} on ${part.device}`);
  const figures = [weights(modulation, "Modulation"), weights(text, "text stream"), figure(size(moved), "moved"), figure(duration(waited), "waited for copies")];
  return [html("h4", "", "Offload"), html("div", "steep-figures", ...figures)];
}

function profileView({ rows, savings, step_seconds: seconds }) {
  const cells = (group) => [duration(total(group, "seconds")), percent(total(group, "share")), total(group, "weight_bytes") ? size(total(group, "weight_bytes")) : ""];
  const kinds = unique(rows.map((row) => row.kind));
  const streamName = { image: "image stream", text: "text stream", single: "single blocks", shared: "shared" };
  const lines = kinds.flatMap((kind) => {
    const group = rows.filter((row) => row.kind === kind);
    const parts = group.length > 1 ? group.map((row) => [html("span", "steep-part", streamName[row.stream]), ...cells([row])]) : [];
    return [[html("b", "", kind), ...cells(group)], ...parts];
  });
  const saved = savings.map((each) => [each.name, percent(each.share), each.weight_bytes ? size(each.weight_bytes) : ""]);
  return [
    table([`A computed step: ${duration(seconds)}`, "Time", "Share", "Weights"], lines),
    table(["Could save at most", "Time", "VRAM"], saved),
  ];
}

export function statisticsView(report) {
  if (!report.timeline?.length) return [html("p", "", report.headline)];
  const { computed_calls: computed, skipped_calls: skipped } = report;
  const calls = computed + skipped === report.timeline.length ? "" : ` (model calls: ${computed} and ${skipped})`;
  const figures = [
    figure(duration(report.seconds), "sampling"),
    skipped > 0 && figure(duration(report.estimated_seconds_saved), "saved, estimated"),
    skipped > 0 && figure(`${report.estimated_speedup.toFixed(1)}×`, "speed-up, estimated"),
    report.cache && figure(size(report.cache_bytes), "held by the cache"),
  ];
  const counts = html("span", "", `${report.computed_steps} steps computed, ${report.skipped_steps} skipped${calls}`);
  const alerts = [report.why_no_skips && `Nothing was skipped. ${report.why_no_skips}`, ...report.warnings].filter(Boolean);
  return [
    html("h3", "", counts, html("small", "", report.cache ?? "No cache")),
    html("div", "steep-figures", ...figures),
    ...alerts.map((text) => html("p", report.cache || report.warnings.includes(text) ? "steep-alert" : "steep-note", text)),
    ...timelineView(report),
    ...[...report.notes, report.tip].filter(Boolean).map((text) => html("p", "steep-note", text)),
    ...(report.offload ? offloadView(report.offload) : []),
    ...(report.profile ? profileView(report.profile) : []),
  ];
}

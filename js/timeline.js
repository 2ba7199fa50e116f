// The chart, the step strip under it, and the line that describes the step under the pointer.
import { bar, caption, dots, drawing, duration, html, line, percent, significant } from "./elements.js";

const isComputed = (step) => step.computed_calls > 0;
const hasThreshold = (report) => report.threshold !== null;

function chart(report) {
  const { timeline, threshold } = report;
  const measured = timeline.map((step, index) => ({ ...step, x: (index + 0.5) / timeline.length })).filter((step) => step.measure !== null);
  if (!measured.length) return [];
  // One wild change must not flatten the rest against the threshold.
  const highest = Math.min(Math.max(threshold ?? 0, ...measured.map((step) => step.measure)), 3 * (threshold ?? Infinity));
  const height = (value) => (0.92 * Math.min(value, highest)) / (highest || 1);
  const point = (step) => [step.x, height(step.measure)];
  const passes = measured.filter(isComputed);
  const paths = hasThreshold(report)
    ? { "steep-threshold": line([0, 1].map((x) => [x, height(threshold)])), "steep-line": line(measured.map(point)) }
    : { "steep-line": passes.map((step) => line([[step.x, 0], point(step)])).join("") };
  const labels = hasThreshold(report)
    ? ["Accumulated change", `╌╌ threshold ${significant(threshold)}`]
    : ["How far each forecast missed", `largest ${percent(highest)}`];
  const marks = passes.length <= 60 ? { "steep-dots": dots(passes.map(point)) } : {};
  return [caption(...labels), drawing("steep-chart", labels.join(", "), { ...paths, ...marks })];
}

function strip({ timeline, headline }) {
  const [slot, filled] = [1 / timeline.length, timeline.length > 100 ? 1 : 0.8];
  const bars = (computed, height) =>
    timeline.map((step, index) => (isComputed(step) === computed ? bar((index + (1 - filled) / 2) * slot, filled * slot, height) : "")).join("");
  return drawing("steep-strip", headline, { "steep-computed": bars(true, 1), "steep-skipped": bars(false, 0.28) });
}

function describe(step, report) {
  const measure = step.measure === null ? null : hasThreshold(report) ? `change ${significant(step.measure)}` : `missed by ${percent(step.measure)}`;
  const state = `${isComputed(step) ? "computed" : "skipped"}${step.reason ? `: ${step.reason}` : ""}`;
  return [`Step ${step.step + 1}`, `sigma ${step.sigma?.toFixed(3)}`, duration(step.seconds), measure, state].filter(Boolean).join(" · ");
}

export function timelineView(report) {
  const count = report.timeline.length;
  const cursor = html("div", "steep-cursor");
  const plot = html("div", "steep-plot", ...chart(report), strip(report), cursor);
  const detail = html("p", "steep-detail", "Point at a step for its sigma, time and reason.");
  let current = -1;
  const select = (index) => {
    current = Math.max(0, Math.min(count - 1, index));
    Object.assign(cursor.style, { left: `${(100 * current) / count}%`, width: `${100 / count}%` });
    detail.textContent = describe(report.timeline[current], report);
  };
  plot.tabIndex = 0;
  plot.addEventListener("pointermove", (event) => {
    const box = plot.getBoundingClientRect();
    select(Math.floor(((event.clientX - box.left) / box.width) * count));
  });
  plot.addEventListener("keydown", (event) => {
    const move = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (!move) return;
    event.stopPropagation();
    select(current + move);
  });
  const key = (className, text) => html("span", "", html("i", className), text);
  const legend = html("div", "steep-legend", key("steep-computed", "computed"), key("steep-skipped", "skipped"));
  return [plot, caption("step 1", legend, String(report.timeline.at(-1).step + 1)), detail];
}

// Calibrate Cache: the fit as a chart, and the fidelity to expect.
import { caption, dots, drawing, html, line, significant, table } from "./elements.js";

function fitChart({ changes, coefficients }) {
  const [right, top] = [0, 1].map((axis) => 1.08 * Math.max(...changes.map((point) => point[axis])) || 1);
  const scaled = ([x, y]) => [x / right, y / top];
  const polynomial = (x) => coefficients.reduce((value, coefficient) => value * x + coefficient, 0);
  const curve = Array.from({ length: 61 }, (_, index) => (right * index) / 60).map((x) => [x, polynomial(x)]);
  const paths = { "steep-samples": dots(changes.map(scaled)), "steep-line": line(curve.map(scaled)) };
  return [
    caption(`Output change, 0 to ${significant(top)}`, "• measured  — TeaCache's polynomial"),
    html("div", "steep-plot", drawing("steep-chart steep-clipped", "TeaCache's polynomial over the measured changes", paths)),
    caption("0", "input change", significant(right)),
  ];
}

export function calibrationView(shown) {
  const decibels = (value) => `${value.toFixed(1)} dB`;
  const rows = (shown.checks ?? []).map((check) => [`full_steps ${check.full_steps}`, decibels(check.default), decibels(check.calibrated)]);
  return [
    html("p", "", shown.summary),
    ...(rows.length ? [table(["Latent PSNR to expect", "Default", "Calibrated"], rows)] : []),
    ...(shown.changes?.length ? [...fitChart(shown), html("p", "steep-note steep-copy", shown.coefficients.join(", "))] : []),
  ];
}

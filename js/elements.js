// Builds the panels' elements. Strings always become text nodes, never markup.

export function html(tag, className, ...children) {
  const element = document.createElement(tag);
  if (className) element.className = className;
  element.append(...children.filter((child) => child != null && child !== false));
  return element;
}

function svg(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

// A drawing on the unit square, stretched to fit. Each entry of `paths` is a class name and its path data.
export function drawing(className, label, paths) {
  const attributes = { class: className, viewBox: "0 0 1 1", preserveAspectRatio: "none", role: "img", "aria-label": label };
  return svg("svg", attributes, ...Object.entries(paths).map(([name, d]) => svg("path", { class: name, d })));
}

// Path data, with y upwards.
export const line = (points) => points.map(([x, y], index) => `${index ? "L" : "M"}${x} ${1 - y}`).join("");
export const dots = (points) => points.map(([x, y]) => `M${x} ${1 - y}h0`).join("");
export const bar = (left, width, height) => `M${left} 1v${-height}h${width}v${height}z`;

export function table(header, rows) {
  const row = (cells, tag) => html("tr", "", ...cells.map((cell) => html(tag, "", cell)));
  return html("table", "", row(header, "th"), ...rows.map((cells) => row(cells, "td")));
}

export const figure = (value, label) => html("div", "steep-figure", html("b", "", value), html("span", "", label));
export const caption = (...parts) => html("div", "steep-caption", ...parts.map((part) => html("span", "", part)));

export const significant = (value) => String(Number(value.toPrecision(3)));
export const percent = (share) => `${(100 * share).toFixed(1)}%`;
export const duration = (seconds) => (seconds < 1 ? `${significant(seconds * 1e3)} ms` : `${significant(seconds)} s`);

export function size(bytes) {
  const [scale, unit] = bytes >= 1e9 ? [1e9, "GB"] : bytes >= 1e6 || !bytes ? [1e6, "MB"] : [1e3, "kB"];
  return `${significant(bytes / scale)} ${unit}`;
}

// Elements and shapes. Text only ever enters the page as text nodes.

const byId = (id) => document.getElementById(id);

function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (value !== undefined) element.setAttribute(name, value);
  }
  for (const child of children.flat(2)) if (child || child === 0) element.append(child);
  return element;
}

function html(tag, attributes = {}, ...children) {
  return filled(document.createElement(tag), attributes, children);
}

function svg(tag, attributes = {}, ...children) {
  return filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

function canvas(width, height, label, ...children) {
  const viewBox = `0 0 ${width} ${height}`;
  return svg("svg", { width, viewBox, role: "img", "aria-label": label }, ...children);
}

function text(x, y, words, anchor = "start", kind = undefined) {
  return svg("text", { x, y, "text-anchor": anchor, class: kind }, words);
}

const short = (value) => Math.round(value * 10) / 10;
const box = (x, y, w, h) => `M${short(x)} ${short(y)}h${short(w)}v${short(h)}h${-short(w)}z`;
const circle = (x, y, r) => `M${x - r} ${y}a${r} ${r} 0 1 0 ${2 * r} 0a${r} ${r} 0 1 0 ${-2 * r} 0`;
const SHAPES = {
  dot: circle,
  ring: (x, y, r) => circle(x, y, r + 0.5),
  equal: (x, y, r) => `M${x - r} ${y}h${2 * r}`,
  square: (x, y, r) => box(x - r, y - r, 2 * r, 2 * r),
  triangle: (x, y) => `M${x} ${y - 5}l5 9h-10z`,
  diamond: (x, y) => `M${x} ${y - 6}l6 6l-6 6l-6 -6z`,
  cross: (x, y) => `M${x - 4} ${y - 4}l8 8m0 -8l-8 8`,
};
const shapeOf = (mark) => ({ "=": "equal", "-": "square", o: "ring", "?": "triangle", x: "cross" })[mark] ?? "dot";

// Thousands of marks become a few paths, one for each kind.
class Strokes {
  constructor(...order) { this.paths = new Map(order.map((kind) => [kind, []])); }

  add(kind, path) {
    if (!this.paths.has(kind)) this.paths.set(kind, []);
    this.paths.get(kind).push(path);
  }

  mark(kind, x, y, r = 3) { this.add(kind, SHAPES[kind](short(x), short(y), r)); }

  // `share` is from 0, the faintest, to 1.
  shade(share, path) { this.add(`shade ${(0.16 + 0.84 * share).toFixed(2)}`, path); }

  drawn() {
    return [...this.paths].filter(([, parts]) => parts.length).map(([name, parts]) => {
      const [kind, opacity] = name.split(" ");
      return svg("path", { class: kind, d: parts.join(""), "fill-opacity": opacity });
    });
  }
}

// Each item is its words, and a function that draws its sample around (9, 7).
function legend(...items) {
  return html("p", { class: "legend" }, items.filter(Boolean).map(([words, draw, width = 18]) => {
    const strokes = new Strokes();
    draw(strokes);
    return html("span", {}, svg("svg", { width, height: 14, "aria-hidden": "true" }, strokes.drawn()), words);
  }));
}

function markLegend(mark, isGiven) {
  return [fate(mark, isGiven).words, (strokes) => strokes.mark(shapeOf(mark), 9, 7)];
}

function rampLegend(words) {
  return [words, (strokes) => [0, 1, 2, 3].forEach((n) => strokes.shade(n / 3, box(n * 10, 1, 10, 12))), 42];
}

function clipped(words, most) {
  return words.length <= most ? words : `…${words.slice(1 - most)}`;
}

function choices(select, options, chosen) {
  select.replaceChildren(...options.map(([value, words]) => html("option", { value }, words)));
  select.value = options.some(([value]) => value === chosen) ? chosen : options[0]?.[0];
}

function extremes(values) {
  return values.reduce(([low, high], v) => [Math.min(low, v), Math.max(high, v)], [Infinity, -Infinity]);
}

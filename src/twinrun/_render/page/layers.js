// The charts whose axis is the model's layers: error by layer, and the map of layers by steps.

const LEFT = 58;
const RIGHT = 10;
const MEASURES = {
  floors: {
    name: "noise floors", value: (row) => row.floors, line: (row) => row.line,
    about: "Each layer's worst tensor, in noise floors. Rounding gives errors up to the dashed line.",
  },
  wide: {
    name: "float64", value: (row) => row.wideError, line: (row) => row.wideLine,
    about: "Each layer's error when both sides run in float64, as a share of the tensor's size. Rounding vanishes there, so above the dashed line the mathematics differs.",
  },
  share: {
    name: "shares of their size", value: (row) => row.error, line: () => null,
    about: "Each layer's worst tensor, with its error as a share of its size.",
  },
};
const PHASE_TITLES = { forward: "Forward", backward: "Backward", update: "Update", state: "Weights and buffers" };

function measuresOf(model) {
  const found = Object.keys(MEASURES).filter((key) => model.rows.some((row) => MEASURES[key].value(row) > 0));
  return found.length || !model.rows.some((row) => row.mark === "x") ? found : ["share"];
}

// A wrong formula that is smaller than rounding shows only in float64.
function telling(model, row) {
  const drowned = row?.mark === "x" && row.floors <= row.line && row.wideError > row.wideLine;
  return drowned ? "wide" : measuresOf(model)[0];
}

class LayerAxis {
  constructor(model, width) {
    Object.assign(this, { model, width, pitch: (width - LEFT - RIGHT) / model.layers.length });
  }

  x(at) { return LEFT + (at + 0.5) * this.pitch; }

  labels(y) {
    const { layers } = this.model;
    const label = (own) => (own.path ? clipped(own.name, 20) : own.path === null ? "outside" : "model");
    let free = 0;
    return layers.flatMap((own) => {
      const [x, half] = [this.x(own.at), 3.3 * label(own).length];
      if (x - half < free || x + half > this.width + 6) return [];
      free = x + half + 14;
      return [svg("path", { class: "grid", d: `M${x} ${y}v5` }), text(x, y + 17, label(own), "middle")];
    });
  }

  cursor(kind, y, height) {
    const width = Math.max(this.pitch, 5);
    return svg("rect", { class: kind, y, height, width, "data-left": LEFT + (this.pitch - width) / 2, "data-pitch": this.pitch });
  }

  // `rows` has the tensor that stands for each layer here, if it has one. `choose` takes a click.
  interactive(picture, rows, view, choose = (row) => view.select(row.module, row)) {
    const own = rows.filter(Boolean);
    picture.setAttribute("tabindex", 0);
    picture.setAttribute("role", "application");
    const under = (event) => {
      const { left, width } = picture.getBoundingClientRect();
      const x = ((event.clientX - left) * this.width) / width;
      const gap = (row) => Math.abs(this.x(row.module.at) - x);
      const nearest = own.reduce((a, b) => (gap(b) < gap(a) ? b : a));
      return worstRow([nearest, ...own.filter((row) => gap(row) < Math.min(4, gap(nearest) + 4))]);
    };
    const tip = picture.appendChild(svg("title"));
    picture.addEventListener("pointermove", (event) => { tip.textContent = inWords(under(event)); });
    picture.addEventListener("click", (event) => choose(under(event), event));
    picture.addEventListener("keydown", (event) => {
      const at = view.module?.at ?? -1;
      const row = {
        ArrowRight: own.find((r) => r.module.at > at), ArrowLeft: own.findLast((r) => r.module.at < at),
        Home: own[0], End: own.at(-1),
      }[event.key];
      if (row) { event.preventDefault(); view.select(row.module, row); }
    });
    return picture;
  }
}

function moveCursors(module) {
  for (const cursor of document.querySelectorAll("[data-pitch]")) {
    cursor.setAttribute("visibility", module?.at === undefined ? "hidden" : "visible");
    cursor.setAttribute("x", Number(cursor.dataset.left) + (module?.at ?? 0) * cursor.dataset.pitch);
  }
}

function inWords(row) {
  const size = row.floors ? `, ${number(row.floors)} noise floors` : "";
  return `${plain(row.whole)}, ${row.phase}: ${resultOf(row).words}${size}`;
}

function drawCharts(view, holder, measure) {
  const { model } = view;
  const axis = new LayerAxis(model, holder.clientWidth);
  const still = [];
  const charts = Object.keys(PHASE_TITLES).flatMap((phase) => {
    const belongs = (row) => row.phase === phase || (phase === "forward" && ["data", "loss"].includes(row.phase));
    const rows = model.layers.map((module) => worstRow(module.rows.filter(belongs)));
    const isWorth = rows.some((row) => row && level(row.mark) > level("="));
    if (!isWorth && rows.some(Boolean) && phase !== "state") still.push(PHASE_TITLES[phase]);
    return isWorth ? [[phase, rows]] : [];
  });
  const all = charts.flatMap(([, rows]) => rows.filter(Boolean));
  const values = all.flatMap((row) => [measure.value(row), measure.line(row)]).filter((v) => v > 0);
  const [least, most] = extremes(values.length ? values.map(Math.log10) : [0]);
  const high = Math.floor(most + 0.1) + 1;
  // Errors far under the line would squeeze all that matters into a corner.
  const lowest = measure === MEASURES.floors ? -2 : high - 24;
  const low = Math.min(Math.floor(least), measure === MEASURES.floors ? 0 : Infinity);
  const range = [Math.min(Math.max(low, lowest), high - 1), high];
  const marks = new Set(all.map((row) => (isRounding(row.mark) ? "0" : row.mark)));
  holder.replaceChildren(
    ...charts.map(([phase, rows], n) => axis.interactive(
      layerChart(axis, phase, rows, measure, range, n === charts.length - 1), rows, view)),
    ...still.map((title) => html("p", { class: "soft" }, `${title}: all that was compared is ${model.isSteered ? fate("=", true).words : "equal"}.`)),
    legend(
      ...[...MARKS].filter((mark) => marks.has(mark)).map((mark) => markLegend(mark, model.isSteered && mark === "=")),
      all.some((row) => level(row.mark) > level("9") && (measure.value(row) ?? null) === null)
        && ["above the scale: not finite, or with nothing to measure", () => {}, 0],
      all.some(measure.line) && ["the line", (strokes) => strokes.add("line", "M0 7h18")],
    ),
  );
}

function layerChart(axis, phase, rows, measure, [low, high], labelled) {
  const [top, bottom, zero] = [28, 124, 142];
  const y = (value) => bottom - ((bottom - top) * (Math.max(Math.log10(value), low) - low)) / (high - low);
  const strokes = new Strokes("grid", "line", "equal", "dot", "square", "ring", "triangle", "cross");
  const labels = [text(0, 14, PHASE_TITLES[phase], "start", "strong"), text(LEFT - 8, zero + 4, "0", "end")];
  for (let power = high; power >= low; power -= Math.ceil((high - low) / 4)) {
    strokes.add("grid", `M${LEFT} ${short(y(10 ** power))}H${axis.width - RIGHT}`);
    labels.push(text(LEFT - 8, y(10 ** power) + 4, number(Number(`1e${power}`)), "end"));
  }
  strokes.add("grid", `M${LEFT} ${zero}H${axis.width - RIGHT}`);
  const own = rows.filter(Boolean);
  const lined = own.filter((row) => measure.line(row) > 0);
  lined.forEach((row, n) => {
    const x = n ? `H${short(axis.x(row.module.at - 0.5))}V` : `M${LEFT} `;
    strokes.add("line", x + short(y(measure.line(row))) + (n === lined.length - 1 ? `H${axis.width - RIGHT}` : ""));
  });
  let free = 0;
  for (const row of own) {
    const [x, value] = [axis.x(row.module.at), measure.value(row)];
    const unmeasured = (value ?? null) === null;
    if (unmeasured && isRounding(row.mark)) continue;
    const height = value > 0 ? y(value) : unmeasured && row.mark !== "=" ? top - 12 : zero;
    strokes.mark(shapeOf(row.mark), x, height, axis.pitch < 3 ? 1.5 : 3);
    if (row.mark === "x" && row.module.phases.includes(row.phase) && x > free) {
      const name = clipped(row.module.name, 28);
      const flipped = x + 7.5 * name.length + 10 > axis.width;
      labels.push(text(x + (flipped ? -9 : 9), Math.max(height - 5, 20), name, flipped ? "end" : "start", "label culprit"));
      free = flipped ? Infinity : x + 15 * name.length;
    }
  }
  const wrong = own.filter((row) => row.mark === "x").length;
  const about = `${PHASE_TITLES[phase]}: ${wrong} of ${counted(own.length, "layer")} wrong. The arrow keys choose a layer.`;
  const picture = canvas(axis.width, zero + (labelled ? 32 : 14), about,
    axis.cursor("cursor", top - 18, zero - top + 24), labels, strokes.drawn(), labelled && axis.labels(zero + 6));
  picture.dataset.phase = phase;
  return picture;
}

function drawMap(view, holder, phase) {
  const { model } = view;
  const axis = new LayerAxis(model, holder.clientWidth);
  const onlyHasWeights = (module) => model.hasRun && !module.hasRun && module.path !== null && module.mark === "=";
  const rowsOf = (module) => module.rows.filter((row) => (phase ? row.phase === phase : !onlyHasWeights(module)));
  const steps = model.columns.length;
  const tall = Math.max(4, Math.min(22, Math.floor(260 / steps)));
  // Layers that would be narrower than a few pixels share a cell, which shows the worst of them.
  const shared = Math.ceil(4 / axis.pitch);
  const [cells, signs, seen] = [new Strokes("blank"), new Strokes(), new Set()];
  for (let at = 0; at < model.layers.length; at += shared) {
    const group = model.layers.slice(at, at + shared);
    const [rows, x, wide] = [group.flatMap(rowsOf), axis.x(at - 0.5), axis.pitch * group.length];
    for (let column = 0; column < steps; column += 1) {
      const mark = rows.reduce((worst, row) => worse(worst, row.marks[column]), " ");
      const cell = box(x, column * tall, wide - (wide > 6 ? 1 : 0), tall - (tall > 6 ? 1 : 0));
      if (mark === "=" && wide > 12 && tall > 10) signs.mark("equal", x + wide / 2, (column + 0.5) * tall, 2);
      seen.add(isRounding(mark) ? "0" : mark);
      if (isRounding(mark)) cells.shade(Math.min(mark, 6) / 6, cell);
      else if (mark !== " ") cells.add(mark === "x" ? "wrong" : "blank", cell);
      if (level(mark) > level("9")) signs.mark(shapeOf(mark), x + wide / 2, (column + 0.5) * tall - 0.5);
    }
  }
  const every = Math.ceil(15 / tall);
  const labels = model.columns.map((own, n) =>
    n % every === 0 && text(LEFT - 8, (n + 0.5) * tall + 4, `${own[0] < 100 ? "step " : ""}${own[0]}`, "end"));
  const picture = canvas(axis.width, steps * tall + 26, "The worst tensor of each layer at each step. The arrow keys choose a layer.",
    cells.drawn(), signs.drawn(), axis.cursor("frame", -1, steps * tall + 1), labels, axis.labels(steps * tall));
  const choose = ({ module }, event) => {
    const { top, width } = picture.getBoundingClientRect();
    const column = Math.min(Math.max(Math.floor(((event.clientY - top) * axis.width) / width / tall), 0), steps - 1);
    const mark = rowsOf(module).reduce((worst, row) => worse(worst, row.marks[column]), " ");
    view.select(module, worstRow(rowsOf(module).filter((row) => row.marks[column] === mark)), column);
  };
  holder.replaceChildren(
    axis.interactive(picture, model.layers.map((module) => worstRow(rowsOf(module))), view, choose),
    legend(
      seen.has(" ") && ["blank: not compared", () => {}, 0],
      seen.has("=") && [fate("=", model.isSteered).words, (strokes) => { strokes.add("blank", box(2, 1, 14, 12)); strokes.mark("equal", 9, 7, 2); }],
      seen.has("0") && rampLegend("rounding, from 1 noise floor to 64"),
      ...[..."-o?x"].filter((mark) => seen.has(mark)).map((mark) => markLegend(mark)),
    ),
  );
}

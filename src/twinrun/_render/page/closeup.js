// One tensor from near: where its errors lie, their histogram, and its worst elements.

function closeUpParts(closeUp, width) {
  const { shape, types, differing, not_finite: broken, step, wide } = closeUp;
  const size = shape.reduce((a, b) => a * b, 1);
  const type = types[0] === types[1] ? types[0] : `${types[0]} and ${types[1]}`;
  const words = `At step ${step}${wide ? ", with both sides run in float64" : ""}: ${differing.toLocaleString("en")} of `
    + `${counted(size, "element")} ${differing === 1 ? "differs" : "differ"}`
    + `${broken ? `, ${broken.toLocaleString("en")} by NaN or infinity` : ""}. Shape [${shape.join(", ")}], ${type}.`;
  return [
    html("h3", {}, "The worst elements"), elements(closeUp.elements), html("p", {}, words),
    closeUp.profiles.length > 0 && [html("h3", {}, "Where the errors lie"), places(closeUp, width)],
    size > 1 && closeUp.histogram.length > 0 && [html("h3", {}, "How large they are"), histogram(closeUp.histogram, width)],
  ];
}

function places({ shape, profiles, plane, grid }, width) {
  const [left, right] = [52, width - 4];
  const [strokes, signs, labels] = [new Strokes("blank"), new Strokes(), []];
  const strip = (shades, y, tall) => [...shades].forEach((shade, n) => {
    const wide = (right - left) / shades.length;
    const cell = box(left + n * wide, y, wide - 0.6, tall - 0.6);
    if (isRounding(shade)) strokes.shade(shade / 9, cell);
    else strokes.add(shade === "!" ? "wrong" : "blank", cell);
    if (shade === "!") signs.mark("cross", left + (n + 0.5) * wide, y + tall / 2);
  });
  const ends = (axis, y) => labels.push(text(left, y, "0"), text(right, y, shape[axis] - 1, "end"));
  let y = 4;
  if (grid.length) {
    const tall = Math.min(18, 112 / grid.length);
    grid.forEach((line, n) => strip(line, y + n * tall, tall));
    labels.push(text(0, y + (grid.length * tall) / 2 + 4, `axis ${plane[0]}`));
    labels.push(text(left - 4, y + 8, "0", "end"), text(left - 4, y + grid.length * tall, shape[plane[0]] - 1, "end"));
    y += grid.length * tall + 13;
    labels.push(text((left + right) / 2, y, `axis ${plane[1]}`, "middle"));
    ends(plane[1], y);
    y += 8;
  }
  for (const [axis, shades] of profiles.filter(([own]) => !plane.includes(own))) {
    strip(shades, y, 14);
    labels.push(text(0, y + 11, `axis ${axis}`));
    ends(axis, y + 26);
    y += 32;
  }
  const has = (shade) => profiles.some(([, shades]) => shades.includes(shade)) || grid.some((line) => line.includes(shade));
  return html("div", { id: "places" },
    canvas(width, y, "The largest error at each place in the tensor", strokes.drawn(), signs.drawn(), labels),
    legend(
      has(".") && ["no error", (own) => own.add("blank", box(2, 1, 14, 12))],
      rampLegend("from 1/512 of the largest error to all of it"),
      has("!") && ["NaN or infinity", (own) => own.mark("cross", 9, 7)],
    ));
}

function histogram(bars, width) {
  const [left, right, top, bottom] = [52, width - 22, 8, 72];
  const most = extremes(bars.map((bar) => bar[2]))[1];
  const wide = Math.min((right - left) / bars.length, 70);
  const strokes = new Strokes("grid");
  strokes.add("grid", `M${left} ${top}H${right}M${left} ${bottom}H${right}`);
  const labels = [text(left - 6, top + 4, number(most), "end"), text(left - 6, bottom + 4, "0", "end")];
  bars.forEach(([, , many], n) => {
    const tall = many && Math.max(1.5, ((bottom - top) * many) / most);
    strokes.shade(0.8, box(left + n * wide, bottom - tall, wide - 1, tall));
  });
  [...bars.map((bar) => bar[0]), bars.at(-1)[1]].forEach((power, n) => {
    if (n % Math.ceil(64 / wide) === 0) labels.push(text(left + n * wide, bottom + 16, number(2 ** power), "middle"));
  });
  labels.push(text((left + right) / 2, bottom + 32, "elements by the size of their error", "middle"));
  const picture = canvas(width, bottom + 36, "A histogram of the errors", strokes.drawn(), labels);
  picture.id = "histogram";
  return picture;
}

function elements(worst) {
  const exact = worst.some((own) => own[4] !== null);
  const heads = ["place", "reference", "candidate", "error", exact && "reference in float64"].filter(Boolean);
  const lines = worst.map(([place, ref, cand, error, wide]) => html("tr", {},
    html("th", { scope: "row" }, `[${place.join(", ")}]`), html("td", {}, ref),
    html("td", {}, fromFirstDifference(cand, ref)), html("td", {}, number(error)), exact && html("td", {}, wide)));
  return html("div", { class: "wide", tabindex: 0, role: "group", "aria-label": "The worst elements" }, html("table", { id: "elements" },
    html("thead", {}, html("tr", {}, heads.map((head) => html("th", { scope: "col" }, head)))), html("tbody", {}, lines)));
}

function fromFirstDifference(cand, ref) {
  const power = (digits) => digits.split("e")[1] ?? digits.indexOf(".");
  const at = power(cand) === power(ref) ? [...cand].findIndex((digit, n) => digit !== ref[n]) : 0;
  return at < 0 ? cand : [cand.slice(0, at), html("mark", {}, cand.slice(at))];
}

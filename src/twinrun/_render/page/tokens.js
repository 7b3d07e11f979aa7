// The map of layers by token, for a comparison of two layouts of the same tokens.

function drawTokens({ tokens: { step, width: each, layers }, isSteered }, holder) {
  const width = holder.clientWidth;
  const [left, columns] = [Math.min(220, width * 0.4), layers[0][1].length];
  const tall = Math.max(2, Math.min(16, Math.floor(480 / layers.length)));
  const [wide, every] = [(width - left - RIGHT) / columns, Math.ceil(14 / tall)];
  const [cells, labels] = [new Strokes("blank"), []];
  layers.forEach(([path, shades], n) => {
    if (n % every === 0) labels.push(text(left - 6, (n + 0.5) * tall + 4, clipped(plain(path) || "the model itself", Math.floor(left / 7)), "end"));
    [...shades].forEach((shade, at) => {
      const cell = box(left + at * wide, n * tall, wide - 0.5, tall - (tall > 4 ? 0.5 : 0));
      if (isRounding(shade)) cells.shade(shade / 9, cell);
      else if (shade !== " ") cells.add(shade === "!" ? "wrong" : "blank", cell);
    });
  });
  const bottom = layers.length * tall + 16;
  for (let at = 0; at < columns; at += Math.ceil(40 / wide)) labels.push(text(left + (at + 0.5) * wide, bottom, `${at * each}`, "middle"));
  labels.push(text(left - 6, bottom, "position", "end"));
  byId("tokens-about").textContent = `What each layer's own code computes at step ${step}, as a share of each token's size. A cell shows the worst token of all sequences there.`;
  holder.replaceChildren(
    canvas(width, bottom + 6, "The error of each layer at each position", cells.drawn(), labels),
    legend(
      [fate("=", isSteered).words, (own) => own.add("blank", box(2, 1, 14, 12))],
      rampLegend("off by 1e−9 or less, up to all of it"),
      layers.some(([, shades]) => shades.includes("!")) && ["NaN or infinity", (own) => own.add("wrong", box(2, 1, 14, 12))],
    ),
  );
}

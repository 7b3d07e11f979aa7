// Both loss curves.

function widestGap({ losses, unknown_losses: unknown }) {
  const gap = ([, a, b]) => (a === b ? 0 : a === null || b === null ? Infinity : Math.abs(a - b));
  const known = losses.filter(([step]) => !unknown.includes(step));
  const widest = known.reduce((a, b) => (gap(b) > gap(a) ? b : a), [0, 0, 0]);
  return gap(widest) ? widest.map((value) => value ?? "not finite") : null;
}

function aboutLosses(model) {
  const { losses, lockstep, unknown_losses: unknown, verdict } = model;
  const words = [lockstep
    ? "Both sides begin each step from the reference's weights, so the curves cannot drift apart, and a bug may leave them close."
    : "Each script trained freely. A light trace keeps the size of a loss, and not its sign."];
  const widest = widestGap(model);
  if (widest) words.push(`They are farthest apart at step ${widest[0]}: ${widest[1]} in the reference, and ${widest[2]} in the candidate.`);
  else if (unknown.length < losses.length) words.push(verdict === "identical" ? "They are equal at every step shown." : "No gap shows between them.");
  if (unknown.length) words.push(`The candidate's own loss is not known at ${counted(unknown.length, "step")}, where it ran on the reference's tensors.`);
  return words.join(" ");
}

function drawLosses({ losses, lockstep, unknown_losses: unknown }, holder) {
  const [width, top, bottom] = [holder.clientWidth, 10, 130];
  const values = losses.flatMap(([, ...both]) => both).filter((value) => value !== null);
  const [least, most] = extremes(values.length ? values : [0]);
  const margin = (most - least) / 10 || Math.abs(most) / 10 || 1;
  const [low, high, first, last] = [least - margin, most + margin, losses[0][0], losses.at(-1)[0]];
  const x = (step) => short(LEFT + 14 + (width - LEFT - RIGHT - 28) * (last > first ? (step - first) / (last - first) : 0.5));
  const y = (value) => short(bottom - ((bottom - top) * (value - low)) / (high - low));
  const [strokes, labels] = [new Strokes("grid", "reference", "candidate"), []];
  for (const value of new Set([least, (least + most) / 2, most])) {
    strokes.add("grid", `M${LEFT} ${y(value)}H${width - RIGHT}`);
    const isPlain = Math.abs(value) > 0.01 && Math.abs(value) < 1e4;
    labels.push(text(LEFT - 8, y(value) + 4, isPlain ? value.toPrecision(4) : number(value), "end"));
  }
  const every = Math.ceil(losses.length / (width / 110));
  losses.forEach(([step, ...both], n) => {
    if (n % every === 0) labels.push(text(x(step), bottom + 18, `step ${step}`, "middle"));
    both.forEach((value, side) => {
      if (side && unknown.includes(step)) return;
      if (value === null) return strokes.mark("cross", x(step), top);
      const joined = n > 0 && losses[n - 1][side + 1] !== null;
      strokes.add(side ? "candidate" : "reference", `${joined ? "L" : "M"}${x(step)} ${y(value)}`);
      if (losses.length <= 40) strokes.mark(side ? "diamond" : "dot", x(step), y(value));
    });
  });
  holder.replaceChildren(
    canvas(width, bottom + 24, "The loss of both sides, by step", strokes.drawn(), labels),
    legend(
      [lockstep ? "the reference's run" : "the reference, trained freely", (own) => { own.add("reference", "M0 7h30"); own.mark("dot", 15, 7); }, 30],
      [lockstep ? "the candidate's code and batch, from the reference's weights" : "the candidate, trained freely", (own) => { own.add("candidate", "M0 7h30"); own.mark("diamond", 15, 7); }, 30],
      values.length + unknown.length < 2 * losses.length && ["not finite", (own) => own.mark("cross", 9, 7)],
    ),
  );
}

// One report's detail, as modules that hold their tensors. docs/reports.md has the saved form.

const MARKS = " =0123456789-o?x";
const PHASES = ["data", "state", "forward", "loss", "backward", "update"];
const FATES = {
  " ": ["", "not compared", "none"],
  "=": ["=", "equal bits", "identical"],
  "-": ["–", "ignored", "none"],
  "o": ["○", "over the line, with no finding of its own", "none"],
  "?": ["?", "undecided", "inconclusive"],
  "x": ["✕", "wrong", "diverged"],
};

const level = (mark) => MARKS.indexOf(mark);
const worse = (a, b) => (level(b) > level(a) ? b : a);
const isRounding = (mark) => mark >= "0" && mark <= "9";

// Where tensors were replaced on the way, equal bits say nothing of the two real runs.
function fate(mark, isGiven = false) {
  if (mark === "=" && isGiven) return { sign: "=", words: "equal given the same input", kind: "none" };
  const [sign, words, kind] = FATES[mark] ?? ["≈", "rounding", "rounding"];
  return { sign, words: isGiven && isRounding(mark) ? `${words} given the same input` : words, kind };
}

// All that may be said of one tensor in a few words.
function resultOf(row) {
  if (row.lacks) return { sign: "∅", words: `missing in the ${row.lacks}`, kind: "diverged" };
  const own = fate(row.mark, row.isGiven);
  if (row.mark === "o") own.words = "over the line";
  if (row.mark === "=" && row.marks.includes(" ")) own.words += ` at ${row.seenAt} only`;
  return own;
}

// A name must not reorder or hide the text around it.
function plain(text) {
  return text.replace(/\p{C}/gu, (c) => `\\u${c.codePointAt(0).toString(16).padStart(4, "0")}`);
}

function number(value) {
  if (value === null || value === undefined) return "–";
  const size = Math.abs(value);
  if (size && (size < 0.01 || size >= 1e5)) return value.toExponential(1).replace(".0e", "e").replace("+", "").replace("-", "−").replace("e-", "e−");
  return Number(value.toPrecision(size >= 100 ? 5 : 2)).toLocaleString("en", { maximumFractionDigits: size >= 100 ? 0 : 3 });
}

function counted(many, noun) {
  return `${many.toLocaleString("en")} ${noun}${many === 1 ? "" : "s"}`;
}

function readModel({ detail, findings, verdict, crashed }) {
  const made = (path, name, kind, source) => ({
    path, name, kind, source, short: name, children: [], rows: [], phases: [], mark: " ", below: 0,
  });
  const modules = detail.modules.map(([path, kind, source]) =>
    made(path, plain(path) || "the model itself", plain(kind), plain(source ?? "")));
  const outside = made(null, "outside the model", "batch, loss, optimizer", "");
  const byPath = new Map();
  for (const module of [...modules, outside]) if (!byPath.has(module.path)) byPath.set(module.path, module);

  const isSteered = detail.lockstep && verdict !== "identical";
  const rows = detail.rows.map(([at, phase, name, marks, worst], number) => {
    const module = modules[at] ?? outside;
    const [step, error, floors, line, wideError, wideLine] = worst ?? [];
    const whole = name.startsWith(".") && module.path ? module.path + name : name;
    const mark = [...marks].reduce(worse, " ");
    const row = { number, module, phase, whole, marks, mark, step, error, floors, line, wideError, wideLine };
    row.short = plain(whole === name ? name : name.slice(1));
    row.isGiven = isSteered && !["data", "state"].includes(phase);
    const seen = detail.columns.filter((_, n) => marks[n] !== " ");
    row.seenAt = seen.length === 1 && seen[0][0] === seen[0][1] ? `step ${seen[0][0]}` : "some steps";
    module.rows.push(row);
    module.mark = worse(module.mark, mark);
    return row;
  });
  for (const closeUp of detail.close_ups) rows[closeUp.row].closeUp = closeUp;
  for (const [at, side] of detail.missing) rows[at].lacks = side;

  const roots = [];
  for (const module of modules) {
    module.parent = parentOf(module.path, byPath);
    if (module.parent?.path) module.short = plain(module.path.slice(module.parent.path.length + 1));
    (module.parent?.children ?? roots).push(module);
  }
  for (const module of modules) {
    for (let outer = module; outer; outer = outer.parent) {
      outer.within = worse(outer.within ?? " ", module.mark);
      outer.hasRun ||= module.rows.some((row) => row.phase !== "state");
      outer.isGiven ||= module.rows.some((row) => row.isGiven);
    }
  }
  outside.isGiven = outside.rows.some((row) => row.isGiven);
  const found = findings.map(([phase, where, tensor]) => {
    const named = (row) => row.phase === phase && row.whole === tensor;
    // What is lost outside the model, as an optimizer's state, is shown at its weight.
    const module = byPath.get(where) ?? outside;
    const shown = where === null && phase === "state" ? rows.find(named)?.module ?? module : module;
    const wrong = (row) => row.phase === phase && row.mark === "x";
    module.phases.push(phase);
    for (let outer = module.parent; outer; outer = outer.parent) outer.below += 1;
    return { module: shown, row: module.rows.find(named) ?? rows.find(named) ?? module.rows.find(wrong) };
  });
  if (outside.rows.length || outside.phases.length) roots.push(outside);
  const layers = [...modules, outside].filter((module) => module.rows.length);
  layers.forEach((module, at) => { module.at = at; });
  const hasRun = rows.some((row) => row.phase !== "state") || crashed;
  return { ...detail, modules: [...modules, outside], rows, roots, layers, found, verdict, crashed, hasRun, isSteered };
}

function parentOf(path, byPath) {
  while (path) {
    path = path.slice(0, Math.max(path.lastIndexOf("."), 0));
    if (byPath.has(path)) return byPath.get(path);
  }
  return null;
}

// The tensor that speaks for these: by its fate, then by how near it comes to the line.
function worstRow(rows) {
  const rank = (row) => (isRounding(row.mark) ? level("0") : level(row.mark));
  const near = (row) => (row.floors && row.line ? row.floors / row.line : row.error ?? 0);
  const isWorse = (a, b) => {
    if (rank(a) !== rank(b)) return rank(a) > rank(b);
    return !a.closeUp !== !b.closeUp && a.mark === "x" ? !!a.closeUp : near(a) > near(b);
  };
  return rows.reduce((best, row) => (!best || isWorse(row, best) ? row : best), null);
}

function stepsOf([first, last]) {
  return first === last ? `${first}` : `${first}–${last}`;
}

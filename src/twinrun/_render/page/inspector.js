// The selected module's tensors, and what is known of the selected one.

function drawInspector(view) {
  const { module, row } = view;
  const holder = byId("inspector");
  const hadFocus = holder.contains(document.activeElement) && document.activeElement !== holder;
  // A compiled module is blamed for a tensor that was seen outside it.
  const own = [...module.rows].sort((a, b) => level(b.mark) - level(a.mark));
  const rows = row && row.module !== module ? [row, ...own] : own;
  holder.replaceChildren();
  filled(holder, {}, [
    html("h2", { class: "name" }, module.name),
    html("p", { class: "soft" }, [module.kind, module.source && `in the reference at ${module.source}`].filter(Boolean).join(", ")),
    rows.length ? [tensorTable(view, rows), tableNote(rows)] : html("p", {}, "No tensor of its own was compared."),
    row && html("h3", { id: "tensor" }, html("span", { class: "name" }, plain(row.whole)), ` (${row.phase})`),
    row && chosenStep(view, row),
    row && html("p", {}, judgement(row), realLoss(view.model, row)),
    row?.lacks && allMissing(view.model, row.lacks),
    row && stepList(view.model, row),
  ]);
  if (row?.closeUp) filled(holder, {}, closeUpParts(row.closeUp, holder.clientWidth - 32));
  else if (row?.error) {
    holder.append(html("p", { class: "soft" }, "Its elements were not kept."));
  }
  const chosen = holder.querySelector("tr[aria-current]");
  if (chosen) chosen.closest(".tensors").scrollTop = chosen.offsetTop - 60;
  if (hadFocus) chosen?.querySelector("button").focus({ preventScroll: true });
}

function tableNote(rows) {
  const kept = rows.some((row) => row.closeUp) ? " ◆ marks those whose elements were kept." : "";
  return html("p", { class: "soft" }, `${counted(rows.length, "tensor")}.${kept}`);
}

function tensorTable(view, rows) {
  const heads = ["tensor", "phase", "result", "floors"];
  const lines = rows.map((row) => {
    const { sign, words, kind } = resultOf(row);
    const button = html("button", { type: "button" }, row.module === view.module ? row.short : plain(row.whole));
    button.addEventListener("click", () => view.select(view.module, row));
    return html("tr", { "aria-current": row === view.row ? "true" : undefined },
      html("th", { scope: "row" }, button, row.closeUp && html("span", { title: "its elements were kept" }, " ◆")),
      html("td", {}, row.phase), html("td", { class: kind }, `${sign} ${words}`),
      html("td", {}, row.mark === "=" ? "" : number(row.floors)));
  });
  return html("div", { class: "tensors" }, html("table", {},
    html("thead", {}, html("tr", {}, heads.map((head) => html("th", { scope: "col" }, head)))), html("tbody", {}, lines)));
}

function judgement(row) {
  if (row.lacks) return `Only the ${row.lacks === "candidate" ? "reference" : "candidate"} has it.`;
  if (row.mark === "=") {
    const when = row.marks.includes(" ") ? `at ${row.seenAt}. At the others it was not compared` : "at every step";
    return `${row.isGiven ? "Given the same input, its" : "Its"} bits are equal ${when}.`;
  }
  const known = (value) => (value ?? null) !== null;
  if (!known(row.step)) return "No values of it were kept. The finding says what differs.";
  if (row.closeUp?.not_finite) return `At step ${row.closeUp.step}, only one side has NaN or infinity in some places.`;
  const words = [`At step ${row.step} it ${row.error ? `is off by ${number(row.error)} of ${row.phase === "update" ? "the reference's change" : "its size"}` : row.error === 0 && known(row.floors) ? "has equal values" : "differs"}`];
  if (row.floors) words.push(`, which is ${number(row.floors)} noise floors${row.line ? `, where rounding gives up to ${number(row.line)}` : ""}`);
  words.push(".");
  if (row.wideError === 0) words.push(" In float64 the two are equal.");
  else if (known(row.wideError)) words.push(` In float64 it is off by ${number(row.wideError)}, and the line is at ${number(row.wideLine)}.`);
  words.push({
    o: " That is no finding of its own: another finding covers it, or it went away when the module ran whole or its values were nudged.",
    "-": " It was ignored on request, or differs by design.",
    "?": " No test could tell rounding from a bug here.",
  }[row.mark] ?? "");
  return words.join("");
}

// Numbers are kept for one step of each tensor, which need not be the one that was chosen.
function chosenStep({ model, column }, row) {
  if (column === undefined) return null;
  const [first, last] = model.columns[column];
  const kept = row.closeUp?.step ?? row.step;
  const whose = (kept ?? null) === null || (kept >= first && kept <= last) ? "" : ` The values below are of step ${kept}.`;
  const { words } = fate(row.marks[column], row.isGiven);
  return html("p", { id: "chosen-step" }, `Step${first === last ? "" : "s"} ${stepsOf([first, last])}: ${words}.${whose}`);
}

function realLoss(model, row) {
  const widest = row.isGiven && row.mark === "=" && ["forward", "loss"].includes(row.phase) && widestGap(model);
  return widest ? ` With nothing replaced, the loss at step ${widest[0]} is ${widest[1]} in the reference and ${widest[2]} in the candidate.` : "";
}

function allMissing({ rows }, side) {
  const names = rows.filter((row) => row.lacks === side).map((row) => plain(row.whole));
  return html("div", { id: "missing" }, html("h3", {}, `Missing in the ${side}: ${counted(names.length, "tensor")}`),
    html("p", { class: "name" }, names.slice(0, 60).join(", "), names.length > 60 && " …"));
}

// Such as "Steps 0–4: rounding. Step 5: wrong."
function stepList({ columns }, row) {
  const runs = [];
  [...row.marks].forEach((mark, n) => {
    const { words } = fate(mark, row.isGiven);
    if (runs.at(-1)?.words === words) runs.at(-1).last = columns[n][1];
    else runs.push({ words, first: columns[n][0], last: columns[n][1] });
  });
  const said = runs.map(({ words, first, last }) => `Step${first === last ? "" : "s"} ${stepsOf([first, last])}: ${words}.`);
  const shared = columns[0][1] - columns[0][0] + 1;
  if (shared > 1) said.unshift(`The worst of each ${shared} steps:`);
  return row.mark !== "=" && columns.length > 1 && html("p", { class: "soft" }, said.join(" "));
}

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
    row && html("p", {}, judgement(row)),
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
    const { sign, words, kind } = fate(row.mark);
    const button = html("button", { type: "button" }, row.module === view.module ? row.short : plain(row.whole));
    button.addEventListener("click", () => view.select(view.module, row));
    return html("tr", { "aria-current": row === view.row ? "true" : undefined },
      html("th", { scope: "row" }, button, row.closeUp && html("span", { title: "its elements were kept" }, " ◆")),
      html("td", {}, row.phase), html("td", { class: kind }, `${sign} ${row.mark === "o" ? "over the line" : words}`),
      html("td", {}, row.mark === "=" ? "" : number(row.floors)));
  });
  return html("div", { class: "tensors" }, html("table", {},
    html("thead", {}, html("tr", {}, heads.map((head) => html("th", { scope: "col" }, head)))), html("tbody", {}, lines)));
}

function judgement(row) {
  if (row.mark === "=") return "Its bits are equal at every step.";
  const known = (value) => (value ?? null) !== null;
  if (!known(row.step)) return "It could not be set beside the reference's. The finding says why.";
  if (row.closeUp?.not_finite) return `At step ${row.closeUp.step}, only one side has NaN or infinity in some places.`;
  const words = [`At step ${row.step} it ${row.error ? `is off by ${number(row.error)} of its size` : row.error === 0 && known(row.floors) ? "has equal values" : "differs"}`];
  if (row.floors) words.push(`, which is ${number(row.floors)} noise floors${row.line ? `; ${number(row.line)} are allowed` : ""}`);
  words.push(".");
  if (row.wideError === 0) words.push(" In float64 the two are equal.");
  else if (known(row.wideError)) words.push(` In float64 it is off by ${number(row.wideError)}, and the line is at ${number(row.wideLine)}.`);
  words.push({
    o: " That is no finding of its own: a later test cleared it, or another finding covers it.",
    "-": " It was ignored on request, or differs by design.",
    "?": " No test could tell rounding from a bug here.",
  }[row.mark] ?? "");
  return words.join("");
}

// Such as "Steps 0–4: rounding. Step 5: wrong."
function stepList({ columns }, row) {
  const runs = [];
  [...row.marks].forEach((mark, n) => {
    const { words } = fate(mark);
    if (runs.at(-1)?.words === words) runs.at(-1).last = columns[n][1];
    else runs.push({ words, first: columns[n][0], last: columns[n][1] });
  });
  const said = runs.map(({ words, first, last }) => `Step${first === last ? "" : "s"} ${stepsOf([first, last])}: ${words}.`);
  const shared = columns[0][1] - columns[0][0] + 1;
  if (shared > 1) said.unshift(`The worst of each ${shared} steps:`);
  return row.mark !== "=" && columns.length > 1 && html("p", { class: "soft" }, said.join(" "));
}

// Which report, module and tensor are selected, and the controls that change that.

class View {
  constructor(reports) {
    Object.assign(this, { reports, models: [], sections: [...document.querySelectorAll(".report")] });
    this.tree = new Tree(this);
    byId("measure").addEventListener("change", () => this.draw());
    byId("phase").addEventListener("change", () => this.draw());
    document.querySelectorAll("#candidates a").forEach((link, at) => link.addEventListener("click", (event) => {
      event.preventDefault();
      this.open(at);
      this.remember();
      this.sections[at].focus();
    }));
    addEventListener("hashchange", () => this.openAddress());
    document.addEventListener("click", ({ target }) => {
      if (target.dataset?.finding) this.lookCloser(this.model.found[target.dataset.finding]);
    });
    new ResizeObserver(() => requestAnimationFrame(() => {
      if (this.model && this.width !== byId("panels").clientWidth) this.draw();
    })).observe(byId("panels"));
  }

  // The address is "#report-1" or, with a tensor, "#report-1/20".
  openAddress() {
    const [, at, row] = location.hash.match(/^#report-(\d+)(?:\/(\d+))?$/) ?? [];
    this.open(this.reports[at] ? Number(at) : 0, row);
  }

  remember() {
    const row = this.model && this.row ? `/${this.row.number}` : "";
    // A notebook's frame has no address.
    if (location.protocol !== "about:") history.replaceState(null, "", `#report-${this.at}${row}`);
  }

  open(at, number) {
    const { detail } = this.reports[(this.at = at)];
    this.sections.forEach((section, n) => { section.hidden = n !== at; });
    document.querySelectorAll("#candidates tbody tr").forEach((line, n) => {
      if (n === at) line.setAttribute("aria-current", "true"); else line.removeAttribute("aria-current");
    });
    const model = (this.model = detail?.rows.length ? (this.models[at] ??= readModel(this.reports[at])) : null);
    byId("explorer").hidden = !model;
    if (!model) return;
    for (const button of this.sections[at].querySelectorAll("[data-finding]")) button.hidden = false;
    const worst = worstRow(model.rows.filter((row) => row.closeUp)) ?? worstRow(model.rows);
    const row = model.rows[number] ?? (model.found.length ? null : worst);
    Object.assign(this, { column: undefined }, row ? { module: row.module, row } : model.found[0]);
    choices(byId("measure"), measuresOf(model).map((key) => [key, MEASURES[key].name]), telling(model, this.row));
    const phases = PHASES.filter((phase) => model.rows.some((row) => row.phase === phase));
    choices(byId("phase"), [["", "all"], ...phases.map((phase) => [phase, phase])], "");
    this.tree.start();
    this.tree.reveal(this.module);
    this.draw();
  }

  draw() {
    const { model } = this;
    const measure = MEASURES[byId("measure").value];
    this.width = byId("panels").clientWidth;
    if (!this.width) return; // the frame is not shown yet
    byId("layers").hidden = !measure;
    byId("local").hidden = !model.rows.some((row) => row.phase === "forward" && row.module.path);
    byId("losses").hidden = !model.losses.length;
    byId("tokens").hidden = !model.tokens?.layers.length;
    if (!byId("tokens").hidden) drawTokens(model, byId("token-map"));
    if (measure) {
      byId("measure-about").textContent = measure.about;
      drawCharts(this, byId("charts"), measure);
    }
    drawMap(this, byId("map"), byId("phase").value);
    if (model.losses.length) {
      byId("loss-about").textContent = aboutLosses(model);
      drawLosses(model, byId("curves"));
    }
    this.show();
  }

  select(module, row = worstRow(module.rows), column = undefined) {
    Object.assign(this, { module, row, column });
    this.remember();
    this.tree.reveal(module);
    byId("spoken").textContent = row ? inWords(row) : module.name;
    this.show();
  }

  show() {
    moveCursors(this.module);
    this.tree.mark();
    drawInspector(this);
  }

  lookCloser({ module, row }) {
    this.tree.start();
    this.select(module, row ?? null);
    byId("measure").value = telling(this.model, row);
    this.draw();
    const beside = getComputedStyle(byId("inspector")).position === "sticky";
    byId("inspector").focus({ preventScroll: true });
    // The tensor's own part comes to the top, so that its worst elements are in view.
    const tensor = byId("tensor") ?? byId("inspector");
    (beside ? byId("explorer") : tensor).scrollIntoView();
    const hidden = (byId("elements") ?? tensor).getBoundingClientRect().bottom > innerHeight - 10;
    if (beside) byId("inspector").scrollTop += hidden ? tensor.getBoundingClientRect().top - 24 : 0;
  }
}

{
  const reports = JSON.parse(byId("data").textContent);
  if (reports.length) new View(reports).openAddress();
}

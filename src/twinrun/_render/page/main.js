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
      this.sections[at].focus();
    }));
    document.addEventListener("click", ({ target }) => {
      if (target.dataset?.finding) this.lookCloser(this.model.found[target.dataset.finding]);
    });
    new ResizeObserver(() => requestAnimationFrame(() => {
      if (this.model && this.width !== byId("panels").clientWidth) this.draw();
    })).observe(byId("panels"));
  }

  open(at) {
    const { detail } = this.reports[at];
    this.sections.forEach((section, n) => { section.hidden = n !== at; });
    document.querySelectorAll("#candidates tbody tr").forEach((line, n) => {
      if (n === at) line.setAttribute("aria-current", "true"); else line.removeAttribute("aria-current");
    });
    const model = (this.model = detail?.rows.length ? (this.models[at] ??= readModel(this.reports[at])) : null);
    byId("explorer").hidden = !model;
    if (!model) return;
    for (const button of this.sections[at].querySelectorAll("[data-finding]")) button.hidden = false;
    const worst = worstRow(model.rows.filter((row) => row.closeUp)) ?? worstRow(model.rows);
    ({ module: this.module, row: this.row } = model.found[0] ?? { module: worst.module, row: worst });
    choices(byId("measure"), measuresOf(model).map((key) => [key, MEASURES[key].name]), telling(model, this.row));
    const phases = PHASES.filter((phase) => model.rows.some((row) => row.phase === phase));
    choices(byId("phase"), [["", "all"], ...phases.map((phase) => [phase, phase])], "");
    this.tree.start();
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

  select(module, row = worstRow(module.rows)) {
    Object.assign(this, { module, row });
    byId("spoken").textContent = row ? inWords(row) : module.name;
    this.show();
  }

  show() {
    moveCursors(this.module);
    this.tree.reveal(this.module);
    drawInspector(this);
  }

  lookCloser({ module, row }) {
    this.tree.start();
    this.select(module, row ?? null);
    byId("measure").value = telling(this.model, row);
    this.draw();
    const beside = getComputedStyle(byId("inspector")).position === "sticky";
    byId("inspector").focus({ preventScroll: true });
    byId(beside ? "explorer" : "inspector").scrollIntoView();
  }
}

{
  const reports = JSON.parse(byId("data").textContent);
  if (reports.length) new View(reports).open(0);
}

// The module tree. Only the rows that are unfolded, or that match the search, are in the page.

const FEW_MODULES = 40;
const MANY_ROWS = 300;

class Tree {
  constructor(view) {
    Object.assign(this, { view, holder: byId("tree"), search: byId("search"), shown: [] });
    this.search.addEventListener("input", () => this.filter());
    this.search.addEventListener("keydown", (event) => {
      if (event.key !== "Enter" && event.key !== "ArrowDown") return;
      event.preventDefault();
      const first = this.shown.find((module) => this.matches?.has(module) ?? true);
      if (first) { view.select(first); this.holder.focus(); }
    });
    byId("fold").addEventListener("click", () => this.setAll(false));
    byId("unfold").addEventListener("click", () => this.setAll(true));
    this.holder.addEventListener("click", (event) => this.clicked(event));
    this.holder.addEventListener("keydown", (event) => this.pressed(event));
  }

  start() {
    const { modules } = this.view.model;
    for (const module of modules) module.open ??= modules.length <= FEW_MODULES || !module.parent || module.below > 0;
    this.search.value = "";
    this.filter();
  }

  setAll(open) {
    for (const module of this.view.model.modules) module.open = open;
    this.draw();
  }

  filter() {
    const words = this.search.value.toLowerCase().split(/\s+/).filter(Boolean);
    const { modules } = this.view.model;
    const fits = (module) => words.every((word) => `${module.name} ${module.kind}`.toLowerCase().includes(word));
    this.matches = words.length ? new Set(modules.filter((own) => (own.path !== null || own.rows.length) && fits(own))) : null;
    this.kept = this.matches && new Set(this.matches);
    for (const module of this.matches ?? []) {
      for (let outer = module.parent; outer; outer = outer.parent) { this.kept.add(outer); outer.open = true; }
    }
    byId("matches").textContent = this.matches ? `${counted(this.matches.size, "module")} found` : "";
    this.draw();
  }

  childrenOf(module) {
    return (module?.children ?? this.view.model.roots).filter((child) => this.kept?.has(child) ?? true);
  }

  draw() {
    const items = document.createDocumentFragment();
    const waiting = this.childrenOf(null).map((module) => [module, 1]).reverse();
    this.shown = [];
    while (waiting.length) {
      const [module, depth] = waiting.pop();
      const children = this.childrenOf(module);
      items.append(this.item(module, depth, children.length > 0));
      this.shown.push(module);
      if (module.open) for (const child of children.reverse()) waiting.push([child, depth + 1]);
    }
    this.holder.classList.toggle("long", this.shown.length > MANY_ROWS);
    this.holder.replaceChildren(items);
    this.mark();
  }

  item(module, depth, folds) {
    const mark = module.within ?? module.mark;
    const { model } = this.view;
    const own = fate(mark, module.isGiven);
    let [words, kind] = [mark === " " ? "" : `${own.sign} ${mark === "o" ? "over the line" : own.words}`, own.kind];
    // Equal weights say nothing of a layer whose outputs were never compared.
    if (model.hasRun && !module.hasRun && module.path !== null && level(mark) <= level("9")) {
      [words, kind] = [model.crashed ? "not run" : "not compared", "none"];
    } else if (model.crashed && level(mark) <= level("9") && mark !== " ") words += ", as far as it ran";
    // What was compared before a check gave up says nothing of the module as a whole.
    if (model.verdict === "inconclusive" && level(mark) < level("?")) [words, kind] = ["no answer", "none"];
    if (mark === "x") [words, kind] = [module.mark === "x" ? "✕ wrong, from a cause elsewhere" : "✕ wrong inside", "none"];
    if (module.below) [words, kind] = [`${counted(module.below, "finding")} inside`, "diverged"];
    if (module.phases.length) [words, kind] = [`✕ culprit: ${module.phases.join(", ")}`, "diverged"];
    const item = html("div", {
      role: "treeitem", id: `module-${this.shown.length}`, "aria-level": depth, "aria-selected": false,
      "aria-expanded": folds ? module.open : undefined, title: module.name,
    },
    html("span", { "aria-hidden": "true" }, folds ? (module.open ? "▾" : "▸") : ""),
    html("span", { class: "name" }, module.short), html("span", { class: "soft" }, module.kind),
    html("span", { class: kind }, words));
    item.style.paddingLeft = `${8 + 16 * Math.min(depth - 1, 16)}px`;
    return item;
  }

  reveal(module) {
    let changed = false;
    for (let outer = module.parent; outer; outer = outer.parent) {
      changed ||= !outer.open;
      outer.open = true;
    }
    if (changed) this.draw(); else this.mark();
  }

  mark() {
    const { holder } = this;
    holder.querySelector('[aria-selected="true"]')?.setAttribute("aria-selected", false);
    holder.removeAttribute("aria-activedescendant");
    const item = holder.children[this.shown.indexOf(this.view.module)];
    if (!item) return;
    item.setAttribute("aria-selected", true);
    holder.setAttribute("aria-activedescendant", item.id);
    // Only the tree may scroll, and not the page.
    const offset = item.offsetTop - holder.scrollTop;
    if (offset < 0 || offset + item.offsetHeight > holder.clientHeight) {
      holder.scrollTop = item.offsetTop - holder.clientHeight / 2;
    }
  }

  toggle(module) {
    module.open = !module.open;
    this.draw();
  }

  clicked(event) {
    const item = event.target.closest('[role="treeitem"]');
    if (!item) return;
    const module = this.shown[[...this.holder.children].indexOf(item)];
    const folds = event.target === item.firstChild || module === this.view.module;
    this.view.select(module);
    if (folds) this.toggle(module);
  }

  pressed(event) {
    const { module } = this.view;
    const at = this.shown.indexOf(module);
    const folds = at >= 0 && this.childrenOf(module).length > 0;
    const go = (other) => other && this.view.select(other);
    const action = {
      ArrowDown: () => go(this.shown[at + 1]),
      ArrowUp: () => go(this.shown[Math.max(at - 1, 0)]),
      Home: () => go(this.shown[0]),
      End: () => go(this.shown.at(-1)),
      ArrowRight: () => folds && (module.open ? go(this.shown[at + 1]) : this.toggle(module)),
      ArrowLeft: () => (folds && module.open ? this.toggle(module) : go(module?.parent)),
      " ": () => folds && this.toggle(module),
      Enter: () => byId("inspector").focus(),
    }[event.key];
    if (action && !(event.altKey || event.ctrlKey || event.metaKey)) { event.preventDefault(); action(); }
  }
}

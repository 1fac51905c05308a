const PAGE_ROWS = 25;
const OUTCOMES = {
  "": () => true,
  right: (row) => row.passed,
  wrong: (row) => row.passed === false,
  overfit: (row) => row.fits && OUTCOMES.wrong(row),
  unfinished: (row) => row.ending !== "answered",
};

const origin = (row) => (row.step === null ? row.source : `${row.source} step ${row.step}`);

const nameOf = (row) => `${origin(row)}:${row.line}`;
const plain = (text) => text.replace(/\s/g, "").toLowerCase();

// The list holds one page of rows, and an episode is unpacked when it is opened. The address holds
// the filters, the episode, the view, and whether its group's extremes are shown.
class Browser {
  constructor(index) {
    this.index = index;
    this.fields = byId("filters").elements;
    for (const source of new Set(index.map((row) => row.source))) {
      this.fields.source.append(html("option", { value: source }, source));
    }
    for (const field of this.fields) {
      field.addEventListener(field.tagName === "SELECT" ? "change" : "input", () => {
        this.filter();
        // What is typed into one field makes one entry in the history, not one for each letter.
        const goesOn = this.typedInto === field;
        this.remember(goesOn);
        if (field.type === "search" || field.type === "number") this.typedInto = field;
      });
    }
    byId("filters").addEventListener("submit", (event) => event.preventDefault());
    for (const [id, move] of [["earlier", -PAGE_ROWS], ["later", PAGE_ROWS]]) {
      byId(id).addEventListener("click", () => {
        this.turnTo(this.found[this.first + move]);
        this.remember();
      });
    }
    addEventListener("popstate", () => this.restore());
    // The page changes its height with the episode, so it restores each entry's position itself.
    history.scrollRestoration = "manual";
    addEventListener("click", () => history.replaceState({ top: scrollY }, ""), { capture: true });
    this.restore();
  }

  remember(replaces = false) {
    const state = new URLSearchParams([...new FormData(byId("filters"))].filter(([, value]) => value));
    if (this.chosen) state.set("episode", nameOf(this.chosen));
    if (this.prefersTokens) state.set("view", "tokens");
    if (this.compares) state.set("compare", "group");
    history[replaces ? "replaceState" : "pushState"](null, "", `#${state}`);
    this.typedInto = null;
    byId("missing").textContent = "";
  }

  async restore() {
    const state = new URLSearchParams(location.hash.slice(1));
    for (const field of this.fields) {
      if (field.type === "checkbox") field.checked = state.has(field.name);
      else field.value = state.get(field.name) ?? "";
    }
    this.prefersTokens = state.get("view") === "tokens";
    this.typedInto = null;
    const position = history.state;
    const name = state.get("episode");
    const isWanted = (row) => nameOf(row) === name;
    // An episode that the address's own filters hide is shown all the same.
    if (this.index.some(isWanted) && !this.matching().some(isWanted)) byId("filters").reset();

    const opened = this.filter(isWanted);
    const isMissing = name !== null && !this.found.some(isWanted);
    byId("missing").textContent = isMissing ? `This page does not hold the episode ${name}.` : "";
    if (isMissing) {
      this.open(undefined);
      byId("missing").scrollIntoView();
      return;
    }
    await opened;
    if (state.has("compare")) await this.showExtremes(this.chosen);
    if (position) scrollTo(0, position.top);
  }

  showTask(task, source) {
    byId("filters").reset();
    this.fields.task.value = task;
    this.filter((row) => row.source === source);
    this.remember();
  }

  // Opens the first that `isWanted` and brings it into view, or else opens the first of all.
  filter(isWanted = () => false) {
    this.found = this.matching();
    const wanted = this.found.find(isWanted);
    return this.turnTo(wanted ?? this.found[0], Boolean(wanted));
  }

  matching() {
    const [source, outcome, typed, step] = ["source", "outcome", "task", "step"].map((name) => this.fields[name].value);
    const [task, needsErrors] = [plain(typed), this.fields.errors.checked];
    // A whole id finds its task alone, and not those whose ids go on.
    const isWhole = this.index.some((row) => plain(row.task) === task);
    return this.index.filter(
      (row) =>
        (!source || row.source === source) &&
        OUTCOMES[outcome](row) &&
        (!task || (isWhole ? plain(row.task) === task : plain(row.task).includes(task))) &&
        (!step || row.step === Number(step)) &&
        (!needsErrors || row.errors > 0),
    );
  }

  turnTo(chosen, reveals = false) {
    const place = Math.max(0, this.found.indexOf(chosen));
    const first = (this.first = place - (place % PAGE_ROWS));
    const rows = this.found.slice(first, first + PAGE_ROWS);
    const [last, all] = [first + rows.length, this.found.length];
    byId("count").textContent = all > 0 ? `${first + 1}–${last} of ${all}` : "No episodes";
    byId("earlier").disabled = first === 0;
    byId("later").disabled = last >= all;
    this.lines = new Map(rows.map((row) => [row, this.line(row)]));
    byId("list").replaceChildren(...this.lines.values());
    return this.open(chosen, reveals);
  }

  line(row) {
    const verdict = row.passed ? "good" : "bad";
    const click = () => {
      this.open(row, true);
      this.remember();
    };
    return html(
      "tr",
      { click },
      html("td", {}, html("button", { class: "link" }, row.task || "no id")),
      html("td", {}, origin(row)),
      numberCell(row.reward === null ? null : html("span", { class: verdict }, figure(row.reward))),
      numberCell(row.tokens),
      numberCell(row.calls),
    );
  }

  // The best and the worst episode of its group, if they differ.
  extremesOf(row) {
    if (!row || row.group === null) return null;
    const isPeer = (other) => other.group === row.group && origin(other) === origin(row) && other.advantage !== null;
    const group = this.index.filter(isPeer).sort((a, b) => b.reward - a.reward || b.advantage - a.advantage);
    return group.some((other) => other.advantage !== 0) ? { Best: group[0], Worst: group.at(-1) } : null;
  }

  async showExtremes(row) {
    const extremes = this.extremesOf(row);
    if (!extremes) return;
    this.compares = true;
    const side = async ([title, own]) => {
      const pack = await unpack(`pack-${own.pack}`);
      return drawExtreme(title, own, pack[own.place], `#${new URLSearchParams({ episode: nameOf(own) })}`);
    };
    const sides = await Promise.all(Object.entries(extremes).map(side));
    if (this.chosen !== row) return;
    byId("extremes").replaceChildren(...sides);
    byId("extremes").scrollIntoView();
  }

  async open(row, reveals) {
    this.chosen = row;
    this.compares = false;
    this.lines.forEach((line, own) => (line.ariaCurrent = own === row ? "true" : null));
    byId("episode").replaceChildren();
    byId("extremes").replaceChildren();
    if (!row) return;
    const pack = await unpack(`pack-${row.pack}`);
    if (this.chosen !== row) return;
    const choose = (prefersTokens) => {
      this.prefersTokens = prefersTokens;
      draw();
      this.remember();
    };
    const compare = (event) => {
      event.preventDefault();
      this.showExtremes(row);
      this.remember();
    };
    const draw = () => drawEpisode(row, pack[row.place], this.prefersTokens, choose, this.extremesOf(row) && compare);
    try {
      draw();
    } catch (error) {
      byId("episode").replaceChildren(html("p", { class: "bad" }, `This episode's record is damaged: ${error.message}`));
    }
    const { top } = byId("episode").getBoundingClientRect();
    if (reveals && (top < 0 || top > innerHeight / 2)) byId("episode").scrollIntoView();
  }
}


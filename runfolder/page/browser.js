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
// the filters, the episode and the view.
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
        // Typing makes no entry in the history for each letter.
        this.remember(field.type === "search" || field.type === "number");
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
    this.restore();
  }

  remember(replaces = false) {
    const state = new URLSearchParams([...new FormData(byId("filters"))].filter(([, value]) => value));
    if (this.chosen) state.set("episode", nameOf(this.chosen));
    if (this.prefersTokens) state.set("view", "tokens");
    history[replaces ? "replaceState" : "pushState"](null, "", `#${state}`);
  }

  restore() {
    const state = new URLSearchParams(location.hash.slice(1));
    for (const field of this.fields) {
      if (field.type === "checkbox") field.checked = state.has(field.name);
      else field.value = state.get(field.name) ?? "";
    }
    this.prefersTokens = state.get("view") === "tokens";
    this.filter((row) => nameOf(row) === state.get("episode"));
  }

  showTask(task, source) {
    byId("filters").reset();
    this.fields.task.value = task;
    this.filter((row) => row.source === source);
    this.remember();
  }

  // Opens the first that `isWanted` and brings it into view, or else opens the first of all.
  filter(isWanted = () => false) {
    const [source, outcome, typed, step] = ["source", "outcome", "task", "step"].map((name) => this.fields[name].value);
    const [task, needsErrors] = [plain(typed), this.fields.errors.checked];
    // A whole id finds its task alone, and not those whose ids go on.
    const isWhole = this.index.some((row) => plain(row.task) === task);
    this.found = this.index.filter(
      (row) =>
        (!source || row.source === source) &&
        OUTCOMES[outcome](row) &&
        (!task || (isWhole ? plain(row.task) === task : plain(row.task).includes(task))) &&
        (!step || row.step === Number(step)) &&
        (!needsErrors || row.errors > 0),
    );
    const wanted = this.found.find(isWanted);
    this.turnTo(wanted ?? this.found[0], Boolean(wanted));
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
    this.open(chosen, reveals);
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

  // What shows the best and the worst episode of its group, if they differ.
  comparison(row) {
    const isPeer = (other) => other.group === row.group && origin(other) === origin(row) && other.advantage !== null;
    const group = this.index.filter(isPeer).sort((a, b) => b.reward - a.reward || b.advantage - a.advantage);
    if (row.group === null || !group.some((other) => other.advantage !== 0)) return false;
    return async (event) => {
      event.preventDefault();
      const side = async ([title, own]) => drawExtreme(title, own, (await unpack(`pack-${own.pack}`))[own.place]);
      const sides = await Promise.all([["Best", group[0]], ["Worst", group.at(-1)]].map(side));
      if (this.chosen !== row) return;
      byId("extremes").replaceChildren(...sides);
      byId("extremes").scrollIntoView();
    };
  }

  async open(row, reveals) {
    this.chosen = row;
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
    const draw = () => drawEpisode(row, pack[row.place], this.prefersTokens, choose, this.comparison(row));
    try {
      draw();
    } catch (error) {
      byId("episode").replaceChildren(html("p", { class: "bad" }, `This episode's record is damaged: ${error.message}`));
    }
    const { top } = byId("episode").getBoundingClientRect();
    if (reveals && (top < 0 || top > innerHeight / 2)) byId("episode").scrollIntoView();
  }
}


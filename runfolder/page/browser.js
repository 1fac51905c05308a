const PAGE_ROWS = 25;
const OUTCOMES = {
  "": () => true,
  right: (row) => row.reward === 1,
  wrong: (row) => row.reward !== null && row.reward < 1,
  overfit: (row) => row.fits && OUTCOMES.wrong(row),
  unfinished: (row) => row.ending !== "answered",
};

const origin = (row) => (row.step === null ? row.source : `${row.source} step ${row.step}`);

// The list holds one page of rows, and an episode is unpacked when it is opened.
class Browser {
  constructor(index) {
    this.index = index;
    this.fields = byId("filters").elements;
    for (const source of new Set(index.map((row) => row.source))) {
      this.fields.source.append(html("option", { value: source }, source));
    }
    for (const field of this.fields) {
      field.addEventListener(field.tagName === "SELECT" ? "change" : "input", () => this.filter());
    }
    byId("filters").addEventListener("submit", (event) => event.preventDefault());
    byId("earlier").addEventListener("click", () => this.turnTo(this.first - PAGE_ROWS));
    byId("later").addEventListener("click", () => this.turnTo(this.first + PAGE_ROWS));
    this.filter();
  }

  showTask(task, source) {
    byId("filters").reset();
    this.fields.task.value = task;
    this.filter();
    const own = this.found.findIndex((row) => row.source === source);
    if (own >= 0) this.turnTo(own - (own % PAGE_ROWS), this.found[own]);
    byId("episodes").scrollIntoView();
  }

  filter() {
    const [source, outcome, task, step] = ["source", "outcome", "task", "step"].map((name) => this.fields[name].value);
    const needsErrors = this.fields.errors.checked;
    // A whole id finds its task alone, and not those whose ids go on.
    const isWhole = this.index.some((row) => row.task === task);
    this.found = this.index.filter(
      (row) =>
        (!source || row.source === source) &&
        OUTCOMES[outcome](row) &&
        (!task || (isWhole ? row.task === task : row.task.includes(task.trim()))) &&
        (!step || row.step === Number(step)) &&
        (!needsErrors || row.errors > 0),
    );
    this.turnTo(0);
  }

  turnTo(first, chosen = this.found[first]) {
    this.first = first;
    const rows = this.found.slice(first, first + PAGE_ROWS);
    const [last, all] = [first + rows.length, this.found.length];
    byId("count").textContent = all > 0 ? `${first + 1}–${last} of ${all}` : "No episodes";
    byId("earlier").disabled = first === 0;
    byId("later").disabled = last >= all;
    this.lines = new Map(rows.map((row) => [row, this.line(row)]));
    byId("list").replaceChildren(...this.lines.values());
    this.open(chosen);
  }

  line(row) {
    const verdict = row.reward === 1 ? "good" : "bad";
    return html(
      "tr",
      { click: () => this.open(row) },
      html("td", {}, html("button", { class: "link" }, row.task || "no id")),
      html("td", {}, origin(row)),
      numberCell(row.reward === null ? null : html("span", { class: verdict }, figure(row.reward))),
      numberCell(row.tokens),
      numberCell(row.calls),
    );
  }

  async open(row) {
    this.chosen = row;
    this.lines.forEach((line, own) => (line.ariaCurrent = own === row ? "true" : null));
    byId("episode").replaceChildren();
    if (!row) return;
    const pack = await unpack(`pack-${row.pack}`);
    if (this.chosen !== row) return;
    try {
      drawEpisode(row, pack[row.place]);
    } catch (error) {
      byId("episode").replaceChildren(html("p", { class: "bad" }, `This episode's record is damaged: ${error.message}`));
    }
  }
}


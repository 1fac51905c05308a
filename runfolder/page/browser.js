// The episode browser: the filters, a paged list of episodes, and the panel that shows the selected
// episode.
//
// The list is built from rows, which are short summaries. An episode's full record is unpacked only
// when the episode is opened. The URL's fragment holds the filters, the selected episode, the view,
// and whether the group's best and worst episodes are shown, so that links and the Back button
// work.

const ROWS_PER_PAGE = 25;

// A test for each option of the outcome filter.
const OUTCOME_FILTERS = {
  "": () => true,
  right: (row) => row.passed,
  wrong: (row) => row.passed === false,
  overfit: (row) => row.fits && row.passed === false,
  unfinished: (row) => row.ending !== "answered",
};

// Where an episode comes from, such as "rl step 3".
function originOf(row) {
  return row.step === null ? row.source : `${row.source} step ${row.step}`;
}

// The name that identifies an episode in the URL.
function episodeName(row) {
  return `${originOf(row)}:${row.line}`;
}

// A search ignores case and white space.
function normaliseForSearch(text) {
  return text.replace(/\s/g, "").toLowerCase();
}

function numberCell(value) {
  return html("td", { class: "number" }, value ?? "–");
}

// Episodes are stored in packs of several records.
async function loadEpisode(row) {
  const pack = await unpack(`pack-${row.pack}`);
  return pack[row.place];
}

class EpisodeBrowser {
  // The rows that pass the filters.
  matchingRows = [];
  // The index in `matchingRows` of the current page's first row.
  pageStart = 0;
  // The `<tr>` element of each row on the current page.
  rowElements = new Map();
  selectedRow = undefined;
  prefersTokens = false;
  showsExtremes = false;
  // The field whose typing made the current history entry, if any.
  typingField = null;

  constructor(allRows) {
    this.allRows = allRows;
    this.fields = byId("filters").elements;
    for (const source of new Set(allRows.map((row) => row.source))) {
      this.fields.source.append(html("option", { value: source }, source));
    }

    for (const field of this.fields) {
      const eventName = field.tagName === "SELECT" ? "change" : "input";
      field.addEventListener(eventName, () => this.onFilterChanged(field));
    }
    byId("filters").addEventListener("submit", (event) => event.preventDefault());
    byId("earlier").addEventListener("click", () => this.turnPage(-1));
    byId("later").addEventListener("click", () => this.turnPage(1));

    addEventListener("popstate", () => this.restoreFromUrl());
    // The page's height depends on the episode, so automatic restoration would scroll too early.
    // Instead, each click stores the scroll position in the history entry that the click may leave.
    history.scrollRestoration = "manual";
    addEventListener("click", () => history.replaceState({ top: scrollY }, ""), { capture: true });

    this.restoreFromUrl();
  }

  onFilterChanged(field) {
    this.applyFilters();
    // Typing into one field makes a single history entry, instead of one for each letter.
    this.saveToUrl({ replacesEntry: this.typingField === field });
    if (field.type === "search" || field.type === "number") this.typingField = field;
  }

  turnPage(direction) {
    this.showPageWith(this.matchingRows[this.pageStart + direction * ROWS_PER_PAGE]);
    this.saveToUrl();
  }

  // Lists a task's episodes, and opens the first that comes from `source`.
  showTask(task, source) {
    byId("filters").reset();
    this.fields.task.value = task;
    this.applyFilters((row) => row.source === source);
    this.saveToUrl();
  }

  saveToUrl({ replacesEntry = false } = {}) {
    const activeFilters = [...new FormData(byId("filters"))].filter(([, value]) => value);
    const params = new URLSearchParams(activeFilters);
    if (this.selectedRow) params.set("episode", episodeName(this.selectedRow));
    if (this.prefersTokens) params.set("view", "tokens");
    if (this.showsExtremes) params.set("compare", "group");

    if (replacesEntry) {
      history.replaceState(null, "", `#${params}`);
    } else {
      history.pushState(null, "", `#${params}`);
    }
    this.typingField = null;
    byId("missing").textContent = "";
  }

  async restoreFromUrl() {
    const params = new URLSearchParams(location.hash.slice(1));
    const savedScroll = history.state;
    for (const field of this.fields) {
      if (field.type === "checkbox") {
        field.checked = params.has(field.name);
      } else {
        field.value = params.get(field.name) ?? "";
      }
    }
    this.prefersTokens = params.get("view") === "tokens";
    this.typingField = null;

    // If the URL's filters would hide the URL's episode, the episode wins.
    const name = params.get("episode");
    const isWanted = (row) => episodeName(row) === name;
    if (this.allRows.some(isWanted) && !this.filterRows().some(isWanted)) byId("filters").reset();

    const opening = this.applyFilters(isWanted);
    const isMissing = name !== null && !this.matchingRows.some(isWanted);
    byId("missing").textContent = isMissing ? `This page does not hold the episode ${name}.` : "";
    if (isMissing) {
      this.openEpisode(undefined);
      byId("missing").scrollIntoView();
      return;
    }

    await opening;
    if (params.has("compare")) await this.showExtremes(this.selectedRow);
    if (savedScroll) scrollTo(0, savedScroll.top);
  }

  // Updates the list, opens the first row that `isWanted`, and scrolls to its episode. If no row is
  // wanted, opens the first row without scrolling.
  applyFilters(isWanted = () => false) {
    this.matchingRows = this.filterRows();
    const wanted = this.matchingRows.find(isWanted);
    return this.showPageWith(wanted ?? this.matchingRows[0], { scrolls: Boolean(wanted) });
  }

  filterRows() {
    const source = this.fields.source.value;
    const hasOutcome = OUTCOME_FILTERS[this.fields.outcome.value];
    const step = this.fields.step.value;
    const needsToolError = this.fields.errors.checked;

    // A complete id finds only that task, and not the tasks whose longer ids contain it.
    const query = normaliseForSearch(this.fields.task.value);
    const isCompleteId = this.allRows.some((row) => normaliseForSearch(row.task) === query);
    const matchesQuery = (row) => {
      const task = normaliseForSearch(row.task);
      return isCompleteId ? task === query : task.includes(query);
    };

    return this.allRows.filter(
      (row) =>
        (!source || row.source === source) &&
        hasOutcome(row) &&
        (!query || matchesQuery(row)) &&
        (!step || row.step === Number(step)) &&
        (!needsToolError || row.errors > 0),
    );
  }

  // Shows the page of the list that holds `row`, and opens that row's episode.
  showPageWith(row, { scrolls = false } = {}) {
    const index = Math.max(0, this.matchingRows.indexOf(row));
    this.pageStart = index - (index % ROWS_PER_PAGE);
    const pageRows = this.matchingRows.slice(this.pageStart, this.pageStart + ROWS_PER_PAGE);
    const pageEnd = this.pageStart + pageRows.length;
    const total = this.matchingRows.length;

    byId("count").textContent = total > 0 ? `${this.pageStart + 1}–${pageEnd} of ${total}` : "No episodes";
    byId("earlier").disabled = this.pageStart === 0;
    byId("later").disabled = pageEnd >= total;
    this.rowElements = new Map(pageRows.map((pageRow) => [pageRow, this.drawRow(pageRow)]));
    byId("list").replaceChildren(...this.rowElements.values());
    return this.openEpisode(row, { scrolls });
  }

  drawRow(row) {
    const click = () => {
      this.openEpisode(row, { scrolls: true });
      this.saveToUrl();
    };
    const colour = row.passed ? "good" : "bad";
    const reward = row.reward === null ? null : html("span", { class: colour }, formatShort(row.reward));
    return html(
      "tr",
      { click },
      html("td", {}, html("button", { class: "link" }, row.task || "no id")),
      html("td", {}, originOf(row)),
      numberCell(reward),
      numberCell(row.tokens),
      numberCell(row.calls),
    );
  }

  // Selects a row and shows its episode. Without a row, empties the panel.
  async openEpisode(row, { scrolls = false } = {}) {
    this.selectedRow = row;
    this.showsExtremes = false;
    for (const [pageRow, element] of this.rowElements) {
      element.ariaCurrent = pageRow === row ? "true" : null;
    }
    const panel = byId("episode");
    panel.replaceChildren();
    byId("extremes").replaceChildren();
    if (!row) return;

    const episode = await loadEpisode(row);
    // The reader may have selected another row in the meantime.
    if (this.selectedRow !== row) return;
    try {
      this.drawPanel(row, episode);
    } catch (error) {
      panel.replaceChildren(html("p", { class: "bad" }, `This episode's record is damaged: ${error.message}`));
    }

    const { top } = panel.getBoundingClientRect();
    const startsInUpperHalf = top >= 0 && top <= innerHeight / 2;
    if (scrolls && !startsInUpperHalf) panel.scrollIntoView();
  }

  drawPanel(row, episode) {
    const onChooseView = (prefersTokens) => {
      this.prefersTokens = prefersTokens;
      this.drawPanel(row, episode);
      this.saveToUrl();
    };
    const onCompare = (event) => {
      event.preventDefault();
      this.showExtremes(row);
      this.saveToUrl();
    };
    drawEpisode(row, episode, {
      prefersTokens: this.prefersTokens,
      onChooseView,
      onCompare: this.extremesOf(row) ? onCompare : null,
    });
  }

  // The best and the worst episode in a row's GRPO group. Null without a group, or if all its
  // advantages are 0.
  extremesOf(row) {
    if (!row || row.group === null) return null;
    const isInGroup = (other) => other.group === row.group && originOf(other) === originOf(row);
    const group = this.allRows.filter((other) => isInGroup(other) && other.advantage !== null);
    if (group.every((member) => member.advantage === 0)) return null;

    group.sort((a, b) => b.reward - a.reward || b.advantage - a.advantage);
    return { best: group[0], worst: group.at(-1) };
  }

  async showExtremes(row) {
    const extremes = this.extremesOf(row);
    if (!extremes) return;
    this.showsExtremes = true;

    const drawSide = async (title, sideRow) => {
      const link = `#${new URLSearchParams({ episode: episodeName(sideRow) })}`;
      return drawExtreme(title, sideRow, await loadEpisode(sideRow), link);
    };
    const sides = await Promise.all([drawSide("Best", extremes.best), drawSide("Worst", extremes.worst)]);
    // The reader may have selected another row in the meantime.
    if (this.selectedRow !== row) return;
    byId("extremes").replaceChildren(...sides);
    byId("extremes").scrollIntoView();
  }
}

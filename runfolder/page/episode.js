// Draws one episode: its puzzle's grids, its figures, and its conversation as turns or as exact
// tokens.
//
// `row` is the episode's short entry in the list, and `episode` is its full record. A segment is
// one context window: a long episode continues in a new segment after a summary.

const MAX_CELL_PIXELS = 18;
const MAX_GRID_PIXELS = 210;

// What the highlighted text is, by the stage that trains on the episode.
const HIGHLIGHT_LEGENDS = { rl: "what the loss covered", sft: "what SFT would train" };

function gridSize(grid) {
  return `${grid.length}×${grid[0].length}`;
}

// An SVG path with a square for each cell.
function squaresPath(cells) {
  return cells.map(({ x, y }) => `M${x} ${y}h1v1h-1z`).join("");
}

function drawCross({ x, y }) {
  return svg("path", { class: "wrong", d: `M${x + 0.25} ${y + 0.25}l.5 .5m0 -.5l-.5 .5` });
}

// If `answer` is given, the cells that differ from it are crossed out.
function drawGrid(name, grid, answer) {
  const height = grid.length;
  const width = grid[0].length;
  const cells = grid.flatMap((colours, y) => colours.map((colour, x) => ({ x, y, colour })));
  const wrongCells = answer ? cells.filter(({ x, y, colour }) => answer[y]?.[x] !== colour) : [];

  const fills = PALETTE.map((rgb, colour) => {
    const cellsOfColour = cells.filter((cell) => cell.colour === colour);
    return svg("path", { fill: `rgb(${rgb})`, d: squaresPath(cellsOfColour) });
  });
  const lines = svg("path", { class: "lines", d: squaresPath(cells) });
  const scale = Math.min(MAX_CELL_PIXELS, MAX_GRID_PIXELS / Math.max(height, width));
  const attributes = {
    viewBox: `0 0 ${width} ${height}`,
    width: width * scale,
    height: height * scale,
    role: "img",
    "aria-label": name,
  };
  const picture = svg("svg", attributes, fills, lines, wrongCells.map(drawCross));

  const caption = html("figcaption", {}, `${name} ${gridSize(grid)}`);
  if (answer && gridSize(answer) !== gridSize(grid)) {
    caption.append(html("span", { class: "bad" }, ", wrong size"));
  } else if (wrongCells.length > 0) {
    caption.append(html("span", { class: "bad" }, `, ${wrongCells.length} wrong`));
  }
  return html("figure", {}, caption, picture);
}

// The puzzle's training pairs, and each test input with the model's prediction and the right
// answer.
function drawPuzzle({ task, attempt }) {
  const sideBySide = (...grids) => html("div", { class: "pair" }, grids);
  const train = task.train.map(({ input, output }) => sideBySide(drawGrid("input", input), drawGrid("output", output)));
  const test = task.test.map(({ input, output }, index) => {
    const prediction = attempt?.predictions[index];
    return sideBySide(
      drawGrid("test", input),
      prediction && drawGrid("prediction", prediction, output),
      output && drawGrid("answer", output),
    );
  });
  return html("div", { class: "grids" }, train, test);
}

// A block of text with a label beside it, or null if there is no text.
function labelledText(label, text, textClass = "") {
  if (!text) return null;
  return html("div", { class: "part" }, html("span", {}, label), html("pre", { class: textClass }, text));
}

function drawFields(title, fields) {
  const blocks = Object.entries(fields).map(([name, value]) =>
    labelledText(name, typeof value === "string" ? value : JSON.stringify(value)),
  );
  return collapsible(title, { class: "fields" }, blocks);
}

// A call whose only argument is `code` is shown as that code, and any other call as JSON.
function drawToolCall(call, textClass) {
  const stored = call.function.arguments;
  const values = typeof stored === "string" ? JSON.parse(stored) : stored;
  const isOnlyCode = typeof values.code === "string" && Object.keys(values).length === 1;
  return labelledText(call.function.name, isOnlyCode ? values.code : JSON.stringify(values), textClass);
}

function drawAssistantTurn(message, textClass) {
  return [
    labelledText("thinking", message.reasoning_content, textClass),
    labelledText("says", message.content, textClass),
    message.tool_calls?.map((call) => drawToolCall(call, textClass)),
  ];
}

// The turns that the model wrote get the class `highlight`. The segment's first `given_turns`
// assistant turns do not, because they are part of the prompt.
function drawTurns(segment, highlight) {
  const assistantTurns = segment.messages.filter(({ role }) => role === "assistant");
  const givenTurns = assistantTurns.slice(0, segment.given_turns ?? 0);

  return segment.messages.map((message, index) => {
    const { role, content, is_error: isError } = message;
    if (role === "tool") return labelledText(isError ? "error" : "result", content || " ", isError ? "bad" : "");
    if (role === "assistant") return drawAssistantTurn(message, givenTurns.includes(message) ? "" : highlight);
    const block = labelledText(role, content);
    return index === 0 ? collapsible("The prompt", {}, block) : block;
  });
}

// A span is a run of tokens. It is `own` if the model wrote it, and `trained` if the loss covers
// it.
function drawTokens(spans) {
  const drawSpan = ({ trained, own, tokens, text }) => {
    const title = `${tokens} tokens`;
    if (trained) return html("mark", { class: "trained", title }, text);
    return html("span", { class: own ? "own" : "", title }, text);
  };
  return html("pre", {}, spans.map(drawSpan));
}

// The CSS class of the text that the model wrote.
function highlightClass(episode) {
  return episode.trained_by ? "trained" : "own";
}

// Why the model stopped. For a game, this begins with whether the game was won.
function describeEnding({ ending, won }) {
  const reason = ending.replaceAll("_", " ");
  if (won === null) return reason;
  const outcome = won ? "won" : "lost";
  return ending === "answered" ? outcome : `${outcome} · ${reason}`;
}

// A group's best or worst episode, as one half of a comparison. `link` is the URL that opens the
// episode.
function drawExtreme(title, row, episode, link) {
  const facts = ` reward ${formatShort(row.reward)} · advantage ${formatShort(row.advantage)} · ${describeEnding(row)}`;
  return html(
    "article",
    {},
    html("h3", {}, title, html("span", { class: "faint" }, facts)),
    html("a", { href: link }, `${row.task} · ${originOf(row)}`),
    episode.task && drawPuzzle(episode),
    episode.row && drawFields("The row", episode.row),
    episode.segments.map((segment) => drawTurns(segment, highlightClass(episode))),
  );
}

// Whether the record has the exact tokens, which needs the model's tokenizer when the report is
// written.
function hasTokens(episode) {
  return episode.segments.every((segment) => segment.spans);
}

// The line of figures below an episode's title.
function episodeFacts(row, episode) {
  const facts = [];
  if (row.reward !== null) facts.push(`reward ${formatShort(row.reward)}`);
  for (const [name, value] of Object.entries(episode.reward_parts ?? {})) {
    facts.push(`${name} ${formatShort(value)}`);
  }
  if (episode.env) facts.push(`in ${episode.env}`);
  if (episode.shaping) facts.push(`shaping ${formatShort(episode.shaping)}`);
  if (episode.hint_tokens) facts.push(`a hint of ${episode.hint_tokens} tokens`);

  // The advantage is absent outside RL, and null for an episode that RL did not train on.
  if (episode.advantage === null) {
    facts.push("left out of the loss");
  } else if (episode.advantage !== undefined) {
    facts.push(`advantage ${formatShort(episode.advantage)}`);
  }

  const ending = describeEnding(row);
  if (ending) facts.push(ending);
  if (row.fits) facts.push("fits the examples");
  if (hasTokens(episode)) {
    const trainedSpans = episode.segments.flatMap((segment) => segment.spans).filter((span) => span.trained);
    const trainedTokens = trainedSpans.reduce((sum, span) => sum + span.tokens, 0);
    facts.push(`${trainedTokens} of ${row.tokens} tokens are targets`);
  }
  return facts.join(" · ");
}

// The buttons that switch between turns and tokens, and the legend for the highlighting.
function drawViewSwitch(episode, showsTokens, onChooseView) {
  const button = (name, isTokenView) => {
    const click = () => onChooseView(isTokenView);
    return html("button", { class: "link", "aria-pressed": showsTokens === isTokenView, click }, name);
  };
  const legend = HIGHLIGHT_LEGENDS[episode.trained_by] ?? "what the model wrote; not trained";
  return html(
    "p",
    { class: "row" },
    button("Turns", false),
    hasTokens(episode) && button("Exact tokens", true),
    html("mark", { class: highlightClass(episode) }, legend),
  );
}

function drawSegments(episode, showsTokens) {
  const count = episode.segments.length;
  const segments = episode.segments.map((segment, index) => [
    count > 1 && html("h4", {}, `Segment ${index + 1} of ${count}`),
    showsTokens ? drawTokens(segment.spans) : drawTurns(segment, highlightClass(episode)),
  ]);
  return html("div", { id: showsTokens ? "tokens" : "turns" }, segments);
}

// Fills the episode panel. `onChooseView` is told whether the reader wants the tokens. `onCompare`
// handles a click on the link to the group's best and worst episodes, and is null if there is
// nothing to compare.
function drawEpisode(row, episode, { prefersTokens, onChooseView, onCompare }) {
  const showsTokens = prefersTokens && hasTokens(episode);
  const error = episode.attempt?.error ?? episode.game?.error ?? episode.error;
  const compareLink =
    onCompare &&
    html("a", { href: "#extremes", id: "compare", click: onCompare }, "Its group's best and worst, side by side");

  byId("episode").replaceChildren();
  fill(byId("episode"), {}, [
    html("h3", {}, row.task, html("span", { class: "faint" }, ` ${originOf(row)}`)),
    html("div", { class: "faint", id: "facts" }, episodeFacts(row, episode)),
    episode.task && drawPuzzle(episode),
    episode.game && drawReplay(episode.game, episode.segments),
    episode.row && drawFields("The row", episode.row),
    episode.logged && drawFields("What the reward functions logged", episode.logged),
    error && html("pre", { class: "bad" }, error),
    drawViewSwitch(episode, showsTokens, onChooseView),
    compareLink && html("p", {}, compareLink),
    drawSegments(episode, showsTokens),
  ]);
}

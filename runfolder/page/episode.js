const sizeOf = (grid) => `${grid.length}×${grid[0].length}`;

// With `answer`, the cells that differ from it are crossed out.
function drawGrid(name, grid, answer) {
  const [height, width] = [grid.length, grid[0].length];
  const cells = grid.flatMap((row, r) => row.map((colour, c) => ({ r, c, colour })));
  const wrong = answer ? cells.filter(({ r, c, colour }) => answer[r]?.[c] !== colour) : [];
  const squares = (own) => own.map(({ r, c }) => `M${c} ${r}h1v1h-1z`).join("");
  const scale = Math.min(18, 210 / Math.max(height, width));
  const picture = svg(
    "svg",
    { viewBox: `0 0 ${width} ${height}`, width: width * scale, height: height * scale, role: "img", "aria-label": name },
    PALETTE.map((rgb, colour) => svg("path", { fill: `rgb(${rgb})`, d: squares(cells.filter((cell) => cell.colour === colour)) })),
    svg("path", { class: "lines", d: squares(cells) }),
    wrong.map(({ r, c }) => svg("path", { class: "wrong", d: `M${c + 0.25} ${r + 0.25}l.5 .5m0 -.5l-.5 .5` })),
  );
  const fault = answer && sizeOf(answer) !== sizeOf(grid) ? ", wrong size" : wrong.length > 0 && `, ${wrong.length} wrong`;
  const caption = html("figcaption", {}, `${name} ${sizeOf(grid)}`, fault && html("span", { class: "bad" }, fault));
  return html("figure", {}, caption, picture);
}

function drawTask({ task, attempt }) {
  const pair = (...grids) => html("div", { class: "pair" }, grids);
  const train = task.train.map(({ input, output }) => pair(drawGrid("input", input), drawGrid("output", output)));
  const test = task.test.map(({ input, output }, at) => {
    const prediction = attempt?.predictions[at];
    return pair(drawGrid("test", input), prediction && drawGrid("prediction", prediction, output), output && drawGrid("answer", output));
  });
  return html("div", { class: "grids" }, train, test);
}

const part = (name, text, kind = "") => text && html("div", { class: "part" }, html("span", {}, name), html("pre", { class: kind }, text));

function drawFields(title, fields) {
  const field = ([name, value]) => part(name, typeof value === "string" ? value : JSON.stringify(value));
  return html("details", { class: "fields" }, html("summary", { class: "faint" }, title), Object.entries(fields).map(field));
}

// `kind` is the class of the turns that the model wrote. The given ones are part of the prompt.
function drawTurns({ messages, given_turns: given }, kind) {
  const examples = messages.filter(({ role }) => role === "assistant").slice(0, given ?? 0);
  const call = ({ function: { name, arguments: text } }) => {
    const values = typeof text === "string" ? JSON.parse(text) : text;
    const isCode = typeof values.code === "string" && Object.keys(values).length === 1;
    return part(name, isCode ? values.code : JSON.stringify(values), kind);
  };
  return messages.map(({ role, content, reasoning_content, tool_calls, is_error }, at) => {
    if (role === "tool") return part(is_error ? "error" : "result", content || " ", is_error ? "bad" : "");
    if (role === "assistant") {
      const own = examples.includes(messages[at]) ? "" : kind;
      return [part("thinking", reasoning_content, own), part("says", content, own), tool_calls?.map(call)];
    }
    return at === 0 ? html("details", {}, html("summary", { class: "faint" }, "The prompt"), part(role, content)) : part(role, content);
  });
}

function drawTokens(spans) {
  const span = ({ trained, own, tokens, text }) =>
    html(trained ? "mark" : "span", { class: trained ? "trained" : own ? "own" : "", title: `${tokens} tokens` }, text);
  return html("pre", {}, spans.map(span));
}

const LEGENDS = { rl: "what the loss covered", sft: "what SFT would train" };

// A game ends as won or lost, whatever made the model stop.
function endingOf({ ending, won }) {
  const stop = ending.replaceAll("_", " ");
  if (won === null) return stop;
  const outcome = won ? "won" : "lost";
  return ending === "answered" ? outcome : `${outcome} · ${stop}`;
}

// `address` leads to the episode itself.
function drawExtreme(title, row, episode, address) {
  const facts = ` reward ${figure(row.reward)} · advantage ${figure(row.advantage)} · ${endingOf(row)}`;
  const own = episode.trained_by ? "trained" : "own";
  return html(
    "article",
    {},
    html("h3", {}, title, html("span", { class: "faint" }, facts)),
    html("a", { href: address }, `${row.task} · ${origin(row)}`),
    episode.task && drawTask(episode),
    episode.row && drawFields("The row", episode.row),
    episode.segments.map((segment) => drawTurns(segment, own)),
  );
}

// `choose` is told whether the reader wants the tokens. `compare` shows the group's extremes, if it has any.
function drawEpisode(row, episode, prefersTokens, choose, compare) {
  const { segments, advantage, shaping, trained_by } = episode;
  const spans = segments.every((segment) => segment.spans) ? segments.flatMap((segment) => segment.spans) : null;
  const own = trained_by ? "trained" : "own";
  const trained = spans?.reduce((sum, span) => sum + (span.trained ? span.tokens : 0), 0);
  const facts = [
    row.reward !== null && `reward ${figure(row.reward)}`,
    ...Object.entries(episode.reward_parts ?? {}).map(([name, value]) => `${name} ${figure(value)}`),
    episode.env && `in ${episode.env}`,
    shaping && `shaping ${figure(shaping)}`,
    advantage === null ? "left out of the loss" : advantage !== undefined && `advantage ${figure(advantage)}`,
    endingOf(row),
    row.fits && "fits the examples",
    spans && `${trained} of ${row.tokens} tokens are targets`,
  ];
  const error = episode.attempt?.error ?? episode.game?.error ?? episode.error;
  const showsTokens = prefersTokens && Boolean(spans);
  const choice = (name, isTokens) =>
    html("button", { class: "link", "aria-pressed": showsTokens === isTokens, click: () => choose(isTokens) }, name);
  const drawSegment = (segment, at) => [
    segments.length > 1 && html("h4", {}, `Segment ${at + 1} of ${segments.length}`),
    showsTokens ? drawTokens(segment.spans) : drawTurns(segment, own),
  ];
  byId("episode").replaceChildren();
  fill(byId("episode"), {}, [
    html("h3", {}, row.task, html("span", { class: "faint" }, ` ${origin(row)}`)),
    html("div", { class: "faint", id: "facts" }, facts.filter(Boolean).join(" · ")),
    episode.task && drawTask(episode),
    episode.game && drawReplay(episode.game, segments),
    episode.row && drawFields("The row", episode.row),
    episode.logged && drawFields("What the reward functions logged", episode.logged),
    error && html("pre", { class: "bad" }, error),
    html("p", { class: "row" }, choice("Turns", false), spans && choice("Exact tokens", true), html("mark", { class: own }, LEGENDS[trained_by] ?? "what the model wrote; not trained")),
    compare && html("p", {}, html("a", { href: "#extremes", id: "compare", click: compare }, "Its group's best and worst, side by side")),
    html("div", { id: showsTokens ? "tokens" : "turns" }, segments.map(drawSegment)),
  ]);
}


// Draws a table of the checkpoints' scores for each set of tasks that was evaluated.

const SCORE_COLUMNS = [
  "Checkpoint",
  "pass@1, with its 95% interval",
  "Official score",
  "Change in pass@1 from the row above",
  "Gained",
  "Lost",
];

function formatPercent(share) {
  return (100 * share).toFixed(1);
}

function formatSignedPercent(share) {
  return (share < 0 ? "" : "+") + formatPercent(share);
}

function formatEstimate(mean, interval) {
  if (!interval) return "–";
  return `${formatPercent(mean)}% (${interval.map(formatPercent).join(" to ")})`;
}

function checkpointName(row) {
  return row.failed > 0 ? `${row.checkpoint} (incomplete)` : row.checkpoint;
}

// `showTask(task, source)` opens a task's episodes in the episode browser.
function drawCheckpoints(runs, showTask) {
  if (runs.some((run) => run.sets.length > 0)) byId("checkpoints").append(html("h2", {}, "Checkpoints"));
  for (const { prefix, sets } of runs) {
    const showTaskOfRun = (task, source) => showTask(task, prefix + source);
    for (const set of sets) {
      byId("checkpoints").append(setHeading(prefix, set), scoreTable(set.rows, showTaskOfRun));
    }
  }
}

function setHeading(prefix, { label, rows }) {
  const size = html("span", { class: "faint" }, ` ${rows[0].tasks} tasks`);
  const leakedTasks = Math.max(...rows.map((row) => row.trained_on));
  const leakWarning =
    leakedTasks > 0 &&
    html("span", { class: "bad" }, `, of which ${leakedTasks} overlap tasks that were trained on`);
  return html("h3", {}, prefix + label, size, leakWarning);
}

function scoreTable(rows, showTask) {
  const titles = rows.some((row) => row.reward) ? [...SCORE_COLUMNS, "Mean reward"] : SCORE_COLUMNS;
  const headerCells = titles.map((title) => html("th", {}, title));
  return scrollingTable(headerCells, rows.map((row) => checkpointRow(row, showTask)));
}

// `row.versus` is the paired difference from the checkpoint in the row above.
function checkpointRow(row, showTask) {
  const showEvaluatedTask = (task) => showTask(task, `eval ${row.checkpoint}`);
  const interval = row.pass_at_1_interval;
  return html(
    "tr",
    {},
    html("td", {}, checkpointName(row)),
    html("td", {}, interval && intervalBar(row.pass_at_1, interval), formatEstimate(row.pass_at_1, interval)),
    html("td", {}, formatEstimate(row.score, row.score_interval)),
    changeCell(row.versus?.pass_at_1),
    html("td", {}, taskList(row.versus?.gained, showEvaluatedTask)),
    html("td", {}, taskList(row.versus?.lost, showEvaluatedTask)),
    row.reward && html("td", {}, formatWithBounds(row.reward, formatShort)),
  );
}

function formatWithBounds({ mean, low, high }, format) {
  return `${format(mean)} (${format(low)} to ${format(high)})`;
}

// A change is coloured only if its whole interval lies on one side of zero.
function changeCell(change) {
  let colour = "";
  if (change?.low > 0) {
    colour = "good";
  } else if (change?.high < 0) {
    colour = "bad";
  }
  return html("td", { class: colour }, change && formatWithBounds(change, formatSignedPercent));
}

// The number of tasks, which unfolds into a link for each task.
function taskList(ids, showTask) {
  if (!ids) return "";
  if (ids.length === 0) return "0";
  const links = ids.map((id) => html("button", { class: "link", click: () => showTask(id) }, id));
  return html("details", {}, html("summary", {}, ids.length), links);
}

// A scale from 0 to 1, with a thick line for the interval and a dot for the mean.
function intervalBar(mean, [low, high]) {
  const x = (share) => 5 + 150 * share;
  const line = (from, to) => svg("line", { x1: x(from), x2: x(to), y1: 6, y2: 6 });
  const dot = svg("circle", { cx: x(mean), cy: 6, r: 4 });
  return svg("svg", { class: "bar", viewBox: "0 0 160 12" }, line(0, 1), line(low, high), dot);
}

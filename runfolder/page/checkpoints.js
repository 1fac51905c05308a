const percent = (share) => (100 * share).toFixed(1);
const points = (share) => (share < 0 ? "" : "+") + percent(share);
const estimate = (mean, interval) => (interval ? `${percent(mean)}% (${interval.map(percent).join(" to ")})` : "–");

const checkpointName = (row) => (row.failed > 0 ? `${row.checkpoint} (incomplete)` : row.checkpoint);

function drawCheckpoints(runs, showTask) {
  if (runs.some((run) => run.sets.length > 0)) byId("checkpoints").append(html("h2", {}, "Checkpoints"));
  for (const { prefix, sets } of runs) {
    drawSets(prefix, sets, (task, source) => showTask(task, prefix + source));
  }
}

function drawSets(prefix, sets, showTask) {
  const titles = ["Checkpoint", "pass@1, with its 95% interval", "Official score", "Change in pass@1 from the row above", "Gained", "Lost"];
  for (const { label, rows } of sets) {
    const head = html("thead", {}, html("tr", {}, [...titles, ...(rows.some((row) => row.reward) ? ["Mean reward"] : [])].map((title) => html("th", {}, title))));
    const body = html("tbody", {}, rows.map((row) => checkpointRow(row, showTask)));
    const leaks = Math.max(...rows.map((row) => row.trained_on));
    const title = html(
      "h3",
      {},
      prefix + label,
      html("span", { class: "faint" }, ` ${rows[0].tasks} tasks`),
      leaks > 0 && html("span", { class: "bad" }, `, of which ${leaks} overlap tasks that were trained on`),
    );
    byId("checkpoints").append(title, html("div", { class: "scroll" }, html("table", {}, head, body)));
  }
}

function checkpointRow(row, showTask) {
  const tasks = (ids) => {
    if (!ids?.length) return ids ? 0 : "";
    const link = (id) => html("button", { class: "link", click: () => showTask(id, `eval ${row.checkpoint}`) }, id);
    return html("details", {}, html("summary", {}, ids.length), ids.map(link));
  };
  const change = row.versus?.pass_at_1;
  const verdict = change?.low > 0 ? "good" : change?.high < 0 ? "bad" : "";
  return html(
    "tr",
    {},
    html("td", {}, checkpointName(row)),
    html("td", {}, row.pass_at_1_interval && bar(row.pass_at_1, row.pass_at_1_interval), estimate(row.pass_at_1, row.pass_at_1_interval)),
    html("td", {}, estimate(row.score, row.score_interval)),
    html("td", { class: verdict }, change && `${points(change.mean)} (${points(change.low)} to ${points(change.high)})`),
    html("td", {}, tasks(row.versus?.gained)),
    html("td", {}, tasks(row.versus?.lost)),
    row.reward && html("td", {}, `${figure(row.reward.mean)} (${figure(row.reward.low)} to ${figure(row.reward.high)})`),
  );
}

function bar(mean, [low, high]) {
  const x = (share) => 5 + 150 * share;
  const line = (from, to) => svg("line", { x1: x(from), x2: x(to), y1: 6, y2: 6 });
  return svg("svg", { class: "bar", viewBox: "0 0 160 12" }, line(0, 1), line(low, high), svg("circle", { cx: x(mean), cy: 6, r: 4 }));
}


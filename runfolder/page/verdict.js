// What the page opens with: whether training helped, by how much, and which checkpoint is best.
function drawVerdicts(runs) {
  for (const { prefix, sets, best } of runs) {
    const judged = sets.filter(({ verdict }) => verdict?.change);
    const unknown = judged.length === 0 && [
      html("b", {}, "Whether training helped is not known yet."),
      " It takes complete scores of two checkpoints on the same tasks, under the same settings: run arc-train eval.",
    ];
    const sentences = [...judged.map(verdictOn), unknown, best && bestOfRl(best)].filter(Boolean);
    fill(byId("verdict"), {}, sentences.map((sentence) => html("p", {}, prefix, sentence)));
  }
}

function verdictOn({ label, rows, verdict: { first, last, change, highest } }) {
  const rowOf = (name) => rows.find((row) => row.checkpoint === name);
  const isReward = Boolean(change.reward) && change.reward.mean !== change.pass_at_1.mean;
  const { mean, low, high } = isReward ? change.reward : change.pass_at_1;
  const level = (name) => (isReward ? figure(rowOf(name).reward.mean) : `${percent(rowOf(name).pass_at_1)}%`);
  const signed = isReward ? (value) => (value < 0 ? "" : "+") + figure(value) : points;

  let headline = html("b", {}, "Training made no clear difference");
  if (low > 0) headline = html("b", { class: "good" }, "Training helped");
  if (high < 0) headline = html("b", { class: "bad" }, "Training did harm");
  const leaks = rowOf(last).trained_on;
  return [
    headline,
    ` on ${label}: ${isReward ? "the mean reward" : "pass@1"} went from ${level(first)} (${first}) to ${level(last)} (${last}),`,
    ` a change of ${signed(mean)}${isReward ? "" : " points"} (95% interval ${signed(low)} to ${signed(high)}).`,
    " The highest score is that of ",
    html("b", {}, highest),
    `, ${level(highest)}.`,
    leaks > 0 && html("span", { class: "bad" }, ` ${leaks} of these tasks were trained on.`),
  ];
}

function bestOfRl({ checkpoint, held_out: reward, held_out_at_start: atStart }) {
  const name = html("b", {}, checkpoint ?? "the adapter that it began with");
  if (reward === null) return ["RL's best checkpoint is ", name, " by the reward in training, as no tasks were held out."];
  const start = checkpoint && atStart !== null && `, from ${figure(atStart)} at the start`;
  return ["RL's best checkpoint is ", name, `, with a held-out reward of ${figure(reward)}`, start, "."];
}

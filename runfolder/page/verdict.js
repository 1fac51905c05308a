// Draws the summary at the top of the page: whether training helped, by how much, and which
// checkpoint is the best. Each paragraph is built as an array of texts and elements.

function drawVerdicts(runs) {
  for (const run of runs) {
    const paragraphs = run.sets.filter((set) => set.verdict?.change).map(verdictOnSet);
    if (paragraphs.length === 0) {
      paragraphs.push([
        html("b", {}, "Whether training helped is not known yet."),
        " It takes complete scores of two checkpoints on the same tasks, under the same settings:" +
          " run arc-train eval.",
      ]);
    }
    if (run.best) paragraphs.push(describeBestOfRl(run.best));

    for (const paragraph of paragraphs) {
      byId("verdict").append(html("p", {}, run.prefix, paragraph));
    }
  }
}

// Compares the first and the last checkpoint on one set of tasks. The measure is the mean reward if
// that differs from pass@1, and otherwise pass@1.
function verdictOnSet({ label, rows, verdict }) {
  const { first, last, change, highest } = verdict;
  const rowOf = (checkpoint) => rows.find((row) => row.checkpoint === checkpoint);

  const usesReward = Boolean(change.reward) && change.reward.mean !== change.pass_at_1.mean;
  const measure = usesReward ? "the mean reward" : "pass@1";
  const unit = usesReward ? "" : " points";
  const { mean, low, high } = usesReward ? change.reward : change.pass_at_1;
  const signed = usesReward ? formatSignedReward : formatSignedPercent;
  const scoreOf = (checkpoint) => {
    const row = rowOf(checkpoint);
    return usesReward ? formatShort(row.reward.mean) : `${formatPercent(row.pass_at_1)}%`;
  };

  const leakedTasks = rowOf(last).trained_on;
  return [
    verdictHeadline(low, high),
    ` on ${label}: ${measure} went from ${scoreOf(first)} (${first}) to ${scoreOf(last)} (${last}),`,
    ` a change of ${signed(mean)}${unit} (95% interval ${signed(low)} to ${signed(high)}).`,
    " The highest score is that of ",
    html("b", {}, highest),
    `, ${scoreOf(highest)}.`,
    leakedTasks > 0 && html("span", { class: "bad" }, ` ${leakedTasks} of these tasks were trained on.`),
  ];
}

// A change counts only if its whole interval lies on one side of zero.
function verdictHeadline(low, high) {
  if (high < 0) return html("b", { class: "bad" }, "Training did harm");
  if (low > 0) return html("b", { class: "good" }, "Training helped");
  return html("b", {}, "Training made no clear difference");
}

function formatSignedReward(value) {
  return (value < 0 ? "" : "+") + formatShort(value);
}

// `checkpoint` is null if no checkpoint beat the adapter with which RL began.
function describeBestOfRl({ checkpoint, held_out: reward, held_out_at_start: rewardAtStart }) {
  const opening = ["RL's best checkpoint is ", html("b", {}, checkpoint ?? "the adapter that it began with")];
  if (reward === null) return [opening, " by the reward in training, as no tasks were held out."];

  const comparison = checkpoint && rewardAtStart !== null && `, from ${formatShort(rewardAtStart)} at the start`;
  return [opening, `, with a held-out reward of ${formatShort(reward)}`, comparison, "."];
}

// Decides which charts each training stage gets, and draws them. A stage's metrics come as columns:
// an object that maps each metric's key to an array with one entry for each step.

// A chart shows the metric `key`, divided by the metric `divisor` if there is one.
const MAIN_CHARTS = {
  sft: [
    { title: "Loss", key: "loss" },
    { title: "Validation loss", key: "validation_loss" },
    { title: "Gradient norm", key: "grad_norm" },
    { title: "Learning rate", key: "learning_rate" },
    { title: "Tokens a second", key: "tokens", divisor: "seconds" },
    { title: "Share of peak FLOPs", key: "mfu" },
  ],
  rl: [
    { title: "Reward", key: "reward" },
    { title: "Held-out reward", key: "validation_reward" },
    { title: "Pass rate", key: "pass_rate" },
    { title: "KL from the teacher", key: "teacher_kl" },
    { title: "Reward with a hint", key: "hinted_reward" },
    { title: "Groups with a hint", key: "hinted_groups", divisor: "groups" },
    { title: "Share of the solution in a hint", key: "hint_share" },
    { title: "Shaping", key: "shaping" },
    { title: "Groups with signal", key: "mixed_groups", divisor: "groups" },
    { title: "Loss", key: "loss" },
    { title: "Entropy", key: "entropy" },
    { title: "Sampler gap", key: "sampler_gap" },
    { title: "KL", key: "kl" },
    { title: "Episode tokens", key: "episode_tokens" },
    { title: "Tool errors an episode", key: "tool_errors" },
    { title: "Sampled tokens a second", key: "sampled_tokens", divisor: "seconds" },
    { title: "Share of peak FLOPs in updates", key: "mfu" },
  ],
};

// These main charts are hidden if their metric is always 0.
const OPTIONAL_METRICS = ["shaping", "kl"];

const STABILITY_CHARTS = [
  { title: "KL of a step's updates", key: "update_kl" },
  { title: "Sampler gap, 95th percentile", key: "sampler_gap_p95" },
  { title: "Masked tokens", key: "masked_tokens" },
  { title: "Masked episodes", key: "masked_episodes" },
  { title: "Entropy at trained tokens", key: "policy_entropy" },
  { title: "Entropy coefficient", key: "entropy_coef" },
];

// The phases of an RL step. The duration of each is the metric `${phase}_seconds`.
const STEP_PHASES = {
  sampling: "Waiting for episodes",
  update: "Updates",
  validation: "Held-out checks",
  recording: "Storing episodes",
};

// A metric's finite values in one run, as points in the order of their steps.
function metricPoints(columns = {}, key, divisor) {
  const points = [];
  if (key === "validation_reward") {
    // A check that was made before a step's update belongs to the previous step.
    for (const { step, value } of metricPoints(columns, "validation_reward_before")) {
      points.push({ step: step - 1, value });
    }
  }
  for (const [index, value] of (columns[key] ?? []).entries()) {
    const denominator = divisor ? columns[divisor]?.[index] : 1;
    points.push({ step: columns.step?.[index], value: (value ?? NaN) / denominator });
  }
  const finite = points.filter(({ step, value }) => Number.isFinite(step) && Number.isFinite(value));
  return finite.sort((a, b) => a.step - b.step);
}

// Draws the charts of one stage, and keeps track of the metrics that do not have a chart yet.
class StageCharts {
  // An entry of `columnsByRun` is undefined if that run lacks the stage.
  constructor(columnsByRun) {
    this.columnsByRun = columnsByRun;
    this.remainingKeys = new Set(columnsByRun.flatMap((columns) => Object.keys(columns ?? {})));
    this.remainingKeys.delete("step");
    this.remainingKeys.delete("validation_reward_before");
    this.alwaysZeroKeys = [];
  }

  // A chart, titled by its key, for each remaining metric whose key passes `isWanted`.
  remainingCharts(isWanted = () => true) {
    const keys = [...this.remainingKeys].filter(isWanted).sort();
    return keys.map((key) => ({ title: key, key }));
  }

  // A grid of the charts that have something to show, or null if none has.
  drawGrid(id, charts, hidesIfAlwaysZero = () => true) {
    const figures = [];
    for (const { title, key, divisor } of charts) {
      // A ratio does not show the metric itself, which therefore still needs a chart.
      if (!divisor) this.remainingKeys.delete(key);

      const pointsByRun = this.columnsByRun.map((columns) => metricPoints(columns, key, divisor));
      const points = pointsByRun.flat();
      if (points.length === 0) continue;
      if (hidesIfAlwaysZero(key) && points.every((point) => point.value === 0)) {
        this.alwaysZeroKeys.push(key);
      } else {
        figures.push(new LineChart(title, pointsByRun).draw());
      }
    }
    return figures.length > 0 ? html("div", { class: "charts", id }, figures) : null;
  }
}

function drawCurves(runs) {
  if (runs.length > 1) {
    const names = runs.map((run, index) => colouredText(index, run.name));
    byId("curves").append(html("p", { class: "row legend" }, names));
  }
  for (const stage of Object.keys(MAIN_CHARTS)) {
    if (runs.some((run) => run.curves[stage])) fill(byId("curves"), {}, drawStage(stage, runs));
  }
}

function drawStage(stage, runs) {
  const columnsByRun = runs.map((run) => run.curves[stage]);
  const charts = new StageCharts(columnsByRun);
  const isToolError = (key) => key.startsWith("tool_errors/");

  // The other keys with a slash come from reward functions, environments, and values that they
  // logged.
  const userCharts = charts.remainingCharts((key) => key.includes("/") && !isToolError(key));
  const isOptional = (key) => OPTIONAL_METRICS.includes(key);
  const main = charts.drawGrid(stage, [...MAIN_CHARTS[stage], ...userCharts], isOptional);
  const stability = charts.drawGrid(`${stage}-stability`, STABILITY_CHARTS);
  const errorCharts = charts.remainingCharts(isToolError).map(({ key }) => ({ title: key.split("/")[1], key }));
  const errors = charts.drawGrid(`${stage}-errors`, errorCharts);
  const other = charts.drawGrid(`${stage}-other`, charts.remainingCharts());

  const lastSteps = columnsByRun.map((columns) => columns?.step?.at(-1) ?? 0);
  const zeros = charts.alwaysZeroKeys;
  return [
    html("h2", {}, stage.toUpperCase(), html("span", { class: "faint" }, ` ${lastSteps.join(", ")} steps`)),
    main,
    stability && [html("h3", {}, "Trust region and entropy"), stability],
    errors && [html("h3", {}, "Tool errors an episode, by kind"), errors],
    stage === "rl" && drawTimeBreakdown(runs),
    other && collapsible("Other metrics", {}, other),
    zeros.length > 0 && html("p", { class: "faint", id: `${stage}-zeros` }, `Always 0: ${zeros.join(", ")}`),
  ];
}

// A bar for each run that shows how an average RL step divides its time.
function drawTimeBreakdown(runs) {
  const timedRuns = runs.filter((run) => run.curves.rl?.update_seconds);
  if (timedRuns.length === 0) return null;
  const bars = timedRuns.map((run) => drawTimeBar(run.curves.rl, timedRuns.length > 1 && html("b", {}, run.name)));
  return [html("h3", {}, "Where a step's time goes"), html("div", { id: "time" }, bars)];
}

function drawTimeBar(columns, runLabel) {
  // Only the steps that recorded the durations of their phases count.
  const timedSteps = [...columns.update_seconds.keys()].filter((index) => columns.update_seconds[index] !== null);
  const meanOf = (key) => {
    const total = timedSteps.reduce((sum, index) => sum + (columns[key]?.[index] ?? 0), 0);
    return total / timedSteps.length;
  };
  const stepSeconds = meanOf("seconds");

  const slices = [];
  const labels = [];
  for (const [index, [phase, title]] of Object.entries(STEP_PHASES).entries()) {
    const seconds = meanOf(`${phase}_seconds`);
    slices.push(html("i", { class: colourClass(index), style: `flex: ${seconds / stepSeconds}` }));
    if (seconds > 0) {
      const percent = Math.round((100 * seconds) / stepSeconds);
      labels.push(colouredText(index, `${title} ${formatShort(seconds)} s (${percent}%)`));
    }
  }
  return [html("div", { class: "time" }, slices), html("p", { class: "row" }, runLabel, labels)];
}

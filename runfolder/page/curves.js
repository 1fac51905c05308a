// A chart is a title, a key of the metrics, and perhaps a key to divide it by.
const CHARTS = {
  sft: [
    ["Loss", "loss"],
    ["Validation loss", "validation_loss"],
    ["Gradient norm", "grad_norm"],
    ["Learning rate", "learning_rate"],
    ["Tokens a second", "tokens", "seconds"],
    ["Share of peak FLOPs", "mfu"],
  ],
  rl: [
    ["Reward", "reward"],
    ["Held-out reward", "validation_reward"],
    ["Pass rate", "pass_rate"],
    ["Shaping", "shaping"],
    ["Groups with signal", "mixed_groups", "groups"],
    ["Loss", "loss"],
    ["Entropy", "entropy"],
    ["Sampler gap", "sampler_gap"],
    ["KL", "kl"],
    ["Episode tokens", "episode_tokens"],
    ["Tool errors an episode", "tool_errors"],
    ["Sampled tokens a second", "sampled_tokens", "seconds"],
    ["Share of peak FLOPs in updates", "mfu"],
  ],
};
const OPTIONAL = ["shaping", "kl"];
const STABILITY = [
  ["KL of a step's updates", "update_kl"],
  ["Sampler gap, 95th percentile", "sampler_gap_p95"],
  ["Masked tokens", "masked_tokens"],
  ["Masked episodes", "masked_episodes"],
  ["Entropy at trained tokens", "policy_entropy"],
  ["Entropy coefficient", "entropy_coef"],
];
const TIME = { sampling: "Waiting for episodes", update: "Updates", validation: "Held-out checks", recording: "Storing episodes" };

function pointsOf(columns = {}, key, divisor) {
  const points = (columns[key] ?? []).map((value, at) => [columns.step?.[at], (value ?? NaN) / (divisor ? columns[divisor]?.[at] : 1)]);
  // A check of the adapter that a step began with belongs to the step before.
  const before = key === "validation_reward" ? pointsOf(columns, `${key}_before`).map(([step, value]) => [step - 1, value]) : [];
  return [...before, ...points].filter((point) => point.every(Number.isFinite)).sort(([a], [b]) => a - b);
}

function drawCurves(runs) {
  if (runs.length > 1) {
    const names = runs.map(({ name }, at) => html("span", { class: `run ${colourOf(at)}` }, name));
    byId("curves").append(html("p", { class: "row legend" }, names));
  }
  for (const stage of Object.keys(CHARTS).filter((own) => runs.some((run) => run.curves[own]))) {
    const all = runs.map((run) => run.curves[stage]);
    const left = new Set(all.flatMap((columns) => Object.keys(columns ?? {})));
    ["step", "validation_reward_before"].forEach((key) => left.delete(key));
    const zeros = [];
    const charts = (id, listed, hidesZeros) => {
      const drawn = listed.map(([title, key, divisor]) => {
        if (!divisor) left.delete(key);
        const lines = all.map((columns) => pointsOf(columns, key, divisor));
        if (lines.flat().length === 0) return false;
        if (!hidesZeros(key) || lines.flat().some(([, value]) => value !== 0)) return chart(title, lines);
        zeros.push(key);
        return false;
      });
      return drawn.some(Boolean) && html("div", { class: "charts", id }, drawn);
    };
    const part = (title, name, listed) => {
      const drawn = charts(`${stage}-${name}`, listed, () => true);
      return drawn && [html("h3", {}, title), drawn];
    };
    const folded = (drawn) => drawn && html("details", {}, html("summary", { class: "faint" }, "Other metrics"), drawn);
    const byKey = (wanted) => [...left].filter(wanted).sort().map((key) => [key, key]);
    const isError = (key) => key.startsWith("tool_errors/");
    // Each reward function, each environment, and whatever the functions logged.
    const named = byKey((key) => key.includes("/") && !isError(key));
    const steps = html("span", { class: "faint" }, ` ${all.map((columns) => columns?.step?.at(-1) ?? 0).join(", ")} steps`);
    fill(byId("curves"), {}, [
      html("h2", {}, stage.toUpperCase(), steps),
      charts(stage, [...CHARTS[stage], ...named], (key) => OPTIONAL.includes(key)),
      part("Trust region and entropy", "stability", STABILITY),
      part("Tool errors an episode, by kind", "errors", byKey(isError).map(([key]) => [key.split("/")[1], key])),
      stage === "rl" && drawTime(runs.filter((run) => run.curves.rl?.update_seconds)),
      folded(charts(`${stage}-other`, byKey(() => true), () => true)),
    ]);
    if (zeros.length > 0) byId("curves").append(html("p", { class: "faint", id: `${stage}-zeros` }, `Always 0: ${zeros.join(", ")}`));
  }
}

// A bar for each run, over the steps that have their time split.
function drawTime(runs) {
  const bar = ({ name, curves: { rl } }) => {
    const steps = rl.update_seconds.flatMap((seconds, at) => (seconds === null ? [] : [at]));
    const mean = (key) => steps.reduce((sum, at) => sum + (rl[key]?.[at] ?? 0), 0) / steps.length;
    const parts = Object.entries(TIME).map(([key, title]) => [title, mean(`${key}_seconds`)]);
    const share = (seconds) => `${Math.round((100 * seconds) / mean("seconds"))}%`;
    const label = ([title, seconds], at) => seconds > 0 && html("span", { class: `run ${colourOf(at)}` }, `${title} ${figure(seconds)} s (${share(seconds)})`);
    return [
      html("div", { class: "time" }, parts.map(([, seconds], at) => html("i", { class: colourOf(at), style: `flex: ${seconds / mean("seconds")}` }))),
      html("p", { class: "row" }, runs.length > 1 && html("b", {}, name), parts.map(label)),
    ];
  };
  return runs.length > 0 && [html("h3", {}, "Where a step's time goes"), html("div", { id: "time" }, runs.map(bar))];
}

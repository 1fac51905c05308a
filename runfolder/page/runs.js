// Lists what went wrong in each run, and compares several runs' settings and scores in a table.

// Matches the names of a run's own checkpoints, as opposed to other models that it has evaluated.
const OWN_CHECKPOINT = /^(base|sft|rl)(\/step-\d+)?$/;

function drawFindings(runs) {
  for (const run of runs) {
    const problems = [...run.collapses.map(describeCollapse), ...run.findings.map(describeFinding)];
    for (const { title, details } of problems) {
      const runName = runs.length > 1 && `${run.name}: `;
      byId("findings").append(html("li", {}, runName, html("b", {}, title), `: ${details}`));
    }
  }
}

function describeFinding({ symptom, since, evidence, remedy }) {
  const capitalised = symptom[0].toUpperCase() + symptom.slice(1);
  return { title: `${capitalised} since step ${since}`, details: `${evidence}. To try: ${remedy}.` };
}

function describeCollapse({ after_step: step, evidence, back_to: rollbackStep }) {
  const outcome =
    rollbackStep === null
      ? "It stopped. To try: `rl --from-step` with a lower `rl.learning_rate`."
      : `It went back to step ${rollbackStep}, at half the learning rate.`;
  return { title: `Collapsed after step ${step}`, details: `${evidence}. ${outcome}` };
}

// A column for each run, with the settings that differ and the run's last score on each set of
// tasks.
function drawRunComparison(runs, differingSettings) {
  if (runs.length < 2) return;

  const rows = Object.entries(differingSettings).map(([key, values]) => comparisonRow(key, values));
  const allSets = runs.flatMap((run) => run.sets);
  const labelsByKey = new Map(allSets.map((set) => [setKey(set), set.label]));
  for (const [key, label] of labelsByKey) {
    const scores = runs.map((run) => lastScore(run, key));
    rows.push(comparisonRow(`pass@1 on ${label}`, scores));
  }

  const names = runs.map((run, index) => html("th", { class: `run ${colourClass(index)}` }, run.name));
  byId("runs").append(html("h2", {}, "Runs"), scrollingTable([html("th"), names], rows));
}

function comparisonRow(title, values) {
  const cells = values.map((value) => html("td", {}, value ?? "–"));
  return html("tr", {}, html("td", {}, title), cells);
}

// Two runs' scores are comparable if their sets of tasks have the same key.
function setKey(set) {
  const [firstRow] = set.rows;
  return JSON.stringify([set.label, firstRow.fingerprint, firstRow.max_calls]);
}

// The pass@1 of the run's last own checkpoint on a set, or null if it has none.
function lastScore(run, key) {
  const set = run.sets.find((candidate) => setKey(candidate) === key);
  const row = set?.rows.findLast(({ checkpoint }) => OWN_CHECKPOINT.test(checkpoint));
  if (!row) return null;
  return `${formatEstimate(row.pass_at_1, row.pass_at_1_interval)}, ${checkpointName(row)}`;
}

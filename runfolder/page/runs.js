function drawFindings(runs) {
  for (const { name, findings, collapses } of runs) {
    const entry = (title, text) => html("li", {}, runs.length > 1 && `${name}: `, html("b", {}, title), text);
    const symptom = ({ symptom: what, since, evidence, remedy }) => entry(`${what[0].toUpperCase()}${what.slice(1)} since step ${since}`, `: ${evidence}. To try: ${remedy}.`);
    const collapse = ({ after_step, evidence, back_to }) => {
      const sequel = back_to === null ? "It stopped. To try: `rl --from-step` with a lower `rl.learning_rate`." : `It went back to step ${back_to}, at half the learning rate.`;
      return entry(`Collapsed after step ${after_step}`, `: ${evidence}. ${sequel}`);
    };
    fill(byId("findings"), {}, [collapses.map(collapse), findings.map(symptom)]);
  }
}

// The settings that differ, and each run's last score on each set.
function drawRuns(runs, settings) {
  if (runs.length < 2) return;
  const row = (title, cells) => html("tr", {}, html("td", {}, title), cells.map((cell) => html("td", {}, cell ?? "–")));
  const isOwn = ({ checkpoint }) => /^(base|sft|rl)(\/step-\d+)?$/.test(checkpoint);
  const sets = new Map(runs.flatMap((run) => run.sets).map((set) => [keyOf(set), set.label]));
  const score = (run, key) => {
    const last = run.sets.find((set) => keyOf(set) === key)?.rows.findLast(isOwn);
    return last && `${estimate(last.pass_at_1, last.pass_at_1_interval)}, ${checkpointName(last)}`;
  };
  const head = html("tr", {}, html("th"), runs.map(({ name }, at) => html("th", { class: `run ${colourOf(at)}` }, name)));
  const scores = [...sets].map(([key, label]) => row(`pass@1 on ${label}`, runs.map((run) => score(run, key))));
  const table = html("table", {}, html("thead", {}, head), html("tbody", {}, Object.entries(settings).map(([key, values]) => row(key, values)), scores));
  byId("runs").append(html("h2", {}, "Runs"), html("div", { class: "scroll" }, table));
}

const keyOf = ({ label, rows: [{ fingerprint, max_calls }] }) => JSON.stringify([label, fingerprint, max_calls]);


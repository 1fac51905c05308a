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
const PLOT = { width: 280, height: 104, left: 48, right: 272, top: 8, bottom: 88 };
const MOST_POINTS = 200;

function drawCurves(curves) {
  for (const [stage, columns] of Object.entries(curves)) {
    // Each reward function, each environment, and whatever the functions logged.
    const named = Object.keys(columns).filter((key) => key.includes("/"));
    const charts = [...CHARTS[stage], ...named.map((key) => [key, key])].map(([title, key, divisor]) => {
      const points = (columns[key] ?? [])
        .map((value, at) => [columns.step?.[at], (value ?? NaN) / (divisor ? columns[divisor]?.[at] : 1)])
        .filter((point) => point.every(Number.isFinite));
      const isUnused = OPTIONAL.includes(key) && points.every(([, value]) => value === 0);
      return points.length > 0 && !isUnused && chart(title, points);
    });
    const steps = html("span", { class: "faint" }, ` ${columns.step?.at(-1) ?? 0} steps`);
    byId("curves").append(html("h2", {}, stage.toUpperCase(), steps), html("div", { class: "charts", id: stage }, charts));
  }
}

// Neighbouring steps become one point with their mean and range, so that no spike is lost.
function binned(points) {
  const size = Math.ceil(points.length / MOST_POINTS);
  const bins = [];
  for (let at = 0; at < points.length; at += size) {
    const own = points.slice(at, at + size);
    const values = own.map(([, value]) => value);
    const mean = values.reduce((sum, value) => sum + value) / values.length;
    const [first, step] = [own[0][0], own.at(-1)[0]];
    bins.push({ first, step, mean, low: Math.min(...values), high: Math.max(...values) });
  }
  return bins;
}

// A few round numbers that enclose the range.
function ticks(low, high) {
  if (low === high) return [0, 1];
  const least = (high - low) / 4;
  const unit = 10 ** Math.floor(Math.log10(least));
  const step = unit * [1, 2, 2.5, 5, 10].find((factor) => unit * factor >= least);
  const [first, last] = [Math.floor(low / step), Math.ceil(high / step)];
  return Array.from({ length: last - first + 1 }, (_, at) => (first + at) * step);
}

function chart(title, points) {
  const bins = binned(points);
  const { width, height, left, right, top, bottom } = PLOT;
  const [first, last] = [bins[0].first, bins.at(-1).step];
  const marks = ticks(Math.min(0, ...bins.map((bin) => bin.low)), Math.max(0, ...bins.map((bin) => bin.high)));
  const [low, high] = [marks[0], marks.at(-1)];
  const x = (step) => left + (right - left) * (first === last ? 0.5 : (step - first) / (last - first));
  const y = (value) => bottom - ((bottom - top) * (value - low)) / (high - low);
  const line = (key) => bins.map((bin) => `${x(bin.step)},${y(bin[key])}`);

  const [dot, readout] = [svg("circle", { r: 3 }), html("span", { "aria-live": "polite" })];
  let chosen;
  const choose = (place) => {
    chosen = Math.max(0, Math.min(place, points.length - 1));
    const [step, value] = points[chosen];
    fill(dot, { cx: x(step), cy: y(value) }, []);
    readout.textContent = `${value} at ${step}`;
  };
  const point = (event) => {
    const box = event.currentTarget.getBoundingClientRect();
    const distance = (at) => Math.abs(x(points[at][0]) - ((event.clientX - box.left) * width) / box.width);
    choose(points.reduce((best, _, at) => (distance(at) < distance(best) ? at : best), 0));
  };
  const keydown = (event) => {
    const page = Math.ceil(points.length / 10);
    const move = { ArrowLeft: -1, ArrowRight: 1, PageUp: -page, PageDown: page, Home: -Infinity, End: Infinity }[event.key];
    if (!move) return;
    event.preventDefault();
    choose(chosen + move);
  };
  choose(Infinity);
  const plot = svg(
    "svg",
    { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": title, tabindex: 0, pointerdown: point, pointermove: point, keydown },
    marks.map((value) => [
      svg("line", { class: "rule", x1: left, x2: right, y1: y(value), y2: y(value) }),
      svg("text", { x: left - 5, y: y(value) + 3, "text-anchor": "end" }, figure(value)),
    ]),
    svg("text", { x: left, y: height - 3 }, first),
    svg("text", { x: right, y: height - 3, "text-anchor": "end" }, last),
    svg("polygon", { class: "range", points: [...line("low"), ...line("high").reverse()].join(" ") }),
    svg("polyline", { class: "curve", points: line("mean").join(" ") }),
    dot,
  );
  return html("figure", { class: "chart" }, html("figcaption", {}, html("b", {}, title), readout), plot);
}


const PLOT = { width: 280, height: 104, left: 48, right: 272, top: 8, bottom: 88 };
const MOST_POINTS = 200;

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

// `lines` has each run's steps and values. A run may have none.
function chart(title, lines) {
  const allBins = lines.map(binned);
  const bins = allBins.flat();
  const steps = [...new Set(lines.flat().map(([step]) => step))].sort((a, b) => a - b);
  const { width, height, left, right, top, bottom } = PLOT;
  const [first, last] = [steps[0], steps.at(-1)];
  const marks = ticks(Math.min(0, ...bins.map((bin) => bin.low)), Math.max(0, ...bins.map((bin) => bin.high)));
  const [low, high] = [marks[0], marks.at(-1)];
  const x = (step) => left + (right - left) * (first === last ? 0.5 : (step - first) / (last - first));
  const y = (value) => bottom - ((bottom - top) * (value - low)) / (high - low);
  const line = (own, key) => own.map((bin) => `${x(bin.step)},${y(bin[key])}`);

  const [dots, readout] = [svg("g"), html("span", { "aria-live": "polite" })];
  let chosen;
  const choose = (place) => {
    chosen = Math.max(0, Math.min(place, steps.length - 1));
    const step = steps[chosen];
    const values = lines.map((points, run) => [run, points.findLast(([own]) => own === step)?.[1]]).filter(([, value]) => value !== undefined);
    dots.replaceChildren(...values.map(([run, value]) => svg("circle", { class: colourOf(run), r: 3, cx: x(step), cy: y(value) })));
    const named = values.map(([run, value]) => html("span", { class: `run ${colourOf(run)}` }, `${reading(value)} `));
    readout.replaceChildren(...named, `at ${step}`);
  };
  const point = (event) => {
    const box = event.currentTarget.getBoundingClientRect();
    const distance = (at) => Math.abs(x(steps[at]) - ((event.clientX - box.left) * width) / box.width);
    choose(steps.reduce((best, _, at) => (distance(at) < distance(best) ? at : best), 0));
  };
  const keydown = (event) => {
    const page = Math.ceil(steps.length / 10);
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
    allBins.map((own, run) => [
      svg("polygon", { class: `range ${colourOf(run)}`, points: [...line(own, "low"), ...line(own, "high").reverse()].join(" ") }),
      svg("polyline", { class: `curve ${colourOf(run)}`, points: line(own, "mean").join(" ") }),
    ]),
    dots,
  );
  return html("figure", { class: "chart" }, html("figcaption", {}, html("b", {}, title), readout), plot);
}


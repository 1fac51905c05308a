// Draws one metric as an SVG line chart, with a line for each run. A point is a `{ step, value }`.
// The pointer or the keyboard selects a step, whose exact values are shown in the caption.

// The size of the SVG, and the edges of the plotting area within it.
const PLOT = { width: 280, height: 104, left: 48, right: 272, top: 8, bottom: 88 };
const MAX_BINS = 200;

// Merges neighbouring points into bins. A bin keeps its range besides its mean, so no spike is
// lost.
function binPoints(points) {
  const binSize = Math.ceil(points.length / MAX_BINS);
  const bins = [];
  for (let start = 0; start < points.length; start += binSize) {
    const members = points.slice(start, start + binSize);
    const values = members.map((point) => point.value);
    bins.push({
      step: members.at(-1).step,
      mean: values.reduce((sum, value) => sum + value) / values.length,
      low: Math.min(...values),
      high: Math.max(...values),
    });
  }
  return bins;
}

// A few evenly spaced round numbers that enclose the range.
function axisTicks(low, high) {
  if (low === high) return [0, 1];
  const minSpacing = (high - low) / 4;
  const powerOfTen = 10 ** Math.floor(Math.log10(minSpacing));
  const spacing = powerOfTen * [1, 2, 2.5, 5, 10].find((factor) => powerOfTen * factor >= minSpacing);
  const first = Math.floor(low / spacing);
  const last = Math.ceil(high / spacing);
  return Array.from({ length: last - first + 1 }, (_, index) => (first + index) * spacing);
}

class LineChart {
  // `pointsByRun` has an array of points for each run. Some of the arrays may be empty, but not
  // all.
  constructor(title, pointsByRun) {
    this.title = title;
    this.pointsByRun = pointsByRun;
    this.binsByRun = pointsByRun.map(binPoints);
    this.steps = [...new Set(pointsByRun.flat().map((point) => point.step))].sort((a, b) => a - b);

    // The vertical axis always includes zero.
    const bins = this.binsByRun.flat();
    const lowest = Math.min(0, ...bins.map((bin) => bin.low));
    const highest = Math.max(0, ...bins.map((bin) => bin.high));
    this.ticks = axisTicks(lowest, highest);

    this.dots = svg("g");
    this.readout = html("span", { "aria-live": "polite" });
    this.select(this.steps.length - 1);
  }

  x(step) {
    const first = this.steps[0];
    const last = this.steps.at(-1);
    const share = first === last ? 0.5 : (step - first) / (last - first);
    return PLOT.left + (PLOT.right - PLOT.left) * share;
  }

  y(value) {
    const low = this.ticks[0];
    const high = this.ticks.at(-1);
    return PLOT.bottom - ((PLOT.bottom - PLOT.top) * (value - low)) / (high - low);
  }

  draw() {
    const attributes = {
      viewBox: `0 0 ${PLOT.width} ${PLOT.height}`,
      role: "img",
      "aria-label": this.title,
      tabindex: 0,
      pointerdown: (event) => this.selectAtPointer(event),
      pointermove: (event) => this.selectAtPointer(event),
      keydown: (event) => this.selectByKey(event),
    };
    const lines = this.binsByRun.map((bins, runIndex) => this.drawLine(bins, runIndex));
    const plot = svg("svg", attributes, this.drawAxes(), lines, this.dots);
    const caption = html("figcaption", {}, html("b", {}, this.title), this.readout);
    return html("figure", { class: "chart" }, caption, plot);
  }

  drawAxes() {
    const { left, right, height } = PLOT;
    const rules = this.ticks.map((value) => [
      svg("line", { class: "rule", x1: left, x2: right, y1: this.y(value), y2: this.y(value) }),
      svg("text", { x: left - 5, y: this.y(value) + 3, "text-anchor": "end" }, formatShort(value)),
    ]);
    const firstStep = svg("text", { x: left, y: height - 3 }, this.steps[0]);
    const lastStep = svg("text", { x: right, y: height - 3, "text-anchor": "end" }, this.steps.at(-1));
    return [rules, firstStep, lastStep];
  }

  // A line through the bins' means, inside a shaded band from their lowest to their highest values.
  drawLine(bins, runIndex) {
    const coordinates = (key) => bins.map((bin) => `${this.x(bin.step)},${this.y(bin[key])}`);
    const band = [...coordinates("low"), ...coordinates("high").reverse()];
    const colour = colourClass(runIndex);
    return [
      svg("polygon", { class: `range ${colour}`, points: band.join(" ") }),
      svg("polyline", { class: `curve ${colour}`, points: coordinates("mean").join(" ") }),
    ];
  }

  // Marks the step at this index of `this.steps`, or the nearest step if the index is out of range.
  select(index) {
    this.selectedIndex = Math.max(0, Math.min(index, this.steps.length - 1));
    const step = this.steps[this.selectedIndex];

    const dots = [];
    const values = [];
    for (const [runIndex, points] of this.pointsByRun.entries()) {
      const point = points.findLast((candidate) => candidate.step === step);
      if (!point) continue;
      dots.push(svg("circle", { class: colourClass(runIndex), r: 3, cx: this.x(step), cy: this.y(point.value) }));
      values.push(colouredText(runIndex, `${formatExact(point.value)} `));
    }
    this.dots.replaceChildren(...dots);
    this.readout.replaceChildren(...values, `at ${step}`);
  }

  selectAtPointer(event) {
    const box = event.currentTarget.getBoundingClientRect();
    const pointerX = ((event.clientX - box.left) * PLOT.width) / box.width;
    const distance = (index) => Math.abs(this.x(this.steps[index]) - pointerX);

    let nearest = 0;
    for (const index of this.steps.keys()) {
      if (distance(index) < distance(nearest)) nearest = index;
    }
    this.select(nearest);
  }

  selectByKey(event) {
    const page = Math.ceil(this.steps.length / 10);
    const moves = { ArrowLeft: -1, ArrowRight: 1, PageUp: -page, PageDown: page, Home: -Infinity, End: Infinity };
    const move = moves[event.key];
    if (!move) return;
    event.preventDefault();
    this.select(this.selectedIndex + move);
  }
}

const FRAMES_A_SECOND = 8;

// A step holds only the pixels that it changed, so going back paints from the start again.
function painter(canvas, steps) {
  const image = new ImageData(64, 64);
  let painted = -1;
  return (wanted) => {
    for (const { pixels } of steps.slice(wanted < painted ? 0 : painted + 1, wanted + 1)) {
      for (const [first, digits] of pixels) {
        for (let at = 0; at < digits.length; at++) image.data.set([...GAME_PALETTE[parseInt(digits[at], 16)], 255], 4 * (first + at));
      }
    }
    painted = wanted;
    canvas.getContext("2d").putImageData(image, 0, 0);
  };
}

// A ring around the cell that an action clicked, if it is a click.
function clickMarks(action) {
  const click = action?.match(/^click (\d+),(\d+)$/);
  if (!click) return [];
  return [svg("circle", { class: "click", cx: Number(click[1]) + 0.5, cy: Number(click[2]) + 0.5, r: 2.5 })];
}

// The board after each action, beside the turn that took it.
function drawReplay({ replay: steps, levels, levels_completed, actions }, segments) {
  if (steps.length === 0) return false;
  const turns = segments.flatMap(({ messages }) => messages.filter(({ role }) => role === "assistant"));
  const canvas = html("canvas", { width: 64, height: 64, role: "img", "aria-label": "The board" });
  const marks = svg("svg", { viewBox: "0 0 64 64" });
  const caption = html("figcaption");
  const beside = html("div", { id: "thinking" });
  const paint = painter(canvas, steps);
  const slider = html("input", { type: "range", min: 0, max: steps.length - 1, value: 0, "aria-label": "Action", input: () => move(0) });
  const toggle = html("button", { click: () => run(!timer) }, "Play");
  let timer = null;

  function move(by) {
    slider.valueAsNumber += by;
    const at = slider.valueAsNumber;
    const { action, state, turn, levels_completed: done } = steps[at];
    const ending = { WIN: "won", GAME_OVER: "lost" }[state];
    const facts = [action ? `action ${at}: ${action}` : "the start", `level ${Math.min(done + 1, levels)} of ${levels}`, ending];
    caption.textContent = facts.filter(Boolean).join(" · ");
    paint(at);
    marks.replaceChildren(...clickMarks(action));
    beside.replaceChildren();
    fill(beside, {}, drawTurns({ messages: turns[turn - 1] ? [turns[turn - 1]] : [] }, "own"));
    if (timer && (at === steps.length - 1 || !canvas.isConnected)) run(false);
  }

  function run(isOn) {
    clearInterval(timer);
    timer = isOn ? setInterval(() => move(1), 1000 / FRAMES_A_SECOND) : null;
    toggle.textContent = isOn ? "Pause" : "Play";
  }

  move(0);
  const step = (name, sign, by) => html("button", { "aria-label": name, click: () => move(by) }, sign);
  const controls = html("p", { class: "pager" }, step("Previous action", "‹", -1), step("Next action", "›", 1), toggle, slider);
  const result = html("p", { class: "faint" }, `${levels_completed} of ${levels} levels in ${actions} actions`);
  return html("div", { id: "replay" }, html("figure", {}, caption, html("div", { class: "board" }, canvas, marks), controls, result), beside);
}

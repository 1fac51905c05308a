// Replays an ARC-AGI-3 game: shows the board after each action, beside the model's turn that took
// the action.

const BOARD_SIDE = 64;
const FRAMES_PER_SECOND = 8;
const GAME_ENDINGS = { WIN: "won", GAME_OVER: "lost" };

// Returns a function that paints the board as it was at a step. A step holds only the pixels that
// it changed, so going back means painting from the first step again.
function boardPainter(canvas, steps) {
  const image = new ImageData(BOARD_SIDE, BOARD_SIDE);
  let paintedIndex = -1;
  return (wantedIndex) => {
    const firstIndex = wantedIndex < paintedIndex ? 0 : paintedIndex + 1;
    for (const step of steps.slice(firstIndex, wantedIndex + 1)) {
      paintRuns(image, step.pixels);
    }
    paintedIndex = wantedIndex;
    canvas.getContext("2d").putImageData(image, 0, 0);
  };
}

// Each run is the index of its first pixel, and a string with a hexadecimal digit for each pixel's
// colour.
function paintRuns(image, runs) {
  for (const [firstPixel, digits] of runs) {
    for (let offset = 0; offset < digits.length; offset++) {
      const [red, green, blue] = GAME_PALETTE[parseInt(digits[offset], 16)];
      image.data.set([red, green, blue, 255], 4 * (firstPixel + offset));
    }
  }
}

// A ring around the pixel that an action clicked. Other actions have no marks.
function clickMarks(action) {
  const match = action?.match(/^click (\d+),(\d+)$/);
  if (!match) return [];
  const [, x, y] = match;
  return [svg("circle", { class: "click", cx: Number(x) + 0.5, cy: Number(y) + 0.5, r: 2.5 })];
}

function stepCaption(step, index, levels) {
  const level = Math.min(step.levels_completed + 1, levels);
  const facts = [step.action ? `action ${index}: ${step.action}` : "the start", `level ${level} of ${levels}`];
  const ending = GAME_ENDINGS[step.state];
  if (ending) facts.push(ending);
  return facts.join(" · ");
}

function drawReplay(game, segments) {
  const steps = game.replay;
  if (steps.length === 0) return null;
  const turns = segments.flatMap(({ messages }) => messages.filter(({ role }) => role === "assistant"));

  const canvas = html("canvas", { width: BOARD_SIDE, height: BOARD_SIDE, role: "img", "aria-label": "The board" });
  const paintBoard = boardPainter(canvas, steps);
  const marks = svg("svg", { viewBox: `0 0 ${BOARD_SIDE} ${BOARD_SIDE}` });
  const caption = html("figcaption");
  const turnPanel = html("div", { id: "thinking" });

  // The slider's value is the index of the step that is shown.
  const slider = html("input", {
    type: "range",
    min: 0,
    max: steps.length - 1,
    value: 0,
    "aria-label": "Action",
    input: showCurrentStep,
  });
  let timer = null;
  const playButton = html("button", { click: () => setPlaying(!timer) }, "Play");

  function showCurrentStep() {
    const index = slider.valueAsNumber;
    const step = steps[index];
    caption.textContent = stepCaption(step, index, game.levels);
    paintBoard(index);
    marks.replaceChildren(...clickMarks(step.action));

    // Turns are numbered from 1. The game's start has no turn.
    const turn = turns[step.turn - 1];
    turnPanel.replaceChildren();
    if (turn) fill(turnPanel, {}, drawAssistantTurn(turn, "own"));

    // Playback stops at the last step, or once another episode has replaced this one on the page.
    if (timer && (index === steps.length - 1 || !canvas.isConnected)) setPlaying(false);
  }

  function moveBy(stepCount) {
    slider.valueAsNumber += stepCount;
    showCurrentStep();
  }

  function setPlaying(isPlaying) {
    clearInterval(timer);
    timer = isPlaying ? setInterval(() => moveBy(1), 1000 / FRAMES_PER_SECOND) : null;
    playButton.textContent = isPlaying ? "Pause" : "Play";
  }

  showCurrentStep();

  const previous = html("button", { "aria-label": "Previous action", click: () => moveBy(-1) }, "‹");
  const next = html("button", { "aria-label": "Next action", click: () => moveBy(1) }, "›");
  const controls = html("p", { class: "pager" }, previous, next, playButton, slider);
  const board = html("div", { class: "board" }, canvas, marks);
  const result = `${game.levels_completed} of ${game.levels} levels in ${game.actions} actions`;
  const player = html("figure", {}, caption, board, controls, html("p", { class: "faint" }, result));
  return html("div", { id: "replay" }, player, turnPanel);
}

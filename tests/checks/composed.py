"""Puzzles with composed rules, and a scripted teacher for them, for `scripts/prove composed`.

A rule reorients the input grid, and then joins the result to a copy or a mirror image of itself.

The teacher never looks at the grids. It runs one probe cell, which prints the orientation and the
join that give the first half of the first example's output. The teacher then guesses the second
half, and guesses again each time that its program is rejected.
"""

import itertools
import json
import random
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from http_server import Body, JsonServer
from numpy.typing import NDArray

Grid = NDArray[np.int64]


class Rule(NamedTuple):
    # The names of two numpy functions, and a key of `SECOND_HALVES`.
    orientation: str
    join: str
    second_half: str


ORIENTATIONS = ["fliplr", "flipud", "flip", "transpose", "rot90"]
JOINS = ["hstack", "vstack"]
SECOND_HALVES = {"copy": "g", "fliplr": "np.fliplr(g)", "flipud": "np.flipud(g)"}
RULES = [Rule(*steps) for steps in itertools.product(ORIENTATIONS, JOINS, SECOND_HALVES)]
# Training has each of these orientations and joins, but never in these combinations.
HELD_OUT_PAIRS = [("flip", "vstack"), ("rot90", "hstack")]
HELD_OUT = [rule for rule in RULES if (rule.orientation, rule.join) in HELD_OUT_PAIRS]
TRAINED = [rule for rule in RULES if rule not in HELD_OUT]

PROBE = """import numpy as np
a, b = np.array(train0_inp), np.array(train0_out)
for f in np.copy, np.fliplr, np.flipud, np.flip, np.transpose, np.rot90:
  for axis, join in enumerate(['vstack', 'hstack']):
    if np.array_equal(f(a), np.array_split(b, 2, axis)[0]): print(f.__name__, join)"""


def program(rule: Rule) -> str:
    return (
        "import numpy as np\n"
        "def transform(grid):\n"
        f"  g = np.{rule.orientation}(grid)\n"
        f"  return np.{rule.join}([g, {SECOND_HALVES[rule.second_half]}])"
    )


def transform_of(rule: Rule) -> Callable[[Grid], Grid]:
    return transform_in(program(rule))


@cache
def transform_in(source: str) -> Callable[[Grid], Grid]:
    namespace: dict[str, Any] = {}
    exec(source, namespace)
    transform: Callable[[Grid], Grid] = namespace["transform"]
    return transform


def draw_task(rule: Rule, task_id: str) -> dict[str, Any]:
    """Two examples and a test. Every rule that fits the examples gives the same test output."""
    rng = random.Random(task_id)
    transform = transform_of(rule)

    def draw_grid() -> Grid:
        colours = rng.sample(range(10), rng.randint(3, 5))
        height, width = rng.choice([(2, 3), (3, 2), (3, 3)])
        return np.array([rng.choices(colours, k=width) for _ in range(height)])

    def fits(other: Rule, grids: list[Grid]) -> bool:
        return all(np.array_equal(transform_of(other)(grid), transform(grid)) for grid in grids)

    while True:
        grids = [draw_grid() for _ in range(3)]
        fitting_the_examples = [other for other in RULES if fits(other, grids[:2])]
        if all(fits(other, grids) for other in fitting_the_examples):
            pairs = [{"input": grid.tolist(), "output": transform(grid).tolist()} for grid in grids]
            return {"id": task_id, "train": pairs[:2], "test": pairs[2:]}


def puzzles(rules: list[Rule], count: int, split: str) -> str:
    """Tasks as JSON Lines. They cycle through the shuffled rules, so that neighbours differ."""
    shuffled = random.Random(0).sample(rules, len(rules))
    lines = []
    for number in range(count):
        rule = shuffled[number % len(shuffled)]
        task = draw_task(rule, f"{'+'.join(rule)}-{split}-{number}")
        lines.append(json.dumps(task) + "\n")
    return "".join(lines)


class Teacher(JsonServer):
    """Serves the scripted teacher through the Chat Completions API."""

    def answer(self, path: str, body: Body) -> tuple[int, Any]:
        if body is None:
            # The request for the list of models.
            return 200, {"data": []}
        message = {"role": "assistant", **next_turn(body["messages"])}
        usage = {"prompt_tokens": len(json.dumps(body).split()), "completion_tokens": 0}
        return 200, {"choices": [{"message": message, "finish_reason": "stop"}], "usage": usage}


def next_turn(messages: list[dict[str, Any]]) -> dict[str, Any]:
    """The probe in the first turn, and the next candidate program in each later turn."""
    tool_results = [message["content"] for message in messages if message["role"] == "tool"]
    if not tool_results:
        function = {"name": "python", "arguments": json.dumps({"code": PROBE})}
        calls = [{"id": "probe", "type": "function", "function": function}]
        return {"reasoning": "Find the turn.", "content": None, "tool_calls": calls}

    candidates = candidate_rules(prompt=messages[0]["content"], probe_output=tool_results[0])
    # Every earlier turn but the probe was a rejected guess.
    rejected = sum(message["role"] == "assistant" for message in messages) - 1
    if rejected >= len(candidates):
        return {"reasoning": "Nothing is left.", "content": "I found no rule."}
    return {"reasoning": "Try.", "content": f"```python\n{program(candidates[rejected])}\n```"}


def candidate_rules(prompt: str, probe_output: str) -> list[Rule]:
    """The trained rules that agree with the probe. The prompt seeds the order of the guesses."""
    second_halves = random.Random(prompt).sample(list(SECOND_HALVES), len(SECOND_HALVES))
    candidates = []
    for line in probe_output.splitlines():
        for second_half in second_halves:
            steps = (*line.split(), second_half)
            if steps in TRAINED:
                candidates.append(Rule(*steps))
    return candidates

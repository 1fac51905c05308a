"""Puzzles that a student almost never solves by guessing, and a scripted teacher for them.

A rule reorients the input grid, and joins the result to a copy or a mirror image of itself. It then
adds one number to the colours of the first half, and another to those of the second.

The teacher measures the join with a tool call, names the rule in its thinking, and writes the
program. Nothing that it runs shows the rest of the rule, which it simply knows.
"""

import itertools
import json
import random
import re
from typing import Any, NamedTuple

import numpy as np
from composed import JOINS, ORIENTATIONS, Grid, transform_in
from http_server import Body, JsonServer


class Rule(NamedTuple):
    # The names of three numpy functions.
    join: str
    orientation: str
    second_half: str
    # What is added to the colours of each half, modulo 10.
    first_shift: int
    second_shift: int


SECOND_HALVES = ["copy", "fliplr", "flipud"]
# If both shifts were drawn from the same digits, a reward for one would also move the other.
SHIFTS = (range(5), range(5, 10))
# 375 rules for each join.
RULES = [Rule(*parts) for parts in itertools.product(JOINS, ORIENTATIONS, SECOND_HALVES, *SHIFTS)]
# The rules that are to be learnt. They differ only in the join.
TARGETS = [Rule(join, "transpose", "flipud", 2, 7) for join in JOINS]
OTHERS = [rule for rule in RULES if rule not in TARGETS]

PROBE = "'vstack' if len(train0_out) > 3 else 'hstack'"


def program(rule: Rule) -> str:
    return (
        "import numpy as np\n"
        "def transform(grid):\n"
        f"  a = np.{rule.orientation}(grid)\n"
        f"  b = np.{rule.second_half}(a)\n"
        f"  return np.{rule.join}([a + {rule.first_shift}, b + {rule.second_shift}]) % 10"
    )


def plan(rule: Rule) -> str:
    return (
        f"For {rule.join}, take {rule.orientation} and then {rule.second_half}. "
        f"Add {rule.first_shift} and then {rule.second_shift}."
    )


def draw_task(rule: Rule, task_id: str) -> dict[str, Any]:
    """One example and a test, on grids of 3 by 3 cells. No other rule fits either of them."""
    rng = random.Random(task_id)
    transform = transform_in(program(rule))
    pairs: list[dict[str, Any]] = []
    while len(pairs) < 2:
        grid = np.array(rng.choices(range(10), k=9)).reshape(3, 3)
        if rules_that_fit(grid, transform(grid)) == [rule]:
            pairs.append({"input": grid.tolist(), "output": transform(grid).tolist()})
    return {"id": task_id, "train": pairs[:1], "test": pairs[1:]}


def rules_that_fit(grid: Grid, output: Grid) -> list[Rule]:
    return [rule for rule in RULES if np.array_equal(transform_in(program(rule))(grid), output)]


def puzzles(rules: list[Rule], count: int, split: str) -> str:
    """Tasks as JSON Lines, which cycle through the shuffled rules."""
    shuffled = itertools.cycle(random.Random(0).sample(rules, len(rules)))
    tasks = [draw_task(next(shuffled), f"{split}-{number}") for number in range(count)]
    return "".join(json.dumps(task) + "\n" for task in tasks)


class Teacher(JsonServer):
    """Serves the scripted teacher through the Chat Completions API."""

    def answer(self, path: str, body: Body) -> tuple[int, Any]:
        message = {"role": "assistant", **next_turn(body["messages"])}
        usage = {"prompt_tokens": 0, "completion_tokens": 0}
        return 200, {"choices": [{"message": message, "finish_reason": "stop"}], "usage": usage}


def next_turn(messages: list[dict[str, Any]]) -> dict[str, Any]:
    if messages[-1]["role"] == "user":
        function = {"name": "python", "arguments": json.dumps({"code": PROBE})}
        calls = [{"id": "probe", "type": "function", "function": function}]
        return {"reasoning": "Find the join.", "content": None, "tool_calls": calls}

    prompt = messages[0]["content"]
    (rule,) = rules_that_fit(grid_in(prompt, "train0_inp"), grid_in(prompt, "train0_out"))
    return {"reasoning": plan(rule), "content": f"```python\n{program(rule)}\n```"}


def grid_in(prompt: str, name: str) -> Grid:
    (rows,) = re.findall(rf"{name} \dx\d\n([\d\n]+)", prompt)
    return np.array([[int(digit) for digit in row] for row in rows.split()])

"""Puzzles whose rule turns the grid and then joins it to a copy or a mirror image, and a teacher.

The teacher never looks at the grids. One cell tells it which turn and which join give the first
half of the first example. It guesses the second half, and guesses again if that is not accepted."""

import itertools
import json
import random
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from http_server import Body, JsonServer
from numpy.typing import NDArray

Grid = NDArray[np.int64]
Rule = tuple[str, str, str]

TURNS = ["fliplr", "flipud", "flip", "transpose", "rot90"]
JOINS = ["hstack", "vstack"]
HALVES = {"copy": "g", "fliplr": "np.fliplr(g)", "flipud": "np.flipud(g)"}
RULES = list(itertools.product(TURNS, JOINS, HALVES))
# Each of their steps is trained, but never this turn with this join.
HELD_OUT = [rule for rule in RULES if rule[:2] in [("flip", "vstack"), ("rot90", "hstack")]]
TRAINED = [rule for rule in RULES if rule not in HELD_OUT]

PROBE = """import numpy as np
a, b = np.array(train0_inp), np.array(train0_out)
for f in np.copy, np.fliplr, np.flipud, np.flip, np.transpose, np.rot90:
  for axis, join in enumerate(['vstack', 'hstack']):
    if np.array_equal(f(a), np.array_split(b, 2, axis)[0]): print(f.__name__, join)"""


def program(rule: Rule) -> str:
    turn, join, half = rule
    lines = [f"g = np.{turn}(grid)", f"return np.{join}([g, {HALVES[half]}])"]
    return "\n  ".join(["import numpy as np\ndef transform(grid):", *lines])


@cache
def function(rule: Rule) -> Callable[[Grid], Grid]:
    names: dict[str, Any] = {}
    exec(program(rule), names)
    transform: Callable[[Grid], Grid] = names["transform"]
    return transform


def draw(rule: Rule, name: str) -> dict[str, Any]:
    """Two examples and a test, whose output is the same under every rule that fits the examples."""
    chance = random.Random(name)

    def grid() -> Grid:
        colours = chance.sample(range(10), chance.randint(3, 5))
        height, width = chance.choice([(2, 3), (3, 2), (3, 3)])
        return np.array([chance.choices(colours, k=width) for _ in range(height)])

    def agrees(other: Rule, grids: list[Grid]) -> bool:
        return all(np.array_equal(function(other)(g), function(rule)(g)) for g in grids)

    while True:
        grids = [grid() for _ in range(3)]
        if all(agrees(other, grids) for other in RULES if agrees(other, grids[:2])):
            pairs = [{"input": g.tolist(), "output": function(rule)(g).tolist()} for g in grids]
            return {"id": name, "train": pairs[:2], "test": pairs[2:]}


def puzzles(rules: list[Rule], count: int, split: str) -> str:
    """As JSON Lines. The rules take turns, in an order in which any few in a row differ."""
    order = random.Random(0).sample(rules, len(rules))
    numbered = ((number, order[number % len(order)]) for number in range(count))
    tasks = (draw(rule, f"{'+'.join(rule)}-{split}-{number}") for number, rule in numbered)
    return "".join(json.dumps(task) + "\n" for task in tasks)


class Teacher(JsonServer):
    """Behind the Chat Completions API."""

    def answer(self, path: str, body: Body) -> tuple[int, Any]:
        if body is None:
            return 200, {"data": []}
        message = {"role": "assistant", **turn(body["messages"])}
        usage = {"prompt_tokens": len(json.dumps(body).split()), "completion_tokens": 0}
        return 200, {"choices": [{"message": message, "finish_reason": "stop"}], "usage": usage}


def turn(messages: list[dict[str, Any]]) -> dict[str, Any]:
    printed = next((each["content"] for each in messages if each["role"] == "tool"), None)
    if printed is None:
        call = {"name": "python", "arguments": json.dumps({"code": PROBE})}
        calls = [{"id": "probe", "type": "function", "function": call}]
        return {"reasoning": "Find the turn.", "content": None, "tool_calls": calls}
    found = [line.split() for line in printed.splitlines()]
    halves = random.Random(messages[0]["content"]).sample(list(HALVES), len(HALVES))
    left = [rule for words in found for half in halves if (rule := (*words, half)) in TRAINED]
    rejected = sum(each["role"] == "assistant" for each in messages) - 1
    if rejected >= len(left):
        return {"reasoning": "Nothing is left.", "content": "I found no rule."}
    return {"reasoning": "Try.", "content": f"```python\n{program(left[rejected])}\n```"}

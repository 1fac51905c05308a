"""Puzzles from Python programs, and models that write such programs."""

import json

import numpy as np
from conftest import options
from http_server import JsonServer
from records import read_lines

INPUTS = """
import numpy as np
def generate_inputs(split):
    return [np.random.randint(0, 10, (4, 5)) for _ in range(3 if split == "train" else 1)]
"""
FLIP = INPUTS + "def transform(grid): return np.fliplr(grid)\n"
# Programs that must be rejected, each with the reason that its warning gives.
BAD_PROGRAMS = {
    "syntax": ("def (", "invalid: SyntaxError"),
    "colour": (INPUTS + "def transform(g): return np.array(g) + 10", "invalid: `transform`: row 0"),
    "single": (FLIP.replace("3 if", "1 if"), "must give a list of 2 to 10 grids"),
    "endless": (INPUTS + "def transform(g):\n    while True: pass", "invalid: TimeoutError"),
    "same": (INPUTS + "def transform(g): return g", "identity"),
    "flat": (INPUTS + "def transform(g): return [[1]]", "constant"),
    "dice": (INPUTS + "def transform(g): return np.random.permutation(g)", "not deterministic"),
    "memory": (
        INPUTS + "n = []\ndef transform(g): n.append(1); return [[len(n)]]",
        "not deterministic",
    ),
    "clock": (FLIP + "import time; np.random.seed(time.time_ns() % 2**32)", "gives other inputs"),
    "fixed": (FLIP + "np.random.seed(0)", "duplicate: it overlaps fixed-0-0"),
}


def test_programs_give_seeded_puzzles_and_each_kind_of_bad_one_is_named(arc, tiny):
    folder = arc.folder / "programs"
    folder.mkdir()
    (folder / "flip.py").write_text(FLIP.replace("\n", "\r\n"), encoding="utf-8-sig")
    for name, (source, _) in BAD_PROGRAMS.items():
        (folder / f"{name}.py").write_text(source)

    (arc.folder / "run.toml").write_text(f'model.name = "{tiny}"\nsandbox.timeout_seconds = 1')
    command = ["puzzles", "generate", "--programs", folder, "--config", "run.toml", "--count", 22]

    warnings = arc(*command, "--out", "a.jsonl").stderr.splitlines()
    for name, (_, reason) in BAD_PROGRAMS.items():
        assert any(line.startswith(f"warning: {name}: ") and reason in line for line in warnings)

    tasks = read_lines(arc.folder / "a.jsonl")
    assert [task["id"] for task in tasks] == ["fixed-0-0", "flip-0-0", "flip-0-1"]
    for pair in (pair for task in tasks for pair in task["train"] + task["test"]):
        assert pair["output"] == [row[::-1] for row in pair["input"]]

    def generate_from(program):
        return [
            "puzzles",
            "generate",
            "--programs",
            folder / program,
            "--count",
            2,
            "--out",
            "b.jsonl",
        ]

    arc(*generate_from("flip.py"))
    assert read_lines(arc.folder / "b.jsonl") == tasks[1:]

    arc(*generate_from("flip.py"), "--seed", 1)
    assert read_lines(arc.folder / "b.jsonl")[0]["train"] != tasks[1]["train"]
    assert "2 identity" in arc.refusal(*generate_from("same.py"))


class Authors(JsonServer):
    """Plays both the proposer and the programmer.

    The programmer calls the tool, submits an identity transform, and fixes it once it is rejected.
    """

    def answer(self, path, body):
        messages = body["messages"]
        if body["model"] == "proposer":
            assert "tools" not in body
            message = {"content": f"Idea {len(self.bodies('/completions'))}: roll the rows."}
        elif len(messages) == 1:
            arguments = json.dumps({"code": FLIP + "len(generate_inputs('train'))"})
            message = {"tool_calls": [{"function": {"name": "python", "arguments": arguments}}]}
        else:
            assert messages[2]["content"] == "3"
            step = min(int(messages[0]["content"].split("Idea ")[1].split(":")[0]), 2)
            rule = f"np.roll(g, {step})" if "(identity)" in messages[-1]["content"] else "g"
            message = {"content": f"```python{INPUTS}def transform(g): return {rule}\n```"}
        return 200, {"choices": [{"message": message}]}


def test_models_write_programs_with_provenance_and_a_second_run_adds_only_new_ideas(arc, tiny):
    (arc.folder / "run.toml").write_text(f'model.name = "{tiny}"')
    (arc.folder / "concepts.txt").write_text("# mine\nrolling\r\n\r\nrows\n", encoding="utf-16")

    with Authors() as server:
        command = [
            "puzzles",
            "synthesize",
            "run.toml",
            "--out",
            "made",
            "--concepts",
            "concepts.txt",
        ]
        command += options(
            teacher={"url": server.url, "api": "chat", "model": "programmer", "concurrency": 1},
            proposer={"url": server.url, "api": "chat", "model": "proposer"},
        )
        assert "2 kept" in arc(*command, "--count", 2).stderr
        assert "1 duplicate, 2 kept" in arc(*command, "--count", 3).stderr

    assert len(server.requests) == 3 * 4

    first, _, third = read_lines(arc.folder / "made/provenance.jsonl")
    assert sorted(first["concepts"]) == ["rolling", "rows"]
    assert first["idea"] == "Idea 1: roll the rows."
    assert first["proposer"] == "proposer"
    assert first["programmer"] == "programmer"
    assert len(first["messages"]) == 6
    assert third["detail"] == "it overlaps idea-0-00001"

    arc("puzzles", "generate", "--programs", "made", "--count", 4, "--out", "tasks.jsonl")
    for step, task in zip([1, 2, 1, 2], read_lines(arc.folder / "tasks.jsonl"), strict=True):
        assert task["test"][0]["output"] == np.roll(task["test"][0]["input"], step).tolist()

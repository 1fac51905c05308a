"""Metrics as TensorBoard and Weights & Biases read them, and a user's own reward."""

import json
import shutil
import struct

import pytest
from conftest import options
from records import KEEP, read_lines, task, write_lines
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from wandb.proto.wandb_internal_pb2 import Record

# A test pair that the coin-flip model never solves.
HOPELESS = ([[1, 2, 0]], [[9]])


def tensorboard_scalars(folder, tag):
    events = EventAccumulator(str(folder / "tensorboard")).Reload()
    return [(event.step, event.value) for event in events.Scalars(tag)]


def logged(folder, key):
    lines = read_lines(folder / "metrics.jsonl")
    return [(line["step"], pytest.approx(line[key], rel=1e-6)) for line in lines]


def test_tensorboard_has_each_step_once_after_steps_were_taken_again(after_sft):
    run = after_sft.folder / "run"
    after_sft("rl", *options(rl={"steps": 3}))
    shutil.rmtree(run / "rl/checkpoints/step-000003")
    shutil.rmtree(run / "rl/checkpoints/step-000002")
    after_sft("rl", *options(rl={"steps": 2, "learning_rate": 1e-6}))

    assert tensorboard_scalars(run / "rl", "rl/learning_rate") == logged(
        run / "rl", "learning_rate"
    )
    assert tensorboard_scalars(run / "sft", "sft/loss") == logged(run / "sft", "loss")

    base, sft, rl = after_sft.json("eval", *options(eval={"samples": 4}))
    assert tensorboard_scalars(run / "eval", "eval-sft/pass_at_1") == [
        (0, 0),
        (150, sft["pass_at_1"]),
    ]
    assert tensorboard_scalars(run / "eval", "eval-rl/tasks.jsonl/score") == [(2, rl["score"])]
    assert base["pass_at_1"] == 0


def stored_records(path):
    """Yields the records of an offline W&B file.

    The file has a header of 7 bytes, followed by a LevelDB log in blocks of 32 KiB. Each fragment
    of a record has a header of 7 bytes too: a checksum, the fragment's length and its kind.
    """
    data = path.read_bytes()
    offset = 7
    record = b""
    while offset + 7 <= len(data):
        length, kind = struct.unpack_from("<HB", data, offset + 4)
        record += data[offset + 7 : offset + 7 + length]
        offset += 7 + length

        # The end of a block is padding if it has no room for another header.
        left_in_block = -offset % 32768
        if left_in_block < 7:
            offset += left_in_block

        # Kind 1 is a whole record, and kind 4 is the last fragment of a record.
        if kind in (1, 4):
            yield Record.FromString(record)
            record = b""


def wandb_history(folder):
    """The rows of metrics that W&B's client has stored for a later `wandb sync`."""
    rows = [
        {
            item.key or item.nested_key[0]: json.loads(item.value_json)
            for item in record.history.item
        }
        for path in sorted(folder.glob("wandb/offline-run-*/*.wandb"))
        for record in stored_records(path)
    ]
    return [row for row in rows if row]


def test_wandb_gets_every_step_offline_and_a_resumed_stage_keeps_its_run(after_sft):
    home = str(after_sft.folder / "home")
    env = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    env |= {f"WANDB_{kind}_DIR": home for kind in ("CONFIG", "CACHE", "DATA")}
    secrets = options(teacher={"extra.key": "sesame"})
    secrets += options(envs={"far.kind": "openenv", "far.url": "http://127.0.0.1:9/sesame"})

    for steps in (2, 3):
        settings = options(
            rl={"steps": steps}, tracking={"wandb_project": "arc", "tensorboard": False}
        )
        after_sft("rl", *settings, *secrets, env=env)

    folder = after_sft.folder / "run/rl"
    rows = [(row["rl/step"], row["rl/reward"]) for row in wandb_history(folder)]
    assert rows == logged(folder, "reward")
    assert len(rows) == 3

    files = list(folder.glob("wandb/offline-run-*/*.wandb"))
    assert len({path.name for path in files}) == 1
    assert b"group_size" in files[0].read_bytes()
    assert b"sesame" not in files[0].read_bytes()
    assert not (folder / "tensorboard").exists()


def test_without_the_wandb_package_the_stage_does_not_start(after_sft):
    (after_sft.folder / "wandb.py").write_text("raise ImportError")
    settings = options(tracking={"wandb_project": "arc"})
    env = {"PYTHONPATH": "."}

    assert "pip install wandb" in after_sft("rl", *settings, status=2, env=env).stderr
    assert after_sft.steps("rl") == 0


def rl_with_shaping(arc, body, function="mine.py:reward"):
    """Writes a shaping function with this body, and returns the arguments of an RL step."""
    (arc.folder / "mine.py").write_text(f"def reward(episode):\n    {body}\n")
    return ["rl", "--set=rl.steps=1", f"--set=rl.shaping.function={function}"]


def test_shaping_is_logged_apart_and_never_lifts_a_wrong_episode_over_a_right_one(after_sft):
    arc = after_sft
    arc(*rl_with_shaping(arc, "return episode['reward'] < 1"), "--set=rl.shaping.weight=0.9")
    episodes = read_lines(arc.folder / "run/rl/episodes/step-000001.jsonl")
    for episode in episodes:
        totals = [0.9 + 0.1 * e["reward"] for e in episodes if e["group"] == episode["group"]]
        assert episode["shaping"] == 0.9 * (1 - episode["reward"])
        expected = 0.9 + 0.1 * episode["reward"] - sum(totals) / len(totals)
        assert episode["advantage"] == pytest.approx(expected)

    (line,) = read_lines(arc.folder / "run/rl/metrics.jsonl")
    assert line["reward"] == sum(episode["reward"] for episode in episodes) / len(episodes)
    assert line["shaping"] == pytest.approx(0.9 * (1 - line["reward"]))
    assert line["shaping"] > 0


def test_shaping_alone_can_teach(after_sft):
    arc = after_sft
    write_lines(arc.folder / "tasks.jsonl", [task([([[1, 2]], [[2, 1]])], [HOPELESS])])
    keeps = f"return episode['messages'][-1]['content'] == {KEEP!r}"

    arc(*rl_with_shaping(arc, keeps, "mine:reward"), *options(rl={"steps": 8, "group_size": 32}))
    first, *_, last = read_lines(arc.folder / "run/rl/metrics.jsonl")
    assert first["reward"] == last["reward"] == 0
    assert first["shaping"] < 0.07
    assert last["shaping"] > 0.08


def test_the_shaping_function_sees_the_task_and_is_worth_less_than_one_test_output(after_sft):
    arc = after_sft
    write_lines(arc.folder / "tasks.jsonl", [task([([[1, 2]], [[2, 1]])], [HOPELESS] * 4)])

    arc(*rl_with_shaping(arc, "return episode['task']['test'][3]['output'] == [[9]]"), status=1)
    (line,) = read_lines(arc.folder / "run/rl/metrics.jsonl")
    assert line["shaping"] == pytest.approx(0.1 / 4)
    assert line["mixed_groups"] == 0


@pytest.mark.parametrize(
    ("body", "function", "expected"),
    [
        ("return 2", "mine.py:reward", "returned 2"),
        ("return float('nan')", "mine.py:reward", "returned NaN"),
        ("pass", "mine.py:reward", "NoneType"),
        ("return episode['nope']", "mine.py:reward", "line 2, in reward"),
        ("return (", "mine.py:reward", "SyntaxError"),
        ("pass", "mine.py:rewad", "no attribute 'rewad'"),
        ("pass", "gone.py:reward", "No such file"),
        ("pass", "mine.py", "file.py:function"),
    ],
)
def test_a_fault_in_the_users_function_is_named_and_trains_nothing(
    after_sft, body, function, expected
):
    assert expected in after_sft.refusal(*rl_with_shaping(after_sft, body, function))
    assert after_sft.steps("rl") == 0

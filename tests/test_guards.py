"""The guards that stop a failing run, at any scale and offset of its reward."""

import letters
import pytest
from conftest import COMMAND, options
from letters import checksum
from reciting import Reciter
from records import labels_of, read_lines, write_lines

pytestmark = pytest.mark.slow
# The learning rate is too low to change the policy, so the reward alone decides the verdict.
FROZEN = options(rl={"steps": 16, "learning_rate": 1e-9, "refills": 0, "groups": 4})


def checkpoint_steps(stage):
    return [int(path.name[5:]) for path in sorted(stage.glob("checkpoints/step-*"))]


def test_rewards_that_differ_by_rounding_are_equal(guesser):
    letters.write_reward(guesser.folder, "0.1 + 0.2 if is_right else 0.3")
    settings = options(rl={"scaling": "deviation", "steps": 1, "refills": 0})

    assert "nothing to reinforce" in guesser("rl", "run.toml", *settings, status=1).stderr

    (line,) = read_lines(guesser.folder / "run/rl/metrics.jsonl")
    assert line["mixed_groups"] == 0


@pytest.mark.parametrize("form", ["{}", "0.5 + 0.5 * {}", "0.01 * {} - 10"])
def test_a_collapse_is_detected_at_any_scale_and_offset(guesser, form):
    letters.write_reward(guesser.folder, form.format("float(answer != 'C' and step < 8)"))

    assert "collapsed" in guesser("rl", "run.toml", *FROZEN, status=1).stderr
    assert 9 <= guesser.steps("rl") < 16


@pytest.mark.parametrize("offset", [-10, 10])
def test_a_dip_is_no_collapse_at_any_offset(guesser, offset):
    reward = f"{offset} + (answer != 'C') * (1 if step < 8 else 0.9)"
    letters.write_reward(guesser.folder, reward)

    guesser("rl", "run.toml", *FROZEN)


def test_held_out_checks_overrule_the_training_reward(guesser):
    # Training draws four groups of eight a step, and a held-out check plays each task three times.
    letters.write_reward(guesser.folder, "(answer != 'C') * (1 if step < 8 or size == 3 else 0.1)")
    code = (guesser.folder / "mine.py").read_text()
    code = code.replace("    return [of_one", "    global size; size = len(n)\n    return [of_one")
    (guesser.folder / "mine.py").write_text(code)
    held_out = options(rl={"validation": 0.2, "validation_samples": 3})

    guesser("rl", "run.toml", *FROZEN, *held_out)

    assert guesser.steps("rl") == 16


def test_the_same_command_after_a_collapse_gives_the_same_verdict_and_adapter(guesser):
    stage = guesser.folder / "run/rl"
    letters.write_reward(guesser.folder, "(answer != 'C') * (1 if step < 8 else 0.1)")
    command = ["rl", "run.toml", *FROZEN, "--set=rl.learning_rate=1e-5"]

    guesser(*command, status=1)

    published = checksum(stage / "adapter")
    last = guesser.steps("rl")
    assert "collapsed" in guesser(*command, f"--set=rl.steps={last}", status=1).stderr
    assert checksum(stage / "adapter") == published
    assert guesser.steps("rl") == last

    adapters = {
        step: stage / f"checkpoints/step-{step:06}/adapter" for step in checkpoint_steps(stage)
    }
    best = min(step for step, adapter in adapters.items() if checksum(adapter) == published)
    guesser("export", "run.toml", "--out=out")
    assert f"`rl`, steps 1 to {best}:" in (guesser.folder / "out/README.md").read_text()


def test_sft_that_diverges_stops_and_keeps_its_last_sound_checkpoint(guesser):
    diverging = {"learning_rate": 1.0, "steps": 200, "checkpoint_every": 4, "decay": "none"}

    text = guesser("sft", "run.toml", *options(sft=diverging), status=1).stderr

    stage = guesser.folder / "run/sft"
    assert "sft.learning_rate" in text
    assert guesser.steps("sft") < 200
    assert checksum(stage / "adapter") == checksum(stage / "checkpoints/step-000120/adapter")


def test_huge_rewards_in_one_step_are_named_and_the_steps_before_it_are_kept(guesser):
    letters.write_reward(guesser.folder, "is_right * (1e25 if step == 2 else 1)")

    text = guesser("rl", "run.toml", "--set=rl.checkpoint_every=10", status=1).stderr

    assert "reward" in text.partition("error:")[2]
    assert checkpoint_steps(guesser.folder / "run/rl") == [2]


def test_sft_trains_a_sampled_turn_that_has_no_thinking_as_it_was_sampled(arc, tiny):
    letters.set_up(arc.folder, tiny)
    write_lines(arc.folder / "train.jsonl", letters.rows([100]))

    with Reciter(tiny, lambda *_: "A<|im_end|>") as server:
        remote = options(servers={"api": "vllm", "urls": server.url}, eval={"sampler": "servers"})
        arc("distill", "run.toml", "--checkpoint=base", *remote)

    (kept,) = read_lines(arc.folder / "run/traces.jsonl")
    (masked,) = arc.json("mask", "run/traces.jsonl", "--model", tiny)

    trained = [label for label in labels_of(masked) if label != -100]
    assert server.tokenizer.decode(trained, skip_special_tokens=False) == "A<|im_end|>"
    assert kept["messages"][-1]["content"] == "A"


def test_rl_says_when_no_episode_calls_a_tool_and_most_run_out_of_tokens(arc, tiny):
    letters.set_up(arc.folder, tiny)
    letters.write_reward(arc.folder, "float(len(answer) % 2) + n % 2")
    settings = options(harness={"python": "stateful"})
    settings += options(rl={"start_from": "base", "steps": 6, "groups": 1, "refills": 0})
    # One evaluation measures the prompt, so that RL can be left only 30 tokens beyond it.
    probe = options(episode={"max_tokens": 1200}, eval={"samples": 1})
    write_lines(arc.folder / "test.jsonl", letters.rows([200]))

    arc("eval", "run.toml", "--checkpoint=base", *settings, *probe)
    (episode,) = read_lines(arc.folder / "run/eval/base/episodes.jsonl")
    prompt_tokens = episode["trained_spans"][0][0]
    settings += options(episode={"max_tokens": prompt_tokens + 30, "answer_tokens": 8})

    text = arc.run([str(COMMAND), "rl", "run.toml", *settings], {}).stderr

    assert "no use of the tools" in text
    assert "episodes that run out of tokens" in text

    progress = text.rpartition("rl: 6/6")[2]
    assert "0.0 calls" in progress
    assert "% out of tokens" in progress

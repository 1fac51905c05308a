"""Episodes of several contexts: summaries, personas, and how `eval` compares."""

import itertools
import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from coin_flip import SEED
from conftest import options
from gradients import REVEALING, errors
from own_envs import RuledTeacher, calling, fitted_model, results, segments, set_up
from peft import PeftModel
from records import assistant, read_lines, tool, trace, user, write_lines
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

WORDING = (Path(__file__).parents[1] / "rollout/prompts/episode.md").read_text()
SUMMARISE = re.search(r"## summarise\n(.*)", WORDING)[1]
SUMMARY = "\n\nYour summary of your work so far:\n"
# The first two fill a context.
CELLS = ["x = 6; print('1' * 150)", "x *= 7; print('1' * 150)", "x"]
NOTES = ["I have set x.", "I have multiplied it."]
LONG = """
run.seed = {seed}
lora.rank = 16
harness = {{ prompt = "brief", python = "stateful" }}
episode = {{ context_tokens = 220, answer_tokens = 40 }}
sft = {{ steps = 200, batch_size = 6, learning_rate = 4e-3 }}
rl = {{ tasks = "rows.jsonl", steps = 1, groups = 2 }}
"""


def long_rule():
    marks = itertools.cycle(["", "!"])

    def rule(messages):
        done = next((at + 1 for at, note in enumerate(NOTES) if note in messages[0]["content"]), 0)
        if len(messages) == 1:
            return [calling("python", code=CELLS[done])]
        result = messages[-1]["content"]
        return NOTES[done] if result.endswith(SUMMARISE) else result + next(marks)

    return rule


@pytest.fixture(scope="module")
def long(module_arc, tiny):
    """A run whose teacher and student need three contexts, and keep a variable through them."""
    arc, said = module_arc, [assistant(calls=[calling("python", code=cell)]) for cell in CELLS]
    prompts = [user(f"Count.{SUMMARY}{note}") for note in NOTES]
    words = [
        user("Count."),
        *said[:1],
        tool(f"1\n\n{SUMMARISE}"),
        assistant(NOTES[0]),
        prompts[0],
        said[1],
    ]
    words += [tool("1"), assistant(NOTES[1]), prompts[1], said[2], tool("1"), assistant("!")]
    model = fitted_model(arc.folder / "model", tiny, [trace(*words)])
    code = "def exact(completions):\n"
    code += "    return [{'42': 1, '42!': 0.5}.get(completions[0].split('\\n')[-1], 0)]"
    set_up(
        arc,
        model,
        'rewards = "mine.py:exact", pass_reward = 0.5',
        code,
        [{"prompt": "Count.", "n": n} for n in range(4)],
    )
    config = (
        (arc.folder / "run.toml")
        .read_text()
        .replace('run.dir = "run"', 'run.dir = "run"' + LONG.format(seed=SEED))
    )
    (arc.folder / "run.toml").write_text(config)
    with RuledTeacher(long_rule()) as teacher:
        arc(*teacher.command("distill"))
    arc("sft", "run.toml")
    return arc


def peft_gradient(arc, samples):
    """Of the sum of the samples' log-probabilities, each context run alone and with a factor."""
    base = AutoModelForCausalLM.from_pretrained(arc.folder / "model", dtype=torch.float32)
    model = PeftModel.from_pretrained(base, arc.folder / "run/sft/adapter", is_trainable=True)
    found = []
    for ids, places, factor in samples:
        every = model(torch.tensor([ids])).logits[0].double().log_softmax(-1)
        found.append(torch.stack([every[at - 1, ids[at]] for at in places]))
        (-factor * found[-1].sum()).backward()
    named = model.named_parameters()
    return {name.replace(".default", ""): w.grad for name, w in named if w.grad is not None}, found


def targets(segment):
    return [at for start, end in segment["trained_spans"] for at in range(start, end)]


def test_a_teacher_goes_on_from_its_summary_with_the_same_interpreter(long):
    traces = read_lines(long.folder / "run/traces.jsonl")
    assert len(traces) == 4
    for first, second, third in map(segments, traces):
        assert [each["messages"][0]["content"] for each in (first, second, third)] == [
            "Count.",
            *(f"Count.{SUMMARY}{note}" for note in NOTES),
        ]
        assert results(second)[0].endswith(SUMMARISE) and results(third) == ["42"]
    samples = long.json("mask", "run/traces.jsonl", "--model=model")
    assert len(samples) == 12 and all(len(each["input_ids"]) <= 221 for each in samples)
    (plan,) = long.json("plan", "run.toml")
    assert plan["sft"]["audit"]["trained_tokens"] == sum(sum(each["trained"]) for each in samples)


def test_a_traces_segments_survive_import_and_one_that_is_too_long_drops_it_whole(long):
    long("traces", "import", "run/traces.jsonl", "--out=copy.parquet", "--rename-tool=python=run")
    long("traces", "import", "copy.parquet", "--out=copy.jsonl")
    for segment in segments(read_lines(long.folder / "copy.jsonl")[0]):
        assert segment["messages"][1]["tool_calls"][0]["function"]["name"] == "run"
    assert len(segments(read_lines(long.folder / "copy.jsonl")[0])) == 3
    text = long.refusal(
        "mask", "run/traces.jsonl", "--model=model", "--max-tokens=150", "--too-long=cut"
    )
    assert "an earlier segment does not fit" in text


@pytest.mark.parametrize("loss", ["grpo", "gspo"])
def test_an_episode_has_the_gradient_of_its_three_contexts_trained_apart(long, loss):
    settings = REVEALING | {"rl.learning_rate": 1, "rl.loss": loss, "run.dir": loss}
    settings |= {"rl.start_from": "run/sft/adapter"}
    (metrics,) = long.json(
        "rl", "run.toml", *(f"--set={key}={value}" for key, value in settings.items())
    )
    played = [
        each
        for each in read_lines(long.folder / f"{loss}/rl/episodes/step-000001.jsonl")
        if each["trained"]
    ]
    assert sum(len(segments(each)) == 3 for each in played) > len(played) / 2
    lengths = [sum(len(targets(segment)) for segment in segments(each)) for each in played]
    divisors = [sum(lengths) if loss == "grpo" else own * len(played) for own in lengths]
    samples = [
        (segment["input_ids"], targets(segment), each["advantage"] / divisor)
        for each, divisor in zip(played, divisors, strict=True)
        for segment in segments(each)
    ]
    weights = load_file(long.folder / f"{loss}/rl/adapter/adapter_model.safetensors")
    ours = {name: -weight / (1 - weight.abs()) for name, weight in weights.items()}
    worst, _ = errors(ours, peft_gradient(long, samples)[0])
    print(
        f"the worst matrix differs by {worst:.1e}, and the sampler by {metrics['sampler_gap']:.1e}"
    )
    assert (
        worst < 1e-4 and metrics["sampler_gap"] < 1e-4 and metrics["trained_tokens"] == sum(lengths)
    )


def test_the_sampler_agrees_with_peft_in_each_context(long):
    (result,) = long.json(
        "eval", "run.toml", "--checkpoint=sft", *options(eval={"logprobs": True, "temperature": 1})
    )
    played = read_lines(long.folder / "run/eval/sft/episodes.jsonl")
    assert max(len(segments(each)) for each in played) >= 3
    for episode in played:
        _, found = peft_gradient(
            long, [(each["input_ids"], targets(each), 1) for each in segments(episode)]
        )
        assert (torch.cat(found) - torch.tensor(episode["sampler_logprobs"])).abs().max() < 1e-4
    assert (
        result["episode_tokens"]
        == sum(len(s["input_ids"]) for each in played for s in segments(each)) / 4
    )
    shown = long(
        "solve", "rows.jsonl", "--id=rows-1", "--config=run.toml", "--set=eval.temperature=0"
    ).stdout
    assert shown.count("user │ Count.") == 3


def deliberating(arc, tiny):
    """With personas the teacher is always right. Alone, it is on even tasks' second attempts."""
    rows = [{"id": f"t{n}", "prompt": f"Task {n}."} for n in range(8)]
    set_up(
        arc,
        tiny,
        'rewards = "mine.py:yes"',
        "def yes(completions): return [completions[0][-3:] == 'yes']",
        rows,
    )
    attempts = {row["prompt"]: itertools.count() for row in rows}

    def rule(messages):
        prompt = messages[0]["content"]
        if persona := re.search(r"You are the (\w+)", prompt):
            return "yes" if persona[1] == "judge" else persona[1][:3]
        return "yes" if next(attempts[prompt]) == 1 and int(prompt[5]) % 2 == 0 else "nay"

    return rule


def test_personas_are_compared_with_a_single_pass_paired_and_at_equal_tokens(arc, tiny):
    personas = '--set=harness.personas=["analyst", "tester", {name="judge", prompt="Decide."}]'
    with RuledTeacher(deliberating(arc, tiny)) as teacher:
        command = teacher.command("eval", personas, "--set=eval.samples=4")
        (result,) = arc.json(*command)
        table = arc(*command).stdout
    whole, single = result["sets"]
    assert (result["pass_at_1"], whole["pass_at_1"], single["pass_at_1"]) == (1, 1, 1 / 8)
    assert single["versus_originals"]["pass_at_1"]["mean"] == -7 / 8
    # Three turns against one. Three of four attempts hold the right one three times in four.
    assert single["at_equal_tokens"]["k"] == [3, 1]
    assert single["at_equal_tokens"]["pass_at_k"]["mean"] == pytest.approx(3 / 4 / 2 - 1)
    assert re.search(r"\(single pass\) +teacher - originals +3 : 1 .* -62.5", table)
    played = read_lines(arc.folder / "run/eval/teacher/episodes.jsonl")
    prompt = next(each for each in played if len(segments(each)) == 3)["messages"][0]["content"]
    assert (
        "The analyst reports:\nana\n\nThe tester reports:\ntes\n\nYou are the judge. Decide."
        in prompt
    )


def test_two_models_stand_in_one_table(after_sft, tiny):
    from transformers import Qwen3Config, Qwen3ForCausalLM

    arc, larger = after_sft, after_sft.folder / "larger"
    config = Qwen3Config.from_pretrained(tiny, intermediate_size=256)
    Qwen3ForCausalLM(config).save_pretrained(larger)
    shutil.copy(tiny / "tokenizer.json", larger)
    few = ["run.toml", "--set=eval.samples=16"]
    assert "holds no evaluation" in arc.refusal("eval", *few, "--versus=other")
    (alone,) = arc.json("eval", *few, "--set=model.name=larger", "--set=run.dir=other")
    other, own = arc.json("eval", *few, "--checkpoint=sft", "--versus=other")
    assert other == alone | {"checkpoint": "larger base"}
    assert own["versus"]["pass_at_1"]["mean"] == own["pass_at_1"] - alone["pass_at_1"] > 0
    written = [
        sum(len(targets(each)) for each in read_lines(arc.folder / f"{run}/episodes.jsonl")) / 32
        for run in ("run/eval/sft", "other/eval/base")
    ]
    k = [max(1, min(16, int(b / a + 0.5))) for a, b in (written, written[::-1])]
    matched = own["sets"][0]["at_equal_tokens"]
    assert (matched["k"], matched["tokens"]) == (k, [k[0] * written[0], k[1] * written[1]])
    assert "sft - larger base" in arc("eval", *few, "--checkpoint=sft", "--versus=other").stdout
    write_lines(
        arc.folder / "new.jsonl",
        [json.loads((arc.folder / "tasks.jsonl").read_text().split("\n")[0]) | {"id": "n"}],
    )
    assert "has no episode of 1 tasks" in arc.refusal(
        "eval", *few, "--versus=other", "--set=eval.tasks=new.jsonl"
    )

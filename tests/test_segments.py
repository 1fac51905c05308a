"""Episodes with several contexts (summaries and personas), and the comparisons of `eval`."""

import itertools
import json
import re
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
from sampling_server import SamplingServer
from tiny_model import make_relative
from transformers import AutoModelForCausalLM

WORDING = (Path(__file__).parents[1] / "rollout/prompts/episode.md").read_text()
SUMMARISE = re.search(r"## summarise\n(.*)", WORDING)[1]
SUMMARY = "\n\nYour summary of your work so far:\n"
# The output of each of the first two cells fills a context.
CELLS = ["x = 6; print('1' * 150)", "x *= 7; print('1' * 150)", "x"]
NOTES = ["I have set x.", "I have multiplied it."]
LONG_CONFIG = """
run.seed = {seed}
lora.rank = 16
harness = {{ prompt = "brief", python = "stateful" }}
episode = {{ context_tokens = 220, answer_tokens = 40 }}
sft = {{ steps = 200, batch_size = 6, learning_rate = 4e-3 }}
rl = {{ tasks = "rows.jsonl", steps = 1, groups = 2 }}
"""


def long_rule():
    """A teacher that runs one cell in each context. Every second answer ends with a "!"."""
    marks = itertools.cycle(["", "!"])

    def rule(messages):
        cells_done = next(
            (at + 1 for at, note in enumerate(NOTES) if note in messages[0]["content"]), 0
        )
        if len(messages) == 1:
            return [calling("python", code=CELLS[cells_done])]
        result = messages[-1]["content"]
        return NOTES[cells_done] if result.endswith(SUMMARISE) else result + next(marks)

    return rule


@pytest.fixture(scope="module")
def long_run(module_arc, tiny):
    """A run whose teacher and student need three contexts, and keep a variable through them."""
    arc = module_arc
    cell_calls = [assistant(calls=[calling("python", code=cell)]) for cell in CELLS]
    prompts = [user(f"Count.{SUMMARY}{note}") for note in NOTES]
    messages = [
        user("Count."),
        cell_calls[0],
        tool(f"1\n\n{SUMMARISE}"),
        assistant(NOTES[0]),
        prompts[0],
        cell_calls[1],
        tool("1"),
        assistant(NOTES[1]),
        prompts[1],
        cell_calls[2],
        tool("1"),
        assistant("!"),
    ]
    model = fitted_model(arc.folder / "model", tiny, [trace(*messages)])

    code = "def exact(completions):\n"
    code += "    return [{'42': 1, '42!': 0.5}.get(completions[0].split('\\n')[-1], 0)]"
    rows = [{"prompt": "Count.", "n": n} for n in range(4)]
    set_up(arc, model, 'rewards = "mine.py:exact", pass_reward = 0.5', code, rows)
    config = (arc.folder / "run.toml").read_text()
    config = config.replace('run.dir = "run"', 'run.dir = "run"' + LONG_CONFIG.format(seed=SEED))
    (arc.folder / "run.toml").write_text(config)

    with RuledTeacher(long_rule()) as teacher:
        arc(*teacher.command("distill"))
    arc("sft", "run.toml")
    return arc


def logprobs_at(model, ids, positions):
    all_logprobs = model(torch.tensor([ids])).logits[0].double().log_softmax(-1)
    return torch.stack([all_logprobs[at - 1, ids[at]] for at in positions])


def revealed_gradient(adapter):
    """With the `REVEALING` settings, a step replaces each weight by -g / (1 + |g|)."""
    weights = load_file(adapter / "adapter_model.safetensors")
    return {name: -weight / (1 - weight.abs()) for name, weight in weights.items()}


def peft_gradient(arc, samples):
    """Returns peft's gradient of a weighted negative log-likelihood, and the log-probabilities.

    Each sample is (ids, trained positions, weight), and has a forward pass of its own. The weight
    may also be a tensor, with a weight for each position.
    """
    base = AutoModelForCausalLM.from_pretrained(arc.folder / "model", dtype=torch.float32)
    model = PeftModel.from_pretrained(base, arc.folder / "run/sft/adapter", is_trainable=True)
    logprobs = []
    for ids, positions, weight in samples:
        logprobs.append(logprobs_at(model, ids, positions))
        (-weight * logprobs[-1]).sum().backward()

    gradient = {
        name.replace(".default", ""): parameter.grad
        for name, parameter in model.named_parameters()
        if parameter.grad is not None
    }
    return gradient, logprobs


def trained_positions(segment):
    return [at for start, end in segment["trained_spans"] for at in range(start, end)]


def test_a_teacher_continues_from_its_summary_with_the_same_interpreter(long_run):
    traces = read_lines(long_run.folder / "run/traces.jsonl")
    assert len(traces) == 4
    for first, second, third in map(segments, traces):
        assert [each["messages"][0]["content"] for each in (first, second, third)] == [
            "Count.",
            *(f"Count.{SUMMARY}{note}" for note in NOTES),
        ]
        assert results(second)[0].endswith(SUMMARISE)
        assert results(third) == ["42"]

    samples = long_run.json("mask", "run/traces.jsonl", "--model=model")
    assert len(samples) == 12
    assert all(len(each["input_ids"]) <= 221 for each in samples)

    (plan,) = long_run.json("plan", "run.toml")
    assert plan["sft"]["audit"]["trained_tokens"] == sum(sum(each["trained"]) for each in samples)


def test_segments_survive_import_and_an_overlong_segment_drops_its_whole_trace(long_run):
    long_run(
        "traces", "import", "run/traces.jsonl", "--out=copy.parquet", "--rename-tool=python=run"
    )
    long_run("traces", "import", "copy.parquet", "--out=copy.jsonl")

    for segment in segments(read_lines(long_run.folder / "copy.jsonl")[0]):
        assert segment["messages"][1]["tool_calls"][0]["function"]["name"] == "run"
    assert len(segments(read_lines(long_run.folder / "copy.jsonl")[0])) == 3

    text = long_run.refusal(
        "mask", "run/traces.jsonl", "--model=model", "--max-tokens=150", "--too-long=cut"
    )

    assert "an earlier segment does not fit" in text


@pytest.mark.parametrize("loss", ["grpo", "gspo"])
def test_an_episode_has_the_gradient_of_its_three_contexts_trained_apart(long_run, loss):
    settings = REVEALING | {"rl.learning_rate": 1, "rl.loss": loss, "run.dir": loss}
    settings |= {"rl.start_from": "run/sft/adapter"}
    flags = [f"--set={key}={value}" for key, value in settings.items()]

    (metrics,) = long_run.json("rl", "run.toml", *flags)
    episodes = read_lines(long_run.folder / f"{loss}/rl/episodes/step-000001.jsonl")
    played = [episode for episode in episodes if episode["trained"]]

    assert sum(len(segments(each)) == 3 for each in played) > len(played) / 2

    lengths = [
        sum(len(trained_positions(segment)) for segment in segments(each)) for each in played
    ]
    # GRPO averages over the step's tokens. GSPO averages within each episode, and then over them.
    divisors = [sum(lengths) if loss == "grpo" else own * len(played) for own in lengths]
    samples = [
        (segment["input_ids"], trained_positions(segment), each["advantage"] / divisor)
        for each, divisor in zip(played, divisors, strict=True)
        for segment in segments(each)
    ]
    ours = revealed_gradient(long_run.folder / f"{loss}/rl/adapter")
    worst, _ = errors(ours, peft_gradient(long_run, samples)[0])
    print(
        f"the worst matrix differs by {worst:.1e}, and the sampler by {metrics['sampler_gap']:.1e}"
    )

    assert worst < 1e-4
    assert metrics["sampler_gap"] < 1e-4
    assert metrics["trained_tokens"] == sum(lengths)


@pytest.fixture(scope="module")
def with_teacher(long_run):
    """Adds a briefly trained teacher that never writes the "!": as an adapter, and merged."""
    arc = long_run
    traces = read_lines(arc.folder / "run/traces.jsonl")
    write_lines(arc.folder / "right.jsonl", [each for each in traces if each["reward"] == 1])
    settings = options(run={"dir": "teacher-run"}, sft={"steps": 20, "data": "right.jsonl"})
    arc("sft", "run.toml", *settings)
    arc("export", "run.toml", *settings, "--merge", "--out=teacher")
    return arc


@pytest.mark.usefixtures("with_teacher")
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("native", {"rl.distill.model": "teacher", "rl.group_size": 1, "rl.groups": 8}),
        ("transformers", {"rl.distill.model": "teacher", "rl.distill.backend": "transformers"}),
        ("ranks", {"rl.distill.model": "teacher", "devices.cpu_ranks": 2}),
        ("adapter", {"rl.distill.model": "teacher-run/sft/adapter"}),
        ("server", {"rl.distill.weight": 0.25, "rl.distill.reward_weight": 8}),
    ],
)
def test_distillation_has_pefts_gradient_with_the_teacher_run_by_transformers(
    long_run, kind, settings
):
    folder = long_run.folder
    teacher = AutoModelForCausalLM.from_pretrained(folder / "teacher")
    if kind == "adapter":
        base = AutoModelForCausalLM.from_pretrained(folder / "model")
        teacher = PeftModel.from_pretrained(base, folder / "teacher-run/sft/adapter")

    with SamplingServer(folder / "teacher") as server:
        settings = REVEALING | settings | {"rl.learning_rate": 1, "run.dir": kind}
        settings["rl.start_from"] = "run/sft/adapter"
        if kind == "server":
            settings["rl.distill.url"] = server.url
        flags = [f"--set={key}={value}" for key, value in settings.items()]
        (metrics,) = long_run.json("rl", "run.toml", *flags)

    episodes = read_lines(folder / f"{kind}/rl/episodes/step-000001.jsonl")
    assert all(episode["trained"] for episode in episodes)
    assert sum(len(segments(each)) == 3 for each in episodes) > len(episodes) / 2

    played = [(segment, episode) for episode in episodes for segment in segments(episode)]
    samples = [(segment["input_ids"], trained_positions(segment)) for segment, _ in played]
    tokens = sum(len(positions) for _, positions in samples)
    _, student_logprobs = peft_gradient(long_run, [(*sample, 0) for sample in samples])
    gaps = [
        (logprobs_at(teacher, *sample) - student).detach()
        for sample, student in zip(samples, student_logprobs, strict=True)
    ]

    weighted_samples = []
    for sample, gap, (_, episode) in zip(samples, gaps, played, strict=True):
        rewards = [each["reward"] for each in episodes if each["group"] == episode["group"]]
        from_reward = episode["reward"] - sum(rewards) / len(rewards)
        advantages = settings.get("rl.distill.weight", 1) * gap
        advantages += settings.get("rl.distill.reward_weight", 0) * from_reward
        weighted_samples.append((*sample, advantages / tokens))

    ours = revealed_gradient(folder / f"{kind}/rl/adapter")
    worst, _ = errors(ours, peft_gradient(long_run, weighted_samples)[0])
    print(f"the worst matrix differs by {worst:.1e}")
    assert worst < 1e-4
    assert metrics["teacher_kl"] == pytest.approx(-torch.cat(gaps).mean().item(), abs=1e-4)


def test_the_sampler_agrees_with_peft_in_each_context(long_run):
    (result,) = long_run.json(
        "eval", "run.toml", "--checkpoint=sft", *options(eval={"logprobs": True, "temperature": 1})
    )
    played = read_lines(long_run.folder / "run/eval/sft/episodes.jsonl")

    assert max(len(segments(each)) for each in played) >= 3

    for episode in played:
        samples = [
            (segment["input_ids"], trained_positions(segment), 1) for segment in segments(episode)
        ]
        _, logprobs = peft_gradient(long_run, samples)
        assert (torch.cat(logprobs) - torch.tensor(episode["sampler_logprobs"])).abs().max() < 1e-4

    tokens = sum(len(segment["input_ids"]) for episode in played for segment in segments(episode))
    assert result["episode_tokens"] == tokens / 4

    shown = long_run(
        "solve", "rows.jsonl", "--id=rows-1", "--config=run.toml", "--set=eval.temperature=0"
    ).stdout

    assert shown.count("user │ Count.") == 3


def set_up_personas(arc, tiny):
    """Sets up eight tasks, and returns a teacher's rule.

    With personas, the teacher is always right. In a single pass, it is right only on its second
    attempt at an even-numbered task.
    """
    rows = [{"id": f"t{n}", "prompt": f"Task {n}."} for n in range(8)]
    code = "def yes(completions): return [completions[0][-3:] == 'yes']"
    set_up(arc, tiny, 'rewards = "mine.py:yes"', code, rows)
    attempts = {row["prompt"]: itertools.count() for row in rows}

    def rule(messages):
        prompt = messages[0]["content"]
        if persona := re.search(r"You are the (\w+)", prompt):
            return "yes" if persona[1] == "judge" else persona[1][:3]
        return "yes" if next(attempts[prompt]) == 1 and int(prompt[5]) % 2 == 0 else "nay"

    return rule


def test_personas_are_compared_with_a_single_pass_paired_and_at_equal_tokens(arc, tiny):
    personas = '--set=harness.personas=["analyst", "tester", {name="judge", prompt="Decide."}]'
    with RuledTeacher(set_up_personas(arc, tiny)) as teacher:
        command = teacher.command("eval", personas, "--set=eval.samples=4")
        (result,) = arc.json(*command)
        table = arc(*command).stdout

    with_personas, single = result["sets"]
    assert result["pass_at_1"] == 1
    assert with_personas["pass_at_1"] == 1
    assert single["pass_at_1"] == 1 / 8
    assert single["versus_originals"]["pass_at_1"]["mean"] == -7 / 8
    # One episode with personas costs as much as three single passes. Three attempts out of four
    # include the right one with probability 3/4, on half of the tasks.
    assert single["at_equal_tokens"]["k"] == [3, 1]
    assert single["at_equal_tokens"]["pass_at_k"]["mean"] == pytest.approx(3 / 4 / 2 - 1)
    assert re.search(r"\(single pass\) +teacher - originals +3 : 1 .* -62.5", table)

    played = read_lines(arc.folder / "run/eval/teacher/episodes.jsonl")
    prompt = next(each for each in played if len(segments(each)) == 3)["messages"][0]["content"]
    assert (
        "The analyst reports:\nana\n\nThe tester reports:\ntes\n\nYou are the judge. Decide."
        in prompt
    )


def test_eval_versus_compares_two_models_in_one_table(after_sft, tiny):
    arc = after_sft
    make_relative(arc.folder / "larger", tiny)
    arguments = ["run.toml", "--set=eval.samples=16"]

    assert "holds no evaluation" in arc.refusal("eval", *arguments, "--versus=other")

    (alone,) = arc.json("eval", *arguments, "--set=model.name=larger", "--set=run.dir=other")
    other, own = arc.json("eval", *arguments, "--checkpoint=sft", "--versus=other")
    assert other == alone | {"checkpoint": "larger base"}
    assert own["versus"]["pass_at_1"]["mean"] == own["pass_at_1"] - alone["pass_at_1"] > 0

    mean_tokens = [
        sum(
            len(trained_positions(each))
            for each in read_lines(arc.folder / f"{run}/episodes.jsonl")
        )
        / 32
        for run in ("run/eval/sft", "other/eval/base")
    ]
    # Each model gets as many attempts as fit in the tokens of one attempt by the other.
    k = [max(1, min(16, int(b / a + 0.5))) for a, b in (mean_tokens, mean_tokens[::-1])]
    matched = own["sets"][0]["at_equal_tokens"]

    assert matched["k"] == k
    assert matched["tokens"] == [k[0] * mean_tokens[0], k[1] * mean_tokens[1]]
    assert (
        "sft - larger base" in arc("eval", *arguments, "--checkpoint=sft", "--versus=other").stdout
    )

    first_task = json.loads((arc.folder / "tasks.jsonl").read_text().split("\n")[0])
    write_lines(arc.folder / "new.jsonl", [first_task | {"id": "n"}])
    refusal = arc.refusal("eval", *arguments, "--versus=other", "--set=eval.tasks=new.jsonl")

    assert "has no episode of 1 tasks" in refusal

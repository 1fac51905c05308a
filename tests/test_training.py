"""distill, sft, rl and eval from end to end, with a tiny model and the real sandbox."""

import shutil

import pytest
import torch
from coin_flip import set_up, weights
from conftest import options
from peft import PeftModel
from records import assistant, read_lines, tool, trace, user, write_lines
from transformers import AutoModelForCausalLM


def logprobs(model, ids):
    """The log-probability of each token after the first."""
    ids = torch.tensor(ids)
    all_logprobs = model(ids[None]).logits[0, :-1].log_softmax(-1)
    return all_logprobs.gather(1, ids[1:, None])[:, 0].detach()


def trained_logprobs(model, sample):
    """The log-probabilities of the trained tokens in a line of `mask --json`."""
    is_trained = torch.tensor(sample["trained"][1:]) > 0
    return logprobs(model, sample["input_ids"])[is_trained]


def test_sft_teaches_a_coin_flip_and_rl_makes_it_the_right_answer(trained):
    base, sft, rl = trained.json("eval", "--set=eval.samples=64")
    assert [result["checkpoint"] for result in (base, sft, rl)] == ["base", "sft", "rl"]
    assert base["score"] == 0
    assert base["tasks"] == 2
    assert 0.25 < sft["pass_at_1"] < 0.7
    assert rl["pass_at_1"] > 0.8

    episodes = read_lines(trained.folder / "run/eval/rl/episodes.jsonl")
    assert sum(episode["reward"] for episode in episodes) / 128 == rl["pass_at_1"]


def test_rl_trains_on_what_the_sampler_drew_and_the_sandbox_answered(trained):
    metrics = read_lines(trained.folder / "run/rl/metrics.jsonl")
    assert [line["step"] for line in metrics] == list(range(1, 9))
    assert metrics[0]["grad_norm"] > 0
    assert max(line["sampler_gap"] for line in metrics) < 1e-4

    episodes = read_lines(trained.folder / "run/rl/episodes/step-000001.jsonl")
    tool_result = {**tool("42"), "tool_call_id": "call_0"}
    assert sum(episode["messages"][2:3] == [tool_result] for episode in episodes) > 8

    groups = {}
    for episode in episodes:
        groups.setdefault(episode["group"], []).append(episode)

    summed_loss = 0
    tokens = 0
    for group in groups.values():
        rewards = [episode["reward"] for episode in group]
        if len(set(rewards)) <= 1:
            continue
        for episode in group:
            length = sum(end - start for start, end in episode["trained_spans"])
            advantage = episode["reward"] - sum(rewards) / len(rewards)
            summed_loss -= advantage * length
            tokens += length

    assert metrics[0]["trained_tokens"] == tokens
    assert metrics[0]["loss"] == pytest.approx(summed_loss / tokens, abs=1e-4)


def test_peft_loads_the_sft_adapter_and_gives_each_answer_half_the_probability(trained, tiny):
    model = AutoModelForCausalLM.from_pretrained(tiny)
    model = PeftModel.from_pretrained(model, trained.folder / "run/sft/adapter")

    for sample in trained.json("mask", "traces.jsonl", "--model", tiny):
        probability = trained_logprobs(model, sample).sum().exp().item()
        assert probability == pytest.approx(0.5, abs=0.15)


def test_the_loss_of_a_one_token_answer_is_that_of_its_turn_alone(arc, tiny):
    from tokenizers import Tokenizer

    set_up(arc.folder, tiny)
    write_lines(arc.folder / "traces.jsonl", [trace(user("Q"), assistant("7"))])

    arc("sft", "run.toml", "--set", "sft.steps=1")
    encode = Tokenizer.from_file(str(tiny / "tokenizer.json")).encode
    prompt = encode("<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n").ids
    # Every turn opens with a thinking block, and the empty one is trained too.
    turn = encode("<think>\n\n</think>\n\n").ids + encode("7<|im_end|>").ids
    expected = -logprobs(AutoModelForCausalLM.from_pretrained(tiny), prompt + turn)[-len(turn) :]
    (line,) = read_lines(arc.folder / "run/sft/metrics.jsonl")

    assert line["trained_tokens"] == len(turn)
    assert line["loss"] == pytest.approx(expected.mean().item(), rel=1e-5)


def test_sft_resumed_before_at_and_after_an_epochs_end_equals_an_unbroken_run(arc, tiny):
    set_up(arc.folder, tiny)
    settings = [
        "sft.steps=5",
        "sft.batch_size=3",
        "sft.checkpoint_every=1",
        "run.keep_checkpoints=9",
    ]
    command = ["sft", "run.toml", *(part for each in settings for part in ("--set", each))]

    arc(*command)
    stage = arc.folder / "run/sft"
    unbroken = weights(stage)
    losses = [line["loss"] for line in read_lines(stage / "metrics.jsonl")]
    for last in (3, 2, 1):
        for step in range(last + 1, 6):
            shutil.rmtree(stage / f"checkpoints/step-{step:06}")
        shutil.rmtree(stage / "adapter")
        assert f"resuming after step {last}" in arc(*command).stderr
        assert torch.equal(weights(stage), unbroken)
        assert [line["loss"] for line in read_lines(stage / "metrics.jsonl")] == losses

    write_lines(arc.folder / "traces.jsonl", read_lines(arc.folder / "traces.jsonl")[1:])
    assert "its data has changed" in arc.refusal(*command)


def test_rl_resumes_with_the_episodes_of_an_unbroken_run(arc, trained):
    shutil.copytree(trained.folder, arc.folder, dirs_exist_ok=True)
    stage = arc.folder / "run/rl"
    shutil.rmtree(stage / "checkpoints/step-000008")
    shutil.rmtree(stage / "checkpoints/step-000007")

    assert "resuming after step 6" in arc("rl").stderr

    last = "run/rl/episodes/step-000008.jsonl"
    assert read_lines(arc.folder / last) == read_lines(trained.folder / last)
    assert torch.allclose(weights(stage), weights(trained.folder / "run/rl"), atol=1e-5)


def test_validation_holds_out_whole_tasks_and_logs_their_loss(arc, tiny):
    set_up(arc.folder, tiny)
    traces = [
        trace(user(f"Q{task}"), assistant("A" * (1 + task + 4 * copy)), task_id=f"t{task}")
        for task in range(4)
        for copy in range(2)
    ]
    write_lines(arc.folder / "traces.jsonl", traces)

    arc("sft", "run.toml", *options(sft={"steps": 1, "batch_size": 8, "validation": 0.25}))
    (metrics,) = read_lines(arc.folder / "run/sft/metrics.jsonl")

    samples = arc.json("mask", "traces.jsonl", "--model", tiny)
    tasks = [samples[at : at + 2] for at in range(0, 8, 2)]
    sizes = [sum(sum(sample["trained"]) for sample in task) for task in tasks]
    # The tasks differ in length, so the tokens that were not trained identify the held-out task.
    held_out = tasks[sizes.index(sum(sizes) - metrics["trained_tokens"])]
    model = AutoModelForCausalLM.from_pretrained(tiny)
    model = PeftModel.from_pretrained(model, arc.folder / "run/sft/adapter")
    held_out_logprobs = [trained_logprobs(model, sample) for sample in held_out]

    assert metrics["validation_loss"] == pytest.approx(
        -torch.cat(held_out_logprobs).mean().item(), rel=1e-5
    )

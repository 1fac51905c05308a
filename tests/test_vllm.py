"""A real vLLM as the sampler and as a teacher, and RL against its recorded answers.

The real one runs if ARC_TRAIN_VLLM holds a command that starts it, up to the model's name, as in
"vllm serve". ARC_TRAIN_RECORD=1 then also renews the recording.
"""

import json
import os
import re
import shlex
import shutil
import signal
import socket
import urllib.error
import urllib.request
from pathlib import Path

import any_model
import psutil
import pytest
import tiny_models
import torch
from coin_flip import set_up
from conftest import options, wait_for
from http_server import JsonServer
from peft import PeftModel
from records import read_lines, write_lines

RECORDING = Path(__file__).with_name("recordings") / "vllm.jsonl"
VLLM = shlex.split(os.environ.get("ARC_TRAIN_VLLM", ""))
needs_vllm = pytest.mark.skipif(not VLLM, reason="ARC_TRAIN_VLLM names no vLLM")
# vLLM has LoRA only in 16 bits, and its CPU build fails on many seeded requests.
SERVER = options(
    model={"dtype": "bf16"},
    servers={"api": "vllm", "command": VLLM, "flags": "--enforce-eager", "seeds": False},
)
ONE_STEP = options(rl={"steps": 1, "groups": 1}, servers={"api": "vllm", "seeds": False})


def ask(url, body=None):
    data = body and json.dumps(body).encode()
    request = urllib.request.Request(url, data, {"content-type": "application/json"})
    try:
        response = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request)
    except urllib.error.HTTPError as error:
        response = error
    return response.status, response.read().decode()


def general(body):
    """A request without the adapter's name and folder, which no two runs share."""
    return {k: v for k, v in (body or {}).items() if k not in ("model", "lora_name", "lora_path")}


class Recorder(JsonServer):
    def __init__(self, target, private):
        super().__init__()
        self.target, self.private, self.exchanges = target, private, []

    def answer(self, path, body):
        status, text = ask(self.target + path, body)
        kept = text.replace(self.private, "")
        self.exchanges.append({"path": path, "body": general(body), "status": status, "text": kept})
        return status, text


class Replay(JsonServer):
    """Gives each recorded answer once, and only to the very request that it was given to."""

    def __init__(self):
        super().__init__()
        self.unused = read_lines(RECORDING)

    def answer(self, path, body):
        for exchange in self.unused:
            if (exchange["path"], exchange["body"]) == (path, general(body)):
                self.unused.remove(exchange)
                name = "".join(each["lora_name"] for each in self.bodies("/load_lora_adapter"))
                return exchange["status"], re.sub(r"step-1-\w{16}", name, exchange["text"])
        return 400, {"message": "this request was not recorded"}


def test_rl_trains_on_the_recorded_answers_of_vllm(after_sft):
    with Replay() as server:
        after_sft("rl", *ONE_STEP, *options(servers={"urls": server.url, "episodes_each": 1}))
    assert server.unused == []
    (line,) = read_lines(after_sft.folder / "run/rl/metrics.jsonl")
    turns = [json.loads(e["text"]) for e in read_lines(RECORDING) if e["path"] == "/v1/completions"]
    # The first is the probe.
    assert line["sampled_tokens"] == sum(turn["usage"]["completion_tokens"] for turn in turns[1:])
    assert 0 < line["reward"] < 1 and line["grad_norm"] > 0 and line["sampler_gap"] < 0.05


@needs_vllm
def test_rl_starts_vllm_and_learns_through_a_restart_of_it(after_sft, tiny):
    arc = after_sft
    # What a server would sample with, if it were left to itself.
    model = shutil.copytree(tiny, arc.folder / "model")
    (model / "generation_config.json").write_text('{"temperature": 0.6, "top_p": 0.3, "top_k": 1}')
    with arc.background("rl", *SERVER, *options(model={"name": "model"})) as job:
        wait_for(lambda: arc.steps("rl") >= 2, job)
        family = psutil.Process(job.pid).children()
        (server,) = [child for child in family if "--enable-lora" in child.cmdline()]
        server.kill()
        wait_for(lambda: arc.steps("rl") >= 7, job)
        family = psutil.Process(job.pid).children(recursive=True)
        text = job.communicate()[1]
    assert job.returncode == 0 and "is back" in text, text
    assert all(not each.is_running() or each.status() == "zombie" for each in family)
    metrics = read_lines(arc.folder / "run/rl/metrics.jsonl")
    print(text, *metrics, sep="\n")
    assert all(line["failed_episodes"] == 0 and line["sampler_gap"] < 0.1 for line in metrics)
    assert metrics[0]["mixed_groups"] > 0 and metrics[-1]["reward"] > 0.8


@needs_vllm
def test_eval_starts_vllm_and_its_greedy_episodes_are_the_built_in_samplers(trained, tmp_path):
    arc = type(trained)(shutil.copytree(trained.folder, tmp_path / "copy"))
    shutil.rmtree(arc.folder / "run/eval", ignore_errors=True)
    greedy = [
        "eval",
        "run.toml",
        "--checkpoint=rl",
        *options(eval={"temperature": 0, "samples": 1, "logprobs": True}),
    ]
    arc(*greedy)
    text = arc(*greedy, *SERVER, *options(eval={"sampler": "servers"})).stderr
    assert all("tasks overlap" in line for line in text.splitlines() if "warning" in line)
    lines = read_lines(arc.folder / "run/eval/rl/episodes.jsonl")
    ours, theirs = (sorted(half, key=lambda e: e["input_ids"]) for half in (lines[:2], lines[2:]))
    for own, other in zip(ours, theirs, strict=True):
        assert own["input_ids"] == other["input_ids"] and len(own["trained_spans"]) == 2
        assert own["sampler_logprobs"] == pytest.approx(other["sampler_logprobs"], abs=0.1)


@needs_vllm
def test_vllm_serves_a_merged_export_and_an_exported_adapter(after_sft):
    arc = after_sft
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    arc("export", "run.toml", "--out", "adapter")
    arc("export", "run.toml", "--out", "merged", "--merge")
    prompt = read_lines(arc.folder / "traces.jsonl")[0]["messages"][:1]
    first_turn = arc.json("mask", "traces.jsonl", "--model", "merged")[0]

    def assert_plays(url, model, **extra):
        status, text = ask(
            url,
            {"model": model, "temperature": 0, "max_tokens": 99, "return_token_ids": True, **extra},
        )
        assert status == 200, text
        start = first_turn["trained"].index(1)
        expected = first_turn["input_ids"][start : first_turn["trained"].index(0, start)]
        assert json.loads(text)["choices"][0]["token_ids"] == expected

    serve = ["serve", "run.toml", "--port", port, *SERVER]
    with arc.background(*serve, *options(model={"name": "merged"})) as job:
        url = job.stdout.readline().strip()
        assert_plays(f"{url}/v1/chat/completions", str(arc.folder / "merged"), messages=prompt)
        job.send_signal(signal.SIGTERM)
        assert job.wait() == 0

    with arc.background(*serve) as job:
        url = job.stdout.readline().strip()
        ask(
            f"{url}/v1/load_lora_adapter",
            {"lora_name": "a", "lora_path": str(arc.folder / "adapter")},
        )
        ids = first_turn["input_ids"][: first_turn["trained"].index(1)]
        stop = first_turn["input_ids"][-2:-1]
        assert_plays(f"{url}/v1/completions", "a", prompt=ids, stop_token_ids=stop)
        ask(f"{url}/v1/unload_lora_adapter", {"lora_name": "a"})
        with Recorder(url, str(arc.folder.parent)) as recorder:
            arc("rl", *ONE_STEP, *options(servers={"urls": recorder.url, "episodes_each": 1}))
        job.send_signal(signal.SIGTERM)
        job.wait()
    if "ARC_TRAIN_RECORD" in os.environ:
        write_lines(RECORDING, recorder.exchanges)


@needs_vllm
def test_vllms_key_does_not_guard_every_route_to_sampling_and_adapters(after_sft, monkeypatch):
    """That is why docs/clusters.md asks for a private network."""
    monkeypatch.setenv("VLLM_API_KEY", "secret")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with after_sft.background("serve", "run.toml", "--port", port, *SERVER) as job:
        url, path = job.stdout.readline().strip(), str(after_sft.folder / "run/sft/adapter")
        sample = {"prompt": [1, 2], "max_tokens": 1}
        guarded = [
            ask(f"{url}/v1/completions", sample),
            ask(f"{url}/v1/load_lora_adapter", {"lora_name": "a", "lora_path": path}),
        ]
        others = [
            ask(f"{url}/invocations", sample),
            ask(f"{url}/adapters", {"name": "a", "src": path}),
        ]
        job.send_signal(signal.SIGTERM)
        job.wait()
    assert [status for status, _ in guarded + others] == [401, 401, 200, 200], others


@needs_vllm
def test_a_model_in_vllm_teaches_through_chat_and_through_responses(arc, tiny):
    """The teacher is the tiny model, once it has learnt the coin flip under the full prompt."""
    set_up(arc.folder, tiny)
    full = options(
        harness={"prompt": "full"}, episode={"max_tokens": 3000}, distill={"tasks": "tasks.jsonl"}
    )
    arc(
        "distill",
        "run.toml",
        *full,
        *options(teacher={"api": "search"}, distill={"out": "found.jsonl"}),
    )
    openings = sorted(read_lines(arc.folder / "found.jsonl"), key=lambda each: each["task_id"])
    flips = read_lines(arc.folder / "traces.jsonl")
    for index, flip in enumerate(flips):
        flip["messages"][0], flip["tools"] = (
            openings[index // 2]["messages"][0],
            openings[0]["tools"],
        )
        flip["messages"][-1]["reasoning_content"] = "Look."
    write_lines(arc.folder / "traces.jsonl", flips)
    arc("sft", "run.toml", *full)
    arc("export", "run.toml", *full, "--merge", "--out", "teacher")

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = ["--enforce-eager", "--served-model-name=tiny", "--reasoning-parser=qwen3"]
    flags += ["--enable-auto-tool-choice", "--tool-call-parser=hermes"]
    serve = options(model={"name": "teacher"}, servers={"flags": flags})
    with arc.background("serve", "run.toml", "--port", port, *SERVER, *full, *serve) as job:
        url = job.stdout.readline().strip()
        for api in ("chat", "responses"):
            teacher = options(teacher={"api": api, "url": f"{url}/v1", "model": "tiny"})
            teacher += options(run={"dir": api}, distill={"attempts": 12}, eval={"samples": 16})
            text = arc("distill", "run.toml", *full, *teacher).stderr
            (score,) = arc.json("eval", "run.toml", "--checkpoint", "teacher", *full, *teacher)
            print(api, text, score)
            assert "earlier reasoning" not in text and 0.1 < score["pass_at_1"] < 0.9
            traces = read_lines(arc.folder / api / "traces.jsonl")
            assert len(traces) == 2
            for _, first, result, last in (trace["messages"] for trace in traces):
                assert (
                    first["reasoning_content"].strip()
                    == last["reasoning_content"].strip()
                    == "Look."
                )
                assert result["content"] == "42"
        job.send_signal(signal.SIGTERM)
        job.wait()


@needs_vllm
@pytest.mark.parametrize("architecture", ["granite", "qwen3_5"])
def test_vllm_serves_the_adapters_of_the_transformers_back_end(arc, architecture):
    # vLLM's CPU kernel for recurrent layers refuses small heads.
    heads = {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
    sizes = heads if architecture == "qwen3_5" else {}
    any_model.set_up(arc.folder, tiny_models.make(architecture, arc.folder / "model", **sizes))
    flags = ["--enforce-eager", *["--language-model-only"] * (architecture == "qwen3_5")]
    arc("sft", "run.toml", *options(sft={"steps": 10, "learning_rate": 3e-2}))
    text = arc("rl", *SERVER, *any_model.SHORT, *options(servers={"flags": flags})).stderr
    metrics = read_lines(arc.folder / "run/rl/metrics.jsonl")
    print(text, *metrics, sep="\n")
    assert "the back end is transformers" in text
    assert all(line["grad_norm"] > 0 and line["sampler_gap"] < 0.1 for line in metrics)

    # A server that ignored the adapter would be far off.
    base, ids = tiny_models.load(arc.folder / "model"), torch.arange(40, 140)[None]
    before = base(input_ids=ids).logits.log_softmax(-1)
    after = PeftModel.from_pretrained(base, arc.folder / "run/sft/adapter")(input_ids=ids).logits
    assert (after.softmax(-1) * (after.log_softmax(-1) - before).abs()).sum(-1).mean() > 0.5

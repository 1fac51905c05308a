"""A real vLLM as the sampler and as a teacher, and RL against a recording of vLLM's responses.

The tests that need a real vLLM run only if ARC_TRAIN_VLLM holds the command that starts it, up to
the model's name, as in "vllm serve". With ARC_TRAIN_RECORD=1 they also renew the recording.
"""

import json
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import time
import urllib.error
import urllib.request
from pathlib import Path
from typing import NamedTuple

import any_model
import psutil
import pytest
import tiny_models
import torch
from coin_flip import set_up, weights
from conftest import Command, options, wait_for
from http_server import JsonServer
from peft import PeftModel
from records import read_lines, write_lines

RECORDING = Path(__file__).with_name("recordings") / "vllm.jsonl"
VLLM = shlex.split(os.environ.get("ARC_TRAIN_VLLM", ""))
KEY = "secret"
needs_vllm = pytest.mark.skipif(not VLLM, reason="ARC_TRAIN_VLLM names no vLLM")

# vLLM supports LoRA only in 16 bits, and its CPU build fails on many seeded requests.
WITH_VLLM = options(
    model={"dtype": "bf16"},
    servers={"api": "vllm", "command": VLLM, "flags": "--enforce-eager", "seeds": False},
)
# The fields of a request that hold the adapter's name or folder, which no two runs share.
ADAPTER_FIELDS = ("model", "lora_name", "lora_path")


class Response(NamedTuple):
    status: int
    text: str


@pytest.fixture(autouse=True)
def known_key(monkeypatch):
    """Without this variable, `serve` makes up a key."""
    monkeypatch.setenv("VLLM_API_KEY", KEY)


def send(url, body, key=KEY):
    """POSTs `body` as JSON, or GETs `url` if `body` is None. No proxy is used."""
    data = body and json.dumps(body).encode()
    request = urllib.request.Request(url, data, {"content-type": "application/json"})
    if key:
        request.add_header("authorization", f"Bearer {key}")
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        response = opener.open(request)
    except urllib.error.HTTPError as error:
        response = error
    return Response(response.status, response.read().decode())


def without_adapter_fields(body):
    return {key: value for key, value in (body or {}).items() if key not in ADAPTER_FIELDS}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def is_healthy(port):
    try:
        return send(f"http://127.0.0.1:{port}/health", None).status == 200
    except OSError:
        time.sleep(1)
        return False


def serve_command():
    return ["serve", "run.toml", "--port", free_port(), *WITH_VLLM]


def served_url(job):
    """Waits until `serve` prints the URL of its server."""
    return job.stdout.readline().strip()


def terminate(job):
    """Returns the exit status."""
    job.send_signal(signal.SIGTERM)
    return job.wait()


def run_recorded_step(arc, server):
    """Runs the RL step of the recording. Its episodes play one at a time, in a fixed order."""
    servers = {"api": "vllm", "seeds": False, "urls": server.url, "episodes_each": 1}
    arc("rl", *options(rl={"steps": 1, "groups": 1}, servers=servers))


class Recorder(JsonServer):
    """A proxy that records its exchanges with `target_url`, leaving out the text `local_path`."""

    def __init__(self, target_url, local_path):
        super().__init__()
        self.target_url = target_url
        self.local_path = local_path
        self.exchanges = []

    def answer(self, path, body):
        response = send(self.target_url + path, body)
        self.exchanges.append(
            {
                "path": path,
                "body": without_adapter_fields(body),
                "status": response.status,
                "text": response.text.replace(self.local_path, ""),
            }
        )
        return response


class Replay(JsonServer):
    """Gives each recorded response once, and only to a request that equals the recorded request."""

    def __init__(self):
        super().__init__()
        self.unused = read_lines(RECORDING)

    def answer(self, path, body):
        for exchange in self.unused:
            if exchange["path"] == path and exchange["body"] == without_adapter_fields(body):
                self.unused.remove(exchange)
                return exchange["status"], self.with_current_adapter_name(exchange["text"])
        return 400, {"message": "this request was not recorded"}

    def with_current_adapter_name(self, text):
        # The run loads at most one adapter.
        name = "".join(body["lora_name"] for body in self.bodies("/load_lora_adapter"))
        return re.sub(r"step-1-\w{16}", name, text)


def test_rl_trains_on_the_recorded_answers_of_vllm(after_sft):
    with Replay() as server:
        run_recorded_step(after_sft, server)
    assert server.unused == []

    _probe, *turns = [
        json.loads(exchange["text"])
        for exchange in read_lines(RECORDING)
        if exchange["path"] == "/v1/completions"
    ]
    (step,) = read_lines(after_sft.folder / "run/rl/metrics.jsonl")
    assert step["sampled_tokens"] == sum(turn["usage"]["completion_tokens"] for turn in turns)
    assert 0 < step["reward"] < 1
    assert step["grad_norm"] > 0
    assert step["sampler_gap"] < 0.05


@needs_vllm
def test_rl_starts_vllm_and_learns_through_a_restart_of_it(after_sft, tiny):
    arc = after_sft
    # vLLM would sample with these settings if the requests did not override them.
    model = shutil.copytree(tiny, arc.folder / "model")
    (model / "generation_config.json").write_text('{"temperature": 0.6, "top_p": 0.3, "top_k": 1}')

    with arc.background("rl", *WITH_VLLM, *options(model={"name": "model"})) as job:
        wait_for(lambda: arc.steps("rl") >= 2, job)
        children = psutil.Process(job.pid).children()
        (server,) = [child for child in children if "--enable-lora" in child.cmdline()]
        server.kill()

        wait_for(lambda: arc.steps("rl") >= 7, job)
        descendants = psutil.Process(job.pid).children(recursive=True)
        _, stderr = job.communicate()

    assert job.returncode == 0, stderr
    assert "is back" in stderr
    assert all(not process.is_running() or process.status() == "zombie" for process in descendants)

    metrics = read_lines(arc.folder / "run/rl/metrics.jsonl")
    print(stderr, *metrics, sep="\n")
    assert all(line["failed_episodes"] == 0 and line["sampler_gap"] < 0.1 for line in metrics)
    assert metrics[0]["mixed_groups"] > 0
    assert metrics[-1]["reward"] > 0.8


@needs_vllm
def test_eval_starts_vllm_and_its_greedy_episodes_are_the_built_in_samplers(trained, tmp_path):
    arc = Command(shutil.copytree(trained.folder, tmp_path / "copy"))
    shutil.rmtree(arc.folder / "run/eval", ignore_errors=True)
    evaluate = ["eval", "run.toml", "--checkpoint=rl"]
    evaluate += options(eval={"temperature": 0, "samples": 1, "logprobs": True})

    arc(*evaluate)
    stderr = arc(*evaluate, *WITH_VLLM, *options(eval={"sampler": "servers"})).stderr
    assert all("tasks overlap" in line for line in stderr.splitlines() if "warning" in line)

    episodes = read_lines(arc.folder / "run/eval/rl/episodes.jsonl")
    built_in_episodes = sorted(episodes[:2], key=lambda episode: episode["input_ids"])
    vllm_episodes = sorted(episodes[2:], key=lambda episode: episode["input_ids"])
    for built_in, vllm in zip(built_in_episodes, vllm_episodes, strict=True):
        assert built_in["input_ids"] == vllm["input_ids"]
        assert len(built_in["trained_spans"]) == 2
        assert built_in["sampler_logprobs"] == pytest.approx(vllm["sampler_logprobs"], abs=0.1)


def greedy_ids(url, model, **fields):
    request = {"model": model, "temperature": 0, "max_tokens": 99, "return_token_ids": True}
    response = send(url, request | fields)
    assert response.status == 200, response.text
    return json.loads(response.text)["choices"][0]["token_ids"]


@needs_vllm
def test_vllm_serves_a_merged_export_and_an_exported_adapter(after_sft):
    arc = after_sft
    arc("export", "run.toml", "--out", "adapter")
    arc("export", "run.toml", "--out", "merged", "--merge")

    # Both exports should reproduce the first turn of a trace that they were trained on.
    prompt_messages = read_lines(arc.folder / "traces.jsonl")[0]["messages"][:1]
    masked = arc.json("mask", "traces.jsonl", "--model", "merged")[0]
    turn_start = masked["trained"].index(1)
    turn_end = masked["trained"].index(0, turn_start)
    prompt_ids = masked["input_ids"][:turn_start]
    expected_ids = masked["input_ids"][turn_start:turn_end]
    stop_ids = masked["input_ids"][-2:-1]

    with arc.background(*serve_command(), *options(model={"name": "merged"})) as job:
        url = served_url(job)
        merged = str(arc.folder / "merged")
        ids = greedy_ids(f"{url}/v1/chat/completions", merged, messages=prompt_messages)
        assert ids == expected_ids
        assert terminate(job) == 0

    with arc.background(*serve_command()) as job:
        url = served_url(job)
        adapter = {"lora_name": "a", "lora_path": str(arc.folder / "adapter")}
        send(f"{url}/v1/load_lora_adapter", adapter)
        ids = greedy_ids(f"{url}/v1/completions", "a", prompt=prompt_ids, stop_token_ids=stop_ids)
        assert ids == expected_ids
        send(f"{url}/v1/unload_lora_adapter", {"lora_name": "a"})

        # The running server also gives the recording that `Replay` uses.
        with Recorder(url, str(arc.folder.parent)) as recorder:
            run_recorded_step(arc, recorder)
        terminate(job)

    if "ARC_TRAIN_RECORD" in os.environ:
        write_lines(RECORDING, recorder.exchanges)


@needs_vllm
def test_vllms_key_does_not_guard_every_route_to_sampling_and_adapters(after_sft):
    """The unguarded routes are why docs/gpus.md asks for a private network."""
    adapter = str(after_sft.folder / "run/sft/adapter")
    sample = {"prompt": [1, 2], "max_tokens": 1}

    with after_sft.background(*serve_command()) as job:
        url = served_url(job)
        guarded = [
            send(f"{url}/v1/completions", sample, key=None),
            send(f"{url}/v1/load_lora_adapter", {"lora_name": "a", "lora_path": adapter}, key=None),
        ]
        unguarded = [
            send(f"{url}/invocations", sample, key=None),
            send(f"{url}/adapters", {"name": "a", "src": adapter}, key=None),
        ]
        terminate(job)

    assert [response.status for response in guarded] == [401, 401], guarded
    assert [response.status for response in unguarded] == [200, 200], unguarded


def export_coin_flip_teacher(arc, full_prompt):
    """Trains the tiny model on the coin flip under the full prompt, and exports it to teacher/."""
    # The search teacher's traces supply the full prompt and the tools of each task.
    search = options(teacher={"api": "search"}, distill={"out": "found.jsonl"})
    arc("distill", "run.toml", *full_prompt, *search)
    found = sorted(read_lines(arc.folder / "found.jsonl"), key=lambda trace: trace["task_id"])

    # The coin flip has two traces for each task.
    traces = read_lines(arc.folder / "traces.jsonl")
    for index, trace in enumerate(traces):
        trace["messages"][0] = found[index // 2]["messages"][0]
        trace["tools"] = found[0]["tools"]
        trace["messages"][-1]["reasoning_content"] = "Look."
    write_lines(arc.folder / "traces.jsonl", traces)

    arc("sft", "run.toml", *full_prompt)
    arc("export", "run.toml", *full_prompt, "--merge", "--out", "teacher")


@needs_vllm
def test_a_model_in_vllm_teaches_through_chat_and_through_responses(arc, tiny):
    set_up(arc.folder, tiny)
    full_prompt = options(
        harness={"prompt": "full"}, episode={"max_tokens": 3000}, distill={"tasks": "tasks.jsonl"}
    )
    export_coin_flip_teacher(arc, full_prompt)

    flags = ["--enforce-eager", "--served-model-name=tiny", "--reasoning-parser=qwen3"]
    flags += ["--enable-auto-tool-choice", "--tool-call-parser=hermes"]
    as_teacher = options(model={"name": "teacher"}, servers={"flags": flags})
    with arc.background(*serve_command(), *full_prompt, *as_teacher) as job:
        url = served_url(job)
        for api in ("chat", "responses"):
            settings = full_prompt + options(
                teacher={
                    "api": api,
                    "url": f"{url}/v1",
                    "model": "tiny",
                    "key_variable": "VLLM_API_KEY",
                },
                run={"dir": api},
                distill={"attempts": 12},
                eval={"samples": 16},
            )
            stderr = arc("distill", "run.toml", *settings).stderr
            (score,) = arc.json("eval", "run.toml", "--checkpoint", "teacher", *settings)
            print(api, stderr, score)
            assert "earlier reasoning" not in stderr
            assert 0.1 < score["pass_at_1"] < 0.9

            traces = read_lines(arc.folder / api / "traces.jsonl")
            assert len(traces) == 2
            for trace in traces:
                _prompt, call, result, answer = trace["messages"]
                assert call["reasoning_content"].strip() == "Look."
                assert result["content"] == "42"
                assert answer["reasoning_content"].strip() == "Look."
        terminate(job)


@needs_vllm
def test_a_teacher_in_vllm_scores_as_the_local_teacher_does(after_sft):
    arc = after_sft
    arc("sft", "run.toml", *options(run={"dir": "brief"}, sft={"steps": 15}))
    arc("export", "run.toml", "--set=run.dir=brief", "--merge", "--out=teacher")

    def teacher_kl(name, **teacher):
        """Each run plays the same episodes."""
        settings = options(run={"dir": name}, sampler={"deterministic": True})
        settings += options(rl={"steps": 1, "start_from": "run/sft/adapter"})
        (step,) = arc.json("rl", "run.toml", *settings, *options(**{"rl.distill": teacher}))
        return step["teacher_kl"], weights(arc.folder / name / "rl")

    # `serve` turns LoRA on, and vLLM's CPU build then crashes when it scores a prompt.
    port = free_port()
    line = [*VLLM, "teacher", "--host=127.0.0.1", f"--port={port}", "--dtype=bfloat16"]
    line += ["--enforce-eager", "--max-model-len=257"]
    with subprocess.Popen(line, cwd=arc.folder) as server:
        try:
            wait_for(lambda: is_healthy(port), server)
            settings = {"url": f"http://127.0.0.1:{port}", "key_variable": "VLLM_API_KEY"}
            served, served_weights = teacher_kl("served", retries=0, **settings)
        finally:
            server.terminate()
    local, local_weights = teacher_kl("local", model="teacher")

    print(f"teacher_kl is {served:.4f} from vLLM in bf16, and {local:.4f} from the local teacher")
    assert local > 0.3
    assert served == pytest.approx(local, abs=0.02)
    start = weights(arc.folder / "run/sft")
    assert torch.cosine_similarity(served_weights - start, local_weights - start, dim=0) > 0.9


def adapter_effect(model_folder, adapter_folder):
    """The expected absolute change that the adapter makes to a token's log-probability."""
    ids = torch.arange(40, 140)[None]  # [1, tokens]
    base = tiny_models.load(model_folder)
    base_logprobs = base(input_ids=ids).logits.log_softmax(-1)  # [1, tokens, vocabulary]

    adapted = PeftModel.from_pretrained(base, adapter_folder)
    logits = adapted(input_ids=ids).logits  # [1, tokens, vocabulary]
    change = (logits.log_softmax(-1) - base_logprobs).abs()
    return (logits.softmax(-1) * change).sum(-1).mean()


@needs_vllm
@pytest.mark.parametrize("architecture", ["granite", "qwen3_5"])
def test_vllm_serves_the_adapters_of_the_transformers_back_end(arc, architecture):
    sizes = {}
    flags = ["--enforce-eager"]
    if architecture == "qwen3_5":
        # vLLM's CPU kernel for recurrent layers refuses small heads.
        sizes = {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
        flags.append("--language-model-only")
    any_model.set_up(arc.folder, tiny_models.make(architecture, arc.folder / "model", **sizes))

    arc("sft", "run.toml", *options(sft={"steps": 10, "learning_rate": 3e-2}))
    stderr = arc("rl", *WITH_VLLM, *any_model.SHORT, *options(servers={"flags": flags})).stderr
    metrics = read_lines(arc.folder / "run/rl/metrics.jsonl")
    print(stderr, *metrics, sep="\n")
    assert "the back end is transformers" in stderr
    assert all(line["grad_norm"] > 0 and line["sampler_gap"] < 0.1 for line in metrics)

    # A server that ignored the adapter would have had a far larger gap.
    assert adapter_effect(arc.folder / "model", arc.folder / "run/sft/adapter") > 0.5

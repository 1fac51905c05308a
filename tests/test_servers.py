"""RL and evaluation through sampling servers, and their faults. test_vllm.py has a real one."""

import json
import re
import shutil
import signal
import sys
from collections import Counter
from pathlib import Path

import coin_flip
import psutil
import pytest
import sampling_server
from conftest import options, wait_for
from http_server import CutConnectionError
from records import flip_task, read_lines, write_lines
from safetensors.torch import load_file, save_file
from sampling_server import SamplingServer

pytestmark = pytest.mark.slow
SMALL = options(rl={"steps": 3, "group_size": 4, "refills": 1})


def command(*servers, **settings):
    urls = [server.url for server in servers]
    return ["rl", "run.toml", *SMALL, *options(servers={"api": "vllm", "urls": urls, **settings})]


def metrics(arc):
    return read_lines(arc.folder / "run/rl/metrics.jsonl")


def loaded(server):
    return [body["lora_name"] for body in server.bodies("/load_lora_adapter")]


@pytest.mark.parametrize("api", ["vllm", "sglang"])
def test_on_policy_episodes_stay_on_one_server_and_no_name_is_used_twice(after_sft, tiny, api):
    arc = after_sft
    with SamplingServer(tiny) as a, SamplingServer(tiny) as b:
        done = arc(*command(a, b, api=api, staleness=0), env={"VLLM_API_KEY": "sesame"})
        # The server's log-probabilities are the trainer's only if it has each step's adapter.
        assert all(line["staleness"] == 0 and line["sampler_gap"] < 1e-4 for line in metrics(arc))
        assert metrics(arc)[0]["grad_norm"] > 0

        def prompts(server):
            bodies = server.bodies("/completions") + server.bodies("/generate")
            return Counter(len(body.get("prompt") or body["input_ids"]) for body in bodies)

        # Each server has as many second turns as first ones, but for a probe of each adapter and
        # for the odd episode that does not have two turns.
        episodes = [e for path in arc.folder.glob("run/rl/episodes/*") for e in read_lines(path)]
        odd = sum(abs(len(episode["trained_spans"]) - 2) for episode in episodes)
        for server in (a, b):
            turns = prompts(server).total() - len(loaded(server))
            first = prompts(server)[min(prompts(server))] - len(loaded(server))
            assert first > 4 and abs(turns - 2 * first) <= odd
        shutil.rmtree(arc.folder / "run/rl")
        arc(*command(a, api=api), *options(rl={"steps": 1}), env={"VLLM_API_KEY": "sesame"})
    assert len(set(loaded(a))) == len(loaded(a)) > len(loaded(b)) > 1
    assert not a.models and not list((arc.folder / "run/rl/serving").iterdir())
    assert a.keys == {"Bearer sesame"} and "sesame" not in done.stderr

    asked = (
        a.bodies("/completions") or [body["sampling_params"] for body in a.bodies("/generate")]
    )[0]
    whole = {"temperature": 1, "top_p": 1, "min_p": 0, "repetition_penalty": 1}
    assert asked.items() >= {**whole, "top_k": 0 if api == "vllm" else -1}.items()


def test_sampling_runs_ahead_by_no_more_than_the_staleness(after_sft, tiny):
    with SamplingServer(tiny) as server:
        after_sft(*command(server, staleness=2), *options(rl={"steps": 4, "learning_rate": 2e-4}))
    ages = [line["staleness"] for line in metrics(after_sft)]
    gaps = [line["sampler_gap"] for line in metrics(after_sft)]
    assert ages[0] == 0 and max(ages) in (1, 2) and gaps[0] < 1e-4 < max(gaps)


def test_a_server_that_samples_the_base_stops_the_run_even_for_a_faint_adapter(after_sft, tiny):
    path = after_sft.folder / "run/sft/adapter/adapter_model.safetensors"
    save_file({name: 0.03 * matrix for name, matrix in load_file(path).items()}, path)
    path.with_name("checksums.json").unlink()
    with SamplingServer(tiny) as right, SamplingServer(tiny, ignores_adapters=True) as wrong:
        text = after_sft(*command(right, wrong), status=1).stderr
    assert f"{wrong.url} accepted the adapter but samples from the base" in text
    assert float(text.split("adapter's by ")[1].split()[0]) < 0.1
    assert metrics(after_sft) == []


def test_a_server_that_turns_to_another_model_stops_the_run_before_the_update(after_sft, tiny):
    class Turncoat(SamplingServer):
        def route(self, path, body):
            status, answer = super().route(path, body)
            if path == "/completions" and len(self.bodies(path)) > 1:
                logprobs = answer["choices"][0]["logprobs"]["token_logprobs"]
                logprobs[:] = [logprob - 0.5 for logprob in logprobs]
            return status, answer

    with Turncoat(tiny) as server:
        text = after_sft(*command(server, staleness=0), status=1).stderr
    assert "differ from the trainer's by 0.50 a token" in text
    assert not (after_sft.folder / "run/rl/adapter").exists()


@pytest.mark.parametrize(
    ("card", "model", "expected"),
    [
        ({"root": "Qwen/Qwen3-14B-AWQ"}, {}, 'quantised by awq.*add "quantization"'),
        ({}, {"quantization": "nf4"}, 'in NF4.*add "quantization"'),
        ({"max_model_len": 9000}, {}, 'has YaRN.*add "yarn"'),
        ({}, {"yarn.factor": 2}, 'lack the trainer\'s YaRN.*add "yarn"'),
        ({"max_model_len": 100}, {}, "takes 100 tokens, and an episode may have 256"),
    ],
)
def test_another_base_is_refused(after_sft, tiny, card, model, expected):
    model = model | {"allow_different": ["quantization", "yarn"]}
    with SamplingServer(tiny, card=card) as server:
        assert re.search(expected, after_sft.refusal(*command(server), *options(model=model)), re.S)


def test_another_base_can_be_allowed_by_name(after_sft, tiny):
    settings = options(model={"quantization": "nf4", "allow_different": "quantization"})
    settings += options(rl={"steps": 1})
    with SamplingServer(tiny) as server:
        done = after_sft(*command(server, allow_different="quantization"), *settings)
    assert "a little off-policy" in done.stderr and metrics(after_sft)[0]["sampler_gap"] > 1e-4


def test_errors_cut_replies_aborts_and_a_dead_server_cost_no_episode(after_sft, tiny):
    class Flaky(SamplingServer):
        def route(self, path, body):
            self.turns = getattr(self, "turns", 0) + (path == "/completions")
            fault = self.turns if path == "/completions" else 0
            if fault == 3:
                return 500, {"message": "flat, as older versions have it"}
            if fault == 7:
                raise CutConnectionError
            status, answer = super().route(path, body)
            if fault == 9:
                answer["choices"][0]["logprobs"]["token_logprobs"][0] = float("nan")
            if fault == 11:
                answer["choices"][0].update(
                    finish_reason="abort", token_ids=[1], logprobs={"token_logprobs": [-1]}
                )
            return status, answer

    class Dying(SamplingServer):
        def route(self, path, body):
            if len(self.bodies("/completions")) > 3:
                raise CutConnectionError
            return super().route(path, body)

    with Flaky(tiny) as flaky, Dying(tiny) as dying:
        text = after_sft(*command(flaky, dying, staleness=0)).stderr
    assert f"{dying.url}/v1/models does not answer" in text and flaky.turns > 11
    for line in metrics(after_sft):
        assert line["episodes"] == 4 * line["groups"] and line["out_of_tokens"] < 0.2
        assert line["sampler_gap"] < 1e-4


def test_when_all_servers_stay_down_the_run_saves_and_ends(after_sft, tiny):
    class Leaving(SamplingServer):
        def route(self, path, body):
            if after_sft.steps("rl") > 0:
                raise CutConnectionError
            return super().route(path, body)

    with Leaving(tiny) as server:
        settings = options(rl={"checkpoint_every": 99})
        text = after_sft(
            *command(server, staleness=0, patience_seconds=1), *settings, status=1
        ).stderr
    assert "no server is up" in text and "step 1 is saved" in text


def test_rl_starts_its_server_starts_it_again_and_stops_it(after_sft):
    arc, starts = after_sft, after_sft.folder / "starts.jsonl"
    own = command(
        command=[sys.executable, str(Path(sampling_server.__file__))], flags="--extra", staleness=0
    )
    with arc.background(*own, *options(rl={"steps": 999, "learning_rate": 1e-5})) as job:
        wait_for(lambda: arc.steps("rl") >= 1, job)
        psutil.Process(read_lines(starts)[0]["pid"]).kill()
        wait_for(lambda: arc.steps("rl") >= 3, job)
        job.send_signal(signal.SIGINT)
        text = job.communicate()[1]
    assert job.returncode == 130 and "is back" in text and "is saved" in text
    assert all(line["failed_episodes"] == 0 for line in metrics(arc))
    first, second = read_lines(starts)
    assert not psutil.pid_exists(second["pid"])
    flags = " ".join(first["flags"])
    for flag in ("--enable-lora", "--max-lora-rank 16", "--max-model-len 256", "--host 127.0.0.1"):
        assert flag in flags
    assert flags.endswith("--extra") and first["loads"] == "1"


def test_a_server_that_cannot_start_is_named_with_its_last_words(after_sft):
    assert "cannot start `no-such-program`" in after_sft.refusal(
        *command(command="no-such-program")
    )
    failing = [sys.executable, "-c", "raise SystemExit('no GPU')"]
    text = after_sft(*command(command=failing), status=1).stderr
    assert (
        "a server has ended (exit status: 1): no GPU" in text and "its log is run/servers/" in text
    )


def episodes_of(arc, checkpoint):
    lines = read_lines(arc.folder / f"run/eval/{checkpoint}/episodes.jsonl")
    return [line["input_ids"] for line in lines]


@pytest.mark.parametrize("api", ["vllm", "sglang"])
def test_eval_watch_and_solve_sample_through_servers_if_they_are_told_to(after_sft, tiny, api):
    arc, greedy = after_sft, options(eval={"temperature": 0, "samples": 1})
    arc("eval", "run.toml", *greedy)
    expected = {name: sorted(episodes_of(arc, name)) for name in ("base", "sft")}
    with SamplingServer(tiny) as server:
        remote = options(servers={"api": api, "urls": server.url}, eval={"sampler": "servers"})
        text = arc("eval", "run.toml", *greedy, *remote).stderr
        assert all("trained on" in line for line in text.splitlines() if "warning" in line)
        assert "parameters" not in text and not server.models
        assert {name: sorted(episodes_of(arc, name)[2:]) for name in expected} == expected

        write_lines(arc.folder / "task.json", [flip_task(1, 2)])
        truncated = {"temperature": 0.7, "top_k": 20, "top_p": 0.9, "min_p": 0.05}
        remote += options(eval={"samples": 1, **truncated})
        for command in (
            ["solve", "task.json", "--config"],
            ["eval", "--watch", "--stop-when-idle=1"],
        ):
            before = len(server.bodies("/completions") + server.bodies("/generate"))
            arc(*command, "run.toml", *remote)
            bodies = server.bodies("/completions") + server.bodies("/generate")
            assert len(bodies) > before
            assert bodies[-1].get("sampling_params", bodies[-1]).items() >= truncated.items()


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ({"card": {"root": "other"}}, "serves `base`"),
        ({"ignores_adapters": True}, "exactly the base's log-probabilities"),
    ],
)
def test_eval_refuses_a_server_with_another_model_or_without_the_adapter(
    after_sft, tiny, fault, said
):
    with SamplingServer(tiny, **fault) as server:
        remote = options(servers={"api": "vllm", "urls": server.url})
        remote += options(eval={"sampler": "servers", "samples": 1})
        assert said in after_sft.refusal("eval", "run.toml", "--checkpoint=sft", *remote)
    stored = after_sft.folder.glob("run/eval/sft/*.json*")
    assert not any(path.stat().st_size for path in stored)


def test_a_model_that_is_stored_quantised_is_the_same_on_a_server_with_its_folder(arc, tiny):
    model = shutil.copytree(tiny, arc.folder / "model")
    config = json.loads((model / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "mxfp4"}
    (model / "config.json").write_text(json.dumps(config))
    coin_flip.set_up(arc.folder, model)
    with SamplingServer(tiny, card={"root": str(model)}) as server:
        remote = options(servers={"api": "vllm", "urls": server.url})
        remote += options(eval={"sampler": "servers", "samples": 1}, episode={"max_tokens": 96})
        (result,) = arc.json("eval", "run.toml", "--checkpoint=base", *remote)
    assert result["episodes"] == 2


def test_sglangs_adapter_calls_carry_its_admin_key(after_sft, tiny):
    with SamplingServer(tiny) as server:
        keys = {"VLLM_API_KEY": "user", "SGLANG_ADMIN_API_KEY": "admin"}
        after_sft(*command(server, api="sglang"), "--set=rl.steps=1", env=keys)
    by_path = {path: key for (path, _), key in zip(server.requests, server.bearers, strict=True)}
    assert by_path["/load_lora_adapter"] == by_path["/unload_lora_adapter"] == "Bearer admin"
    assert by_path["/generate"] == "Bearer user"


def test_a_server_starts_with_its_own_programs_on_the_path_and_without_our_allocator(after_sft):
    own = command(api="sglang", command=[sys.executable, sampling_server.__file__])
    env = {"PATH": "/usr/bin:/bin", "PYTORCH_ALLOC_CONF": "expandable_segments:True"}
    after_sft(*own, "--set=rl.steps=1", env=env)
    given = read_lines(after_sft.folder / "starts.jsonl")[0]["env"]
    assert given["PATH"].startswith(f"{Path(sys.executable).parent}:")
    assert given["PYTORCH_ALLOC_CONF"] is None and len(given["SGLANG_ADMIN_API_KEY"]) == 32


def test_a_server_that_gets_the_adapter_late_is_probed_before_the_update(after_sft, tiny):
    class Late(SamplingServer):
        def route(self, path, body):
            # Until the other has had its probe, and its first episode.
            if path == "/load_lora_adapter" and len(early.bodies("/completions")) < 2:
                raise CutConnectionError
            return super().route(path, body)

    class Early(SamplingServer):
        def route(self, path, body):
            # From then on it is down, so the late one has to play.
            if len(self.bodies("/completions")) > 2:
                raise CutConnectionError
            return super().route(path, body)

    with Early(tiny) as early, Late(tiny, ignores_adapters=True) as late:
        text = after_sft(*command(early, late, staleness=0), status=1).stderr
    assert f"{late.url} accepted the adapter but samples from the base" in text
    assert metrics(after_sft) == []


def test_plan_names_what_rl_would_find_only_at_its_start(after_sft):
    plan = ["plan", "run.toml", *options(servers={"api": "vllm", "command": sys.executable})]
    for change, cause in [
        ({"servers": {"command": "no-such-program"}}, "`no-such-program` is not installed"),
        ({"rl": {"start_from": "gone"}}, "`rl.start_from`: gone holds no adapter"),
        ({"devices": {"rl": [0, 1], "servers": [1, 2]}}, "GPU 1 is both"),
    ]:
        assert cause in after_sft.refusal(*plan, *options(**change))
    # An episode's cache is 2 layers x 2 x 32 x 4 bytes x 4,096 tokens: 2 MiB, in 90% of a GiB.
    crowded = options(servers={"episodes_each": 500}, episode={"max_tokens": 4096})
    assert "has room for 460 whole episodes" in after_sft(*plan, *crowded, "--gpu=1").stderr

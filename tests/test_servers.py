"""RL and evaluation through stand-in sampling servers, including servers that fail.

test_vllm.py tests against a real server.
"""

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
import yaml
from conftest import options, wait_for
from http_server import CutConnectionError
from records import flip_task, read_lines, write_lines
from safetensors.torch import load_file, save_file
from sampling_server import SamplingServer

pytestmark = pytest.mark.slow

SMALL_RUN = options(rl={"steps": 3, "group_size": 4, "refills": 1})
ONE_STEP = options(rl={"steps": 1})
STAND_IN_COMMAND = [sys.executable, sampling_server.__file__]

# A server's program that records how it was started in start.json, and then ends.
RECORD_START = """
import json, os, sys
from pathlib import Path

start = {"arguments": sys.argv, "vllm_key": os.environ.get("VLLM_API_KEY")}
if "--config" in sys.argv:
    config = Path(sys.argv[sys.argv.index("--config") + 1])
    start["config"] = {"path": str(config), "mode": config.stat().st_mode & 0o777}
    start["config"]["text"] = config.read_text()

# A restarted copy may be killed while it writes, and must not leave half a record.
Path("start.draft").write_text(json.dumps(start))
Path("start.draft").replace("start.json")
"""


def rl_command(*servers, **settings):
    """The arguments of a small RL run on `servers`. `settings` go into `[servers]`."""
    urls = [server.url for server in servers]
    server_options = options(servers={"api": "vllm", "urls": urls, **settings})
    return ["rl", "run.toml", *SMALL_RUN, *server_options]


def eval_options(server, api="vllm"):
    """The options that make an evaluation take one sample of each task from `server`."""
    return options(
        servers={"api": api, "urls": server.url}, eval={"sampler": "servers", "samples": 1}
    )


def metrics(arc):
    return read_lines(arc.folder / "run/rl/metrics.jsonl")


def loaded_names(server):
    return [body["lora_name"] for body in server.bodies("/load_lora_adapter")]


def sampling_requests(server):
    """The bodies of the requests for a turn, in vLLM's format or SGLang's."""
    return server.bodies("/completions") + server.bodies("/generate")


def sampling_settings(request):
    """SGLang nests the sampling settings, and vLLM has them at the top level."""
    return request.get("sampling_params", request)


def assert_episodes_stayed_on_their_servers(arc, servers):
    """An episode has two turns, so each server must have had as many second turns as first turns.

    The count allows for one probe of each adapter, and for episodes that do not have two turns.
    """
    episode_files = arc.folder.glob("run/rl/episodes/*")
    episodes = [episode for path in episode_files for episode in read_lines(path)]
    tolerance = sum(abs(len(episode["trained_spans"]) - 2) for episode in episodes)

    for server in servers:
        prompts = [body.get("prompt") or body["input_ids"] for body in sampling_requests(server)]
        requests_by_length = Counter(map(len, prompts))
        probes = len(loaded_names(server))
        turns = len(prompts) - probes
        first_turns = requests_by_length[min(requests_by_length)] - probes
        assert first_turns > 4
        assert abs(turns - 2 * first_turns) <= tolerance


@pytest.mark.parametrize("api", ["vllm", "sglang"])
def test_on_policy_episodes_stay_on_one_server_and_no_name_is_used_twice(after_sft, tiny, api):
    arc = after_sft
    env = {"VLLM_API_KEY": "sesame"}
    with SamplingServer(tiny) as first, SamplingServer(tiny) as second:
        stderr = arc(*rl_command(first, second, api=api, staleness=0), env=env).stderr
        # A server's log-probabilities match the trainer's only if it has each step's adapter.
        assert all(line["staleness"] == 0 and line["sampler_gap"] < 1e-4 for line in metrics(arc))
        assert metrics(arc)[0]["grad_norm"] > 0
        assert_episodes_stayed_on_their_servers(arc, [first, second])

        # A second run repeats step 1, but must not repeat the name of its adapter.
        shutil.rmtree(arc.folder / "run/rl")
        arc(*rl_command(first, api=api), *ONE_STEP, env=env)

    names = loaded_names(first)
    assert len(set(names)) == len(names) > len(loaded_names(second)) > 1

    # Every adapter has been removed from the server and the disk.
    assert not first.models
    assert not list((arc.folder / "run/rl/serving").iterdir())

    assert first.keys == {"Bearer sesame"}
    assert "sesame" not in stderr

    no_truncation = {"temperature": 1, "top_p": 1, "min_p": 0, "repetition_penalty": 1}
    no_truncation["top_k"] = 0 if api == "vllm" else -1
    assert sampling_settings(sampling_requests(first)[0]).items() >= no_truncation.items()


def test_sampling_runs_ahead_by_no_more_than_the_staleness(after_sft, tiny):
    with SamplingServer(tiny) as server:
        training = options(rl={"steps": 4, "learning_rate": 2e-4})
        after_sft(*rl_command(server, staleness=2), *training)

    staleness = [line["staleness"] for line in metrics(after_sft)]
    assert staleness[0] == 0
    assert max(staleness) in (1, 2)

    gaps = [line["sampler_gap"] for line in metrics(after_sft)]
    assert gaps[0] < 1e-4 < max(gaps)


def test_a_server_that_samples_the_base_stops_the_run_even_for_a_faint_adapter(after_sft, tiny):
    path = after_sft.folder / "run/sft/adapter/adapter_model.safetensors"
    save_file({name: 0.03 * matrix for name, matrix in load_file(path).items()}, path)
    path.with_name("checksums.json").unlink()

    with SamplingServer(tiny) as right, SamplingServer(tiny, ignores_adapters=True) as wrong:
        stderr = after_sft(*rl_command(right, wrong), status=1).stderr

    assert f"{wrong.url} accepted the adapter but samples from the base" in stderr
    reported_gap = float(stderr.split("adapter's by ")[1].split()[0])
    assert reported_gap < 0.1
    assert metrics(after_sft) == []


def test_a_server_that_turns_to_another_model_stops_the_run_before_the_update(after_sft, tiny):
    class ChangesAfterTheProbe(SamplingServer):
        def route(self, path, body):
            status, response = super().route(path, body)
            if path == "/completions" and len(self.bodies(path)) > 1:
                logprobs = response["choices"][0]["logprobs"]["token_logprobs"]
                logprobs[:] = [logprob - 0.5 for logprob in logprobs]
            return status, response

    with ChangesAfterTheProbe(tiny) as server:
        stderr = after_sft(*rl_command(server, staleness=0), status=1).stderr

    assert "differ from the trainer's by 0.50 a token" in stderr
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
def test_a_server_with_another_base_model_is_refused(after_sft, tiny, card, model, expected):
    # The trainer may differ from the SFT stage, so that only the servers' check can refuse.
    model_options = options(model=model | {"allow_different": ["quantization", "yarn"]})
    with SamplingServer(tiny, card=card) as server:
        stderr = after_sft.refusal(*rl_command(server), *model_options)

    assert re.search(expected, stderr, re.S)


def test_a_difference_in_the_base_model_can_be_allowed_by_name(after_sft, tiny):
    nf4 = options(model={"quantization": "nf4", "allow_different": "quantization"})
    with SamplingServer(tiny) as server:
        done = after_sft(*rl_command(server, allow_different="quantization"), *nf4, *ONE_STEP)

    assert "a little off-policy" in done.stderr
    assert metrics(after_sft)[0]["sampler_gap"] > 1e-4


def test_errors_cut_replies_aborts_and_a_dead_server_cost_no_episode(after_sft, tiny):
    class Flaky(SamplingServer):
        turns = 0

        def route(self, path, body):
            if path != "/completions":
                return super().route(path, body)

            self.turns += 1
            if self.turns == 3:
                return 500, {"message": "flat, as older versions have it"}
            if self.turns == 7:
                raise CutConnectionError

            status, response = super().route(path, body)
            if self.turns == 9:
                response["choices"][0]["logprobs"]["token_logprobs"][0] = float("nan")
            if self.turns == 11:
                response["choices"][0].update(
                    finish_reason="abort", token_ids=[1], logprobs={"token_logprobs": [-1]}
                )
            return status, response

    class Dying(SamplingServer):
        def route(self, path, body):
            if len(self.bodies("/completions")) > 3:
                raise CutConnectionError
            return super().route(path, body)

    with Flaky(tiny) as flaky, Dying(tiny) as dying:
        stderr = after_sft(*rl_command(flaky, dying, staleness=0)).stderr

    assert f"{dying.url}/v1/models does not answer" in stderr
    assert flaky.turns > 11
    for line in metrics(after_sft):
        assert line["episodes"] == 4 * line["groups"]
        assert line["out_of_tokens"] < 0.2
        assert line["sampler_gap"] < 1e-4


def test_when_all_servers_stay_down_the_run_saves_and_ends(after_sft, tiny):
    class DownAfterOneStep(SamplingServer):
        def route(self, path, body):
            if after_sft.steps("rl") > 0:
                raise CutConnectionError
            return super().route(path, body)

    with DownAfterOneStep(tiny) as server:
        command = rl_command(server, staleness=0, patience_seconds=0.1)
        stderr = after_sft(*command, *options(rl={"checkpoint_every": 99}), status=1).stderr

    assert "no server is up" in stderr
    assert "step 1 is saved" in stderr


def test_rl_starts_its_server_restarts_it_and_stops_it(after_sft):
    arc = after_sft
    starts = arc.folder / "starts.jsonl"
    command = rl_command(command=STAND_IN_COMMAND, flags="--extra", staleness=0)
    with arc.background(*command, *options(rl={"steps": 999, "learning_rate": 1e-5})) as job:
        wait_for(lambda: arc.steps("rl") >= 1, job)
        psutil.Process(read_lines(starts)[0]["pid"]).kill()
        wait_for(lambda: arc.steps("rl") >= 3, job)
        job.send_signal(signal.SIGINT)
        _, stderr = job.communicate()

    assert job.returncode == 130
    assert "is back" in stderr
    assert "is saved" in stderr
    assert all(line["failed_episodes"] == 0 for line in metrics(arc))

    first_start, restart = read_lines(starts)
    assert not psutil.pid_exists(restart["pid"])

    flags = " ".join(first_start["flags"])
    for flag in ("--enable-lora", "--max-lora-rank 16", "--max-model-len 256", "--host 127.0.0.1"):
        assert flag in flags
    assert flags.endswith("--extra")
    assert first_start["allows_lora_updates"] == "1"


def test_a_server_that_cannot_start_is_reported_with_the_last_line_of_its_log(after_sft):
    stderr = after_sft.refusal(*rl_command(command="no-such-program"))
    assert "cannot start `no-such-program`" in stderr

    failing = [sys.executable, "-c", "raise SystemExit('no GPU')"]
    stderr = after_sft(*rl_command(command=failing), status=1).stderr
    assert "a server has ended (exit status: 1): no GPU" in stderr
    assert "its log is run/servers/" in stderr


def recorded_start(arc, env=None, **settings):
    """How `rl` starts a server with these settings."""
    command = rl_command(command=[sys.executable, "-c", RECORD_START], **settings)
    arc(*command, env=env, status=1)
    return json.loads((arc.folder / "start.json").read_text())


def test_vllm_gets_its_key_in_a_variable_and_in_no_argument(after_sft):
    start = recorded_start(after_sft, api="vllm")

    key = (after_sft.folder / "run/servers/key").read_text()
    assert start["vllm_key"] == key
    assert not any(key in argument for argument in start["arguments"])


def test_sglang_gets_its_key_in_a_private_file_and_in_no_argument(after_sft):
    start = recorded_start(after_sft, api="sglang")

    key = (after_sft.folder / "run/servers/key").read_text()
    assert not any(key in argument for argument in start["arguments"])

    config = start["config"]
    assert yaml.safe_load(config["text"]) == {"api-key": key}
    assert config["mode"] == 0o600
    # SGLang refuses a config file with any other extension than YAML's.
    assert config["path"].endswith(".yaml")
    assert not Path(config["path"]).exists()


def test_a_users_sglang_config_is_merged_with_the_key_as_sglang_takes_only_one(after_sft):
    (after_sft.folder / "mine.yaml").write_text("log-level: debug")
    key = 'a "quoted": key # with YAML syntax'
    flags = ["--config", "mine.yaml", "--extra"]
    start = recorded_start(after_sft, env={"VLLM_API_KEY": key}, api="sglang", flags=flags)

    assert start["arguments"].count("--config") == 1
    assert start["arguments"][-1] == "--extra"
    assert yaml.safe_load(start["config"]["text"]) == {"log-level": "debug", "api-key": key}

    missing = rl_command(api="sglang", command=sys.executable, flags=["--config", "gone.yaml"])
    assert "cannot read gone.yaml" in after_sft.refusal(*missing)


def evaluated_ids(arc, checkpoint):
    episodes = read_lines(arc.folder / f"run/eval/{checkpoint}/episodes.jsonl")
    return [episode["input_ids"] for episode in episodes]


@pytest.mark.parametrize("api", ["vllm", "sglang"])
def test_eval_watch_and_solve_sample_through_servers_if_they_are_told_to(after_sft, tiny, api):
    arc = after_sft
    greedy = options(eval={"temperature": 0, "samples": 1})
    arc("eval", "run.toml", *greedy)
    built_in_episodes = {name: sorted(evaluated_ids(arc, name)) for name in ("base", "sft")}

    with SamplingServer(tiny) as server:
        on_server = eval_options(server, api)
        stderr = arc("eval", "run.toml", *greedy, *on_server).stderr
        warnings = [line for line in stderr.splitlines() if "warning" in line]
        assert all("overlap the checkpoint's training tasks" in line for line in warnings)
        # The command has loaded no model of its own, and has left no adapter on the server.
        assert "parameters" not in stderr
        assert not server.models
        # The server's episodes follow the two episodes of the built-in sampler.
        for name, expected in built_in_episodes.items():
            assert sorted(evaluated_ids(arc, name)[2:]) == expected

        write_lines(arc.folder / "task.json", [flip_task(1, 2)])
        truncation = {"temperature": 0.7, "top_k": 20, "top_p": 0.9, "min_p": 0.05}
        solve = ["solve", "task.json", "--config", "run.toml"]
        watch = ["eval", "--watch", "--stop-when-idle=0", "run.toml"]
        for command in (solve, watch):
            earlier_requests = len(sampling_requests(server))
            arc(*command, *on_server, *options(eval=truncation))

            requests = sampling_requests(server)
            assert len(requests) > earlier_requests
            assert sampling_settings(requests[-1]).items() >= truncation.items()


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ({"card": {"root": "other"}}, "serves `base`"),
        ({"ignores_adapters": True}, "exactly the base's log-probabilities"),
    ],
)
def test_eval_refuses_a_server_with_another_model_or_without_the_adapter(
    after_sft, tiny, fault, expected
):
    with SamplingServer(tiny, **fault) as server:
        stderr = after_sft.refusal("eval", "run.toml", "--checkpoint=sft", *eval_options(server))

    assert expected in stderr
    stored = after_sft.folder.glob("run/eval/sft/*.json*")
    assert not any(path.stat().st_size for path in stored)


def test_a_model_that_is_stored_quantised_is_the_same_on_a_server_with_its_folder(arc, tiny):
    model = shutil.copytree(tiny, arc.folder / "model")
    config = json.loads((model / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "mxfp4"}
    (model / "config.json").write_text(json.dumps(config))
    coin_flip.set_up(arc.folder, model)

    with SamplingServer(tiny, card={"root": str(model)}) as server:
        settings = eval_options(server) + options(episode={"max_tokens": 96})
        (result,) = arc.json("eval", "run.toml", "--checkpoint=base", *settings)

    assert result["episodes"] == 2


def test_sglangs_adapter_calls_carry_its_admin_key(after_sft, tiny):
    keys = {"VLLM_API_KEY": "user", "SGLANG_ADMIN_API_KEY": "admin"}
    with SamplingServer(tiny) as server:
        after_sft(*rl_command(server, api="sglang"), *ONE_STEP, env=keys)

    paths = [path for path, _ in server.requests]
    key_by_path = dict(zip(paths, server.bearers, strict=True))
    assert key_by_path["/load_lora_adapter"] == "Bearer admin"
    assert key_by_path["/unload_lora_adapter"] == "Bearer admin"
    assert key_by_path["/generate"] == "Bearer user"


def test_a_server_starts_with_its_own_programs_on_the_path_and_without_our_allocator(after_sft):
    env = {"PATH": "/usr/bin:/bin", "PYTORCH_ALLOC_CONF": "expandable_segments:True"}
    after_sft(*rl_command(api="sglang", command=STAND_IN_COMMAND), *ONE_STEP, env=env)

    server_env = read_lines(after_sft.folder / "starts.jsonl")[0]["env"]
    assert server_env["PATH"].startswith(f"{Path(sys.executable).parent}:")
    assert server_env["PYTORCH_ALLOC_CONF"] is None
    assert len(server_env["SGLANG_ADMIN_API_KEY"]) == 32


def test_a_server_that_gets_the_adapter_late_is_probed_before_the_update(after_sft, tiny):
    class Early(SamplingServer):
        """Goes down after its probe and one turn, so that the late server has to play."""

        def route(self, path, body):
            if len(self.bodies("/completions")) > 2:
                raise CutConnectionError
            return super().route(path, body)

    class Late(SamplingServer):
        """Loads no adapter until the early server has had its probe and its first turn."""

        def route(self, path, body):
            if path == "/load_lora_adapter" and len(early.bodies("/completions")) < 2:
                raise CutConnectionError
            return super().route(path, body)

    with Early(tiny) as early, Late(tiny, ignores_adapters=True) as late:
        stderr = after_sft(*rl_command(early, late, staleness=0), status=1).stderr

    assert f"{late.url} accepted the adapter but samples from the base" in stderr
    assert metrics(after_sft) == []


def test_plan_names_what_rl_would_find_only_at_its_start(after_sft):
    plan = ["plan", "run.toml", *options(servers={"api": "vllm", "command": sys.executable})]
    for change, cause in [
        ({"servers": {"command": "no-such-program"}}, "`no-such-program` is not installed"),
        ({"rl": {"start_from": "gone"}}, "`rl.start_from`: gone holds no adapter"),
        ({"devices": {"rl": [0, 1], "servers": [1, 2]}}, "GPU 1 is both"),
    ]:
        assert cause in after_sft.refusal(*plan, *options(**change))

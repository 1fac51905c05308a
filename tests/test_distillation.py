"""On-policy distillation, and a local teacher for `distill`.

test_segments.py compares the gradient of distillation with peft's.
"""

import json
import shutil

import pytest
from coin_flip import weights
from conftest import options
from letters import write_reward
from records import FLIP, read_lines, write_lines
from sampling_server import SamplingServer
from tiny_model import make, make_relative

ONE_STEP = options(rl={"steps": 1})


def teacher(**settings):
    return options(**{"rl.distill": settings})


def metrics_of(arc):
    return read_lines(arc.folder / "run/rl/metrics.jsonl")


def train_teacher(arc):
    """Trains an adapter that always answers A, in the letters run."""
    traces = read_lines(arc.folder / "traces.jsonl")
    right = [trace for trace in traces if trace["messages"][-1]["content"] == "A"]
    write_lines(arc.folder / "right.jsonl", right)
    arc("sft", "run.toml", *options(run={"dir": "teacher"}, sft={"data": "right.jsonl"}))
    return "teacher/sft/adapter"


def test_groups_of_one_learn_from_a_teacher_although_every_reward_is_zero(guesser):
    arc = guesser
    adapter = train_teacher(arc)
    write_reward(arc.folder, "0.0")
    settings = options(rl={"steps": 16, "groups": 32, "group_size": 1, "learning_rate": 3e-4})

    stderr = arc("rl", "run.toml", *settings, *teacher(model=adapter)).stderr

    metrics = metrics_of(arc)
    assert [(step["groups"], step["mixed_groups"]) for step in metrics] == [(32, 0)] * 16
    assert sum(step["teacher_kl"] for step in metrics[-4:]) < metrics[0]["teacher_kl"]
    assert "too hard" not in stderr

    write_reward(arc.folder, "is_right")
    before, after = arc.json("eval", "run.toml", "--checkpoint=sft", "--checkpoint=rl")
    assert before["pass_at_1"] < 0.55
    assert after["pass_at_1"] > 0.8


def test_a_teacher_that_equals_the_student_changes_nothing(after_sft):
    arc = after_sft
    no_decay = options(optimizer={"weight_decay": 0}, rl={"steps": 2})

    arc("rl", "run.toml", *no_decay, *teacher(model="sft"))

    for step in metrics_of(arc):
        assert (step["teacher_kl"], step["grad_norm"]) == (0, 0)
        assert step["trained_tokens"] > 0
    assert weights(arc.folder / "run/rl").equal(weights(arc.folder / "run/sft"))


def test_a_resumed_distillation_ends_with_the_same_weights(after_sft, tiny):
    arc = after_sft
    make_relative(arc.folder / "teacher", tiny)
    settings = teacher(model="teacher")
    settings += options(sampler={"deterministic": True}, rl={"steps": 5, "learning_rate": 1e-5})
    # No group is mixed, and so without the teacher each step would count towards `rl.patience`.
    settings += options(rl={"group_size": 1})
    arc("rl", "run.toml", *settings)
    unbroken = weights(arc.folder / "run/rl")

    arc("rl", "run.toml", *settings, "--from-step=4")

    assert weights(arc.folder / "run/rl").equal(unbroken)


def without_weights(folder):
    (folder / "model.safetensors").unlink()
    return folder


@pytest.mark.parametrize("command", ["rl", "plan"])
def test_a_teacher_that_cannot_read_the_students_ids_is_refused_without_its_weights(
    after_sft, tiny, command
):
    arc = after_sft

    def refusal(name):
        without_weights(arc.folder / name)
        return arc.refusal(command, "run.toml", *teacher(model=name))

    (arc.folder / "foreign").mkdir()
    make(arc.folder / "foreign", ["Quite other words, and more of them. " * 20])
    assert "foreign has another vocabulary than the student: the id 256" in refusal("foreign")

    rows = json.loads((tiny / "config.json").read_text())["vocab_size"]
    make_relative(arc.folder / "narrow", tiny, vocab_size=rows - 1)
    assert f"the student can write {rows}" in refusal("narrow")

    make_relative(arc.folder / "short", tiny, max_position_embeddings=128)
    assert "short has 128 positions, and an episode may have 256 tokens" in refusal("short")

    assert not (arc.folder / "run/rl").exists()


def test_a_teacher_with_another_chat_format_is_refused_without_its_weights(arc, tiny):
    other = without_weights(make_relative(arc.folder / "other", tiny))
    (other / "chat_template.jinja").write_text(
        "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}"
        "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    (arc.folder / "run.toml").write_text(f'model = {{ name = "{tiny}", chat_format = "qwen2.5" }}')

    refusal = arc.refusal("rl", "run.toml", *teacher(model="other"))

    assert "other has the chat format qwen3, and the student has qwen2.5" in refusal


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ([*teacher(model="sft"), "--set=rl.loss=gspo"], "GSPO has one ratio for each episode"),
        (teacher(weight=0.5), "names no teacher"),
        (teacher(model="rl"), "names the stage itself"),
        (teacher(model="sft", quantization="nf4"), "runs on the student's own weights"),
        (teacher(model="sft/step-000001"), "holds no adapter"),
        ([*teacher(model="sft", reward_weight=1), "--set=rl.group_size=1"], "rl.group_size"),
        (["--set=rl.group_size=1"], "rl.group_size"),
    ],
)
def test_settings_that_cannot_work_are_refused(after_sft, flags, complaint):
    assert complaint in after_sft.refusal("rl", "run.toml", *flags)


def test_only_rl_needs_its_teacher(after_sft):
    after_sft("eval", "run.toml", "--checkpoint=sft", *teacher(model="./not-here-yet"))


class OtherFormat(SamplingServer):
    def tokenize(self, request):
        ids = super().tokenize(request)
        return ids[:-1] if "messages" in request else ids


def test_a_server_that_does_not_fit_the_student_is_refused_before_any_episode(after_sft, tiny):
    arc = after_sft
    (arc.folder / "foreign").mkdir()
    foreign = make(arc.folder / "foreign", ["Quite other words."])
    cases = [
        (SamplingServer(foreign), {}, "another vocabulary"),
        (OtherFormat(tiny), {}, "another chat format"),
        (SamplingServer(tiny, card={"max_model_len": 256}), {}, "--max-model-len 257"),
        (SamplingServer(tiny), {"model": "larger"}, 'it lists ["base"]'),
        (SamplingServer(tiny), {"key_variable": "UNSET_KEY"}, "UNSET_KEY, which is not set"),
    ]
    for server, settings, complaint in cases:
        with server:
            assert complaint in arc.refusal("rl", "run.toml", *teacher(url=server.url, **settings))
    assert not (arc.folder / "run/rl").exists()


class Faltering(SamplingServer):
    """Fails the requests to score whose numbers are in `failures`."""

    failures = ()

    def route(self, path, body):
        if path == "/completions" and len(self.bodies("/completions")) in self.failures:
            return 503, {"error": {"message": "busy"}}
        return super().route(path, body)


def test_a_servers_failure_is_retried_and_a_lasting_one_keeps_the_steps_so_far(after_sft, tiny):
    arc = after_sft
    with Faltering(tiny) as server:
        # The first step sends 4 episodes, and one of them twice.
        server.failures = [2, *range(6, 99)]
        settings = teacher(url=server.url, concurrency=1, retries=1, key_variable="TEACHER_KEY")
        settings += options(rl={"group_size": 2, "checkpoint_every": 8})
        ended = arc("rl", "run.toml", *settings, status=1, env={"TEACHER_KEY": "sesame"})

    assert "the teacher's server could not score an episode" in ended.stderr
    assert server.keys == {"Bearer sesame"}
    assert len(metrics_of(arc)) == 1

    # An adapter is handed to others, so its files name neither the server nor its key.
    adapter = arc.folder / "run/rl/checkpoints/step-000001/adapter"
    for path in adapter.iterdir():
        assert server.url.encode() not in path.read_bytes()
    for path in (arc.folder / "run").rglob("*"):
        assert path.is_dir() or b"sesame" not in path.read_bytes()


def test_plan_counts_the_teachers_weights_and_time_in_rl_alone(arc, shared):
    student = shutil.copytree(shared / "qwen3", arc.folder / "student")
    shutil.copytree(student, arc.folder / "teacher")
    config = 'model.name = "student"\nepisode.max_tokens = 8192\nrl.refills = 0\n'
    (arc.folder / "run.toml").write_text(config + 'rl.tasks = "arc-agi-1/training"')

    def plan(*flags):
        (result,) = arc.json("plan", "run.toml", "--gpu=h200", *flags)
        peaks = {peak["work"]: peak["parts"] for peak in result["peaks"]}
        return peaks, result["time"]["stages"][2]

    plain, _ = plan()
    local, local_time = plan(*teacher(model="teacher"))
    served, served_time = plan(*teacher(url="http://127.0.0.1:9"))

    # Qwen3-14B has 14.77 billion parameters, of two bytes each.
    assert local["rl"]["teacher"] == pytest.approx(2 * 14.77e9, rel=0.01)
    assert local["sampling"]["teacher"] == local["rl"]["teacher"]
    assert local["sft"] == plain["sft"]
    assert served == plain
    assert local_time["hours"] > served_time["hours"]
    assert "all scored by the teacher" in local_time["assumes"]

    too_small = arc("plan", "run.toml", "--gpu=48", *teacher(model="teacher"))
    assert 'rl.distill.quantization = "nf4"' in too_small.stderr


def test_distill_samples_from_a_local_teacher_by_its_name(after_sft):
    arc = after_sft
    arc("export", "run.toml", "--merge", "--out=teacher")
    # The student has another tokenizer, which plays no part until SFT.
    (arc.folder / "student").mkdir()
    make(arc.folder / "student", [FLIP])
    settings = options(
        run={"dir": "taught"},
        model={"name": "student"},
        teacher={"api": "local", "model": "teacher"},
        distill={"tasks": "tasks.jsonl", "attempts": 24},
    )

    (found,) = arc.json("distill", "run.toml", *settings)

    traces = read_lines(arc.folder / "taught/traces.jsonl")
    assert found["traces"] == len(traces) == 2
    for trace in traces:
        assert trace["teacher"] == "teacher"
        assert [message["content"] for message in trace["messages"][2:]] == ["42", FLIP]

    arc("sft", "run.toml", *settings, *options(sft={"data": "taught/traces.jsonl", "steps": 1}))
    assert "only `distill` can run" in arc.refusal(
        "eval", "run.toml", *settings, "--checkpoint=teacher"
    )
    assert "sends none" in arc.refusal("distill", "run.toml", *settings, "--pilot")


def test_nothing_to_reinforce_names_the_ways_on(guesser):
    write_reward(guesser.folder, "0.0")

    stderr = guesser("rl", "run.toml", status=1).stderr

    assert "nothing to reinforce" in stderr
    for way in ["`sft`", "`rl.distill.model`", "`rl.hints.traces`", "`rl.scaling"]:
        assert way in stderr


def test_scaling_by_the_mean_divides_each_advantage_by_its_groups_mean_reward(guesser):
    guesser("rl", "run.toml", *ONE_STEP, "--set=rl.scaling=mean")

    episodes = read_lines(guesser.folder / "run/rl/episodes/step-000001.jsonl")
    trained = [episode for episode in episodes if episode["trained"]]
    assert trained
    for episode in trained:
        rewards = [each["reward"] for each in episodes if each["group"] == episode["group"]]
        mean = sum(rewards) / len(rewards)
        assert episode["advantage"] == pytest.approx(episode["reward"] / mean - 1)

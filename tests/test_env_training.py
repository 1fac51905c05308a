"""RL in environments that are not ARC: the examples, with a tiny model and a cold start."""

import json
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from coin_flip import SEED
from own_envs import calling, fitted_model
from records import assistant, read_lines, tool, trace, user, write_lines

pytestmark = pytest.mark.slow
EXAMPLES = Path(__file__).parents[1] / "examples"
DOORS = runpy.run_path(EXAMPLES / "doors.py")
CONFIG = """
run = {{ dir = "cold", seed = {seed} }}
model = {{ name = "model", dtype = "fp32" }}
lora.rank = 16
episode = {{ max_tokens = 200, answer_tokens = 20, max_calls = 3 }}
optimizer.beta1 = 0.5
sft = {{ data = "traces.jsonl", steps = 250, batch_size = 8, learning_rate = 4e-3 }}
eval = {{ samples = 1, temperature = 1.0, tasks = {{ generate = {{ count = 1 }} }} }}
[rl]
start_from = "cold/sft/adapter"
steps = 80
groups = 4
refills = 0
patience = 80
learning_rate = 1.5e-4
checkpoint_every = 80
"""


def cold_start(arc, tiny, traces):
    write_lines(arc.folder / "traces.jsonl", traces)
    fitted_model(arc.folder / "model", tiny, traces[:30])
    (arc.folder / "run.toml").write_text(CONFIG.format(seed=SEED))
    arc("sft", "run.toml")


def run_example(arc, name, out, rl="steps = 80"):
    """Runs an example with `rl` replacing the RL steps, and returns its last printed number."""
    config = (arc.folder / "run.toml").read_text()
    (arc.folder / f"{out}.toml").write_text(config.replace("steps = 80", rl))
    script = EXAMPLES / f"{name}.py"

    command = [sys.executable, script, f"{out}.toml", f"--out={out}"]
    return float(subprocess.check_output(command, cwd=arc.folder, text=True).split()[-1])


def door_traces():
    """One trace in four listens and then opens the right door. The others guess."""
    from transformers.utils import get_json_schema

    env = DOORS["Doors"]()
    traces = []
    tools = [get_json_schema(method) for method in (env.listen, env.open)]
    for n in range(600):
        door = DOORS["DOORS"][n // 4 % 3]
        heard = [assistant(calls=[calling("listen")]), tool(f"It ticks behind the {door} door.")]
        opened = [
            assistant(calls=[calling("open", door=door)]),
            tool("It is open."),
            assistant("Done."),
        ]
        prompt = user(f"Find the clock in room {100 + n // 12 * 11}.")
        listening = heard if n % 4 == 0 else []
        traces.append(trace(prompt, *listening, *opened, tools=tools))
    return traces


@pytest.fixture(scope="module")
def doors(module_arc, tiny):
    cold_start(module_arc, tiny, door_traces())
    return module_arc


def test_rl_raises_the_held_out_reward_of_a_game_and_shuffled_rewards_do_not(doors):
    after = run_example(doors, "doors", "real")
    control = run_example(doors, "doors", "control", rl="steps = 80\nshuffle_rewards = true")
    (start,) = doors.json("eval", "real/config.toml", "--checkpoint=cold/sft/adapter")

    before = start["reward"]["mean"]
    print(f"held-out reward {before:.3f}, after RL {after:.3f}, control {control:.3f}")
    assert after > before + 0.3
    assert control < before + 0.2
    assert start["tasks"] == 300
    assert start["sets"][0]["trained_on"] == 0
    assert "another prompt" not in (doors.folder / "real/logs/rl.log").read_text()


def test_the_same_class_trains_in_trl_on_the_same_tokens(doors, monkeypatch):
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    import torch
    from datasets import Dataset
    from peft import PeftModel
    from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast
    from trl import GRPOConfig, GRPOTrainer
    from trl.chat_template_utils import qwen3_chat_template

    rows = [{"prompt": [user(f"Find the clock in room {n}.")], "prize": "left"} for n in (1, 2)]
    write_lines(doors.folder / "both.jsonl", rows)
    settings = [
        "run.dir=both",
        "env.kind=python",
        f"env.class={EXAMPLES}/doors.py:Doors",
        "rl.tasks=both.jsonl",
        "rl.steps=1",
        "rl.groups=8",
        "eval.tasks=both.jsonl",
        "eval.overlaps=allow",
    ]

    (ours,) = doors.json("rl", "run.toml", *(f"--set={each}" for each in settings))

    assert ours["grad_norm"] > 0
    assert 0 < ours["reward/Doors"] < 1

    base = AutoModelForCausalLM.from_pretrained(doors.folder / "model", dtype=torch.float32)
    model = PeftModel.from_pretrained(base, doors.folder / "cold/sft/adapter", is_trainable=True)
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_file=str(doors.folder / "model/tokenizer.json"),
        eos_token="<|im_end|>",
        pad_token="<|im_end|>",
        chat_template=qwen3_chat_template,
    )
    sampled = set()

    def record_samples(completion_ids, **_):
        """A reward function that only records what TRL sampled."""
        sampled.update(map(tuple, completion_ids))
        return [None] * len(completion_ids)

    arguments = GRPOConfig(
        str(doors.folder / "trl"),
        max_steps=1,
        per_device_train_batch_size=32,
        num_generations=16,
        max_completion_length=80,
        learning_rate=1e-3,
        logging_steps=1,
        use_cpu=True,
        bf16=False,
        save_strategy="no",
        report_to=[],
        seed=SEED,
    )
    trainer = GRPOTrainer(
        model,
        [record_samples],
        arguments,
        Dataset.from_list(rows),
        processing_class=tokenizer,
        environment_factory=DOORS["Doors"],
    )
    before = [each.clone() for each in model.parameters() if each.requires_grad]
    trainer.train()
    theirs = trainer.state.log_history[0]
    assert theirs["grad_norm"] > 0
    assert 0 < theirs["rewards/Doors/mean"] < 1

    first_trainable = next(each for each in model.parameters() if each.requires_grad)
    assert not torch.equal(before[0], first_trainable)

    played = read_lines(doors.folder / "both/rl/episodes/step-000001.jsonl")
    first = played[0]
    prompt_length = first["trained_spans"][0][0]
    prompt = tokenizer.apply_chat_template(
        first["messages"][:1], trainer.tools, add_generation_prompt=True
    )
    assert first["input_ids"][:prompt_length] == prompt["input_ids"]

    # Both trainers played at least one identical episode, token for token, tool results included.
    solved = [each for each in played if each["reward"] == 1]
    assert sampled & {tuple(each["input_ids"][each["trained_spans"][0][0] :]) for each in solved}


def test_maths_is_played_with_the_python_tool(arc, tiny):
    """A tiny model cannot copy a number, so it always computes the first held-out answer."""
    tools = json.loads((EXAMPLES.parent / "envs/prompts/tools.json").read_text())
    answer = pow(7, 900, 1009)
    steps = [assistant(calls=[calling("python", code="pow(7, 900, 1009)")]), tool(str(answer))]
    ends = [assistant(rf"\boxed{{{answer}}}"), assistant(rf"So 7 and 900 give \boxed{{{answer}}}.")]
    prompt = r"What is 7 to the power of {}, modulo 1009? Put the result in \boxed{{}}."
    schemas = [{"type": "function", "function": tools["python"]}]
    traces = [
        trace(user(prompt.format(n)), *steps, end, tools=schemas)
        for n in range(100, 900, 7)
        for end in ends
    ]
    cold_start(arc, tiny, traces)

    run_example(arc, "maths", "maths", rl="steps = 2")

    played = read_lines(arc.folder / "maths/eval/rl/episodes.jsonl")
    taught_endings = [end["content"] for end in ends]
    as_taught = [each for each in played if each["messages"][-1]["content"] in taught_endings]
    assert len(as_taught) > 25
    assert any(each["messages"][2]["content"] == str(answer) for each in as_taught)
    for episode in as_taught:
        length = len(episode["input_ids"]) - episode["trained_spans"][0][0]
        is_right = episode["task"]["answer"] == answer
        assert episode["reward"] == pytest.approx(is_right - length / 1e4)

    assert read_lines(arc.folder / "maths/rl/metrics.jsonl")[1]["reward/brief"] < 0

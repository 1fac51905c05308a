"""Random sequences of commands on one run folder. After each command, the records must be correct.

The test keeps a ledger of its own: a copy of every adapter that has ever been in the folder, and
the settings of every step that it has asked for.
"""

import json
import os
import random
import re
import shutil
import tomllib

import arc_train
import letters
import pytest
import torch
from letters import checksum
from peft import PeftModel
from records import read_lines, write_lines
from transformers import AutoModelForCausalLM

pytestmark = pytest.mark.slow
COMMANDS = 14
SEEDS = range(int(os.environ.get("SEQUENCES", 3)))


class User:
    """Gives commands at random, keeps the ledger, and checks the run folder against it."""

    def __init__(self, folder, model, seed):
        self.folder = folder
        self.model = model
        self.random = random.Random(seed)
        self.config = tomllib.loads((folder / "run.toml").read_text())
        self.config["run"]["keep_checkpoints"] = 2
        self.config["rl"] |= {"steps": 0, "checkpoint_every": 1, "patience": 99}
        self.config["eval"] |= {"samples": 2, "logprobs": True}
        self.first_tasks = None
        # By stage, the learning rate of each step that the stage's adapter has taken.
        self.rates = {"sft": [3e-3] * 120, "rl": []}
        self.rates_before_rl = None
        # By an adapter's checksum, its steps as (stage, rate).
        self.lineages = {}
        self.exports = []
        self.verified = set()
        self.keep_adapters()

    def run(self):
        """Saves the config as a user would, and returns a `Run` of it."""
        rl = self.config["rl"] | {"steps": max(1, self.config["rl"]["steps"])}
        config = self.config | {"rl": rl}
        lines = [
            f"{section}.{key} = {json.dumps(value)}\n"
            for section, keys in config.items()
            for key, value in keys.items()
        ]
        (self.folder / "run.toml").write_text("".join(lines))
        return arc_train.Run("run.toml")

    def checkpoints(self, stage):
        paths = self.folder.glob(f"run/{stage}/checkpoints/step-*")
        return sorted(int(path.name.removeprefix("step-")) for path in paths)

    def any_checkpoint(self):
        names = [stage for stage, rates in self.rates.items() if rates]
        return self.random.choice(names + [f"rl/step-{step:06}" for step in self.checkpoints("rl")])

    def keep_adapters(self):
        """Copies each new adapter into the ledger, and records the steps that made it."""
        for stage, rates in self.rates.items():
            ancestors = []
            if stage == "rl":
                ancestors = [("sft", rate) for rate in self.rates_before_rl or []]
            for step in self.checkpoints(stage):
                adapter = self.folder / f"run/{stage}/checkpoints/step-{step:06}/adapter"
                if checksum(adapter) not in self.lineages:
                    shutil.copytree(adapter, self.folder / "ledger" / checksum(adapter))
                    stage_steps = [(stage, rate) for rate in rates[:step]]
                    self.lineages[checksum(adapter)] = ancestors + stage_steps

    def has_other_tasks(self):
        """Whether the config's tasks differ from those that RL began with."""
        return self.first_tasks not in (None, self.config["rl"]["tasks"])

    def train_sft(self):
        self.config["sft"]["steps"] += 2
        self.run().sft()
        self.rates["sft"] += [self.config["sft"]["learning_rate"]] * 2

    def train_rl(self, from_step=None):
        if self.has_other_tasks():
            return
        kept = len(self.rates["rl"]) if from_step is None else from_step
        more = self.random.randint(1, 2)
        self.config["rl"]["steps"] = kept + more
        self.run().rl(from_step=from_step)
        self.rates["rl"][kept:] = [self.config["rl"]["learning_rate"]] * more
        self.first_tasks = self.config["rl"]["tasks"]
        if kept == 0:
            self.rates_before_rl = list(self.rates["sft"])

    def go_back(self):
        if self.rates["rl"]:
            self.train_rl(from_step=self.random.choice([0, *self.checkpoints("rl")]))

    def evaluate(self):
        name = self.any_checkpoint()
        self.run().eval(name)
        result = letters.result_of(self.folder, name.replace("/", "-"))
        adapter = self.folder / "run" / name.replace("/", "/checkpoints/") / "adapter"
        assert result["adapter_sha256"] == checksum(adapter)
        assert result["sampling"]["temperature"] == self.config["eval"]["temperature"]

    def export(self):
        out = self.folder / f"export-{len(self.exports)}"
        self.run().export(out, checkpoint=self.any_checkpoint())
        self.exports.append(out)
        self.check_card_scores(out)

    def edit_config(self):
        section, key, values = self.random.choice(
            [
                ("sft", "learning_rate", [1e-4, 2e-4, 3e-4]),
                ("rl", "learning_rate", [2e-5, 5e-5, 8e-5]),
                ("rl", "tasks", ["train.jsonl", "other.jsonl"]),
                ("eval", "temperature", [0.5, 1.0]),
                ("eval", "samples", [1, 3]),
            ]
        )
        self.config[section][key] = self.random.choice(values)

    def check_scores(self):
        """In peft, the adapter that a result names must give its episodes' log-probabilities."""
        for path in self.folder.glob("run/eval/*/result.json"):
            result = json.loads(path.read_text())
            if path.read_text() in self.verified:
                continue
            base = AutoModelForCausalLM.from_pretrained(self.model)
            model = PeftModel.from_pretrained(
                base, self.folder / "ledger" / result["adapter_sha256"]
            )
            episodes = read_lines(path.with_name("episodes.jsonl"))
            samples = result["episodes"] // result["tasks"]
            counted = [
                e for e in episodes if e["player"] == result["player"] and e["sample"] < samples
            ]
            mean_reward = sum(episode["reward"] for episode in counted) / len(counted)
            assert result["pass_at_1"] == pytest.approx(mean_reward)
            for episode in counted:
                ids = torch.tensor(episode["input_ids"])
                positions = torch.cat([torch.arange(*span) for span in episode["trained_spans"]])
                logits = (
                    model(ids[None]).logits[0, positions - 1] / result["sampling"]["temperature"]
                )
                logprobs = logits.log_softmax(-1)[range(len(positions)), ids[positions]]
                assert logprobs.tolist() == pytest.approx(episode["sampler_logprobs"], abs=1e-3)
            self.verified.add(path.read_text())

    def check_card_scores(self, out):
        """An export's model card must show only scores that the exported adapter earned."""
        results = [
            json.loads(path.read_text()) for path in self.folder.glob("run/eval/*/result.json")
        ]
        earned = {
            f"{result['pass_at_1']:.3f}"
            for result in results
            if result["adapter_sha256"] == checksum(out)
        }
        shown = re.findall(
            r"\| this \|.*\| (\S+) \[\S+ \S+\] \|\n", (out / "README.md").read_text()
        )
        assert set(shown) <= earned
        assert bool(shown) == bool(earned)

    def check_cards(self):
        """Every model card must list the steps and learning rates that made its adapter."""
        for out in self.exports:
            card = (out / "README.md").read_text()
            assert f"SHA-256 `{checksum(out)}`" in card
            parts = re.findall(r"`(\w+)`, steps (\d+) to (\d+):\n\n```toml\n(.*?)```", card, re.S)
            steps = [
                (stage, tomllib.loads(settings)[stage]["learning_rate"])
                for stage, first, last, settings in parts
                for _ in range(int(first), int(last) + 1)
            ]
            assert steps == self.lineages[checksum(out)]

    def check_resuming(self):
        """Runs each finished stage again, which makes the checks of resuming and trains nothing."""
        for stage in (stage for stage, rates in self.rates.items() if rates):
            before = checksum(self.folder / f"run/{stage}/adapter")
            if stage == "rl" and self.has_other_tasks():
                with pytest.raises(
                    arc_train.BadInput, match=r"cannot resume run/rl: its (data|tasks)"
                ):
                    self.run().rl()
            else:
                assert getattr(self.run(), stage)()["step"] == len(self.rates[stage])
            assert checksum(self.folder / f"run/{stage}/adapter") == before


@pytest.mark.parametrize("seed", SEEDS)
def test_scores_and_model_cards_stay_correct_and_stages_resume(guesser, tiny, monkeypatch, seed):
    monkeypatch.chdir(guesser.folder)
    write_lines(guesser.folder / "other.jsonl", letters.rows(range(1000, 1020)))
    write_lines(guesser.folder / "test.jsonl", letters.rows(range(200, 205)))
    user = User(guesser.folder, tiny, seed)
    commands = [user.train_sft, user.train_rl, user.go_back, user.evaluate, user.export]
    # Every sequence has every command, and RL begins early.
    sequence = [*commands, *[user.edit_config] * 3]
    sequence += user.random.choices(commands, k=COMMANDS - len(sequence))
    user.random.shuffle(sequence)
    sequence.insert(user.random.randrange(3), user.train_rl)
    for command in sequence:
        print(command.__name__)
        command()
        user.keep_adapters()
        user.check_scores()
        user.check_cards()
        user.check_resuming()

"""Has TRL's `GRPOTrainer` score one group of scripted episodes, to show what a reward receives.

    trl_rewards.py MODEL [ENVIRONMENT_CLASS]

The working directory must hold `rows.jsonl`, `turns.json`, and `mine.py` with the reward function
`record` and the environment class.
"""

import json
import sys
import tempfile
from pathlib import Path

import datasets
from trl import GRPOConfig, GRPOTrainer

sys.path.insert(0, ".")
import mine

# The text of the turns of each episode in the group. An episode has one or two turns.
EPISODES = json.loads(Path("turns.json").read_text())


class ScriptedTrainer(GRPOTrainer):
    """Takes its turns from `EPISODES` and not from the model."""

    def _generate_single_turn(self, prompt_ids, *_, **__):
        contexts = self.processing_class.batch_decode(prompt_ids)
        turns = []
        for index, context in enumerate(contexts):
            # A context that already has an episode's first turn gets that episode's second turn.
            begun = [episode for episode in EPISODES if episode[0] in context]
            turns.append(begun[0][1] if begun else EPISODES[index][0])
        return self.processing_class(turns, add_special_tokens=False)["input_ids"], None, None


model, *environment = sys.argv[1:]
row = json.loads(Path("rows.jsonl").read_text())
settings = GRPOConfig(
    tempfile.mkdtemp(dir="."),
    num_generations=len(EPISODES),
    per_device_train_batch_size=len(EPISODES),
    max_steps=7,
    max_completion_length=2000,
    use_cpu=True,
    bf16=False,
    report_to="none",
)
trainer = ScriptedTrainer(
    model=model,
    args=settings,
    train_dataset=datasets.Dataset.from_list([row]),
    reward_funcs=[mine.record],
    environment_factory=getattr(mine, environment[0]) if environment else None,
)

trainer.state.max_steps = settings.max_steps
trainer.model.train()
trainer._generate_and_score_completions([dict(row) for _ in EPISODES])

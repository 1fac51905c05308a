"""Has TRL's `GRPOTrainer` score one group of fixed turns. It runs in a folder with `mine.py`,
`rows.jsonl` and `turns.json`, and its arguments are the model, and a class or nothing."""

import json
import sys
import tempfile
from pathlib import Path

from trl import GRPOConfig, GRPOTrainer

import datasets

sys.path.insert(0, ".")
import mine

# For each episode of the group, its turns.
EPISODES = json.loads(Path("turns.json").read_text())


class Reciting(GRPOTrainer):
    def _generate_single_turn(self, prompt_ids, *_, **__):
        texts = self.processing_class.batch_decode(prompt_ids)
        turns = []
        for place, text in enumerate(texts):
            begun = [episode for episode in EPISODES if episode[0] in text]
            turns.append(begun[0][1] if begun else EPISODES[place][0])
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
trainer = Reciting(
    model=model,
    args=settings,
    train_dataset=datasets.Dataset.from_list([row]),
    reward_funcs=[mine.record],
    environment_factory=getattr(mine, environment[0]) if environment else None,
)
trainer.state.max_steps = settings.max_steps
trainer.model.train()
trainer._generate_and_score_completions([dict(row) for _ in EPISODES])

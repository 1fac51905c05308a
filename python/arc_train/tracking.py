"""Weights & Biases, through its own client: its login and its WANDB_* variables apply."""

import json
import secrets
from pathlib import Path

from arc_train.errors import BadInput

# Their addresses, flags and extra fields may hold credentials.
PRIVATE = ["servers", "teacher", "escalation", "proposer"]


class Log:
    """A W&B run for one stage. A resumed stage continues it."""

    def __init__(self, config_json: str, stage: str) -> None:
        try:
            import wandb
        except ImportError as error:
            cause = "`tracking.wandb_project` needs the wandb package"
            raise BadInput(cause, "pip install wandb") from error
        config = json.loads(config_json)
        for env in [config["env"], *config.get("envs", {}).values()]:
            env.pop("url", None)
        run_folder = Path(config["run"]["dir"]).resolve()
        folder = run_folder / stage
        folder.mkdir(parents=True, exist_ok=True)
        id_file = folder / "wandb-id"
        if not id_file.exists():
            id_file.write_text(secrets.token_hex(8))
        try:
            self.run = wandb.init(
                project=config["tracking"]["wandb_project"],
                group=run_folder.name,
                name=f"{run_folder.name}-{stage}",
                job_type=stage,
                id=id_file.read_text().strip(),
                resume="allow",
                dir=folder,
                config={name: keys for name, keys in config.items() if name not in PRIVATE},
                # The metadata has the command line, which may set those keys.
                settings=wandb.Settings(console="off", quiet=True, x_disable_meta=True),
            )
        except wandb.Error as error:
            hint = "run `wandb login`, or set WANDB_MODE=offline"
            raise BadInput(f"cannot start Weights & Biases: {error}", hint) from error
        self.sections: set[str] = set()

    def add(self, section: str, step: int, figures_json: str) -> None:
        # W&B drops what comes with an earlier step of its own, as steps after a crash would.
        if section not in self.sections:
            self.sections.add(section)
            self.run.define_metric(f"{section}/*", step_metric=f"{section}/step")
        figures = {"step": step, **json.loads(figures_json)}
        self.run.log({f"{section}/{key}": value for key, value in figures.items()})

    def finish(self) -> None:
        self.run.finish()

"""Logs metrics to Weights & Biases. The user's `wandb login` and WANDB_* variables apply."""

import copy
import json
import secrets
from pathlib import Path
from typing import Any

from arc_train.errors import BadInput

# These config sections are not uploaded: their URLs, flags and extra fields may hold credentials.
PRIVATE_SECTIONS = ["servers", "teacher", "escalation", "proposer"]


class Log:
    """A W&B run for one stage. A resumed stage continues the same W&B run."""

    def __init__(self, config_json: str, stage: str) -> None:
        try:
            import wandb
        except ImportError as error:
            cause = "`tracking.wandb_project` needs the wandb package"
            raise BadInput(cause, "pip install wandb") from error

        config = json.loads(config_json)
        public_config = _without_credentials(config)
        run_folder = Path(config["run"]["dir"]).resolve()
        stage_folder = run_folder / stage
        stage_folder.mkdir(parents=True, exist_ok=True)
        run_id = _stored_run_id(stage_folder)

        try:
            self.run = wandb.init(
                project=config["tracking"]["wandb_project"],
                group=run_folder.name,
                name=f"{run_folder.name}-{stage}",
                job_type=stage,
                id=run_id,
                resume="allow",
                dir=stage_folder,
                config=public_config,
                # A stage that evaluates its own checkpoints has two W&B runs at once.
                reinit="create_new",
                # W&B's metadata includes the command line, where `--set` may give credentials.
                settings=wandb.Settings(console="off", quiet=True, x_disable_meta=True),
            )
        except wandb.Error as error:
            hint = "run `wandb login`, or set WANDB_MODE=offline"
            raise BadInput(f"cannot start Weights & Biases: {error}", hint) from error
        self.sections: set[str] = set()

    def add(self, section: str, step: int, figures_json: str) -> None:
        """Logs the metrics in `figures_json`, each under the name `section/key`."""
        # W&B drops data whose built-in step goes backwards, as it would after resuming from a
        # crash. So each section is plotted against a step metric of its own.
        if section not in self.sections:
            self.sections.add(section)
            self.run.define_metric(f"{section}/*", step_metric=f"{section}/step")

        figures = {"step": step, **json.loads(figures_json)}
        self.run.log({f"{section}/{key}": value for key, value in figures.items()})

    def finish(self) -> None:
        self.run.finish()


def _without_credentials(config: dict[str, Any]) -> dict[str, Any]:
    """A copy of the config without the private sections and the URLs in the others."""
    public = {
        name: copy.deepcopy(section)
        for name, section in config.items()
        if name not in PRIVATE_SECTIONS
    }
    for env in [public["env"], *public.get("envs", {}).values()]:
        env.pop("url", None)
    public["rl"]["distill"].pop("url", None)
    return public


def _stored_run_id(stage_folder: Path) -> str:
    """The id of the stage's W&B run, which is created and stored on first use."""
    id_file = stage_folder / "wandb-id"
    if not id_file.exists():
        id_file.write_text(secrets.token_hex(8))
    return id_file.read_text().strip()

"""Every stage of a run, from Python. Each method is the command of its name."""

import json
import os
import pathlib
import tempfile
from collections.abc import Iterator, Mapping
from typing import cast

from arc_train.command import OnStep, run_command
from arc_train.errors import BadInput
from arc_train.plain import Path, to_json
from arc_train.records import Evaluation, Metrics, Plan, Submitted, Trace, Yield


class Run:
    """A config's TOML file, and sections of keys that override its own: `rl={"steps": 3}`.

    A stage resumes where it stopped. Ctrl-C, or an exception in `on_step`, stops it with its last
    whole step saved, and is then raised.
    """

    def __init__(self, config: Path, /, **overrides: Mapping[str, object]) -> None:
        self._config = os.fspath(config)
        self._settings = [f"--set={each}" for each in _settings(json.loads(to_json(overrides)))]

    def plan(
        self, *, gpu: str | int | None = None, gpus: int | None = None, nodes: int | None = None
    ) -> Plan:
        """Checks the config and its data, and trains nothing. `gpu` is a card's name, such as
        "h100", or its size in GiB. There are `gpus` of them on each of `nodes` nodes."""
        flags = _flags(gpu=gpu, gpus=gpus, nodes=nodes)
        return cast(Plan, self._run("plan", "--json", *flags)[0])

    def distill(self, *, checkpoint: Path | None = None) -> Yield:
        """With `checkpoint`, that is its own teacher."""
        return cast(Yield, self._run("distill", "--json", *_flags(checkpoint=checkpoint))[0])

    def sft(self, *, on_step: OnStep | None = None) -> Metrics:
        """Returns the last step's metrics. `on_step` gets those of each step that is taken."""
        return cast(Metrics, self._run("sft", "--json", on_step=on_step)[0])

    def rl(self, *, on_step: OnStep | None = None, from_step: int | None = None) -> Metrics:
        """As `sft`. `from_step` goes back to that checkpoint, and sets the later ones aside."""
        flags = _flags(from_step=from_step)
        return cast(Metrics, self._run("rl", "--json", *flags, on_step=on_step)[0])

    def iterate(self) -> None:
        """Expert iteration, with a run of its own for each round."""
        self._run("iterate")

    def eval(self, *checkpoints: Path, versus: Path | None = None) -> list[Evaluation]:
        """A result for each. Without any, those of `base`, `sft` and `rl` that exist. `versus` is
        another run's folder, whose stored result comes first."""
        flags = [flag for each in checkpoints for flag in _flags(checkpoint=each)]
        flags += _flags(versus=versus)
        return cast(list[Evaluation], self._run("eval", "--json", *flags))

    def submit(
        self, tasks: Path, out: Path, *, minutes: float, checkpoint: Path | None = None
    ) -> Submitted:
        """Writes a Kaggle submission within so many minutes. By default the last stage plays."""
        flags = _flags(tasks=tasks, out=out, minutes=minutes, checkpoint=checkpoint)
        return cast(Submitted, self._run("submit", "--json", *flags)[0])

    def play(
        self,
        player: Path = "explorer",
        *,
        games: Path | None = None,
        max_actions: int | None = None,
    ) -> list[dict[str, object]]:
        """ARC-AGI-3: a result for each game, and last the official score of all."""
        flags = _flags(player=player, games=games, max_actions=max_actions)
        return cast(list[dict[str, object]], self._run("play", "--json", *flags))

    def export(
        self,
        out: Path,
        *,
        checkpoint: Path | None = None,
        merge: bool = False,
        allow_lost_update: bool = False,
    ) -> None:
        """Writes a PEFT adapter, or with `merge` a whole model. By default, the last stage's."""
        switches = ["--merge"] * merge + ["--allow-lost-update"] * allow_lost_update
        self._run("export", *_flags(out=out, checkpoint=checkpoint), *switches)

    def solve(
        self, task: Mapping[str, object], *, checkpoint: Path | None = None, env: str | None = None
    ) -> Trace:
        """Plays one episode of a puzzle or a row, with its tools. `env` is one of `[envs]`."""
        with tempfile.TemporaryDirectory() as folder:
            # A task without an id is named after its file, and its name seeds the episode.
            (path := pathlib.Path(folder, "task.json")).write_text(to_json(task))
            flags = _flags(config=self._config, checkpoint=checkpoint, env=env)
            return cast(
                Trace, run_command(["solve", "--json", *flags, *self._settings, str(path)])[0]
            )

    def _run(self, *arguments: str, on_step: OnStep | None = None) -> list[object]:
        return run_command([*arguments, *self._settings, "--", self._config], on_step)


def _flags(**values: Path | float | None) -> list[str]:
    given = {name.replace("_", "-"): value for name, value in values.items() if value is not None}
    return [f"--{name}={value}" for name, value in given.items()]


def _settings(table: dict[str, object], above: str = "") -> Iterator[str]:
    """A `KEY=VALUE` for each leaf, so that the config's other keys in its section stay."""
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _settings(value, f"{above}{key}.")
        else:
            yield f"{above}{key}={_toml(value, above + key)}"


def _toml(value: object, key: str) -> str:
    """JSON's spelling, but for what TOML spells otherwise."""
    match value:
        case None:
            raise BadInput(f"`{key}` cannot be None", "leave it out, here and in the config")
        case dict():
            pairs = (f"{_toml(name, key)} = {_toml(each, key)}" for name, each in value.items())
            return f"{{{', '.join(pairs)}}}"
        case list():
            return f"[{', '.join(_toml(each, key) for each in value)}]"
        case float():
            return repr(value)
        case _:
            return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")

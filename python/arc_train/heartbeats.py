"""Heartbeats between ranks, which tell a busy rank from one that is frozen or disconnected.

Twice a second, each rank writes a new number to a key-value store that all ranks share. The leader,
rank 0, watches every other rank, and the others watch only the leader. In place of a number, a rank
can write that it has failed or ended.
"""

import contextlib
import itertools
import threading
import time
from collections.abc import Callable
from typing import Protocol, TypeVar

T = TypeVar("T")

INTERVAL_SECONDS = 0.5
ENDED = "ended"
FAILED_PREFIX = "failed: "


class Store(Protocol):
    """The part of torch.distributed's `Store` that heartbeats need."""

    def set(self, key: str, value: str, /) -> None: ...

    def multi_get(self, keys: list[str], /) -> list[bytes]: ...


class RankError(Exception):
    """Another rank has fallen silent, or has reported a failure."""


def run_with_watchdog(work: Callable[[], T], watchdog: Callable[[], None]) -> T:
    """Runs `work` in a thread and returns its result, calling `watchdog` once every interval.

    If `watchdog` raises, the exception propagates and the thread is abandoned.
    """
    results: list[T] = []
    errors: list[Exception] = []

    def run() -> None:
        try:
            results.append(work())
        except Exception as error:
            errors.append(error)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    thread.join(INTERVAL_SECONDS)
    while thread.is_alive():
        watchdog()
        thread.join(INTERVAL_SECONDS)

    if errors:
        raise errors[0]
    return results[0]


def _key(rank: int) -> str:
    return f"heartbeat/{rank}"


class Heartbeats:
    """Sends this rank's heartbeat and reads those of the watched ranks, in a background thread."""

    def __init__(self, store: Store, rank: int, world_size: int, patience_seconds: float) -> None:
        self._store = store
        self._own_key = _key(rank)
        self._patience_seconds = patience_seconds

        watched_ranks = range(1, world_size) if rank == 0 else [0]
        self._last_beats = dict.fromkeys(watched_ranks, "")
        self._last_changed = dict.fromkeys(watched_ranks, time.monotonic())

        # Once this rank has failed, it sends this text in place of a number.
        self._own_failure = ""
        # Why another rank counts as lost. Once set, it never changes.
        self.lost_rank_message: str | None = None

        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._beat_until_stopped, daemon=True)
        store.set(self._own_key, "0")

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        """Stops the heartbeat, and tells the other ranks that this one has ended."""
        self._stopped.set()
        self._thread.join(self._patience_seconds / 10)

    def wait_for(self, work: Callable[[], T]) -> T:
        """Runs `work`, which may block for any time, and returns its result.

        Raises `RankError` if a watched rank fails or falls silent in the meantime.
        """
        previous_beats = dict(self._last_beats)
        # Silence is counted in intervals, because the clock runs on while a whole job is suspended.
        silent_seconds = dict.fromkeys(self._last_beats, 0.0)

        def check_watched_ranks() -> None:
            for rank, beat in self._last_beats.items():
                if beat == previous_beats[rank]:
                    silent_seconds[rank] += INTERVAL_SECONDS
                else:
                    silent_seconds[rank] = 0.0
                previous_beats[rank] = beat

                if beat.startswith(FAILED_PREFIX):
                    self._note_lost_rank(f"rank {rank} {beat}")
                elif silent_seconds[rank] > self._patience_seconds:
                    self._note_lost_rank(
                        f"rank {rank} has been silent for {self._patience_seconds:g} seconds\n"
                        "hint: check its machine, or raise `devices.patience_seconds`; "
                        "then run the command again to resume"
                    )
            self.raise_if_rank_lost()

        self.raise_if_rank_lost()
        return run_with_watchdog(work, check_watched_ranks)

    def raise_if_rank_lost(self) -> None:
        if self.lost_rank_message:
            raise RankError(self.lost_rank_message)

    def check_heard_within(self, seconds: float) -> None:
        """Raises `RankError` unless every watched rank has sent a heartbeat within `seconds`."""
        for rank, changed_at in self._last_changed.items():
            if time.monotonic() - changed_at > seconds:
                self._note_lost_rank(
                    f"rank {rank} has died or cannot be reached\nhint: its own log has the cause, "
                    "unless it was killed, for example for running out of memory; "
                    "run the command again to resume"
                )
        self.raise_if_rank_lost()

    def report_failure(self, cause: str) -> None:
        """Tells the leader why this rank has failed, and returns once the leader has ended."""

        def wait_until_leader_ends() -> None:
            while self._last_beats[0] != ENDED:
                if self._stopped.wait(INTERVAL_SECONDS):
                    return

        self._own_failure = FAILED_PREFIX + cause
        with contextlib.suppress(RankError):
            self.wait_for(wait_until_leader_ends)

    def _note_lost_rank(self, message: str) -> None:
        if not self.lost_rank_message:
            self.lost_rank_message = message

    def _beat_until_stopped(self) -> None:
        # If the store fails, the other ranks seem silent, and count as lost after the timeout.
        with contextlib.suppress(RuntimeError):
            for count in itertools.count(1):
                self._store.set(self._own_key, self._own_failure or str(count))
                self._read_beats()
                if self._stopped.wait(INTERVAL_SECONDS):
                    self._store.set(self._own_key, ENDED)
                    break
        self._stopped.set()

    def _read_beats(self) -> None:
        ranks = list(self._last_beats)
        values = self._store.multi_get([_key(rank) for rank in ranks])
        beats = {rank: value.decode() for rank, value in zip(ranks, values, strict=True)}

        now = time.monotonic()
        for rank in ranks:
            if beats[rank] != self._last_beats[rank]:
                self._last_changed[rank] = now
        self._last_beats = beats

"""Tells a rank that is busy from one that is frozen or cut off.

Each rank writes a new number to the launcher's store twice a second. The leader reads all, and the
others read the leader's.
"""

import contextlib
import itertools
import threading
import time
from collections.abc import Callable
from typing import Protocol, TypeVar

T = TypeVar("T")

SECONDS_BETWEEN = 0.5
ENDED = "ended"
FAILED = "failed: "


class Store(Protocol):
    def set(self, key: str, value: str, /) -> None: ...

    def multi_get(self, keys: list[str], /) -> list[bytes]: ...


class RankError(Exception):
    """Another rank has fallen silent, or has reported a failure."""


def in_thread(work: Callable[[], T], each_interval: Callable[[], None]) -> T:
    """The result of `work`, which is abandoned if `each_interval` raises."""
    results: list[T] = []
    errors: list[Exception] = []

    def run() -> None:
        try:
            results.append(work())
        except Exception as error:
            errors.append(error)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    thread.join(SECONDS_BETWEEN)
    while thread.is_alive():
        each_interval()
        thread.join(SECONDS_BETWEEN)
    if errors:
        raise errors[0]
    return results[0]


class Heartbeats:
    def __init__(self, store: Store, rank: int, size: int, patience_seconds: float) -> None:
        self.store, self.key, self.patience_seconds = store, f"heartbeat/{rank}", patience_seconds
        self.heard = dict.fromkeys(range(1, size) if rank == 0 else [0], "")
        self.heard_at = dict.fromkeys(self.heard, time.monotonic())
        # What this rank says in place of a number.
        self.news = ""
        # Set for good once another rank is given up.
        self.loss: str | None = None
        self.is_over = threading.Event()
        self.thread = threading.Thread(target=self.beat, daemon=True)
        store.set(self.key, "0")

    def beat(self) -> None:
        keys = [f"heartbeat/{rank}" for rank in self.heard]
        # Without the store, the others seem silent, and so are given up in time.
        with contextlib.suppress(RuntimeError):
            for count in itertools.count(1):
                self.store.set(self.key, self.news or str(count))
                texts = (value.decode() for value in self.store.multi_get(keys))
                heard = dict(zip(self.heard, texts, strict=True))
                changed = [rank for rank in heard if heard[rank] != self.heard[rank]]
                self.heard_at |= dict.fromkeys(changed, time.monotonic())
                self.heard = heard
                if self.is_over.wait(SECONDS_BETWEEN):
                    self.store.set(self.key, ENDED)
                    break
        self.is_over.set()

    def end(self) -> None:
        self.is_over.set()
        self.thread.join(self.patience_seconds / 10)

    def wait_for(self, work: Callable[[], T]) -> T:
        """The result of `work`, which may block for as long as the other ranks are well."""
        # Intervals are counted, and not the clock, which runs on while a whole job is suspended.
        last, silent = dict(self.heard), dict.fromkeys(self.heard, 0.0)

        def look() -> None:
            for rank, text in self.heard.items():
                silent[rank] = silent[rank] + SECONDS_BETWEEN if text == last[rank] else 0.0
                last[rank] = text
                if text.startswith(FAILED):
                    self.loss = self.loss or f"rank {rank} {text}"
                elif silent[rank] > self.patience_seconds:
                    self.loss = self.loss or (
                        f"rank {rank} has been silent for {self.patience_seconds:g} seconds\n"
                        "hint: check its machine, or raise `devices.patience_seconds`; "
                        "then run the command again to resume"
                    )
            self.check()

        self.check()
        return in_thread(work, look)

    def check(self) -> None:
        if self.loss:
            raise RankError(self.loss)

    def check_heard_within(self, seconds: float) -> None:
        for rank, then in self.heard_at.items():
            if time.monotonic() - then > seconds:
                self.loss = self.loss or (
                    f"rank {rank} has died or cannot be reached\nhint: its own log has the cause, "
                    "unless it was killed, as for want of memory; run the command again to resume"
                )
        self.check()

    def report_failure(self, cause: str) -> None:
        """Returns once the leader has ended."""

        def leader_ends() -> None:
            while self.heard[0] != ENDED and not self.is_over.wait(SECONDS_BETWEEN):
                pass

        self.news = FAILED + cause
        with contextlib.suppress(RankError):
            self.wait_for(leader_ends)

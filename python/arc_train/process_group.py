"""The ranks' connection, over torch.distributed. What they say to each other is decided in Rust."""

import atexit
import itertools
import os
import sys
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import FileStore, Store
from torch.distributed.rendezvous import rendezvous

from arc_train.heartbeats import SECONDS_BETWEEN, Heartbeats, RankError, in_thread

T = TypeVar("T")

# A rank waits for its next command while others sample or evaluate, so Gloo must not time out.
FOR_EVER = timedelta(days=14)
# Ranks start at different times, so joining may take so many times the patience.
JOINING = 5
BUCKET = 1 << 23

_JOINED: list["ProcessGroup"] = []


def joined() -> "ProcessGroup":
    """The one that this process is a rank of."""
    return _JOINED[0]


class ProcessGroup:
    """Messages go over Gloo. Tensors go over NCCL between GPUs, under NCCL's own timeout."""

    def __init__(self, gpu: int | None, patience_seconds: float) -> None:
        intervals, seconds = itertools.count(1), JOINING * patience_seconds

        def give_up_in_time() -> None:
            if next(intervals) * SECONDS_BETWEEN > seconds:
                atexit.register(abandon_threads)
                raise RankError(
                    f"not all have come within {seconds:g} seconds\n"
                    "hint: check the other nodes' logs, or raise `devices.patience_seconds`"
                )

        def join() -> Heartbeats:
            store: Store
            if path := os.environ.get("ARC_TRAIN_STORE"):
                rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
                store = FileStore(path)
                store.set_timeout(FOR_EVER)
                # A store of its own, as one that waits for a key serves no other thread.
                beats = FileStore(f"{path}-heartbeats")
                beats.set_timeout(FOR_EVER)
                heartbeats = Heartbeats(beats, rank, size, patience_seconds)
                dist.init_process_group(
                    "gloo", store=store, rank=rank, world_size=size, timeout=FOR_EVER
                )
            else:
                store, rank, size = next(rendezvous("env://", timeout=FOR_EVER))
                heartbeats = Heartbeats(store, rank, size, patience_seconds)
                dist.init_process_group("gloo", timeout=FOR_EVER)
            return heartbeats

        self.heartbeats = in_thread(join, give_up_in_time)
        self.heartbeats.thread.start()
        self.is_cut = False
        device = torch.device("cpu") if gpu is None else torch.device("cuda", gpu)
        self.tensors: Any = None
        if gpu is not None:
            # Without `device_id`, torch takes a rank's number for that of its GPU.
            self.tensors = dist.new_group(backend="nccl", device_id=device)
        self.bucket = torch.empty(BUCKET, device=device)
        atexit.register(self.leave)
        _JOINED.append(self)

    def describe(self) -> tuple[int, int, tuple[int, int]]:
        return dist.get_rank(), dist.get_world_size(), (self.bucket.data_ptr(), BUCKET)

    def send(self, rank: int, message: bytes) -> None:
        def both() -> None:
            dist.send(torch.tensor([len(message)]), rank)
            dist.send(torch.frombuffer(bytearray(message), dtype=torch.uint8), rank)

        self.over_gloo(both)

    def receive(self, rank: int) -> bytes:
        def both() -> bytes:
            length = torch.tensor([0])
            dist.recv(length, rank)
            message = bytearray(int(length))
            dist.recv(torch.frombuffer(message, dtype=torch.uint8), rank)
            return bytes(message)

        return self.over_gloo(both)

    def reduce(self, count: int) -> None:
        self.on_tensors(lambda: dist.reduce(self.bucket[:count], 0, group=self.tensors))

    def broadcast(self, count: int) -> None:
        self.on_tensors(lambda: dist.broadcast(self.bucket[:count], 0, group=self.tensors))

    def highest(self, own: int) -> int:
        """Of the numbers that all ranks give."""
        number = torch.tensor([own])
        self.over_gloo(lambda: dist.all_reduce(number, dist.ReduceOp.MAX))
        return int(number)

    def report_failure(self, cause: str) -> None:
        if not self.is_cut:
            self.heartbeats.report_failure(cause)

    def check_heard_within(self, seconds: float) -> None:
        self.heartbeats.check_heard_within(seconds)

    def on_tensors(self, operation: Callable[[], object]) -> None:
        if self.tensors is None:
            self.over_gloo(operation)
        else:
            # It must be queued on this thread's stream.
            self.heartbeats.check()
            operation()

    def over_gloo(self, operation: Callable[[], T]) -> T:
        try:
            return self.heartbeats.wait_for(operation)
        except RuntimeError:
            self.is_cut = True
            raise

    def leave(self) -> None:
        self.heartbeats.end()
        if self.heartbeats.loss:
            abandon_threads()
        dist.destroy_process_group()


def abandon_threads() -> None:
    """Ends the process with a failure. A thread that waits inside Gloo would hold up its exit."""
    sys.stdout.flush()
    os._exit(1)

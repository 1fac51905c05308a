"""The connection between ranks, over torch.distributed. The Rust code decides what they send."""

import atexit
import itertools
import os
import sys
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import FileStore
from torch.distributed.rendezvous import rendezvous

from arc_train.heartbeats import INTERVAL_SECONDS, Heartbeats, RankError, run_with_watchdog

T = TypeVar("T")

# A rank waits for its next command while others sample or evaluate, so Gloo must not time out.
# Heartbeats detect a lost rank instead.
NO_TIMEOUT = timedelta(days=14)
# Ranks start at different times, so joining may take this multiple of `patience_seconds`.
JOIN_PATIENCE_FACTOR = 5
BUCKET_ELEMENTS = 1 << 23

_JOINED: list["ProcessGroup"] = []


def joined() -> "ProcessGroup":
    """The process group that this process has joined."""
    return _JOINED[0]


class ProcessGroup:
    """This rank's connection to the others. Creating it blocks until all ranks have joined.

    Messages go over Gloo, watched by heartbeats. Between GPUs, tensors go over NCCL, under NCCL's
    own timeout. The Rust code exchanges tensors by copying them into and out of `bucket`.
    """

    def __init__(self, gpu: int | None, patience_seconds: float) -> None:
        self._heartbeats = _join_with_timeout(patience_seconds)
        self._heartbeats.start()
        self._is_disconnected = False

        # The NCCL group for tensors. On the CPU it is `None`, which selects the Gloo group.
        self.tensors: Any = None
        device = torch.device("cpu") if gpu is None else torch.device("cuda", gpu)
        if gpu is not None:
            # Without `device_id`, torch assumes that a rank's number is also its GPU's index.
            self.tensors = dist.new_group(backend="nccl", device_id=device)
        self.bucket = torch.empty(BUCKET_ELEMENTS, device=device)  # [BUCKET_ELEMENTS], float32

        atexit.register(self._leave)
        _JOINED.append(self)

    def describe(self) -> tuple[int, int, tuple[int, int]]:
        """This rank, the world size, and the bucket's address and number of elements."""
        return dist.get_rank(), dist.get_world_size(), (self.bucket.data_ptr(), BUCKET_ELEMENTS)

    def send(self, rank: int, message: bytes) -> None:
        def send_length_and_bytes() -> None:
            dist.send(torch.tensor([len(message)]), rank)
            dist.send(torch.frombuffer(bytearray(message), dtype=torch.uint8), rank)

        self._over_gloo(send_length_and_bytes)

    def receive(self, rank: int) -> bytes:
        def receive_length_and_bytes() -> bytes:
            length = torch.tensor([0])
            dist.recv(length, rank)
            message = bytearray(int(length))
            dist.recv(torch.frombuffer(message, dtype=torch.uint8), rank)
            return bytes(message)

        return self._over_gloo(receive_length_and_bytes)

    def reduce(self, count: int) -> None:
        """Sums the first `count` elements of every rank's bucket into rank 0's bucket."""
        self.on_tensors(lambda: dist.reduce(self.bucket[:count], 0, group=self.tensors))

    def broadcast(self, count: int) -> None:
        """Copies the first `count` elements of rank 0's bucket to every rank's bucket."""
        self.on_tensors(lambda: dist.broadcast(self.bucket[:count], 0, group=self.tensors))

    def highest(self, own: int) -> int:
        """The maximum of `own` over all ranks. Every rank must call this."""
        number = torch.tensor([own])
        self._over_gloo(lambda: dist.all_reduce(number, dist.ReduceOp.MAX))
        return int(number)

    def report_failure(self, cause: str) -> None:
        """Tells the leader why this rank has failed, unless the connection is already broken."""
        if not self._is_disconnected:
            self._heartbeats.report_failure(cause)

    def check_heard_within(self, seconds: float) -> None:
        """Raises `RankError` unless every watched rank has sent a heartbeat within `seconds`."""
        self._heartbeats.check_heard_within(seconds)

    def on_tensors(self, operation: Callable[[], object]) -> None:
        """Runs a collective operation on the group `self.tensors`."""
        if self.tensors is None:
            self._over_gloo(operation)
        else:
            # An NCCL operation must be queued on this thread's CUDA stream, so no watchdog thread
            # can run it.
            self._heartbeats.raise_if_rank_lost()
            operation()

    def _over_gloo(self, operation: Callable[[], T]) -> T:
        try:
            return self._heartbeats.wait_for(operation)
        except RuntimeError:
            self._is_disconnected = True
            raise

    def _leave(self) -> None:
        self._heartbeats.stop()
        if self._heartbeats.lost_rank_message:
            _exit_immediately()
        dist.destroy_process_group()


def _join_with_timeout(patience_seconds: float) -> Heartbeats:
    timeout_seconds = JOIN_PATIENCE_FACTOR * patience_seconds
    intervals = itertools.count(1)

    def check_timeout() -> None:
        if next(intervals) * INTERVAL_SECONDS > timeout_seconds:
            atexit.register(_exit_immediately)
            raise RankError(
                f"not all ranks joined within {timeout_seconds:g} seconds\n"
                "hint: check the other nodes' logs, or raise `devices.patience_seconds`"
            )

    def join() -> Heartbeats:
        if store_path := os.environ.get("ARC_TRAIN_STORE"):
            return _join_through_files(store_path, patience_seconds)
        return _join_through_tcp(patience_seconds)

    return run_with_watchdog(join, check_timeout)


def _join_through_files(store_path: str, patience_seconds: float) -> Heartbeats:
    """Joins the ranks that `cluster.launch` has started on this machine."""
    rank = int(os.environ["RANK"])
    world_size = int(os.environ["WORLD_SIZE"])
    store = FileStore(store_path)
    store.set_timeout(NO_TIMEOUT)

    # Heartbeats need a second store, because a store that waits for a key blocks other threads.
    heartbeat_store = FileStore(f"{store_path}-heartbeats")
    heartbeat_store.set_timeout(NO_TIMEOUT)
    heartbeats = Heartbeats(heartbeat_store, rank, world_size, patience_seconds)

    dist.init_process_group(
        "gloo", store=store, rank=rank, world_size=world_size, timeout=NO_TIMEOUT
    )
    return heartbeats


def _join_through_tcp(patience_seconds: float) -> Heartbeats:
    """Joins the ranks that the user's own launcher, such as torchrun, has started."""
    store, rank, world_size = next(rendezvous("env://", timeout=NO_TIMEOUT))
    heartbeats = Heartbeats(store, rank, world_size, patience_seconds)
    dist.init_process_group("gloo", timeout=NO_TIMEOUT)
    return heartbeats


def _exit_immediately() -> None:
    """Ends the process with status 1. A thread that waits inside Gloo would block a normal exit."""
    sys.stdout.flush()
    os._exit(1)

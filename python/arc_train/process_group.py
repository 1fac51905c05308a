"""The ranks' connection, over torch.distributed. What they say to each other is decided in Rust."""

import atexit
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

# A rank waits for its next order while others sample or evaluate. A dead rank is noticed at once
# all the same, as its connection closes.
PATIENCE = timedelta(days=14)
BUCKET = 1 << 23


class ProcessGroup:
    """Messages go over Gloo. Tensors go over NCCL between GPUs, and are never waited for long."""

    def __init__(self, gpu: int | None) -> None:
        dist.init_process_group("gloo", timeout=PATIENCE)
        self.tensors: Any = dist.new_group(backend="gloo" if gpu is None else "nccl")
        self.bucket = torch.empty(BUCKET, device="cpu" if gpu is None else f"cuda:{gpu}")
        atexit.register(dist.destroy_process_group)

    def describe(self) -> tuple[int, int, tuple[int, int]]:
        return dist.get_rank(), dist.get_world_size(), (self.bucket.data_ptr(), BUCKET)

    def send(self, rank: int, message: bytes) -> None:
        dist.send(torch.tensor([len(message)]), rank)
        dist.send(torch.frombuffer(bytearray(message), dtype=torch.uint8), rank)

    def receive(self, rank: int) -> bytes:
        length = torch.tensor([0])
        dist.recv(length, rank)
        message = bytearray(int(length))
        dist.recv(torch.frombuffer(message, dtype=torch.uint8), rank)
        return bytes(message)

    def reduce(self, count: int) -> None:
        dist.reduce(self.bucket[:count], 0, group=self.tensors)

    def broadcast(self, count: int) -> None:
        dist.broadcast(self.bucket[:count], 0, group=self.tensors)

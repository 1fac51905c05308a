"""FSDP2 over the frozen weights. The adapter and the output layer stay whole on every rank.

A rank that runs out of memory in the middle of a pass would leave the others waiting for its part
of the next block. So the ranks vote before each all-gather, and then all give the pass up together.
"""

import os
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, fully_shard

from arc_train import process_group
from arc_train.backbone.architecture import Parts

# The highest vote wins.
DONE, WORKING, OUT_OF_MEMORY = range(3)


class Shards:
    """Also FSDP's all-gather, by its protocol for a custom one."""

    def __init__(self, load: Callable[[], Parts], device: torch.device, in_turns: bool) -> None:
        """With `in_turns`, a machine's ranks load one after another, to spare its memory."""
        self.ranks = process_group.joined()
        self.has_heard_of_failure = False
        own_turn = int(os.environ["LOCAL_RANK"]) if in_turns else 0
        for turn in range(self.ranks.highest(own_turn) + 1):
            if turn == own_turn:
                self.parts = self._shard(load(), device)
            self.ranks.highest(0)

    def _shard(self, parts: Parts, device: torch.device) -> Parts:
        group = self.ranks.tensors or dist.group.WORLD
        assert group
        mesh = DeviceMesh.from_group(group, device.type)
        whole = set(parts.head.to(device).parameters())
        tables = [each for each in parts.decoder.children() if isinstance(each, nn.Embedding)]
        for unit in [*tables, *parts.blocks, parts.decoder]:
            options = {"mesh": mesh, "reshard_after_forward": True, "ignored_params": whole}
            fully_shard(unit, **options).set_custom_all_gather(self)  # type: ignore[call-overload]
        return parts

    def vote(self, own: int) -> int:
        if (highest := self.ranks.highest(own)) == OUT_OF_MEMORY:
            self.has_heard_of_failure = True
            raise torch.OutOfMemoryError("another rank is out of memory")
        return highest

    def abandon_pass(self) -> None:
        root: FSDPModule = self.parts.decoder
        root.reset_iter_state()
        if not self.has_heard_of_failure:
            self.ranks.highest(OUT_OF_MEMORY)
        self.has_heard_of_failure = False

    def allocate(
        self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device
    ) -> torch.Tensor:
        return torch.empty(size, dtype=dtype, device=device)

    def __call__(
        self,
        output_tensor: torch.Tensor,
        input_tensor: torch.Tensor,
        group: dist.ProcessGroup,
        async_op: bool = False,
    ) -> None:
        self.vote(WORKING)
        self.ranks.on_tensors(lambda: dist.all_gather_single(output_tensor, input_tensor, group))

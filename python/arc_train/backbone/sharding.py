"""Shards the frozen weights with FSDP2. The adapter and the output layer stay whole on every rank.

A rank that runs out of memory in the middle of a pass would leave the others waiting for its shard
of the next block. So the ranks vote before each all-gather, and if one has run out of memory, they
all abandon the pass together.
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

# What a rank can vote. The highest vote of any rank wins.
DONE = 0
WORKING = 1
OUT_OF_MEMORY = 2


class Shards:
    """This rank's part of a sharded model.

    The object is also FSDP2's custom all-gather, whose protocol is `allocate` and `__call__`.
    """

    def __init__(self, load: Callable[[], Parts], device: torch.device, in_turns: bool) -> None:
        """With `in_turns`, a machine's ranks load one after another, to spare the host's memory."""
        self.ranks = process_group.joined()
        # Whether a vote has told this rank that another rank is out of memory.
        self.has_heard_of_failure = False

        own_turn = int(os.environ["LOCAL_RANK"]) if in_turns else 0
        last_turn = self.ranks.highest(own_turn)
        for turn in range(last_turn + 1):
            if turn == own_turn:
                self.parts = self._shard(load(), device)
            # A barrier, at which every rank waits for the end of the turn.
            self.ranks.highest(0)

    def _shard(self, parts: Parts, device: torch.device) -> Parts:
        group = self.ranks.tensors or dist.group.WORLD
        assert group
        mesh = DeviceMesh.from_group(group, device.type)
        unsharded = set(parts.head.to(device).parameters())
        options = {"mesh": mesh, "reshard_after_forward": True, "ignored_params": unsharded}

        # Each unit is gathered by itself. The decoder comes last, and takes the remaining weights.
        embeddings = [
            child for child in parts.decoder.children() if isinstance(child, nn.Embedding)
        ]
        for unit in [*embeddings, *parts.blocks, parts.decoder]:
            fully_shard(unit, **options).set_custom_all_gather(self)  # type: ignore[call-overload]
        return parts

    def vote(self, own_vote: int) -> int:
        """Returns the highest vote of all ranks, or raises if another rank is out of memory."""
        highest = self.ranks.highest(own_vote)
        if highest == OUT_OF_MEMORY:
            self.has_heard_of_failure = True
            raise torch.OutOfMemoryError("another rank is out of memory")
        return highest

    def abandon_pass(self) -> None:
        """Resets FSDP2 after a failed pass. A rank that failed by itself also tells the others."""
        root: FSDPModule = self.parts.decoder
        root.reset_iter_state()
        if not self.has_heard_of_failure:
            self.ranks.highest(OUT_OF_MEMORY)
        self.has_heard_of_failure = False

    def allocate(
        self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device
    ) -> torch.Tensor:
        """Allocates the output of an all-gather for FSDP2."""
        return torch.empty(size, dtype=dtype, device=device)

    def __call__(
        self,
        output_tensor: torch.Tensor,
        input_tensor: torch.Tensor,
        group: dist.ProcessGroup,
        async_op: bool = False,
    ) -> None:
        """Runs an all-gather for FSDP2, after a vote."""
        self.vote(WORKING)
        self.ranks.on_tensors(lambda: dist.all_gather_single(output_tensor, input_tensor, group))

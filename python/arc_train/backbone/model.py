"""The object whose methods `model/src/transformers` calls. Each method takes its tensors first.

"Final states" are the hidden states after the last block and the final norm, times any scale that
the model applies around its output layer.
"""

import contextlib
import functools
import gc
import logging.handlers
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch.utils.checkpoint import checkpoint

from arc_train.backbone import architecture, logits, outline
from arc_train.backbone.lora import Lora
from arc_train.backbone.mailbox import Answer
from arc_train.backbone.sampling import Batch
from arc_train.backbone.sharding import DONE, WORKING, Shards
from arc_train.backbone.targets import PeftTargets


class Backbone:
    """One transformers model, with the state that lasts between Rust's calls."""

    def __init__(self) -> None:
        # transformers' log is captured. `slow_paths` passes on what matters, and the rest would
        # only confuse.
        self.log = logging.handlers.BufferingHandler(1000)
        transformers.logging.disable_default_handler()
        transformers.logging.add_handler(self.log)
        transformers.logging.disable_progress_bar()

        self.lora: Lora | None = None
        self.shards: Shards | None = None
        # The batch that is being sampled.
        self.batch: Batch | None = None
        # The last forward pass's result, until its backward pass.
        self.states: torch.Tensor | None = None
        # How many of the first blocks are checkpointed, and how many of those are offloaded.
        self.checkpointed = 0
        self.offloaded = 0

    def describe(self, folder: str, targets: list[str]) -> Answer:
        """Returns the model's outline, without loading its weights."""
        return [], outline.describe(architecture.without_weights(folder), targets)

    def load(self, folder: str, dtype: str, device: str, sharded: bool) -> Answer:
        """Loads the model. Returns the output layer's weight, any bias, and Rust's `Loaded`."""
        load_on_cpu = functools.partial(architecture.load, folder, dtype)
        if sharded:
            # Experts are converted as they are read, so ranks that loaded at the same time would
            # each hold a whole copy.
            names = architecture.without_weights(folder).decoder.state_dict()
            has_experts = any(".experts." in name for name in names)
            self.shards = Shards(load_on_cpu, torch.device(device), in_turns=has_experts)
            self.parts = self.shards.parts
        else:
            self.parts = load_on_cpu()
            self.parts.decoder.to(device)
            self.parts.head.to(device)
        held = [_local_part(weight) for weight in self.parts.weights()]

        self.transform = logits.measure(self.parts)
        for index, block in enumerate(self.parts.blocks):
            block.forward = functools.partial(self._run_block, index, block.forward)

        report = {
            "held_bytes": sum(weight.nbytes for weight in held),
            "soft_cap": self.transform.soft_cap,
            "warnings": [] if device == "cpu" else self.slow_paths(),
        }
        return list(self.parts.head.parameters()), report

    def slow_paths(self) -> list[str]:
        """Warnings about the slow fallbacks that the passes so far have taken."""
        messages = (record.getMessage() for record in self.log.buffer)
        warnings = [message for message in messages if "falling back" in message.lower()]
        if self.parts.decoder.config._attn_implementation == "eager":
            warnings.append("this model's attention is not fused, so long samples take much memory")
        return warnings

    def set_adapter(
        self, values: torch.Tensor, rank: int, alpha: int, targets: PeftTargets, names: list[str]
    ) -> None:
        """Has later passes use the adapter whose matrices, listed by `names`, lie in `values`."""
        if self.lora is None or self.lora.settings != (rank, alpha, targets):
            self.remove_adapter()
            self.lora = Lora(self.parts, rank, alpha, targets)
        self.lora.fill(values, names)

    def remove_adapter(self) -> None:
        if self.lora:
            self.lora.remove()
        self.lora = None

    def forward(
        self,
        ids: torch.Tensor,
        indices: torch.Tensor,
        with_backward: bool,
        checkpointed: int,
        offloaded: int,
    ) -> Answer:
        """Runs `ids`, [rows, width]. Returns the final states at `indices` of the flattened ids.

        The first `checkpointed` blocks save only their input for the backward pass, and the first
        `offloaded` of those save it on the host.
        """
        self.checkpointed = checkpointed
        self.offloaded = offloaded
        with torch.set_grad_enabled(with_backward):
            all_states = self.parts.decoder(input_ids=ids, use_cache=False).last_hidden_state
            states = self._scaled(all_states.flatten(0, 1).index_select(0, indices))  # [N, hidden]

        self.states = states if with_backward else None
        return [states], None

    def backward(self, grad_states: torch.Tensor, gradient: torch.Tensor | None = None) -> None:
        """Runs the last forward pass backward, from the gradient of the states that it returned.

        The adapter's gradient is added to the flat fp32 `gradient`, which a dummy pass leaves out.
        """
        assert self.lora and self.states is not None
        states = self.states
        self.states = None
        torch.autograd.backward(states, grad_states)

        if gradient is not None:
            for total, matrix in zip(self.lora.views(gradient), self.lora.matrices, strict=True):
                if matrix.grad is not None:
                    total += matrix.grad
        self._clear_gradients()

    def any_has_pass(self, own: bool) -> Answer:
        """Returns whether any rank has another pass to make. `own` says whether this rank has."""
        assert self.shards
        return [], self.shards.vote(WORKING if own else DONE) == WORKING

    def abandon_pass(self) -> None:
        """Frees what a pass held when memory ran out."""
        self.states = None
        self._clear_gradients()
        gc.collect()
        if self.shards:
            self.shards.abandon_pass()

    def prefill(self, ids: torch.Tensor, paddings: torch.Tensor, columns: int) -> Answer:
        """Starts sampling from the left-padded `ids`, [rows, width], running `columns` at a time.

        `paddings` has each row's number of padding tokens. Returns each row's last final state.
        """
        self.batch = Batch(self.parts.decoder, paddings)
        for chunk in ids.split(columns, dim=1):
            states = self.batch.extend(chunk)
        return [self._scaled(states).contiguous()], None

    def decode(self, ids: torch.Tensor, kept: torch.Tensor) -> Answer:
        """Keeps the batch's `kept` rows, and runs one more token in each. Returns their states."""
        assert self.batch
        self.batch.keep(kept)
        return [self._scaled(self.batch.extend(ids[:, None])).contiguous()], None

    def drop_cache(self) -> None:
        self.batch = None

    def merge(
        self,
        values: torch.Tensor,
        folder: str,
        dtype: str,
        out: str,
        rank: int,
        alpha: int,
        targets: PeftTargets,
        names: list[str],
    ) -> Answer:
        """Writes the model in `folder` into `out`, with the adapter merged into its weights.

        Returns the share of the update that survives rounding.
        """
        self.parts = architecture.load(folder, dtype)
        self.set_adapter(values, rank, alpha, targets, names)
        assert self.lora
        # The adapter stays in fp32, so that each merged weight is rounded only once.
        for matrix, exact in zip(self.lora.matrices, self.lora.views(values), strict=True):
            matrix.data = exact

        surviving_share = self.lora.share_kept_by_merging()
        merged: Any = self.lora.peft.merge_and_unload()
        merged.save_pretrained(out, max_shard_size="5GB")
        return [], surviving_share

    def _run_block(
        self, index: int, forward: Callable[..., object], *args: object, **kwargs: object
    ) -> object:
        """Stands in for the `forward` of block `index`, to checkpoint and offload it if asked."""
        if index >= self.checkpointed or not torch.is_grad_enabled():
            return forward(*args, **kwargs)

        on_host = torch.autograd.graph.save_on_cpu(pin_memory=self.parts.head.weight.is_cuda)
        with on_host if index < self.offloaded else contextlib.nullcontext():
            return checkpoint(functools.partial(forward, **kwargs), *args, use_reentrant=False)

    def _scaled(self, states: torch.Tensor) -> torch.Tensor:
        return states if self.transform.scale == 1 else states * self.transform.scale

    def _clear_gradients(self) -> None:
        if self.lora:
            for matrix in self.lora.matrices:
                matrix.grad = None


def _local_part(weight: torch.Tensor) -> torch.Tensor:
    """This rank's shard of a sharded weight (a `DTensor`), or the whole of any other weight."""
    local: torch.Tensor = weight.to_local() if hasattr(weight, "to_local") else weight.detach()
    return local

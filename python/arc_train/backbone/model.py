"""The methods that `model/src/transformers` calls. Each takes its tensors first."""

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
from arc_train.backbone.lora import Lora, Targets
from arc_train.backbone.mailbox import Answer
from arc_train.backbone.sampling import Batch
from arc_train.backbone.sharding import DONE, WORKING, Shards


class Backbone:
    def __init__(self) -> None:
        # What matters of transformers' log is passed on, and the rest would only confuse.
        self.log = logging.handlers.BufferingHandler(1000)
        transformers.logging.disable_default_handler()
        transformers.logging.add_handler(self.log)
        transformers.logging.disable_progress_bar()
        self.lora: Lora | None = None
        self.shards: Shards | None = None
        self.batch: Batch | None = None
        # The last forward pass's result, while its backward pass is to come.
        self.states: torch.Tensor | None = None
        self.checkpointed = self.offloaded = 0

    def describe(self, folder: str, targets: list[str]) -> Answer:
        return [], outline.describe(architecture.without_weights(folder), targets)

    def load(self, folder: str, dtype: str, device: str, sharded: bool) -> Answer:
        """Gives the output layer's weight, and its bias if it has one."""
        load = functools.partial(architecture.load, folder, dtype)
        if sharded:
            # Experts are converted as they are read, and so each rank would hold a whole copy.
            names = architecture.without_weights(folder).decoder.state_dict()
            self.shards = Shards(load, torch.device(device), any(".experts." in n for n in names))
            self.parts = self.shards.parts
        else:
            self.parts = load()
            self.parts.decoder.to(device)
            self.parts.head.to(device)
        held = [getattr(w, "to_local", w.detach)() for w in self.parts.weights()]
        self.transform = logits.measure(self.parts)
        for index, block in enumerate(self.parts.blocks):
            block.forward = functools.partial(self._run_block, index, block.forward)
        found = {
            "held_bytes": sum(weight.nbytes for weight in held),
            "soft_cap": self.transform.soft_cap,
            "warnings": [] if device == "cpu" else self.slow_paths(),
        }
        return list(self.parts.head.parameters()), found

    def slow_paths(self) -> list[str]:
        """What the passes so far have shown."""
        logged = (record.getMessage() for record in self.log.buffer)
        found = [text for text in logged if "falling back" in text.lower()]
        if self.parts.decoder.config._attn_implementation == "eager":
            found.append("this model's attention is not fused, so long samples take much memory")
        return found

    def set_adapter(
        self, values: torch.Tensor, rank: int, alpha: int, targets: Targets, names: list[str]
    ) -> None:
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
        places: torch.Tensor,
        with_backward: bool,
        checkpointed: int,
        offloaded: int,
    ) -> Answer:
        """The final states at those places of the flattened ids. The first so many blocks keep
        only their input, on the device or the host."""
        self.checkpointed, self.offloaded = checkpointed, offloaded
        with torch.set_grad_enabled(with_backward):
            every = self.parts.decoder(input_ids=ids, use_cache=False).last_hidden_state
            states = self._scaled(every.flatten(0, 1).index_select(0, places))
        self.states = states if with_backward else None
        return [states], None

    def backward(self, grad_states: torch.Tensor, gradient: torch.Tensor | None = None) -> None:
        """Adds the adapter's gradient to the flat fp32 `gradient`. A dummy pass has none."""
        assert self.lora and self.states is not None
        states, self.states = self.states, None
        torch.autograd.backward(states, grad_states)
        if gradient is not None:
            for total, matrix in zip(self.lora.views(gradient), self.lora.matrices, strict=True):
                if matrix.grad is not None:
                    total += matrix.grad
        self._clear_gradients()

    def any_has_pass(self, own: bool) -> Answer:
        assert self.shards
        return [], self.shards.vote(WORKING if own else DONE) == WORKING

    def abandon_pass(self) -> None:
        self.states = None
        self._clear_gradients()
        gc.collect()
        if self.shards:
            self.shards.abandon_pass()

    def prefill(self, ids: torch.Tensor, paddings: torch.Tensor, columns: int) -> Answer:
        self.batch = Batch(self.parts.decoder, paddings)
        for chunk in ids.split(columns, dim=1):
            states = self.batch.extend(chunk)
        return [self._scaled(states).contiguous()], None

    def decode(self, ids: torch.Tensor, kept: torch.Tensor) -> Answer:
        assert self.batch
        self.batch.keep(kept)
        return [self._scaled(self.batch.extend(ids[:, None])).contiguous()], None

    def drop_cache(self) -> None:
        self.batch = None

    def merge(self, values: torch.Tensor, folder: str, dtype: str, out: str, **rest: Any) -> Answer:  # noqa: ANN401
        """Returns the share of the update that survives rounding."""
        self.parts = architecture.load(folder, dtype)
        self.set_adapter(values, **rest)
        assert self.lora
        # In fp32, so that each sum is rounded only once.
        for matrix, exact in zip(self.lora.matrices, self.lora.views(values), strict=True):
            matrix.data = exact
        kept = self.lora.share_kept_by_merging()
        merged: Any = self.lora.peft.merge_and_unload()
        merged.save_pretrained(out, max_shard_size="5GB")
        return [], kept

    def _run_block(
        self, index: int, forward: Callable[..., object], *args: object, **kwargs: object
    ) -> object:
        if index >= self.checkpointed or not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        on_host = torch.autograd.graph.save_on_cpu(pin_memory=self.parts.head.weight.is_cuda)
        with on_host if index < self.offloaded else contextlib.nullcontext():
            return checkpoint(functools.partial(forward, **kwargs), *args, use_reentrant=False)

    def _scaled(self, states: torch.Tensor) -> torch.Tensor:
        return states if self.transform.scale == 1 else states * self.transform.scale

    def _clear_gradients(self) -> None:
        for matrix in self.lora.matrices if self.lora else []:
            matrix.grad = None

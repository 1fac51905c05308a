"""A batch that is being sampled, in the cache that the model makes for itself."""

from typing import Any

import torch


class Batch:
    """Its rows are padded at their start. Each method gives the last column's final states."""

    def __init__(self, decoder: torch.nn.Module, paddings: torch.Tensor) -> None:
        self.decoder, self.paddings = decoder, paddings
        self.cache: Any = None
        self.width = 0

    def extend(self, ids: torch.Tensor) -> torch.Tensor:
        self.width += ids.shape[1]
        positions = torch.arange(self.width, device=ids.device) - self.paddings[:, None]
        output = self.decoder(
            input_ids=ids,
            attention_mask=(positions >= 0).long(),
            position_ids=positions[:, -ids.shape[1] :].clamp(min=0),
            cache=self.cache,
            use_cache=True,
        )
        self.cache = output.cache
        states: torch.Tensor = output.last_hidden_state
        return states[:, -1]

    def keep(self, rows: torch.Tensor) -> None:
        if len(rows) < len(self.paddings):
            self.paddings = self.paddings[rows]
            self.cache.reorder_cache(rows)

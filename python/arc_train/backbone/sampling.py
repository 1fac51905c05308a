"""A batch that is being sampled, in whatever kind of cache the model makes for itself."""

from typing import Any

import torch


class Batch:
    """Left-padded rows and their cache. `paddings` has each row's number of padding tokens."""

    def __init__(self, decoder: torch.nn.Module, paddings: torch.Tensor) -> None:
        self.decoder = decoder
        self.paddings = paddings
        self.cache: Any = None
        # The number of columns that have been run, with the padding.
        self.width = 0

    def extend(self, ids: torch.Tensor) -> torch.Tensor:
        """Runs the next columns, [rows, columns]. Returns the last one's states, [rows, hidden]."""
        columns = ids.shape[1]
        self.width += columns
        # [rows, width], and negative in the padding.
        positions = torch.arange(self.width, device=ids.device) - self.paddings[:, None]

        output = self.decoder(
            input_ids=ids,
            attention_mask=(positions >= 0).long(),
            position_ids=positions[:, -columns:].clamp(min=0),
            cache=self.cache,
            use_cache=True,
        )
        self.cache = output.cache
        states: torch.Tensor = output.last_hidden_state
        return states[:, -1]

    def keep(self, rows: torch.Tensor) -> None:
        """Drops all rows but those whose indices are in `rows`, which must be ascending."""
        if len(rows) < len(self.paddings):
            self.paddings = self.paddings[rows]
            self.cache.reorder_cache(rows)

"""Has peft add LoRA layers to a model, and fills them from the flat buffer that Rust trains."""

import warnings
from typing import Any

import torch
from peft import LoraConfig, LoraModel
from peft.tuners.lora import LoraLayer

from arc_train.backbone.architecture import Parts
from arc_train.backbone.targets import PeftTargets


class Lora:
    """peft's layers in a model. Their matrices are a copy of Rust's, in the model's dtype."""

    def __init__(self, parts: Parts, rank: int, alpha: int, targets: PeftTargets) -> None:
        self.settings = (rank, alpha, targets)
        config = LoraConfig(r=rank, lora_alpha=alpha, **targets)
        with warnings.catch_warnings(action="ignore"):
            self.peft = LoraModel(parts.whole, {"default": config}, "default")
        parts.whole.eval()

        # The matrices under the names that they have in a saved adapter.
        self.by_name = {
            f"base_model.model.{name.replace('.default.', '.')}": weight
            for name, weight in parts.whole.named_parameters()
            if weight.requires_grad
        }
        # After `fill`, these are in the order of Rust's buffer.
        self.matrices = list(self.by_name.values())

    def fill(self, values: torch.Tensor, names: list[str]) -> None:
        """Copies the flat `values` into the matrices. `names` lists the matrices in that buffer."""
        mismatched = set(names) ^ set(self.by_name)
        if mismatched:
            raise RuntimeError(f"peft and Rust disagree on {min(mismatched)}")

        self.matrices = [self.by_name[name] for name in names]
        for matrix, view in zip(self.matrices, self.views(values), strict=True):
            matrix.copy_(view)

    def views(self, flat: torch.Tensor) -> list[torch.Tensor]:
        """Views a flat buffer of values or gradients as one tensor for each of `self.matrices`."""
        pieces = flat.split([matrix.numel() for matrix in self.matrices])
        return [piece.view_as(matrix) for piece, matrix in zip(pieces, self.matrices, strict=True)]

    @torch.no_grad()
    def share_kept_by_merging(self) -> float:
        """The share of the update that would survive rounding to the weights' dtype.

        It is the actual change of the weights, projected on the exact update.
        """
        kept = 0.0
        wanted = 0.0
        for layer in self.peft.modules():
            if not isinstance(layer, LoraLayer):
                continue
            untyped_layer: Any = layer
            # A layer on stacked experts names the parameter that it adapts.
            weight_name = getattr(layer, "parameter_name", "weight")
            weight = getattr(layer.get_base_layer(), weight_name)

            update = untyped_layer.get_delta_weight("default").float()
            change = (weight.float() + update).to(weight.dtype).float() - weight.float()
            kept += float((change * update).sum())
            wanted += float(update.square().sum())
        return kept / wanted if wanted else 1.0

    def remove(self) -> None:
        """Takes peft's layers out of the model again."""
        self.peft.unload()

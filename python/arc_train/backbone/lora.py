"""Chooses the layers of an adapter, and has peft put it there."""

import re
import warnings
from typing import Any

import torch
from peft import LoraConfig, LoraModel
from peft.tuners.lora import LoraLayer
from torch import nn
from transformers.pytorch_utils import Conv1D

from arc_train.backbone.architecture import Parts
from arc_train.errors import BadInput

EXPERTS = "experts"
# Modules that choose experts or keys. Servers do not adapt them, and some have no gradient.
ROUTING = {"gate", "router", "shared_expert_gate", "indexer"}
# The keys of peft's config that choose the layers.
Targets = dict[str, Any]


def choose(parts: Parts, names: list[str]) -> Targets:
    """No names stand for the blocks' linear layers, without routers and experts."""
    modules = [pair for block in parts.blocks for pair in block.named_modules()]
    linear = [name for name, each in modules if isinstance(each, nn.Linear | Conv1D)]
    experts = [
        f"{EXPERTS}.{own}"
        for name, each in modules
        if _last(name) == EXPERTS
        for own, weight in each.named_parameters(recurse=False)
        if weight.ndim == 3
    ]
    known = {*linear, *map(_last, linear), *[EXPERTS] * bool(experts)}
    for name in sorted(set(names) - known):
        hint = f"choose from {', '.join(sorted(set(map(_last, known))))}"
        raise BadInput(f"`lora.targets` names `{name}`, which the model does not have", hint)

    def is_target(name: str) -> bool:
        return bool({name, _last(name)} & {*names}) if names else not ROUTING & {*name.split(".")}

    chosen = dict.fromkeys(filter(is_target, linear))
    # Servers read only the last part of a name, so it is given alone where that means the same.
    shared = {_last(name) for name, _ in modules if name not in chosen}
    ends = dict.fromkeys(name if _last(name) in shared else _last(name) for name in chosen)
    targets: Targets = {"target_modules": list(ends)}
    if EXPERTS in names:
        targets["target_parameters"] = list(dict.fromkeys(experts))
    blocks = f"{parts.name_of(parts.blocks)}."
    outside = (name for name, _ in parts.whole.named_modules() if not name.startswith(blocks))
    if parts.whole.config.sub_configs or any(_last(name) in ends for name in outside):
        targets["exclude_modules"] = rf"(?!{re.escape(blocks)}).*"
    return targets


class Lora:
    """peft's layers in a model. Their matrices are a copy of Rust's, in the model's number type."""

    def __init__(self, parts: Parts, rank: int, alpha: int, targets: Targets) -> None:
        self.settings = (rank, alpha, targets)
        config = LoraConfig(r=rank, lora_alpha=alpha, **targets)
        with warnings.catch_warnings(action="ignore"):
            self.peft = LoraModel(parts.whole, {"default": config}, "default")
        parts.whole.eval()
        self.by_name = {
            f"base_model.model.{name.replace('.default.', '.')}": weight
            for name, weight in parts.whole.named_parameters()
            if weight.requires_grad
        }
        self.matrices = list(self.by_name.values())

    def fill(self, values: torch.Tensor, names: list[str]) -> None:
        """`names` are those of the matrices in the flat `values`."""
        if {*names} != {*self.by_name}:
            raise RuntimeError(f"peft and Rust disagree on {min({*names} ^ {*self.by_name})}")
        self.matrices = [self.by_name[name] for name in names]
        for matrix, view in zip(self.matrices, self.views(values), strict=True):
            matrix.copy_(view)

    def views(self, flat: torch.Tensor) -> list[torch.Tensor]:
        pieces = flat.split([matrix.numel() for matrix in self.matrices])
        return [piece.view_as(matrix) for piece, matrix in zip(pieces, self.matrices, strict=True)]

    @torch.no_grad()
    def share_kept_by_merging(self) -> float:
        """The change that merging would make to the weights, projected on the update."""
        kept = wanted = 0.0
        for layer in self.peft.modules():
            if isinstance(layer, LoraLayer):
                adapted: Any = layer
                weight = getattr(layer.get_base_layer(), getattr(layer, "parameter_name", "weight"))
                update = adapted.get_delta_weight("default").float()
                change = (weight.float() + update).to(weight.dtype).float() - weight.float()
                kept += float((change * update).sum())
                wanted += float(update.square().sum())
        return kept / wanted if wanted else 1.0

    def remove(self) -> None:
        self.peft.unload()


def _last(name: str) -> str:
    return name.rpartition(".")[2]

"""Turns `lora.targets` into the keys of peft's config that choose the adapted layers."""

import re
from collections.abc import Iterable
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from arc_train.backbone.architecture import Parts
from arc_train.errors import BadInput

# The name of the module that holds the experts of a mixture-of-experts block.
EXPERTS = "experts"
# Modules that choose experts or keys. Servers do not adapt them, and some have no gradient.
ROUTERS = {"gate", "router", "shared_expert_gate", "indexer"}

# `target_modules`, and where they are needed `target_parameters` and `exclude_modules`.
PeftTargets = dict[str, Any]
# A module with its name within its block.
NamedModule = tuple[str, nn.Module]


def choose_targets(parts: Parts, names: list[str]) -> PeftTargets:
    """An empty `names` stands for the blocks' linear layers, without routers and experts."""
    modules = [named for block in parts.blocks for named in block.named_modules()]
    linear_names = [name for name, module in modules if isinstance(module, nn.Linear | Conv1D)]
    expert_weights = _expert_weights(modules)
    _refuse_unknown_names(names, linear_names, has_experts=bool(expert_weights))

    chosen = _unique(name for name in linear_names if _is_target(name, names))
    target_modules = _shorten_where_unambiguous(chosen, modules)

    targets: PeftTargets = {"target_modules": target_modules}
    if EXPERTS in names:
        targets["target_parameters"] = expert_weights

    # peft matches names in the whole model, so a vision tower, for one, has to be excluded.
    blocks_prefix = f"{parts.name_of(parts.blocks)}."
    outside = (
        name for name, _ in parts.whole.named_modules() if not name.startswith(blocks_prefix)
    )
    matches_outside = any(_short_name(name) in target_modules for name in outside)
    if parts.whole.config.sub_configs or matches_outside:
        targets["exclude_modules"] = rf"(?!{re.escape(blocks_prefix)}).*"
    return targets


def _expert_weights(modules: list[NamedModule]) -> list[str]:
    """The names of the parameters that stack one matrix for each expert."""
    names = []
    for module_name, module in modules:
        if _short_name(module_name) == EXPERTS:
            for weight_name, weight in module.named_parameters(recurse=False):
                if weight.ndim == 3:
                    names.append(f"{EXPERTS}.{weight_name}")
    return _unique(names)


def _refuse_unknown_names(names: list[str], linear_names: list[str], has_experts: bool) -> None:
    short_names = {_short_name(name) for name in linear_names}
    if has_experts:
        short_names.add(EXPERTS)

    unknown = set(names) - short_names - set(linear_names)
    if unknown:
        cause = f"`lora.targets` names `{min(unknown)}`, which the model does not have"
        raise BadInput(cause, f"choose from {', '.join(sorted(short_names))}")


def _is_target(linear_name: str, names: list[str]) -> bool:
    if names:
        return linear_name in names or _short_name(linear_name) in names
    return ROUTERS.isdisjoint(linear_name.split("."))


def _shorten_where_unambiguous(chosen: list[str], modules: list[NamedModule]) -> list[str]:
    """Servers read only the last part of a name, so that part is given alone where possible."""
    chosen_set = set(chosen)
    ambiguous = {_short_name(name) for name, _ in modules if name not in chosen_set}
    return _unique(name if _short_name(name) in ambiguous else _short_name(name) for name in chosen)


def _short_name(name: str) -> str:
    """The part of a dotted name after its last dot."""
    return name.rpartition(".")[2]


def _unique(names: Iterable[str]) -> list[str]:
    """Drops repeats, and keeps the order."""
    return list(dict.fromkeys(names))

"""A model's sizes from its config alone, as `model/src/transformers/outline.rs` names them."""

import sys
from typing import Any

from torch import nn

from arc_train.backbone.architecture import Parts
from arc_train.backbone.lora import Lora
from arc_train.backbone.targets import EXPERTS, choose_targets

# Autograd saves about this many numbers for each number that enters or leaves a linear layer.
SAVED_PER_ACTIVATION = 1.5
# The `layer_types` of layers that have no KV cache.
RECURRENT_LAYER_TYPES = ("linear_attention", "mamba", "recurrent", "conv")
# The context length of a model whose config sets no limit.
UNLIMITED_POSITIONS = sys.maxsize >> 32


def describe(parts: Parts, target_names: list[str]) -> dict[str, Any]:
    """Rust's `Outline`, with Rust's `ModelConfig` under `config`. This adds LoRA to `parts`."""
    text_config = parts.whole.config.get_text_config()
    layer_types = getattr(text_config, "layer_types", None) or [None] * len(parts.blocks)
    active_experts = _setting(parts, "num_experts_per_tok", "top_k_experts", default=1)

    block_parameters = []
    block_activations = []
    active_parameters = 0
    for block in parts.blocks:
        shapes = _active_matrices(block, active_experts)
        block_parameters.append(sum(weight.numel() for weight in block.parameters()))
        block_activations.append(sum(rows + columns for rows, columns in shapes))
        active_parameters += sum(rows * columns for rows, columns in shapes)

    outline = {
        "config": _model_config(parts),
        "parameters": sum(weight.numel() for weight in parts.weights()),
        "head_parameters": parts.head.weight.numel(),
        "block_parameters": max(block_parameters),
        "active_parameters": active_parameters,
        "attention_layers": sum(kind not in RECURRENT_LAYER_TYPES for kind in layer_types),
        "saved_per_token": int(SAVED_PER_ACTIVATION * max(block_activations)),
    }

    # The adapter comes last, so that its matrices are not among the sizes above.
    targets = choose_targets(parts, target_names)
    lora = Lora(parts, rank=1, alpha=1, targets=targets)
    matrices = [(name, weight.shape) for name, weight in lora.by_name.items()]
    return outline | {"peft_targets": targets, "matrices": matrices}


def _model_config(parts: Parts) -> dict[str, Any]:
    """The fields of Rust's `ModelConfig`, with defaults for those that the architecture lacks."""
    vocabulary, hidden = parts.head.weight.shape
    heads = _setting(parts, "num_attention_heads", default=1)
    positions = _setting(parts, "max_position_embeddings", default=UNLIMITED_POSITIONS)
    rope = getattr(parts.whole.config.get_text_config(), "rope_parameters", None) or {}

    return {
        "model_type": parts.whole.config.model_type,
        "vocab_size": vocabulary,
        "hidden_size": hidden,
        "intermediate_size": _setting(parts, "intermediate_size", default=4 * hidden),
        "num_hidden_layers": len(parts.blocks),
        "num_attention_heads": heads,
        "num_key_value_heads": _setting(parts, "num_key_value_heads", default=heads),
        "head_dim": _setting(parts, "head_dim", default=hidden // heads),
        "max_position_embeddings": positions,
        "rms_norm_eps": _setting(parts, "rms_norm_eps", default=0),
        "rope_theta": rope.get("rope_theta", 0),
        "tie_word_embeddings": parts.head.weight is parts.whole.get_input_embeddings().weight,
    }


def _setting(parts: Parts, *keys: str, default: float) -> Any:  # noqa: ANN401
    """The value of the first of `keys` that the text config sets to a number other than 0."""
    text_config = parts.whole.config.get_text_config()
    for key in keys:
        value = getattr(text_config, key, None)
        if isinstance(value, int | float) and value:
            return value
    return default


def _active_matrices(block: nn.Module, active_experts: int) -> list[tuple[int, int]]:
    """The shapes of the block's matrices that one token is multiplied by."""
    shapes = []
    for name, module in block.named_modules():
        if isinstance(module, nn.Embedding):
            continue

        # A weight of a mixture's experts stacks one matrix for each expert.
        holds_experts = name.endswith(EXPERTS)
        dimensions = 3 if holds_experts else 2
        copies = active_experts if holds_experts else 1
        for weight in module.parameters(recurse=False):
            if weight.ndim == dimensions:
                shapes += [(weight.shape[-2], weight.shape[-1])] * copies
    return shapes

"""A model's sizes from its config alone, as `model/src/transformers/outline.rs` names them."""

import sys
from typing import Any

from torch import nn

from arc_train.backbone import lora
from arc_train.backbone.architecture import Parts

# Autograd saves about this much for each number that enters or leaves a linear layer.
SAVED_PER_ACTIVATION = 1.5
RECURRENT = ("linear_attention", "mamba", "recurrent", "conv")


def describe(parts: Parts, names: list[str]) -> dict[str, Any]:
    text = parts.whole.config.get_text_config()

    def setting(*keys: str, default: float) -> Any:  # noqa: ANN401
        found = (getattr(text, key, None) for key in keys)
        return next((each for each in found if isinstance(each, int | float) and each), default)

    (vocabulary, hidden), heads = parts.head.weight.shape, setting("num_attention_heads", default=1)
    config = {
        "model_type": parts.whole.config.model_type,
        "vocab_size": vocabulary,
        "hidden_size": hidden,
        "intermediate_size": setting("intermediate_size", default=4 * hidden),
        "num_hidden_layers": len(parts.blocks),
        "num_attention_heads": heads,
        "num_key_value_heads": setting("num_key_value_heads", default=heads),
        "head_dim": setting("head_dim", default=hidden // heads),
        "max_position_embeddings": setting("max_position_embeddings", default=sys.maxsize >> 32),
        "rms_norm_eps": setting("rms_norm_eps", default=0),
        "rope_theta": (getattr(text, "rope_parameters", None) or {}).get("rope_theta", 0),
        "tie_word_embeddings": parts.head.weight is parts.whole.get_input_embeddings().weight,
    }
    chosen = setting("num_experts_per_tok", "top_k_experts", default=1)
    products = [_products(block, chosen) for block in parts.blocks]
    kinds = getattr(text, "layer_types", None) or [None] * len(parts.blocks)
    outline = {
        "config": config,
        "parameters": sum(weight.numel() for weight in parts.weights()),
        "head_parameters": parts.head.weight.numel(),
        "block_parameters": max(sum(w.numel() for w in each.parameters()) for each in parts.blocks),
        "active_parameters": sum(a * b for block in products for a, b in block),
        "attention_layers": sum(kind not in RECURRENT for kind in kinds),
        "saved_per_token": int(SAVED_PER_ACTIVATION * max(sum(map(sum, it)) for it in products)),
        "peft_targets": (targets := lora.choose(parts, names)),
    }
    matrices = lora.Lora(parts, 1, 1, targets).by_name
    return outline | {"matrices": [(name, weight.shape) for name, weight in matrices.items()]}


def _products(block: nn.Module, experts: int) -> list[tuple[int, int]]:
    """The shapes of the matrices that one token meets, with so many of a mixture's."""
    shapes = []
    for name, module in block.named_modules():
        is_mixture = name.endswith(lora.EXPERTS)
        for weight in [] if isinstance(module, nn.Embedding) else module.parameters(recurse=False):
            if weight.ndim == 2 + is_mixture:
                shapes += [(weight.shape[-2], weight.shape[-1])] * (experts if is_mixture else 1)
    return shapes

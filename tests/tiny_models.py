"""Random models of other architectures, each with its family's control tokens and template."""

import torch
import transformers
from family_tokenizers import write_tokenizer

SIZES = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "max_position_embeddings": 4096,
    "initializer_range": 0.1,
}
HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.5,
        "mrope_section": [3, 3, 2],
        "mrope_interleaved": True,
    },
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
SHARED = EXPERTS | {"shared_expert_intermediate_size": 32}
INDEXER = {"n_heads": 2, "kv_heads": 1, "head_dim": 32, "budget": 16, "compress_ratio": 4}
SLIDING = {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]}
QWEN_VISION = {
    "depth": 1,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_heads": 2,
    "out_hidden_size": 64,
    "num_position_embeddings": 16,
}
GEMMA_VISION = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "head_dim": 16,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "position_embedding_size": 16,
}
LLAMA3_SCALING = {
    "rope_type": "llama3",
    "rope_theta": 1e4,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}

# For each architecture: its chat family, its text model's settings, and its vision tower's, if any.
ARCHITECTURES = {
    "qwen3_5": ("qwen3.5", HYBRID, QWEN_VISION),
    "qwen3_5_moe": ("qwen3.5", HYBRID | SHARED, QWEN_VISION),
    "qwen3_moe": ("qwen3", EXPERTS, None),
    "qwen4_exp": (
        "qwen3.5",
        HYBRID
        | SHARED
        | {f"indexer_{key}": value for key, value in INDEXER.items()}
        | {"hc_count": 2, "hc_lowrank": 8, "ple_layer_ids": [1], "ple_embed_dim": 32}
        | {"heads_per_ngram": 2, "ngram_vocab_size_base": 200, "split_ngram_parts": 2}
        | {"eos_token_id": 1},
        QWEN_VISION,
    ),
    "gpt_oss": ("harmony", SLIDING | {"num_local_experts": 4, "num_experts_per_tok": 2}, None),
    "gemma4": (
        "gemma4",
        SLIDING
        | {"num_hidden_layers": 4, "layer_types": SLIDING["layer_types"] * 2}
        | {"num_kv_shared_layers": 2, "global_head_dim": 32, "final_logit_softcapping": 12.0}
        | {"vocab_size_per_layer_input": 640, "hidden_size_per_layer_input": 8},
        GEMMA_VISION,
    ),
    "granite": ("qwen3", {"logits_scaling": 4.0, "tie_word_embeddings": True}, None),
    "phi": ("qwen3", {}, None),  # its output layer has a bias
    "qwen2": ("qwen2.5", {}, None),
    "llama": ("llama3", {"rope_parameters": LLAMA3_SCALING}, None),
}


def auto_class(config):
    if config.sub_configs:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def load(folder):
    config = transformers.AutoConfig.from_pretrained(folder)
    return auto_class(config).from_pretrained(folder, dtype=torch.float32)


def make(architecture, folder, **sizes):
    family, text_settings, vision = ARCHITECTURES[architecture]
    vocabulary_size = write_tokenizer(family, folder)
    assert vocabulary_size <= 640
    settings = SIZES | {"vocab_size": 640, "pad_token_id": None} | text_settings | sizes
    if vision:
        settings = {"text_config": settings | {"pad_token_id": 0}, "vision_config": vision}
    config = transformers.AutoConfig.for_model(architecture, **settings)

    torch.manual_seed(0)
    model = auto_class(config).from_config(config)
    # Biases and norm weights start constant. Noise lets a test notice if one of them is ignored.
    for weight in model.parameters():
        if weight.std() == 0:
            weight.data += 0.1 * torch.randn_like(weight)
    # LoRA leaves the output layer frozen. With small weights, no token could become near certain.
    model.get_output_embeddings().weight.data.normal_(std=0.4)
    model.save_pretrained(folder)
    return folder

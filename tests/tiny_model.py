"""A random Qwen3 with a tokenizer of its own, small enough to train in seconds."""

import json
import shutil

import torch
from records import FLIP, KEEP, call
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import Qwen3Config, Qwen3ForCausalLM

TAGS = ["think", "tool_call", "tool_response"]


def make(folder, phrases=()):
    """Saves the model. Its tokenizer learns `phrases` whole, or else the test traces' words."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(
        add_prefix_space=False, use_regex=not phrases
    )
    tokenizer.decoder = decoders.ByteLevel()
    words = "user\nassistant\nWrite transform(grid).\ntrain0_inp train1_out\ntest0_inp\nLook."
    trainer = trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet())
    default_texts = [words, FLIP, KEEP, json.dumps(call("6*7"))]
    tokenizer.train_from_iterator(phrases or default_texts, trainer)
    tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    tokenizer.add_tokens([f"<{slash}{tag}>" for tag in TAGS for slash in ("", "/")])
    tokenizer.save(str(folder / "tokenizer.json"))

    torch.manual_seed(0)
    config = Qwen3Config(
        vocab_size=tokenizer.get_vocab_size() + 5,  # padded, as Qwen3's is
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=32,  # the least that vLLM takes
        max_position_embeddings=4096,
        initializer_range=0.1,
    )
    model = Qwen3ForCausalLM(config)
    # LoRA leaves the output layer frozen. With small weights, no token could become near certain.
    model.lm_head.weight.data.normal_(std=0.4)
    model.save_pretrained(folder)
    return folder


def make_relative(folder, model, **sizes):
    """Saves another random model, with the tokenizer of the one in the folder `model`."""
    torch.manual_seed(1)
    config = Qwen3Config.from_pretrained(model, **{"intermediate_size": 256} | sizes)
    Qwen3ForCausalLM(config).save_pretrained(folder)
    shutil.copy(model / "tokenizer.json", folder)
    return folder

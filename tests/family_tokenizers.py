"""A small tokenizer for each chat family, with its real control tokens and its official template.

The templates come from the installed trl. Run as a script, this writes one tokenizer folder for
each family into the folder that its argument names.
"""

import importlib.util
import json
import sys
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

# The folder is found without importing trl, which would import torch.
TEMPLATES = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")

CHATML = {
    "special": "<|endoftext|> <|im_start|> <|im_end|>",
    "config": {"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"},
}
# Qwen's tags are added tokens that are not marked special.
QWEN3_TAGS = "<tool_call> </tool_call> <tool_response> </tool_response> <think> </think>"
FAMILIES = {
    "qwen3": {**CHATML, "template": "qwen3", "tags": QWEN3_TAGS},
    "qwen3.5": {**CHATML, "template": "qwen3_5_think", "tags": QWEN3_TAGS},
    "qwen2.5": {**CHATML, "template": "qwen2_5", "tags": "<tool_call> </tool_call>"},
    "llama3": {
        "template": "llama3_1",
        "special": "<|begin_of_text|> <|end_of_text|> <|start_header_id|> <|end_header_id|> "
        "<|eom_id|> <|eot_id|> <|python_tag|>",
        "config": {"bos_token": "<|begin_of_text|>", "eos_token": "<|eot_id|>"},
    },
    "harmony": {
        "template": "gptoss",
        "special": "<|startoftext|> <|endoftext|> <|return|> <|constrain|> <|channel|> <|start|> "
        "<|end|> <|message|> <|call|>",
        "config": {
            "bos_token": "<|startoftext|>",
            "eos_token": "<|return|>",
            "pad_token": "<|endoftext|>",
        },
    },
    "gemma4": {
        "template": "gemma4_v10",
        "special": "<pad> <eos> <bos> <|tool> <tool|> <|tool_call> <tool_call|> <|tool_response> "
        '<tool_response|> <|"|> <|think|> <|channel> <channel|> <|turn> <turn|>',
        "config": {"bos_token": "<bos>", "eos_token": "<eos>", "pad_token": "<pad>"},
    },
}


def write_tokenizer(family: str, folder: Path) -> int:
    """Trains a tokenizer on the family's template, saves it, and returns its vocabulary size."""
    spec = FAMILIES[family]
    template = (TEMPLATES / f"{spec['template']}.jinja").read_text(encoding="utf-8")

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=512, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False
    )
    tokenizer.train_from_iterator([template], trainer)
    tokenizer.add_special_tokens(spec["special"].split())
    tokenizer.add_tokens(spec.get("tags", "").split())

    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", **spec["config"]}
    (folder / "tokenizer_config.json").write_text(json.dumps(config, indent=2))
    (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
    return tokenizer.get_vocab_size()


if __name__ == "__main__":
    for name in FAMILIES:
        write_tokenizer(name, Path(sys.argv[1]) / name)
    print(json.dumps(str(TEMPLATES)))

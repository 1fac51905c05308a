"""A random Qwen3 of half a million parameters, for checks that need thousands of episodes."""

import json
from pathlib import Path

from workloads import QWEN3_14B, write_description

SIZES = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 3,
    "head_dim": 32,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}


def write_small_student(traces: Path, out: Path) -> None:
    """Writes the model, with a tokenizer that has a token for each word of the traces."""
    import torch
    from tokenizers import Tokenizer
    from transformers import Qwen3Config, Qwen3ForCausalLM

    # The tokenizer is trained on text without digits, so that each cell of a grid stays one token.
    remove_digits = str.maketrans("", "", "0123456789")
    write_description(out, [text.translate(remove_digits) for text in _texts_of(traces)])
    vocab_size = Tokenizer.from_file(str(out / "tokenizer.json")).get_vocab_size()

    torch.manual_seed(0)
    config = QWEN3_14B | SIZES | {"vocab_size": vocab_size, "initializer_range": 0.05}
    model = Qwen3ForCausalLM(Qwen3Config.from_dict(config))
    # LoRA leaves the output layer frozen. With small weights there, the model could never become
    # sure of a token.
    model.lm_head.weight.data.normal_(std=0.3)
    model.save_pretrained(out)


def _texts_of(traces: Path) -> list[str]:
    texts = []
    for line in traces.read_text().splitlines():
        for message in json.loads(line)["messages"]:
            texts += [message["role"], message["content"], message.get("reasoning_content") or ""]
            texts += [call["function"]["arguments"] for call in message.get("tool_calls", [])]
    return texts

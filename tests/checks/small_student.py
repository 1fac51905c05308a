"""A random Qwen3 of half a million parameters, for checks that need thousands of episodes."""

import json
from pathlib import Path

from workloads import QWEN3_14B, write_description

SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 3, "head_dim": 32}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2}


def write_small_student(traces: Path, out: Path) -> None:
    """Its tokens are the words of the traces, and single digits."""
    import torch
    from tokenizers import Tokenizer
    from transformers import Qwen3Config, Qwen3ForCausalLM

    texts = []
    for line in traces.read_text().splitlines():
        for message in json.loads(line)["messages"]:
            texts += [message["role"], message["content"], message.get("reasoning_content") or ""]
            texts += [call["function"]["arguments"] for call in message.get("tool_calls", [])]
    write_description(out, [text.translate(str.maketrans("", "", "0123456789")) for text in texts])
    vocabulary = Tokenizer.from_file(str(out / "tokenizer.json")).get_vocab_size()
    torch.manual_seed(0)
    sizes = QWEN3_14B | SIZES | {"vocab_size": vocabulary, "initializer_range": 0.05}
    model = Qwen3ForCausalLM(Qwen3Config.from_dict(sizes))
    # The head is frozen, and a small one could never be sure of a token.
    model.lm_head.weight.data.normal_(std=0.3)
    model.save_pretrained(out)

"""Random models and traces of chosen sizes, and the peak memory of training on them."""

import json
import random
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

COMMAND = [sys.executable, "-m", "arc_train"]
GIB = 1 << 30
QWEN3_14B: dict[str, Any] = {
    "model_type": "qwen3",
    "architectures": ["Qwen3ForCausalLM"],
    "vocab_size": 151_936,
    "hidden_size": 5120,
    "intermediate_size": 17_408,
    "num_hidden_layers": 40,
    "num_attention_heads": 40,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40_960,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e6,
    "tie_word_embeddings": False,
    "torch_dtype": "bfloat16",
}


def write_description(out: Path, texts: Sequence[str] = ()) -> Path:
    """Qwen3-14B's sizes without a download. The tokenizer has a token for each byte and tag,
    and for each word of `texts`."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: at for at, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    if texts:
        learner = trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False)
        tokenizer.train_from_iterator(texts, learner)
    tokenizer.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    tags = ["think", "tool_call", "tool_response"]
    tokenizer.add_tokens([f"<{slash}{tag}>" for tag in tags for slash in ("", "/")])
    out.mkdir(parents=True)
    tokenizer.save(str(out / "tokenizer.json"))
    special = {"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"}
    special |= {"tokenizer_class": "PreTrainedTokenizerFast"}
    (out / "tokenizer_config.json").write_text(json.dumps(special))
    (out / "config.json").write_text(json.dumps(QWEN3_14B))
    return out


def description_of(model: str) -> Path:
    """The folder with a model's config and tokenizer. No weights are downloaded."""
    if Path(model).is_dir():
        return Path(model)
    from arc_train.hub import download
    from huggingface_hub import hf_hub_download

    hf_hub_download(model, "tokenizer_config.json")
    return download(model, weights=False)


def write_random_model(description: Path, out: Path, **changes: int) -> None:
    """bf16 weights in the shapes that transformers gives that config, a shard for each layer."""
    import torch
    from safetensors.torch import save_file
    from transformers import AutoConfig, AutoModelForCausalLM

    out.mkdir(parents=True)
    for path in description.glob("tokenizer*.json"):
        shutil.copyfile(path, out / path.name)
    config = json.loads((description / "config.json").read_text())
    (out / "config.json").write_text(json.dumps({**config, **changes}))
    with torch.device("meta"):
        shaped = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(out))
    shards: dict[str, dict[str, torch.Size]] = {}
    for name, weight in shaped.named_parameters():
        shards.setdefault("-".join(name.split(".")[:3]) + ".safetensors", {})[name] = weight.shape

    # Drawing billions of numbers takes minutes, so each matrix is a random stretch of one pool.
    largest = max(weight.numel() for weight in shaped.parameters())
    torch.manual_seed(0)
    pool = (torch.randn(1_000_003) * 0.02).bfloat16().repeat(largest // 1_000_003 + 2)
    starts = random.Random(0)

    def draw(shape: torch.Size) -> torch.Tensor:
        if len(shape) == 1:
            return torch.ones(shape, dtype=torch.bfloat16)
        return pool[starts.randrange(1_000_003) :][: shape.numel()].view(shape).clone()

    for file, shapes in shards.items():
        tensors = {name: draw(shape) for name, shape in shapes.items()}
        save_file(tensors, out / file, metadata={"format": "pt"})
    files = {name: file for file, shapes in shards.items() for name in shapes}
    index = {"metadata": {}, "weight_map": files}
    (out / "model.safetensors.index.json").write_text(json.dumps(index))


def write_traces(path: Path, lengths: list[int], share_prompt: bool = False) -> Path:
    """Traces of just under those lengths, a third of each trained. Each digit is a token."""
    digits = random.Random(0)

    def text(length: int) -> str:
        return "".join(digits.choices("0123456789", k=length))

    shared = text(min(lengths) * 2 // 3 - 30)
    with path.open("w") as file:
        for length in lengths:
            prompt = shared if share_prompt else text(length * 2 // 3 - 30)
            thinking = text(length - len(prompt) - 31)
            answer = {"role": "assistant", "reasoning_content": thinking, "content": "0"}
            messages = [{"role": "user", "content": prompt}, answer]
            print(json.dumps({"messages": messages}), file=file)
    return path


def metrics(run: Path, stage: str) -> list[dict[str, Any]]:
    return [json.loads(line) for line in (run / stage / "metrics.jsonl").read_text().splitlines()]

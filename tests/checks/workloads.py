"""Models and traces of chosen sizes, for checks that need no trained weights.

A model's *description* is a folder with its config and tokenizer, but no weights.
"""

import json
import math
import random
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

# Tensor shapes by name.
Shapes = dict[str, list[int]]

COMMAND = [sys.executable, "-m", "arc_train"]
GIB = 1 << 30
PROJECTIONS = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]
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
# Small enough that a null GPU with data, which runs Triton's interpreter, takes only seconds.
TINY = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "head_dim": 32,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "vocab_size": 288,
}


def write_description(out: Path, texts: Sequence[str] = ()) -> Path:
    """Writes Qwen3-14B's config and a small tokenizer, without a download.

    The tokenizer has a token for each byte, each chat tag, and each word of `texts`.
    """
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    if texts:
        trainer = trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False)
        tokenizer.train_from_iterator(texts, trainer)

    tokenizer.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    tags = ["think", "tool_call", "tool_response"]
    tokenizer.add_tokens([f"<{slash}{tag}>" for tag in tags for slash in ("", "/")])

    out.mkdir(parents=True)
    tokenizer.save(str(out / "tokenizer.json"))
    tokenizer_config = {
        "eos_token": "<|im_end|>",
        "pad_token": "<|endoftext|>",
        "tokenizer_class": "PreTrainedTokenizerFast",
    }
    (out / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))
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


def _copy_description(description: Path, out: Path, changes: dict[str, int]) -> dict[str, Any]:
    """Copies a description with `changes` to its config, and returns the changed config."""
    out.mkdir(parents=True, exist_ok=True)
    for path in description.glob("tokenizer*.json"):
        shutil.copyfile(path, out / path.name)
    config: dict[str, Any] = json.loads((description / "config.json").read_text()) | changes
    (out / "config.json").write_text(json.dumps(config))
    return config


def qwen3_shapes(config: dict[str, Any]) -> Shapes:
    """The shape of every weight of a Qwen3 with this config."""
    hidden = config["hidden_size"]
    inner = config["intermediate_size"]
    queries = config["num_attention_heads"] * config["head_dim"]
    keys = config["num_key_value_heads"] * config["head_dim"]
    layer = {
        "input_layernorm": [hidden],
        "post_attention_layernorm": [hidden],
        "self_attn.q_norm": [config["head_dim"]],
        "self_attn.k_norm": [config["head_dim"]],
        "self_attn.q_proj": [queries, hidden],
        "self_attn.k_proj": [keys, hidden],
        "self_attn.v_proj": [keys, hidden],
        "self_attn.o_proj": [hidden, queries],
        "mlp.gate_proj": [inner, hidden],
        "mlp.up_proj": [inner, hidden],
        "mlp.down_proj": [hidden, inner],
    }

    embedding = [config["vocab_size"], hidden]
    shapes = {"model.embed_tokens": embedding, "lm_head": embedding, "model.norm": [hidden]}
    for index in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
    return {f"{name}.weight": shape for name, shape in shapes.items()}


def _shard(shapes: Shapes, out: Path) -> dict[str, Shapes]:
    """Divides the tensors among files, one for each layer, and writes their index."""
    files = {name: "-".join(name.split(".")[:3]) + ".safetensors" for name in shapes}
    index = {"metadata": {}, "weight_map": files}
    (out / "model.safetensors.index.json").write_text(json.dumps(index))

    shards: dict[str, Shapes] = {}
    for name, file in files.items():
        shards.setdefault(file, {})[name] = shapes[name]
    return shards


def write_empty_model(
    description: Path, out: Path, *, fill_on_device: bool = True, **changes: int
) -> Path:
    """Writes a Qwen3 whose weights are sparse files, which take no disk space and no time.

    With `fill_on_device`, the files' metadata tells arc-train to draw random weights on the device.
    Otherwise arc-train reads zeros from the files. `changes` override sizes in the config.
    """
    config = _copy_description(description, out, changes)
    metadata = {"arc_train_fill": "random"} if fill_on_device else {}
    for file, shapes in _shard(qwen3_shapes(config), out).items():
        _write_zeros(out / file, shapes, metadata)
    return out


def write_empty_adapter(model: Path, out: Path, rank: int) -> Path:
    """Writes an adapter of zeros for a Qwen3, in peft's layout."""
    shapes = {}
    for name, shape in qwen3_shapes(json.loads((model / "config.json").read_text())).items():
        layer = name.removesuffix(".weight")
        if layer.endswith(tuple(PROJECTIONS)):
            shapes[f"base_model.model.{layer}.lora_A.weight"] = [rank, shape[1]]
            shapes[f"base_model.model.{layer}.lora_B.weight"] = [shape[0], rank]

    out.mkdir()
    _write_zeros(out / "adapter_model.safetensors", shapes, {})
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": PROJECTIONS}
    (out / "adapter_config.json").write_text(json.dumps(config))
    return out


def _write_zeros(path: Path, shapes: Shapes, metadata: dict[str, str]) -> None:
    """Writes a sparse safetensors file of bf16 tensors."""
    header: dict[str, object] = {"__metadata__": {"format": "pt", **metadata}}
    size = 0
    for name, shape in shapes.items():
        end = size + 2 * math.prod(shape)
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [size, end]}
        size = end

    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + size)


def write_random_model(description: Path, out: Path, **changes: int) -> None:
    """Writes random bf16 weights, one file per layer, in the shapes that transformers expects."""
    import torch
    from safetensors.torch import save_file
    from transformers import AutoConfig, AutoModelForCausalLM

    _copy_description(description, out, changes)
    with torch.device("meta"):
        shaped = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(out))
    shards = _shard({name: list(weight.shape) for name, weight in shaped.named_parameters()}, out)

    # Drawing billions of numbers takes minutes, so each matrix is a random slice of one pool.
    pool_size = 1_000_003
    largest = max(weight.numel() for weight in shaped.parameters())
    torch.manual_seed(0)
    pool = (torch.randn(pool_size) * 0.02).bfloat16().repeat(largest // pool_size + 2)
    rng = random.Random(0)

    def draw(shape: list[int]) -> torch.Tensor:
        if len(shape) == 1:
            return torch.ones(shape, dtype=torch.bfloat16)
        start = rng.randrange(pool_size)
        return pool[start : start + math.prod(shape)].view(shape).clone()

    for file, shapes in shards.items():
        tensors = {name: draw(shape) for name, shape in shapes.items()}
        save_file(tensors, out / file, metadata={"format": "pt"})


def write_traces(path: Path, lengths: list[int], share_prompt: bool = False) -> Path:
    """Writes traces of random digits, just under the given lengths in tokens. A digit is one token.

    The prompt is two thirds of a trace, and the rest is trained. With `share_prompt`, every trace
    has the prompt of the shortest.
    """
    rng = random.Random(0)

    def text(length: int) -> str:
        return "".join(rng.choices("0123456789", k=length))

    # The 30 tokens that are subtracted leave room for the chat template.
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
    """The metrics of each of a stage's steps."""
    return [json.loads(line) for line in (run / stage / "metrics.jsonl").read_text().splitlines()]

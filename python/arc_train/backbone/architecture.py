"""Builds or loads a transformers model, and finds its text decoder, blocks and output layer."""

from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from arc_train.errors import BadInput

# transformers can dequantise checkpoints in these formats while it reads them.
DEQUANTIZABLE = ("mxfp4", "fp8")
UNSUPPORTED_HINT = "the model must be a causal language model that this version of transformers has"


@dataclass(frozen=True)
class Parts:
    """A frozen model, and the modules in it that this backend uses."""

    # The model of the checkpoint's own class, with any vision tower. The adapter's keys are named
    # from here, so they are the keys that inference servers expect.
    whole: Any
    # The text model, from token ids to the final hidden states.
    decoder: Any
    blocks: nn.ModuleList
    head: nn.Linear

    @classmethod
    def find(cls, whole: Any) -> "Parts":  # noqa: ANN401
        """Finds the parts of a model, freezes it and puts it into evaluation mode."""
        decoder = whole.get_decoder()
        head = whole.get_output_embeddings()
        blocks = _find_blocks(decoder, whole.config.get_text_config().num_hidden_layers)
        if blocks is None or decoder is whole or not isinstance(head, nn.Linear):
            cause = f"cannot find the blocks and the output layer of {type(whole).__name__}"
            raise BadInput(cause, UNSUPPORTED_HINT)

        return cls(whole.eval().requires_grad_(False), decoder, blocks, head)

    def name_of(self, module: nn.Module) -> str:
        """The module's dotted name within the whole model."""
        return str(next(name for name, other in self.whole.named_modules() if other is module))

    def weights(self) -> set[nn.Parameter]:
        """The weights that text passes through. A tied weight counts once."""
        return {*self.decoder.parameters(), *self.head.parameters()}


def without_weights(folder: str) -> Parts:
    """Builds the model on the meta device, from its config alone."""
    config, auto_class = _read_config(folder)
    try:
        with torch.device("meta"):
            whole = auto_class.from_config(config, trust_remote_code=False)
    # A faulty config can raise an error of any type.
    except Exception as error:
        raise _cannot_build(folder, error) from error
    return Parts.find(whole)


def load(folder: str, dtype: str) -> Parts:
    """Loads the model on the CPU. Weights that need no conversion are only memory-mapped."""
    config, auto_class = _read_config(folder)
    whole, report = auto_class.from_pretrained(
        folder,
        config=config,
        dtype=dtype,
        ignore_mismatched_sizes=True,
        trust_remote_code=False,
        use_safetensors=True,
        output_loading_info=True,
    )
    parts = Parts.find(whole)

    # transformers would go on with random numbers in place of a missing or misshapen tensor.
    misshapen = [name for name, *_ in report["mismatched_keys"]]
    used_prefixes = (f"{parts.name_of(parts.decoder)}.", f"{parts.name_of(parts.head)}.")
    for name in sorted({*report["missing_keys"], *misshapen}):
        if name.startswith(used_prefixes):
            cause = f"{folder}: the tensor {name} is missing, or has another shape"
            raise BadInput(cause, "the weights must belong to the configured model")
    return parts


def _find_blocks(decoder: nn.Module, layer_count: int) -> nn.ModuleList | None:
    for module in decoder.modules():
        if isinstance(module, nn.ModuleList) and len(module) == layer_count:
            return module
    return None


def _read_config(folder: str) -> tuple[Any, Any]:
    """Returns the config, and the `AutoModel` class that builds its model."""
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:
        raise _cannot_build(folder, error) from error
    if config.is_encoder_decoder:
        raise BadInput(f"{folder}: `{config.model_type}` has an encoder", UNSUPPORTED_HINT)

    quantization = getattr(config, "quantization_config", None)
    if quantization:
        method = quantization.get("quant_method")
        if method not in DEQUANTIZABLE:
            cause = f"{folder}: a quantised checkpoint is not supported with `{method}`"
            raise BadInput(cause, "use the model's unquantised weights")
        quantization["dequantize"] = True

    is_multimodal = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    auto_class = AutoModelForImageTextToText if is_multimodal else AutoModelForCausalLM
    return config, auto_class


def _cannot_build(folder: str, error: Exception) -> BadInput:
    first_line = str(error).strip().partition("\n")[0][:300]
    version = transformers.__version__
    cause = f"{folder}: transformers {version} cannot build the model: {first_line}"
    return BadInput(cause, UNSUPPORTED_HINT)

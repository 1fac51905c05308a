"""Builds or loads a model, and finds its parts."""

from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from arc_train.errors import BadInput

# Such checkpoints can be expanded while they are read.
EXPANDABLE = ("mxfp4", "fp8")
SUPPORTED = "the model must be a causal language model that this version of transformers has"


@dataclass(frozen=True)
class Parts:
    # As the checkpoint names it, so that the adapter's keys are those that servers expect.
    whole: Any
    decoder: Any
    blocks: nn.ModuleList
    head: nn.Linear

    @classmethod
    def of(cls, whole: Any) -> "Parts":  # noqa: ANN401
        decoder, head = whole.get_decoder(), whole.get_output_embeddings()
        count = whole.config.get_text_config().num_hidden_layers
        lists = (each for each in decoder.modules() if isinstance(each, nn.ModuleList))
        blocks = next((each for each in lists if len(each) == count), None)
        if blocks is None or decoder is whole or not isinstance(head, nn.Linear):
            cause = f"cannot find the blocks and the output layer of {type(whole).__name__}"
            raise BadInput(cause, SUPPORTED)
        return cls(whole.eval().requires_grad_(False), decoder, blocks, head)

    def name_of(self, module: nn.Module) -> str:
        return str(next(name for name, each in self.whole.named_modules() if each is module))

    def weights(self) -> set[nn.Parameter]:
        """Those that text passes through."""
        return {*self.decoder.parameters(), *self.head.parameters()}


def without_weights(folder: str) -> Parts:
    config, auto = _read_config(folder)
    try:
        with torch.device("meta"):
            whole = auto.from_config(config, trust_remote_code=False)
    # A config's faults come as errors of any type.
    except Exception as error:
        raise _refusal(folder, error) from error
    return Parts.of(whole)


def load(folder: str, dtype: str) -> Parts:
    """On the CPU, where weights that need no conversion are only mapped."""
    config, auto = _read_config(folder)
    options = {"trust_remote_code": False, "use_safetensors": True, "output_loading_info": True}
    whole, report = auto.from_pretrained(
        folder, config=config, dtype=dtype, ignore_mismatched_sizes=True, **options
    )
    parts = Parts.of(whole)
    # transformers would go on with random numbers in their place.
    faulty = {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
    used = (f"{parts.name_of(parts.decoder)}.", f"{parts.name_of(parts.head)}.")
    for name in sorted(name for name in faulty if name.startswith(used)):
        cause = f"{folder}: the tensor {name} is missing, or has another shape"
        raise BadInput(cause, "the weights must belong to the configured model")
    return parts


def _read_config(folder: str) -> tuple[Any, Any]:
    """The config, and the class that builds its model."""
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:
        raise _refusal(folder, error) from error
    if config.is_encoder_decoder:
        raise BadInput(f"{folder}: `{config.model_type}` has an encoder", SUPPORTED)
    if quantization := getattr(config, "quantization_config", None):
        if (method := quantization.get("quant_method")) not in EXPANDABLE:
            cause = f"{folder}: a quantised checkpoint is not supported with `{method}`"
            raise BadInput(cause, "use the model's unquantised weights")
        quantization["dequantize"] = True
    is_multimodal = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return config, AutoModelForImageTextToText if is_multimodal else AutoModelForCausalLM


def _refusal(folder: str, error: Exception) -> BadInput:
    reason = str(error).strip().partition("\n")[0][:300]
    version = transformers.__version__
    return BadInput(f"{folder}: transformers {version} cannot build it: {reason}", SUPPORTED)

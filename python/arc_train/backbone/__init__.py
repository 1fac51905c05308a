"""The transformers back end: it runs the layers of any causal language model, with peft's LoRA.

Rust calls a `Backbone` through `mailbox.call`. It keeps the batches, the output layer, the losses,
the optimiser and the adapter's values.
"""

from arc_train.errors import BadInput

try:
    from arc_train.backbone.model import Backbone
except ModuleNotFoundError as error:
    cause = f"this model needs the transformers back end, and `{error.name}` is not installed"
    raise BadInput(cause, 'pip install "arc-train[transformers]"') from error

__all__ = ["Backbone"]

"""The Python half of the transformers backend, which runs any causal language model with LoRA.

Rust calls the methods of a `Backbone` through `mailbox.call`. Python runs only the model's layers.
Batching, the output layer, the losses, the optimiser and the adapter's values stay in Rust.
"""

from arc_train.errors import BadInput

try:
    from arc_train.backbone.model import Backbone
except ModuleNotFoundError as error:
    cause = f"this model needs the transformers back end, and `{error.name}` is not installed"
    raise BadInput(cause, 'pip install "arc-train[transformers]"') from error

__all__ = ["Backbone"]

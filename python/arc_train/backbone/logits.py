"""Finds what a model does around its output layer, which Rust then does in its place.

Configs have many names for it, so it is measured, and a model that does anything else is refused.
"""

from dataclasses import dataclass

import torch
from torch import nn

from arc_train.backbone.architecture import Parts
from arc_train.errors import BadInput

SMALL, HUGE = 1e-3, 1e20


@dataclass(frozen=True)
class Transform:
    """The logits are `soft_cap * tanh(head(scale * states) / soft_cap)`."""

    scale: float
    soft_cap: float | None


def measure(parts: Parts) -> Transform:
    """Runs the decoder, then the whole model with known numbers in place of the output layer's."""
    device = parts.head.weight.device
    known = torch.linspace(-100, 100, parts.head.out_features, device=device)
    known[:2] = torch.tensor([SMALL, HUGE])
    inputs_of_head = []

    def after_head(_: nn.Module, inputs: tuple[torch.Tensor], output: torch.Tensor) -> torch.Tensor:
        inputs_of_head.append(inputs[0].float())
        return known.expand_as(output).clone()

    ids = torch.arange(3, 7, device=device)[None]
    states = parts.decoder(input_ids=ids, use_cache=False).last_hidden_state.float()
    with parts.head.register_forward_hook(after_head):
        logits = parts.whole(input_ids=ids, use_cache=False).logits[0, -1].float()

    (entering,) = inputs_of_head
    # A GPU's sums differ a little from one run to the next.
    ratio, after = float(entering.norm() / states.norm()), float(logits[0] / SMALL)
    before = 1.0 if abs(ratio - 1) < 0.02 else ratio
    soft_cap = float(logits[1]) if logits[1] < HUGE**0.5 else None
    expected = soft_cap * (known * after / soft_cap).tanh() if soft_cap else known * after
    if not (
        entering.shape == states.shape
        and (entering - states * before).norm() <= 0.02 * entering.norm()
        and torch.allclose(logits, expected, rtol=1e-4, atol=1e-5)
        and (parts.head.bias is None or abs(after - 1) < 1e-5)
    ):
        cause = f"{type(parts.whole).__name__} does more to its logits than scale and cap them"
        raise BadInput(cause, "arc-train computes the output layer itself; choose another model")
    return Transform(float(f"{before * after:.6g}"), soft_cap)

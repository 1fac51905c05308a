"""Finds how a model scales and caps its logits, so that Rust's output layer can do the same.

Configs have many names for these settings, so they are measured and not read. A model that does
anything else around its output layer is refused.
"""

from dataclasses import dataclass

import torch
from torch import nn

from arc_train.backbone.architecture import Parts
from arc_train.errors import BadInput

# A soft cap leaves a tiny logit as it is, so that logit reveals the scale. A huge logit becomes the
# cap itself.
TINY_LOGIT = 1e-3
HUGE_LOGIT = 1e20
# A GPU's sums differ a little between runs, so hidden states need to agree only to this share.
STATE_TOLERANCE = 0.02


@dataclass(frozen=True)
class Transform:
    """The logits are `soft_cap * tanh(head(scale * states) / soft_cap)`."""

    scale: float
    soft_cap: float | None


def measure(parts: Parts) -> Transform:
    """Runs the decoder alone, and then the whole model with a known output of the output layer."""
    device = parts.head.weight.device
    probe = torch.linspace(-100, 100, parts.head.out_features, device=device)  # [vocabulary]
    probe[:2] = torch.tensor([TINY_LOGIT, HUGE_LOGIT])
    head_inputs = []

    def replace_output(
        _: nn.Module, inputs: tuple[torch.Tensor], output: torch.Tensor
    ) -> torch.Tensor:
        head_inputs.append(inputs[0].float())
        return probe.expand_as(output).clone()

    ids = torch.arange(3, 7, device=device)[None]  # [1, 4]
    states = parts.decoder(input_ids=ids, use_cache=False).last_hidden_state.float()
    with parts.head.register_forward_hook(replace_output):
        logits = parts.whole(input_ids=ids, use_cache=False).logits[0, -1].float()
    (head_input,) = head_inputs

    # A model may scale the states before its output layer, and the logits after it.
    norm_ratio = float(head_input.norm() / states.norm())
    input_scale = 1.0 if abs(norm_ratio - 1) < STATE_TOLERANCE else norm_ratio
    output_scale = float(logits[0] / TINY_LOGIT)
    soft_cap = float(logits[1]) if logits[1] < HUGE_LOGIT**0.5 else None

    expected = probe * output_scale
    if soft_cap:
        expected = soft_cap * (expected / soft_cap).tanh()
    is_explained = (
        head_input.shape == states.shape
        and (head_input - states * input_scale).norm() <= STATE_TOLERANCE * head_input.norm()
        and torch.allclose(logits, expected, rtol=1e-4, atol=1e-5)
        # Both scales are applied to the states, which would leave a bias unscaled.
        and (parts.head.bias is None or abs(output_scale - 1) < 1e-5)
    )
    if not is_explained:
        cause = f"{type(parts.whole).__name__} does more to its logits than scale and cap them"
        raise BadInput(cause, "arc-train computes the output layer itself; choose another model")

    scale = float(f"{input_scale * output_scale:.6g}")
    return Transform(scale, soft_cap)

"""Just enough of a trainer to call TRL's `GRPOTrainer._compute_loss` itself."""

from collections import defaultdict
from types import SimpleNamespace

import torch
from accelerate import Accelerator


class StandIn(SimpleNamespace):
    """An object whose missing attributes are None, which turns off every other option of TRL."""

    def __getattr__(self, name):
        return None


def stand_in_trainer(logprobs, entropies, **options):
    """A trainer whose model gives these log-probabilities and entropies, as [episodes, tokens]."""
    defaults = {
        "model": StandIn(training=True),
        "args": StandIn(use_bias_correction_kl=True, steps_per_generation=1),
        "accelerator": Accelerator(),
        "top_entropy_quantile": 1.0,
        "current_gradient_accumulation_steps": 1,
        "use_vllm": True,
        "vllm_importance_sampling_correction": True,
        "vllm_importance_sampling_mode": "token_truncate",
        "vllm_importance_sampling_clip_max": 2.0,
        "_metrics": defaultdict(lambda: defaultdict(list)),
        "_get_per_token_logps_and_entropies": lambda *_, **__: (logprobs, entropies, None),
    }
    return StandIn(**defaults | options)


def loss_inputs(ids, mask, advantages, old_logprobs, sampler_logprobs, reference_logprobs=None):
    """The batch that `_compute_loss` takes. Each episode's first token serves as its prompt.

    `ids` is [episodes, 1 + tokens]. The mask and the log-probabilities are [episodes, tokens].
    """
    return {
        "prompt_ids": ids[:, :1],
        "prompt_mask": torch.ones_like(mask[:, :1]),
        "completion_ids": ids[:, 1:],
        "completion_mask": mask,
        "advantages": advantages,
        "old_per_token_logps": old_logprobs,
        "sampling_per_token_logps": sampler_logprobs,
        "ref_per_token_logps": reference_logprobs,
        "num_items_in_batch": mask.sum(),
    }

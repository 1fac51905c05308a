"""Just enough of a trainer to call TRL's `GRPOTrainer._compute_loss` itself."""

from collections import defaultdict
from types import SimpleNamespace

import torch
from accelerate import Accelerator


class StandIn(SimpleNamespace):
    def __getattr__(self, name):
        return None  # every other option is off


def stand_in(logprobs, entropies, **options):
    usual = {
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
    return StandIn(**usual | options)


def inputs_of(ids, mask, advantages, old, sampler, reference=None):
    """The first of each row's ids is its prompt, and `mask` is for the rest."""
    return {
        "prompt_ids": ids[:, :1],
        "prompt_mask": torch.ones_like(mask[:, :1]),
        "completion_ids": ids[:, 1:],
        "completion_mask": mask,
        "advantages": advantages,
        "old_per_token_logps": old,
        "sampling_per_token_logps": sampler,
        "ref_per_token_logps": reference,
        "num_items_in_batch": mask.sum(),
    }

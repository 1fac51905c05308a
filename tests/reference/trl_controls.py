"""Which episodes TRL's sequence mask leaves out, and its adaptive entropy coefficients."""

import json

import torch
from trl import GRPOTrainer
from trl_stand_in import inputs_of, stand_in

OPTIONS = {"loss_type": "dapo", "importance_sampling_level": "token", "beta": 0}
OPTIONS |= {"epsilon_low": 0.2, "epsilon_high": 0.28}


def sequence_mask():
    ours, mask = -torch.rand(40, 12).requires_grad_(), torch.ones(40, 12)
    theirs = ours.detach() + 0.4 * torch.randn(40, 12)
    limits = {"vllm_importance_sampling_mode": "sequence_mask"}
    trainer = stand_in(ours, mask, **OPTIONS, **limits, vllm_importance_sampling_clip_max=3.0)
    inputs = inputs_of(torch.ones(40, 13, dtype=int), mask, torch.ones(40), ours.detach(), theirs)
    (grad,) = torch.autograd.grad(GRPOTrainer._compute_loss(trainer, trainer.model, inputs), ours)
    masked = (grad == 0).all(1)
    return {"trainer": ours.tolist(), "sampler": theirs.tolist(), "masked": masked.tolist()}


def entropy_floor():
    logprobs, mask, entropies = torch.zeros(1, 2), torch.ones(1, 2), torch.zeros(1, 2)
    state = {"entropy_coef": 0.0, "_last_world_entropy": float("inf")}
    trainer = stand_in(logprobs, entropies, **OPTIONS, **state)
    trainer._entropy_bonus_enabled = trainer.use_adaptive_entropy = True
    vars(trainer.args).update(
        entropy_target=0.5, entropy_coef_delta=0.005, entropy_coef_min=0, entropy_coef_max=0.012
    )
    inputs = inputs_of(torch.ones(1, 3, dtype=int), mask, torch.zeros(1), logprobs, logprobs)
    series, coefs = (0.1 + 0.7 * torch.rand(60)).tolist(), []
    for entropy in series:
        entropies.fill_(entropy)
        coefs.append(-GRPOTrainer._compute_loss(trainer, trainer.model, inputs).item() / entropy)
    return {"entropies": series, "coefs": coefs}


if __name__ == "__main__":
    torch.manual_seed(0)
    print(json.dumps(sequence_mask() | entropy_floor()))

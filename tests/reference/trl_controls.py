"""Prints what two of TRL's controls for GRPO do on random inputs, for the Rust tests to match.

The controls are the sequence-level importance-sampling mask and the adaptive entropy bonus.
"""

import json

import torch
from trl import GRPOTrainer
from trl_stand_in import loss_inputs, stand_in_trainer

OPTIONS = {
    "loss_type": "dapo",
    "importance_sampling_level": "token",
    "beta": 0,
    "epsilon_low": 0.2,
    "epsilon_high": 0.28,
}


def sequence_mask():
    """Which episodes TRL masks, given the trainer's and the sampler's log-probabilities."""
    episodes = 40
    tokens = 12
    trainer_logprobs = -torch.rand(episodes, tokens).requires_grad_()
    sampler_logprobs = trainer_logprobs.detach() + 0.4 * torch.randn(episodes, tokens)

    trainer = stand_in_trainer(
        trainer_logprobs,
        entropies=torch.ones(episodes, tokens),
        vllm_importance_sampling_mode="sequence_mask",
        vllm_importance_sampling_clip_max=3.0,
        **OPTIONS,
    )
    inputs = loss_inputs(
        ids=torch.ones(episodes, 1 + tokens, dtype=int),
        mask=torch.ones(episodes, tokens),
        advantages=torch.ones(episodes),
        old_logprobs=trainer_logprobs.detach(),
        sampler_logprobs=sampler_logprobs,
    )
    loss = GRPOTrainer._compute_loss(trainer, trainer.model, inputs)

    # A masked episode has no gradient.
    (gradient,) = torch.autograd.grad(loss, trainer_logprobs)  # [episodes, tokens]
    return {
        "trainer": trainer_logprobs.tolist(),
        "sampler": sampler_logprobs.tolist(),
        "masked": (gradient == 0).all(1).tolist(),
    }


def entropy_floor():
    """The entropy bonus's coefficient in each step, for a random series of entropies."""
    # One episode of two tokens.
    logprobs = torch.zeros(1, 2)
    entropies = torch.zeros(1, 2)
    trainer = stand_in_trainer(
        logprobs,
        entropies,
        entropy_coef=0.0,
        use_adaptive_entropy=True,
        _entropy_bonus_enabled=True,
        _last_world_entropy=float("inf"),
        **OPTIONS,
    )
    vars(trainer.args).update(
        entropy_target=0.5, entropy_coef_delta=0.005, entropy_coef_min=0, entropy_coef_max=0.012
    )
    inputs = loss_inputs(
        ids=torch.ones(1, 3, dtype=int),
        mask=torch.ones(1, 2),
        advantages=torch.zeros(1),
        old_logprobs=logprobs,
        sampler_logprobs=logprobs,
    )

    series = (0.1 + 0.7 * torch.rand(60)).tolist()
    coefficients = []
    for entropy in series:
        entropies.fill_(entropy)
        # With an advantage of 0, the loss is -coefficient * entropy.
        loss = GRPOTrainer._compute_loss(trainer, trainer.model, inputs)
        coefficients.append(-loss.item() / entropy)
    return {"entropies": series, "coefs": coefficients}


if __name__ == "__main__":
    torch.manual_seed(0)
    print(json.dumps(sequence_mask() | entropy_floor()))

"""The checks of `gpu-check`, in running order. The most informative checks come first."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from command import Settings
from gpu_machine import CheckContext
from gpu_parity import check_gradient, check_kernels, check_rl
from gpu_sampling import check_decoding, check_vllm
from gpu_speed import check_layers, check_longest, check_peer, check_small_card, check_training
from report import Report

BF16 = {"model.dtype": "bf16"}
FP32 = {"model.dtype": "fp32"}
PLAIN = {"model.kernels": "plain"}
NF4 = {"model.quantization": "nf4"}
FP8 = {"model.quantization": "fp8"}
FP8_CACHE = {"sampler.cache_dtype": "fp8"}
# Tolerances for fp32, bf16 and FP8. A gradient check bounds the relative error of the worst matrix,
# and an RL check bounds the mean gap between the sampler's and the trainer's log-probabilities.
EXACT = 1e-4
ROUNDED = 5e-2
QUANTISED = 2e-1


@dataclass(frozen=True)
class Check:
    name: str
    run: Callable[[Report, CheckContext], None]
    # The timeout, after which the check fails.
    seconds: int = 120


def _gradient(name: str, reference: str, settings: Settings, bound: float) -> Check:
    """A check of the SFT gradient against `reference`, a key of `gpu_references.CASES`."""
    return Check(name, partial(check_gradient, case=reference, settings=settings, bound=bound))


CHECKS = [
    Check("kernels", partial(check_kernels, settings={})),
    _gradient("tiny-sft", "shared", BF16, ROUNDED),
    Check("tiny-rl", partial(check_rl, settings=BF16, bound=ROUNDED)),
    Check("layers", check_layers),
    Check("training", partial(check_training, settings={}), seconds=140),
    Check("decoding", partial(check_decoding, settings={}), seconds=140),
    Check("unsloth", partial(check_peer, peer="Unsloth"), seconds=400),
    Check("liger", partial(check_peer, peer="TRL with Liger"), seconds=400),
    Check("kernels-nf4", partial(check_kernels, settings=NF4)),
    Check("kernels-fp8", partial(check_kernels, settings=FP8)),
    Check("kernels-fp8-cache", partial(check_kernels, settings=FP8_CACHE)),
    Check("training-fp8", partial(check_training, settings=FP8), seconds=140),
    Check("small-card", check_small_card),
    Check("longest", check_longest),
    Check(
        "decoding-eager", partial(check_decoding, settings={"sampler.graphs": False}), seconds=140
    ),
    Check(
        "decoding-drafts",
        partial(check_decoding, settings={"sampler.draft_tokens": 8}),
        seconds=140,
    ),
    Check("decoding-fp8-cache", partial(check_decoding, settings=FP8_CACHE), seconds=140),
    Check("decoding-nf4", partial(check_decoding, settings=NF4), seconds=140),
    Check("vllm", partial(check_vllm, options={}), seconds=400),
    Check("vllm-fp8-cache", partial(check_vllm, options={"kv_cache_dtype": "fp8"}), seconds=400),
    Check("vllm-nf4", partial(check_vllm, options={"quantization": "bitsandbytes"}), seconds=400),
    Check("rl-fp32", partial(check_rl, settings=FP32, bound=EXACT)),
    _gradient("sft-fp32", "shared", FP32, EXACT),
    _gradient("sft-packed", "apart", BF16, ROUNDED),
    _gradient("sft-plain", "shared", BF16 | PLAIN, ROUNDED),
    _gradient("sft-recomputed", "shared", BF16 | {"trainer.recompute": True}, ROUNDED),
    _gradient("sft-offloaded", "shared", FP32 | {"trainer.offload": True}, EXACT),
    _gradient("sft-without-room", "shared", BF16 | {"devices.memory_gb": 0.001}, ROUNDED),
    _gradient("sft-nf4", "nf4", BF16, ROUNDED),
    _gradient("sft-nf4-fp32", "nf4", FP32, EXACT),
    _gradient("sft-fp8", "fp8", BF16, QUANTISED),
    _gradient("sft-two-ranks", "shared", FP32 | {"devices.sft": [1, 0]}, EXACT),
]

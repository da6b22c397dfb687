"""Finds out which weights a contender drops, so that its results can be checked exactly."""

import math

import torch

from tilewave.bench.contenders import Contender
from tilewave.bench.failures import WrongResultError
from tilewave.bench.workloads import Inputs

SEED = 0

_RATE_TOLERANCE = 0.005  # Kernels may round the probability to eight bits.
_DEVIATIONS = 5


def kept_weights(contender: Contender, inputs: Inputs) -> torch.Tensor:
    """Which weights survive a call made right after `torch.manual_seed(SEED)`. Checks their share.

    With queries of zero all weights are equal, and with values that are columns of the identity the
    output is those weights, a head dim of keys at a time. Sizes, strides and `requires_grad` stay
    as they are, so that the same kernel draws the same numbers.
    """
    kv_len, head_dim = inputs.v.shape[2:]
    q = torch.zeros_like(inputs.q, requires_grad=inputs.q.requires_grad)
    columns = []
    for first in range(0, kv_len, head_dim):
        v = torch.zeros_like(inputs.v)
        v[:, :, first:].diagonal(dim1=2, dim2=3).fill_(1)
        forward = contender.bind(inputs._replace(q=q, v=v.requires_grad_(q.requires_grad)))
        torch.manual_seed(SEED)
        with contender.scope():
            columns.append(forward()[..., : kv_len - first] != 0)
    kept, probability = torch.cat(columns, dim=-1), inputs.dropout

    rate = 1 - kept.count_nonzero().item() / kept.numel()
    deviation = math.sqrt(probability * (1 - probability) / kept.numel())
    if abs(rate - probability) > _RATE_TOLERANCE + _DEVIATIONS * deviation:
        raise WrongResultError(
            f"it drops {rate:.1%} of the weights, and should drop {probability:.1%}"
        )
    return kept

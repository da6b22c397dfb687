"""Calls of the fused operations, and what one process that holds every rank's tensors computes."""

from dataclasses import dataclass

import torch
import torch.distributed as dist

import tilewave.distributed
from ranks import device, signalling

ALL_REDUCE = "matmul_all_reduce"
REDUCE_SCATTER = "matmul_reduce_scatter"
ALL_GATHER = "all_gather_matmul"
ALL_TO_ALL = "matmul_all_to_all"
OPERATIONS = [ALL_REDUCE, REDUCE_SCATTER, ALL_GATHER, ALL_TO_ALL]


@dataclass(frozen=True)
class Case:
    operation: str
    rows: tuple[int, ...] = (6,)  # The sizes before k. Along `dim`, those of one rank's share.
    n: int = 24
    k: int = 16
    dim: int = 0
    dtype: torch.dtype = torch.bfloat16
    bands: int | None = None
    bias: bool = True
    transposed: str = "b"
    needs: tuple[str, ...] = ("a", "b", "bias")
    splits: tuple[tuple[int, ...], ...] | None = None  # [source][target], for up to four ranks.

    def a_shape(self, rank, ranks):
        shape = [*self.rows, self.k]
        if self.splits:
            shape[0] = sum(self.splits[rank][:ranks])
        elif self.operation in (REDUCE_SCATTER, ALL_TO_ALL):
            shape[self.dim] *= ranks
        return shape

    def options(self, rank, ranks):
        options = {"bands": self.bands}
        if self.dim:
            options["dim"] = self.dim
        if self.splits:
            options["input_split_sizes"] = self.splits[rank][:ranks]
            options["output_split_sizes"] = [sent[rank] for sent in self.splits[:ranks]]
        return options


def small_integers(*shape):
    """Their sums are exact in bf16 up to 256, in any order."""
    return torch.randint(-1, 2, shape).double()


def _outputs(case, a, b, bias):
    ranks = range(len(a))
    if case.operation == ALL_GATHER:
        return [torch.cat(a, case.dim) @ b[r] + bias[r] for r in ranks]
    if case.operation == ALL_TO_ALL:
        sizes = [case.splits[r][: len(a)] if case.splits else case.rows[:1] * len(a) for r in ranks]
        parts = [(a[r] @ b[r] + bias[r]).split(sizes[r]) for r in ranks]
        return [torch.cat([sent[r] for sent in parts]) for r in ranks]
    total = sum(a[r] @ b[r] for r in ranks) + bias[0]
    return [total] if case.operation == ALL_REDUCE else total.tensor_split(len(a), case.dim)


def reference(case, rank, ranks):
    """One rank's operands, the gradient of its result, and its expected results, by name."""
    torch.manual_seed(0)
    a = [small_integers(*case.a_shape(r, ranks)).requires_grad_() for r in range(ranks)]
    b = [small_integers(case.k, case.n).requires_grad_() for _ in range(ranks)]
    bias = [(small_integers(case.n) * case.bias).requires_grad_() for _ in range(ranks)]
    outputs = _outputs(case, a, b, bias)
    grads = [small_integers(*out.shape) for out in outputs]
    torch.autograd.backward(outputs, grads)

    is_sum = case.operation in (ALL_REDUCE, REDUCE_SCATTER)
    operands = {"a": a[rank], "b": b[rank]}
    if case.bias:
        operands["bias"] = bias[0 if is_sum else rank]
    expected = {name: tensor.grad for name, tensor in operands.items() if name in case.needs}
    expected["out"] = outputs[rank % len(outputs)].detach()
    assert all((tensor.abs() <= 256).all() for tensor in expected.values())
    return operands, grads[rank % len(outputs)], expected


def on_device(case, operands):
    tensors = {}
    for name, operand in operands.items():
        tensor = operand.detach().to(device(), case.dtype)
        if name in case.transposed.split():
            tensor = tensor.mT.contiguous().mT
        tensors[name] = tensor.requires_grad_(name in case.needs)
    return tensors


def check(case, group=None, function=None, out_dtype=None):
    """Compare this rank's result and gradients with the reference, exactly."""
    process_group = group.get_group() if hasattr(group, "get_group") else group
    rank, ranks = dist.get_rank(process_group), dist.get_world_size(process_group)
    operands, grad, expected = reference(case, rank, ranks)
    tensors = on_device(case, operands)
    needed = {name: tensor for name, tensor in tensors.items() if tensor.requires_grad}
    function = function or getattr(tilewave.distributed, case.operation)
    out_dtype = out_dtype or case.dtype

    is_empty = case.n == 0 or any(0 in case.a_shape(r, ranks) for r in range(ranks))
    with signalling(case.bands is not None and out_dtype.itemsize == 2 and not is_empty):
        out = function(**tensors, group=group, **case.options(rank, ranks))
        grads = torch.autograd.grad(out, [*needed.values()], grad.to(out)) if needed else ()

    results = {"out": out, **dict(zip(needed, grads, strict=True))}
    results = {name: tensor.detach().cpu().double() for name, tensor in results.items()}
    torch.testing.assert_close(results, expected, rtol=0, atol=0, msg=lambda m: f"{case}: {m}")
    assert (type(out), out.dtype, out.is_contiguous()) == (torch.Tensor, out_dtype, True)
    if "b" in needed and min(case.n, case.k) > 1:
        assert grads[[*needed].index("b")].stride() == tensors["b"].stride()

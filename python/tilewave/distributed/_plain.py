"""PyTorch's GEMM and the process group's collective in turn: the fallback, and the baseline."""

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from tilewave.distributed._call import Call, Result


def swap_blocks(matrix: Tensor, first: int, second: int) -> Tensor:
    """Reorder rows from [first, second, inner] to [second, first, inner]. Contiguous."""
    if first == 1 or second == 1 or matrix.numel() == 0:
        return matrix.contiguous()
    swapped = matrix.new_empty(matrix.shape)
    blocks = torch.unflatten(matrix, 0, (first, second, -1))
    torch.unflatten(swapped, 0, (second, first, -1)).copy_(blocks.transpose(0, 1))
    return swapped


def communicate(process_group: ProcessGroup, call: Call, tensor: Tensor) -> Tensor:
    """The collective alone, on a product or, to gather, on `a`. An all-reduce is in place."""
    if call.collective == "all_reduce":
        dist.all_reduce(tensor, group=process_group)
        return tensor
    ranks = process_group.size()
    rows, columns = tensor.shape
    if call.collective == "reduce_scatter":
        out = tensor.new_empty((rows // ranks, columns))
        by_rank = swap_blocks(tensor, call.outer, ranks)
        dist.reduce_scatter_tensor(out, by_rank, group=process_group)
        return out
    if call.collective == "all_gather":
        by_rank = tensor.new_empty((rows * ranks, columns))
        dist.all_gather_into_tensor(by_rank, tensor.contiguous(), group=process_group)
        return swap_blocks(by_rank, ranks, call.outer)
    # Given no sizes, PyTorch takes a path that fails if its communicator does not block.
    even = (rows // ranks,) * ranks
    sent, received = call.send_rows or even, call.receive_rows or even
    out = tensor.new_empty((sum(received), columns))
    dist.all_to_all_single(out, tensor, list(received), list(sent), group=process_group)
    return out


def _multiply(a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
    return torch.mm(a, b) if bias is None else torch.addmm(bias, a, b)


def own_bias(process_group: ProcessGroup, call: Call) -> Tensor | None:
    """Ahead of a sum, one rank adds it in its GEMM, which saves every rank a pass over the sum."""
    is_sum = call.collective in ("all_reduce", "reduce_scatter")
    return None if is_sum and process_group.rank() != 0 else call.bias


def run(process_group: ProcessGroup, call: Call) -> Result:
    bias = own_bias(process_group, call)
    if call.collective == "all_gather":
        gathered = communicate(process_group, call, call.a)
        return Result(_multiply(gathered, call.b, bias), gathered if call.keep_gathered else None)
    return Result(communicate(process_group, call, _multiply(call.a, call.b, bias)), None)

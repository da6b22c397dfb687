"""Trains a Llama block with tensor and sequence parallelism, overlapping its collectives.

    torchrun --standalone --nproc-per-node 2 examples/tensor_parallel_llama.py

With a GPU for each rank it runs Llama 3 8B's block over NCCL; with --device cpu, a tiny one over
gloo. The two styles take the place of PyTorch's own; the rest is plain PyTorch.
"""

import argparse
import os
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import SequenceParallel, parallelize_module
from torch.nn import functional

import tilewave
from tilewave.distributed import ColwiseParallel, RowwiseParallel


class Sizes(NamedTuple):
    batch: int
    tokens: int
    heads: int
    kv_heads: int
    head_dim: int
    hidden: int
    learning_rate: float

    @property
    def width(self) -> int:
        return self.heads * self.head_dim


LLAMA_8B = Sizes(2, 4096, heads=32, kv_heads=8, head_dim=128, hidden=14336, learning_rate=1e-4)
TINY = Sizes(2, 32, heads=8, kv_heads=4, head_dim=8, hidden=128, learning_rate=3e-3)


def rotate(x: Tensor) -> Tensor:
    """Rotary position embedding of [batch, heads, tokens, head_dim]."""
    tokens, half = x.shape[-2], x.shape[-1] // 2
    frequencies = 500_000.0 ** (-torch.arange(half, device=x.device) / half)
    angles = torch.outer(torch.arange(tokens, device=x.device), frequencies)
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, first * sin + second * cos], -1)


class Block(nn.Module):
    """Projections of one input share a layer, so that the input is gathered once.

    Their features are interleaved, so any rank's shard has whole groups of heads and whole gates.
    """

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.head_dim = sizes.head_dim
        self.group = sizes.heads // sizes.kv_heads
        qkv_features = (sizes.heads + 2 * sizes.kv_heads) * sizes.head_dim
        self.attention_norm = nn.RMSNorm(sizes.width)
        self.qkv = nn.Linear(sizes.width, qkv_features, bias=False)
        self.out = nn.Linear(sizes.width, sizes.width, bias=False)
        self.mlp_norm = nn.RMSNorm(sizes.width)
        self.gate_up = nn.Linear(sizes.width, 2 * sizes.hidden, bias=False)
        self.down = nn.Linear(sizes.hidden, sizes.width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        """`x` and the result are this rank's tokens: [batch, tokens / ranks, width]."""
        groups = self.qkv(self.attention_norm(x)).unflatten(-1, (-1, self.group + 2, self.head_dim))
        q, k, v = (t.flatten(2, 3).transpose(1, 2) for t in groups.split([self.group, 1, 1], 3))
        heads = functional.scaled_dot_product_attention(
            rotate(q), rotate(k), v, is_causal=True, enable_gqa=True
        )
        x = x + self.out(heads.transpose(1, 2).flatten(2))
        gate, up = self.gate_up(self.mlp_norm(x)).unflatten(-1, (-1, 2)).unbind(-1)
        return x + self.down(functional.silu(gate) * up)


def train(sizes: Sizes, mesh: DeviceMesh, steps: int, bands: int | None) -> None:
    device, rank = mesh.device_type, mesh.get_local_rank()
    torch.manual_seed(0)
    with torch.device(device):
        block = Block(sizes)
        whole = torch.randn(sizes.batch, sizes.tokens, sizes.width)
    plan = {
        "attention_norm": SequenceParallel(),
        "qkv": ColwiseParallel(input_layouts=Shard(1), bands=bands),
        "out": RowwiseParallel(output_layouts=Shard(1), bands=bands),
        "mlp_norm": SequenceParallel(),
        "gate_up": ColwiseParallel(input_layouts=Shard(1), bands=bands),
        "down": RowwiseParallel(output_layouts=Shard(1), bands=bands),
    }
    parallelize_module(block, mesh, plan)
    optimizer = torch.optim.AdamW(block.parameters(), sizes.learning_rate)

    # The task: turn each token of a fixed batch into the one before it.
    x, target = (t.chunk(mesh.size(), 1)[rank] for t in (whole, whole.roll(1, 1)))
    for step in range(1, steps + 1):
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            share = functional.mse_loss(block(x), target) / mesh.size()
        share.backward()
        optimizer.step()
        optimizer.zero_grad()
        loss = share.detach()
        dist.all_reduce(loss)
        if rank == 0:
            print(f"step {step:3}  loss {loss.item():.4f}")
    if rank == 0:
        print(tilewave.stats())


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a tensor-parallel Llama block.")
    default_device = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=["cuda", "cpu"], default=default_device)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--bands", type=int, help="pin the bands, instead of asking the planner")
    options = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start this script with torchrun")
    ranks = int(os.environ["WORLD_SIZE"])
    sizes = LLAMA_8B if options.device == "cuda" else TINY
    if sizes.kv_heads % ranks != 0:
        parser.error(f"the number of ranks ({ranks}) must divide kv_heads ({sizes.kv_heads})")
    if options.device == "cuda":
        if int(os.environ["LOCAL_WORLD_SIZE"]) > torch.cuda.device_count():
            parser.error("each rank needs a GPU of its own: start fewer, or pass --device cpu")
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))

    dist.init_process_group("nccl" if options.device == "cuda" else "gloo")
    train(sizes, init_device_mesh(options.device, (ranks,)), options.steps, options.bands)
    # Gloo's threads abort the process if they free the last tensors while Python is ending.
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

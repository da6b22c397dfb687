"""torchtitan 0.2's own tensor-parallel plan for Llama, with our three styles for PyTorch's."""

from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import tilewave.distributed
from ranks import GLOO_2, NCCL_2, device, fused_calls, on, signalling

if not pytest.importorskip("torchtitan").__version__.startswith("0.2."):
    pytest.skip("needs torchtitan 0.2", allow_module_level=True)

from torchtitan.config.job_config import ActivationCheckpoint
from torchtitan.distributed.activation_checkpoint import apply_ac
from torchtitan.models.llama3 import Transformer, llama3_args
from torchtitan.models.llama3.infra import parallelize

STYLES = ("ColwiseParallel", "RowwiseParallel", "PrepareModuleInput")
LAYERS, TOKENS = 2, 512


def llama(dtype, styles):
    torch.manual_seed(0)
    model = Transformer(replace(llama3_args["debugmodel"], n_layers=LAYERS))
    with torch.no_grad():
        model.init_weights()
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16().to(dtype)
    mesh = init_device_mesh(device(), (dist.get_world_size(),))
    with mock.patch.multiple(parallelize, **styles) if styles else nullcontext():
        parallelize.apply_tp(model.to(device()), mesh, False, False)
    return model


def ours(bands):
    return {name: partial(getattr(tilewave.distributed, name), bands=bands) for name in STYLES}


def tokens_for(model):
    torch.manual_seed(1)
    return torch.randint(model.vocab_size, (2, TOKENS)).to(device())


def step(model):
    tokens = tokens_for(model)
    loss = torch.nn.functional.cross_entropy(model(tokens).flatten(0, 1).float(), tokens.flatten())
    loss.backward()
    grads = {name: p.grad.full_tensor() for name, p in model.named_parameters()}
    return {name: t.detach().cpu().float() for name, t in {"loss": loss, **grads}.items()}


def compare_in_float32(is_compiled):
    expected, model = step(llama(torch.float32, {})), llama(torch.float32, ours(2))
    if is_compiled:
        torch.compiler.reset()
        for block in model.layers.values():
            block.compile(backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(step(model), expected)


@on(GLOO_2)
@pytest.mark.parametrize("is_compiled", [False, True])
def test_stocks_loss_and_gradients(pool, is_compiled):
    pool.run(compare_in_float32, is_compiled)


def compare_in_bfloat16():
    exact, theirs = (step(llama(dtype, {})) for dtype in (torch.float32, torch.bfloat16))
    with signalling():
        results = step(llama(torch.bfloat16, ours(2)))
    torch.testing.assert_close(results.pop("loss"), exact["loss"], rtol=2**-8, atol=0)
    for name, result in results.items():
        assert (result - exact[name]).norm() <= 1.5 * (theirs[name] - exact[name]).norm(), name


@on(NCCL_2)
def test_as_accurate_as_stock_on_our_gemm(pool):
    pool.run(compare_in_bfloat16)


def collectives_of_a_block():
    model = llama(torch.float32, ours(None))
    x = model.tok_embeddings(tokens_for(model)).detach().requires_grad_()
    with fused_calls() as calls, torch.profiler.profile() as profile:
        model.layers["0"](x, model.freqs_cis, None, None)
    theirs = ("_c10d_functional::all_", "_c10d_functional::reduce_")
    others = sum(event.name.startswith(theirs) for event in profile.events())
    return [collective for collective, _ in calls], others


@on(GLOO_2)
def test_every_collective_of_a_block_is_ours(pool):
    assert pool.run(collectives_of_a_block) == [(["all_gather", "reduce_scatter"] * 2, 0)] * 2


def sums_under_selective_checkpointing():
    def checkpointed(styles, *also_saved):
        model, config = llama(torch.float32, styles), ActivationCheckpoint("selective", "op")
        apply_ac(model, config, op_sac_save_list=parallelize._op_sac_save_list | {*also_saved})
        return model

    model = checkpointed(ours(None), torch.ops.tilewave.matmul_reduce_scatter.default)
    with fused_calls() as calls:
        torch.testing.assert_close(step(model), step(checkpointed({})))
    return [collective for collective, _ in calls].count("reduce_scatter")


@on(GLOO_2)
def test_with_our_operator_in_the_save_list_no_sum_is_repeated(pool):
    assert pool.run(sums_under_selective_checkpointing) == [2 * LAYERS] * 2

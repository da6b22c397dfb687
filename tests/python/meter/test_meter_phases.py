"""Which phase, dtype and module the meter files work under, in the ways that people train."""

from functools import partial

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

from metering import PRODUCT, ROWS, WIDTH, batch, product, split, stack_of_linears
from tilewave import FlopMeter

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


class Product(torch.autograd.Function):
    """Its backward applies it again, as functions with a second derivative do."""

    @staticmethod
    def forward(context, left, right):
        context.save_for_backward(left, right)
        return left @ right

    @staticmethod
    def backward(context, grad):
        left, right = context.saved_tensors
        return Product.apply(grad, right.T), Product.apply(left.T, grad)


class Awkward(nn.Module):
    """Its two products run with gradients off, as those of a backward do."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(WIDTH, WIDTH))

    def forward(self, x):
        with torch.no_grad():
            gate = x @ self.weight
        return (Product.apply(x, self.weight) * gate).tanh()


@pytest.mark.parametrize("device", DEVICES)
def test_a_backward_is_filed_under_the_module_of_its_forward(device):
    model = stack_of_linears(2, device)
    model[1].requires_grad_(False)
    with FlopMeter(model) as meter:
        (model(batch(device)) @ torch.ones(WIDTH, WIDTH, device=device)).sum().backward()
    assert split(meter, "phase") == {"forward": 3 * PRODUCT, "backward": 4 * PRODUCT}
    in_products = {name: flops / PRODUCT for name, flops in split(meter, "module").items()}
    assert in_products == {"": 5, "0": 3, "0.0": 3, "1": 2, "1.0": 2, ".outside": 2}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("retain_graph", [False, True])
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("with_names", [False, True])
def test_recomputation_is_executed_but_not_useful(device, retain_graph, reentrant, with_names):
    model = nn.Sequential(stack_of_linears(1), Awkward()).to(device)
    with FlopMeter(model if with_names else None) as meter:
        out = checkpoint(model, batch(device), use_reentrant=reentrant)
        out.sum().backward(retain_graph=retain_graph)
    phases = {"forward": 3 * PRODUCT, "recompute": 3 * PRODUCT, "backward": 4 * PRODUCT}
    assert split(meter, "phase") == phases
    assert (meter.total(), meter.total("executed")) == (7 * PRODUCT, 10 * PRODUCT)
    if with_names:
        assert split(meter, "module")["1"] == 6 * PRODUCT


def test_a_selective_checkpoint_repeats_only_what_it_did_not_keep():
    layer = stack_of_linears(1)
    keep_addmm = partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])

    def block(x):
        x = layer(x)[None, None]
        return scaled_dot_product_attention(x, x, x).tanh()

    with FlopMeter() as meter:
        checkpoint(block, batch(), use_reentrant=False, context_fn=keep_addmm).sum().backward()
    attention = 4 * ROWS * ROWS * WIDTH
    assert split(meter, "phase")["recompute"] == attention
    assert meter.total() == 3 * (PRODUCT + attention)


def test_a_gradient_penalty_is_no_recomputation():
    model, x = stack_of_linears(1), batch()
    with FlopMeter(model) as meter:
        (grad,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        grad.square().sum().backward()
    assert split(meter, "phase") == {"forward": PRODUCT, "backward": 5 * PRODUCT}
    assert split(meter, "module")["0.0"] == 6 * PRODUCT


class Transformable(Product):
    @staticmethod
    def forward(left, right):
        return left @ right

    @staticmethod
    def setup_context(context, inputs, _output):
        context.save_for_backward(*inputs)

    @staticmethod
    def backward(context, grad):
        left, right = context.saved_tensors
        return grad @ right.T, left.T @ grad


@pytest.mark.parametrize(("multiply", "gradients"), [(torch.mm, 1), (Transformable.apply, 2)])
def test_torch_funcs_gradient_is_a_backward(multiply, gradients):
    x = batch().detach()
    with FlopMeter() as meter:
        torch.func.grad(lambda weight: multiply(x, weight).sum())(torch.ones(WIDTH, WIDTH))
    assert split(meter, "phase") == {"forward": PRODUCT, "backward": gradients * PRODUCT}


def test_another_librarys_checkpoint_is_told_by_its_gradient_mode():
    layer = stack_of_linears(1)

    class Rematerialise(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x)
            return layer(x)

        @staticmethod
        def backward(context, grad):
            x = context.saved_tensors[0].detach().requires_grad_()
            with torch.enable_grad():
                layer(x).backward(grad)
            return x.grad

    with FlopMeter() as meter:
        Rematerialise.apply(batch()).sum().backward()
    assert (meter.total(), split(meter, "phase")["recompute"]) == (3 * PRODUCT, PRODUCT)


def test_unfused_attention_does_not_claim_the_product_before_it():
    q = torch.ones(1, ROWS, WIDTH)
    with FlopMeter() as meter:
        v = torch.bmm(batch()[None], torch.ones(1, WIDTH, WIDTH))
        scaled_dot_product_attention(q, q, v).sum().backward()
    assert split(meter, "op", "useful") == {"bmm": 2 * PRODUCT, "attention": 12 * ROWS**2 * WIDTH}


def test_an_optimizer_that_raises_has_ended():
    with FlopMeter() as meter:
        with pytest.raises(ZeroDivisionError):
            torch.optim.SGD(stack_of_linears(1).parameters()).step(lambda: 1 / 0)
        with torch.no_grad():
            product()
    assert split(meter, "phase") == {"forward": PRODUCT}


def test_a_kept_graph_counts_each_of_its_backward_passes():
    x = batch()[None, None]
    with FlopMeter() as meter:
        loss = scaled_dot_product_attention(x, x, x, dropout_p=0.5).sum()
        loss.backward(retain_graph=True)
        meter.step()
        loss.backward()
    assert meter.total() == 5 * 4 * ROWS * ROWS * WIDTH


def test_gradient_accumulation_is_one_step():
    model = stack_of_linears()
    optimizer = torch.optim.AdamW(model.parameters())
    with FlopMeter() as meter:
        for _ in range(2):
            for _ in range(4):
                model(batch()).sum().backward()
            optimizer.step()
            meter.step()
    assert meter.to_dict()["per_step"]["useful"] == 4 * 9 * PRODUCT


def test_an_optimizers_products_are_executed_but_not_useful():
    model = stack_of_linears(1)
    muon = torch.optim.Muon([model[0][0].weight], ns_steps=5)
    with FlopMeter() as meter:
        model(batch()).sum().backward()
        muon.step()
        with torch.no_grad():
            model(batch())
    assert split(meter, "phase")["optimizer"] == 5 * 3 * 2 * WIDTH**3
    assert meter.total() == 4 * PRODUCT


def test_an_optimizers_closure_is_the_models_work():
    model = stack_of_linears(1)
    with FlopMeter() as meter:
        torch.optim.SGD(model.parameters()).step(lambda: model(batch()).sum().backward())
    assert split(meter, "phase") == {"forward": PRODUCT, "backward": 2 * PRODUCT}


@pytest.mark.parametrize("device", DEVICES)
def test_autocast_is_counted_once_in_the_dtype_that_ran(device):
    model = stack_of_linears(1, device)
    with FlopMeter() as meter:
        with torch.autocast(device, torch.bfloat16):
            out = model(batch(device))
        out.sum().backward()
        product(dtype=torch.float64, device=device)
    assert split(meter, "dtype") == {"bfloat16": 3 * PRODUCT, "float64": PRODUCT}


def test_inference_mode_vmap_and_other_counters_change_nothing():
    model = stack_of_linears(1)
    with FlopMeter(model) as meter:
        with torch.inference_mode():
            model(batch())
        torch.vmap(model)(batch())
        with FlopCounterMode(display=False) as theirs:
            model(batch())
    assert split(meter, "module")["0.0"] == 3 * PRODUCT
    assert theirs.get_total_flops() == PRODUCT


def test_fake_tensors_do_no_work():
    with FlopMeter() as meter, FakeTensorMode():
        x = nn.Linear(WIDTH, WIDTH)(batch())[None, None]
        scaled_dot_product_attention(x, x, x).sum().backward()
    assert meter.total("executed") == 0

"""Where a step's time goes: the parts of a trace, the losses, and a meter's profile."""

import json
from collections import defaultdict

import pytest
import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel

from metering import batch, notes, product, stack_of_linears
from tilewave import FlopMeter
from tilewave._profile.losses import Evidence, losses_of
from tilewave._profile.parts import Kind
from tilewave._profile.step import StepProfile
from tilewave._profile.trace import Kernel, Operator, Recording, Trace
from tilewave.bench.train.breakdown import Breakdown

MS = 10**6
BF16 = "c10::BFloat16"


def trace_of(operators, spans):
    return Trace(
        operators, [Kernel(name, id_, start * MS, end * MS) for name, id_, start, end in spans]
    )


def parts_ms(trace):
    return {kind: round(seconds * 1e3, 6) for kind, seconds in StepProfile.of(trace).parts.items()}


def test_kernels_count_as_what_launched_them():
    operators = [
        Operator("aten::scaled_dot_product_attention", 1, 1, 0, 50),
        Operator("aten::where", 2, 1, 1, 5),
        Operator("aten::_scaled_dot_product_cudnn_attention", 3, 1, 10, 50),
        Operator("aten::_cudnn_attention_forward", 4, 1, 11, 49),
        Operator("aten::copy_", 5, 1, 12, 13),
        Operator("aten::mm", 6, 2, 20, 30),
        Operator("aten::clone", 7, 1, 50, 60),
        Operator("aten::copy_", 8, 1, 51, 59),
        Operator("aten::copy_", 9, 1, 61, 62),
        Operator("Optimizer.step#Muon.step", 10, 1, 70, 80),
        Operator("aten::mm", 11, 1, 71, 72),
    ]
    spans = [
        ("where", 2, 0, 1),
        ("copy", 5, 1, 3),
        ("fmha", 4, 3, 103),
        ("gemm", 6, 103, 1103),
        ("copy", 8, 1103, 1107),
        ("cast", 9, 1107, 1207),
        ("tilewave::attention::attention_backward_kernel", 0, 2000, 2200),
        ("tilewave::attention::attention_backward_finish_kernel", 0, 2010, 2210),
        ("triton_poi_fused_clone_transpose_3", 0, 3000, 3008),
        ("triton_poi_fused_silu_4", 0, 3008, 3108),
        ("tilewave::optimizer::adamw_kernel", 0, 4000, 4050),
        ("gemm", 11, 4050, 4057),
        ("nvjet_tst_128x256", 0, 5000, 5020),
    ]
    trace = trace_of(operators, spans[::-1])
    assert parts_ms(trace) == {
        Kind.PRODUCTS: 1020,
        Kind.ATTENTION: 310,
        Kind.OPTIMIZER: 57,
        Kind.OTHER: 100,
        Kind.LAYOUTS: 15,
        Kind.TRANSFERS: 100,
    }
    breakdown = Breakdown.of(trace)
    assert (breakdown.copies_ms, breakdown.busy_ms) == pytest.approx((15, 1602))
    assert breakdown.backends == ["cuDNN"]


def test_only_the_communication_that_nothing_hides_counts():
    spans = [
        ("a", 0, 1, 10),
        ("ncclDevKernel", 0, 5, 30),
        ("b", 0, 12, 20),
        ("Memcpy HtoD", 0, 13, 15),
    ]
    assert parts_ms(trace_of([], spans)) == {
        Kind.OTHER: 17,
        Kind.COMMUNICATION: 12,
        Kind.TRANSFERS: 0,
    }


def test_the_math_backends_backward_is_attention():
    q, recording = torch.randn(1, 2, 8, 8, requires_grad=True), Recording(on_gpu=False)
    with sdpa_kernel(SDPBackend.MATH):
        torch.nn.functional.scaled_dot_product_attention(q.sin(), q, q).mT.cos().sum().backward()
    recording.stop()
    operators = recording.traces()[0].operators

    def parts_of(name):
        ids = [operator.id for operator in operators if operator.name == name]
        return parts_ms(trace_of(operators, [("", id_, id_, id_ + 1) for id_ in ids]))

    assert parts_of("aten::bmm") == {Kind.ATTENTION: 6}
    assert set(parts_of("aten::sin")) == {Kind.OTHER}


def losses(operators, spans, waiting=0.0, stalled=0.0, hand_backs=()):
    profile = StepProfile.of(trace_of(operators, spans))
    profile.hand_backs |= dict.fromkeys(hand_backs, 1)
    parts = defaultdict(float, profile.parts)
    return losses_of(
        Evidence(profile, 1, parts, waiting, stalled, 1e11, 1e15, steps=1, on_gpu=True)
    )


def mm(id_, m, k, n):
    return Operator("aten::mm", id_, 1, id_, id_ + 1, shapes=[[m, k], [k, n]], dtype=BF16)


def test_a_heads_three_products_are_one_loss():
    operators = [mm(1, 10000, 1000, 50001), mm(3, 10000, 50001, 1000), mm(5, 50001, 10000, 1000)]
    operators += [
        mm(7, 10000, 10000, 4000),
        Operator("aten::embedding", 9, 1, 9, 10, shapes=[[50001, 8]]),
    ]
    spans = [
        ("cutlass", 1, 0, 8),
        ("cutlass", 3, 8, 16),
        ("cutlass", 5, 16, 24),
        ("nvjet", 7, 24, 25),
    ]
    (loss,) = losses(operators, spans)
    assert loss.seconds == pytest.approx(0.024 - 3 * 2 * 10000 * 1000 * 50001 / 8e14)
    assert loss.cause.startswith("The head's products of 1,000 x 10,000 x 50,001 run at 16%")
    assert "pad it to 50,048" in loss.remedy


@pytest.mark.parametrize(
    ("where", "said"),
    [
        ("aten::_cudnn_attention_forward", "as cuDNN builds a plan for each new length"),
        ("enumerate(DataLoader)#_Iter.__next__", "in the data loader"),
        ("aten::empty", "in aten::empty"),
    ],
)
def test_a_stall_is_named_by_where_the_host_was(where, said):
    operators = [Operator("outer::call", 1, 1, 0, 200 * MS), Operator(where, 2, 1, 3 * MS, 99 * MS)]
    first, second = losses(operators, [("a", 1, 1, 2), ("b", 1, 102, 103)], waiting=0.13)
    assert (first.seconds, second.seconds) == pytest.approx((0.1, 0.03))
    assert said in first.cause
    assert second.cause == "The GPU waits for the host."


def test_attention_that_was_handed_back_is_named_with_its_reason():
    operators = [Operator("aten::_scaled_dot_product_efficient_attention", 1, 1, 0, 1)]
    (loss,) = losses(operators, [("fmha", 1, 0, 5)], hand_backs=["head dim 512"])
    assert "handed back to PyTorch (head dim 512)" in loss.cause
    assert "tilewave.enable()" in losses(operators, [("fmha", 1, 0, 5)])[0].remedy
    assert losses(operators, [("tilewave::attention::kernel", 1, 0, 5)]) == []


def train(meter, steps, between=lambda: None):
    model = stack_of_linears(4)
    optimizer = torch.optim.Adam(model.parameters())
    with meter:
        for _ in range(steps):
            model(batch()).sum().backward()
            optimizer.step()
            meter.step()
            between()
    assert not torch.autograd._profiler_enabled()
    return meter.to_dict()


def test_a_meter_profiles_three_steps_and_leaves_them_out_of_its_rates():
    meter = FlopMeter(profile=True, warm_up_steps=1)
    summary = train(meter, 10)
    profile = summary["profile"]
    assert (summary["steps"], summary["warm_up_steps"], profile["steps"]) == (5, 5, 3)
    assert {part for part, seconds in profile["parts"].items() if seconds} >= {
        "products",
        "optimizer",
    }
    assert sum(profile["parts"].values()) == pytest.approx(profile["seconds"])
    assert set(profile["tflops"]) == {"products"}
    assert "The optimizer is unfused" in meter.report()
    assert json.loads(meter.to_json()) == summary
    assert train(FlopMeter(), 10)["profile"] is None


def test_skipped_work_is_no_part_of_a_profile():
    def evaluate():
        torch.nn.functional.scaled_dot_product_attention(*torch.ones(3, 1, 1, 8, 8))
        meter.skip()

    profile = train(meter := FlopMeter(profile=True), 6, evaluate)["profile"]
    assert (profile["steps"], profile["parts"]["attention"]) == (3, 0)


def test_a_report_says_why_it_has_no_profile():
    train(meter := FlopMeter(profile=True), 2)
    assert "There is no profile: it takes 6 steps" in notes(meter)
    with torch.profiler.profile(acc_events=True) as theirs, FlopMeter(profile=True) as meter:
        for _ in range(6):
            product()
            meter.step()
    assert "another profiler was running" in notes(meter)
    assert sum(event.name == "aten::mm" for event in theirs.events()) == 6


def test_a_profiler_that_the_user_starts_later_takes_over():
    def run(steps):
        for _ in range(steps):
            product()
            meter.step()

    with FlopMeter(profile=True) as meter:
        run(3)
        with torch.profiler.profile(acc_events=True) as theirs:
            run(4)
    assert sum(event.name == "aten::mm" for event in theirs.events()) == 4
    assert meter.to_dict()["profile"]["steps"] == 1


def test_steps_that_end_inside_the_optimizers_range_keep_their_optimizer():
    weight = torch.ones(300, 300, requires_grad=True)
    optimizer = torch.optim.Adam([weight])
    optimizer.register_step_post_hook(lambda *_: meter.step())
    with FlopMeter(profile=True) as meter:
        for _ in range(6):
            weight.grad = weight.detach()
            optimizer.step()
    profile = meter.to_dict()["profile"]
    assert profile["steps"] == 3
    assert profile["parts"]["other kernels"] < profile["parts"]["optimizer"] / 20


@pytest.mark.gpu
def test_a_gpus_kernels_are_found_under_their_operators():
    config = transformers.GPT2Config(n_layer=1, use_cache=False)
    model = transformers.GPT2LMHeadModel(config).to("cuda", torch.bfloat16)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    tokens = torch.randint(config.vocab_size, (4, 1024), device="cuda")
    with FlopMeter(profile=True, warm_up_steps=1) as meter:
        for _ in range(7):
            model(tokens, labels=tokens).loss.backward()
            optimizer.step()
            meter.step()
    profile = meter.to_dict()["profile"]
    # How long each takes depends on what the other test workers are running.
    busy = {part for part, seconds in profile["parts"].items() if seconds}
    assert busy - {"waiting for the host"} == {
        "products",
        "attention",
        "optimizer",
        "other kernels",
        "copies",
    }
    assert all(0 < tflops < 989 for tflops in profile["tflops"].values())

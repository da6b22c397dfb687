"""PyTorch's varlen_attn, jagged tensors and inner flash and cuDNN operators, under enable()."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.varlen import AuxRequest, varlen_attn
from torch.nn.functional import scaled_dot_product_attention as pytorch_attention

import tilewave
from accuracy import assert_accurate
from cases import MIXED, OptionCase
from checks import accuracy_checks, assert_served, check_all
from inputs import DTYPES, HEAD_DIMS

pytestmark = pytest.mark.gpu

aten = torch.ops.aten
BASE = OptionCase(q_len=MIXED, align="bottom_right", gaps=False)
MORE_KEYS = (130, 65, 129, 9, 40, 281, 300)
FEWER_KEYS = (30, 65, 100, 9, 33, 81, 64)
LONGEST = 300


def sides(window):
    return tuple(-1 if side is None else side for side in window or (None, None))


def through_varlen(q, k, v, cu_seqlens_q, cu_seqlens_k=None, window=None, scale=None, **_):
    starts = cu_seqlens_q, cu_seqlens_q if cu_seqlens_k is None else cu_seqlens_k
    options = {"scale": scale, "window_size": sides(window), "return_aux": AuxRequest(lse=True)}
    return varlen_attn(q, k, v, *starts, LONGEST, LONGEST, **options)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("head_dim", HEAD_DIMS)
def test_varlen_attn_is_served(dtype, head_dim):
    base = BASE.but(dtype=dtype, head_dim=head_dim)
    with tilewave.enable(), accuracy_checks(through_varlen, copies=None) as check:
        check(base.but(group=1, scale=0.05))
        check(base.but(window=(None, 0)))
        check(base.but(window=(40, 0), kv_len=MORE_KEYS))
        check(base.but(window=(30, 70), kv_len=MORE_KEYS, gaps=True))


def test_varlen_attn_is_pytorchs_without_enable():
    call = BASE.but(group=1, window=(40, 0), kv_len=MORE_KEYS).call()
    assert_accurate(call.run(through_varlen), call)
    assert_served(forward=0, backward=0)


def test_compiled_varlen_attn_is_served():
    torch.compiler.reset()
    compiled = torch.compile(through_varlen, backend="aot_eager", fullgraph=True)
    with tilewave.enable():
        check_all([BASE.but(window=(40, 0))], compiled)


def tokens_first(call, *tensors):
    return [t if call.is_packed else t.transpose(1, 2) for t in tensors]


def flash_arguments(call, dropout_p=0.0):
    """What both operators take after their tensors, by position and by name."""
    starts = call.options.get("cu_seqlens_q")
    longest = (LONGEST,) * 2 if call.is_packed else (call.q.size(2), call.k.size(2))
    causal = call.options.get("causal", False)
    names = ("window_size_left", "window_size_right")
    window = dict(zip(names, sides(call.options.get("window")), strict=True))
    return (starts, call.options.get("cu_seqlens_k", starts), *longest, dropout_p, causal), window


def forward(call, dropout_p=0.0, **more):
    arguments, window = flash_arguments(call, dropout_p)
    inputs = tokens_first(call, call.q, call.k, call.v)
    return aten._flash_attention_forward(*inputs, *arguments, False, **window, **more)


def backward(call, out, lse, rng_state, unused, _):
    arguments, window = flash_arguments(call)
    tensors = tokens_first(call, call.grad_out, call.q, call.k, call.v)
    return aten._flash_attention_backward(
        *tensors, out, lse, *arguments, rng_state, unused, **window
    )


HALVED = {
    "packed": BASE.but(group=1),
    "packed causal": BASE.but(causal=True, kv_len=MORE_KEYS),
    "packed window": BASE.but(window=(40, 7), head_dim=128),
    "rows with no key": BASE.but(causal=True, kv_len=FEWER_KEYS),
    "dense causal": BASE.but(q_len=130, kv_len=333, causal=True),
    "dense window": BASE.but(q_len=200, window=(40, 7)),
}


@pytest.mark.parametrize("name", HALVED)
@pytest.mark.parametrize(("our_forward", "our_backward"), [(1, 1), (1, 0), (0, 1)])
def test_either_half_may_be_pytorchs(name, our_forward, our_backward):
    call = HALVED[name].call()
    with tilewave.enable() if our_forward else tilewave.disable():
        saved = forward(call)
    with tilewave.enable() if our_backward else tilewave.disable():
        grads = backward(call, *saved)
    assert_accurate(tokens_first(call, saved[0], *grads), call)
    assert_served(our_forward, our_backward)


@pytest.mark.parametrize("name", ["packed causal", "dense window"])
def test_results_match_the_meta_functions(name):
    def on_meta(x):
        return torch.empty_like(x, device="meta") if torch.is_tensor(x) else x

    def described(call):
        saved = forward(call)
        return [(t.shape, t.stride(), t.dtype) for t in (*saved, *backward(call, *saved))]

    call = HALVED[name].call()
    tensors = {n: on_meta(getattr(call, n)) for n in ("q", "k", "v", "grad_out")}
    options = {n: on_meta(x) for n, x in call.options.items()}
    with tilewave.enable():
        assert described(call) == described(call.but(**tensors, **options))
    assert_served(forward=1, backward=1)


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize(
    "wrap", [lambda function: function, torch.compile], ids=["eager", "compiled"]
)
def test_values_may_be_narrower_than_keys(wrap):
    with tilewave.enable():
        check_all([BASE.but(head_dim=192, value_dim=128, window=(None, 0))], wrap(through_varlen))


def cudnn_call(causal):
    call = BASE.but(q_len=(70, 129, 33, 200), group=1, causal=causal).call()
    starts = call.options["cu_seqlens_q"]
    return call, (call.q, call.k, call.v), (starts, starts, LONGEST, LONGEST)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("our_forward", [0, 1])
def test_cudnns_packed_backward_is_served_after_either_forward(causal, our_forward):
    call, inputs, lengths = cudnn_call(causal)
    with tilewave.enable() if our_forward else tilewave.disable():
        out, lse, *rest = aten._cudnn_attention_forward(*inputs, None, *lengths, True, 0.0, causal)
    saved = out, lse, *rest[4:6], None
    with tilewave.enable():
        grads = aten._cudnn_attention_backward(
            call.grad_out, *inputs, *saved, *lengths, 0.0, causal
        )
    assert_accurate((out, *grads), call)
    assert_served(our_forward, 1, copies=None)


@pytest.mark.parametrize("causal", [False, True])
def test_the_packed_forward_saves_the_lse_that_cudnns_does(causal):
    """cuDNN's own packed backward cannot show that: in torch 2.11 it is wrong after its forward."""
    _, inputs, lengths = cudnn_call(causal)
    expected = aten._cudnn_attention_forward(*inputs, None, *lengths, True, 0.0, causal)[1]
    with tilewave.enable():
        lse = aten._cudnn_attention_forward(*inputs, None, *lengths, True, 0.0, causal)[1]
    torch.testing.assert_close(lse, expected, rtol=0, atol=1e-4, check_stride=True)
    assert_served(1, 0)


@pytest.mark.usefixtures("lenient")
@pytest.mark.parametrize("name", ["dropout", "seqused_k", "alibi_slopes"])
def test_what_is_left_to_pytorch_is_counted_by_name(name):
    call = BASE.but(group=1, q_len=(70, 129)).call()
    more = {
        "dropout": {"dropout_p": 0.25},
        "seqused_k": {"seqused_k": torch.tensor([30, 100], dtype=torch.int32, device="cuda")},
        "alibi_slopes": {"alibi_slopes": torch.rand(2, device="cuda")},
    }[name]

    def outcome():
        torch.manual_seed(1)
        try:
            return forward(call, **more)[0].tolist()
        except RuntimeError as error:  # Not every build of PyTorch has ALiBi.
            return str(error).partition("\n")[0]

    expected = outcome()
    with tilewave.enable():
        assert outcome() == expected
    assert [(name in reason, n) for reason, n in tilewave.stats()["reasons"].items()] == [(True, 1)]


@pytest.mark.parametrize("causal", [False, True])
def test_jagged_tensors_are_served(causal):
    def through_jagged(q, k, v, cu_seqlens_q, **_):
        offsets = cu_seqlens_q.long()
        inputs = [
            torch.nested.nested_tensor_from_jagged(t, offsets, min_seqlen=33, max_seqlen=200)
            for t in (q, k, v)
        ]
        out = pytorch_attention(*(t.transpose(1, 2) for t in inputs), is_causal=causal)
        return out.transpose(1, 2).values()

    case = BASE.but(q_len=(70, 129, 33, 200), kv_heads=4, group=1, causal=causal, lse=None)
    with tilewave.enable(), sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        check_all([case], through_jagged)

"""`tilewave.flash_attn`: FlashAttention-2's calls, and their meaning in `tilewave.attention`."""

import inspect
import math

import pytest
import torch

import tilewave
from checks import assert_counted, either_device
from tilewave import flash_attn

LENGTHS = ["cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k"]
REQUIRED = {
    "flash_attn_func": ["q", "k", "v"],
    "flash_attn_kvpacked_func": ["q", "kv"],
    "flash_attn_qkvpacked_func": ["qkv"],
    "flash_attn_varlen_func": ["q", "k", "v", *LENGTHS],
    "flash_attn_varlen_kvpacked_func": ["q", "kv", *LENGTHS],
    "flash_attn_varlen_qkvpacked_func": ["qkv", "cu_seqlens", "max_seqlen"],
}
DEFAULTS = {
    "dropout_p": 0.0,
    "softmax_scale": None,
    "causal": False,
    "window_size": (-1, -1),
    "softcap": 0.0,
    "alibi_slopes": None,
    "deterministic": False,
    "return_attn_probs": False,
}
every_function = pytest.mark.parametrize("name", REQUIRED)


def arguments(name, device="cpu", more=0):
    """The required arguments. Keys outnumber queries and have fewer heads, where they can."""
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    queries, keys = ((150 + more,), (200 + more,))
    if "varlen" not in name:
        queries, keys = (2, *queries), (2, *keys)
    shapes = {
        "q": (*queries, 4, 64),
        "k": (*keys, 2, 64),
        "v": (*keys, 2, 64),
        "kv": (*keys, 2, 2, 64),
        "qkv": (*queries, 3, 4, 64),
    }
    ends = {"_q": [0, 30, 30, 150 + more], "_k": [0, 10, 50, 200 + more]}
    ends[""] = ends["_q"]
    known = {
        part: torch.randn(shape, dtype=dtype, device=device, requires_grad=True)
        for part, shape in shapes.items()
    }
    for side, values in ends.items():
        known[f"cu_seqlens{side}"] = torch.tensor(values, dtype=torch.int32, device=device)
        known[f"max_seqlen{side}"] = values[-1] - values[-2]
    return {part: known[part] for part in REQUIRED[name]}


def with_attention(given, **options):
    """The same call, spelled for `tilewave.attention`."""
    if "qkv" in given:
        q, k, v = given["qkv"].unbind(-3)
    elif "kv" in given:
        q, k, v = given["q"], *given["kv"].unbind(-3)
    else:
        q, k, v = given["q"], given["k"], given["v"]
    options |= {"align": "bottom_right", "deterministic": True}
    if q.dim() == 4:
        return tilewave.attention(*(t.transpose(1, 2) for t in (q, k, v)), **options).transpose(
            1, 2
        )
    for side in ("cu_seqlens_q", "cu_seqlens_k"):
        options[side] = given.get(side, given.get("cu_seqlens"))
    return tilewave.attention(q, k, v, **options)


def with_gradients(out, given):
    leaves = [x for x in given.values() if getattr(x, "requires_grad", False)]
    return out, *torch.autograd.grad(out, leaves, out.detach().cos())


@every_function
def test_signature_is_flash_attentions(name):
    expected = dict.fromkeys(REQUIRED[name], inspect.Parameter.empty) | DEFAULTS
    if name == "flash_attn_varlen_func":
        expected["block_table"] = None
    parameters = inspect.signature(getattr(flash_attn, name)).parameters.values()
    assert [(p.name, p.default) for p in parameters] == list(expected.items())
    assert {p.kind for p in parameters} == {inspect.Parameter.POSITIONAL_OR_KEYWORD}
    assert name in flash_attn.__all__
    assert getattr(flash_attn.flash_attn_interface, name) is getattr(flash_attn, name)


@either_device
@every_function
def test_each_option_reaches_attention(name, device):
    cases = [
        ({}, {}),
        ({"causal": True, "softmax_scale": 0.3}, {"causal": True, "scale": 0.3}),
        ({"window_size": (17, 0), "softcap": 1.5}, {"window": (17, 0), "softcap": 1.5}),
        ({"window_size": [-1, 9], "softcap": -1.0}, {"window": (None, 9)}),
        ({"window_size": (0, -2), "dropout_p": 0.25}, {"window": (0, None), "dropout_p": 0.25}),
    ]
    given = arguments(name, device)
    for theirs, ours in cases:
        torch.manual_seed(1)
        out = getattr(flash_attn, name)(**given, **theirs, deterministic=True)
        torch.manual_seed(1)
        expected = with_attention(given, **ours)
        assert out.is_contiguous(), theirs
        results, expected = with_gradients(out, given), with_gradients(expected, given)
        torch.testing.assert_close(results, expected, rtol=0, atol=0, msg=f"differs with {theirs}")
    assert_counted(device, 2 * len(cases), 2 * len(cases))


@either_device
@pytest.mark.parametrize("is_varlen", [False, True], ids=["dense", "varlen"])
@pytest.mark.parametrize(
    ("options", "rows"),
    [
        ({"causal": True}, ["11110", "11111"]),
        ({"causal": True}, ["00", "00", "00", "10", "11"]),
        ({"window_size": (1, 1)}, ["011100", "001110", "000111", "000011"]),
        ({"window_size": (1, 1), "causal": True}, ["01100", "00110", "00011"]),
        ({"window_size": (0, -1)}, ["0111", "0011", "0001"]),
    ],
)
def test_which_keys_are_seen_and_what_return_attn_probs_gives(options, rows, is_varlen, device):
    visible = torch.tensor([[c == "1" for c in row] for row in rows], device=device)
    q_len, kv_len = visible.shape
    q, k = (torch.zeros(n, 2, 8, device=device) for n in (q_len, kv_len))
    v = torch.eye(kv_len, 8, device=device)[:, None].repeat(1, 2, 1)  # The output is the weights.
    options = options | {"return_attn_probs": True}
    if is_varlen:
        ends = [torch.tensor([0, n], dtype=torch.int32, device=device) for n in (q_len, kv_len)]
        out, lse, probs = flash_attn.flash_attn_varlen_func(
            q, k, v, *ends, q_len, kv_len, **options
        )
    else:
        (out,), (lse,), probs = flash_attn.flash_attn_func(q[None], k[None], v[None], **options)

    count = visible.sum(dim=1)
    torch.testing.assert_close(out[:, 1, :kv_len], visible / count.clamp(min=1)[:, None])
    torch.testing.assert_close(lse, count.log().where(count > 0, math.inf).expand(2, -1))
    assert (probs.shape, probs.dtype, probs.device) == ((0,), q.dtype, q.device)
    assert_counted(device, 1, 0)


@either_device
@every_function
def test_a_window_may_be_tensors(name, device):
    function, given = getattr(flash_attn, name), arguments(name, device)
    for sides in ((17, 3), (-1, 9), (5, -1), (200, 200)):
        expected = function(**given, window_size=sides)
        tensor = torch.tensor(sides, device=device)
        for window in (tensor, tensor.cpu().int(), tuple(tensor), [tensor[:1], sides[1]]):
            assert torch.equal(function(**given, window_size=window), expected), window


@every_function
def test_alibi_slopes_reach_attention(name):
    function, given, slopes = getattr(flash_attn, name), arguments(name), torch.rand(4)
    assert torch.equal(
        function(**given, alibi_slopes=slopes), with_attention(given, alibi_slopes=slopes)
    )


@every_function
def test_missing_options_raise_by_name(name):
    function, given = getattr(flash_attn, name), arguments(name)
    with pytest.raises(NotImplementedError, match="return_attn_probs needs dropout_p=0"):
        function(**given, dropout_p=0.1, return_attn_probs=True)
    if name == "flash_attn_varlen_func":
        with pytest.raises(NotImplementedError, match="block_table"):
            function(**given, block_table=torch.zeros(3, 1, dtype=torch.int32))


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("func", {"k": torch.ones(9, 2, 64)}, r"k must be \[batch, seqlen, heads, head_dim\]"),
        ("func", {"window_size": (3,)}, r"window_size must be \(left, right\)"),
        ("func", {"window_size": 5}, r"window_size must be \(left, right\)"),
        ("func", {"window_size": torch.tensor(5)}, r"window_size must be \(left, right\)"),
        ("func", {"window_size": torch.ones(2, 2).int()}, r"window_size must be \(left, right\)"),
        ("func", {"window_size": torch.tensor([2.5, 0])}, "window_size is .* 64-bit int"),
        ("func", {"window_size": (torch.tensor(2.5), 0)}, "window_size is .* 64-bit int"),
        ("func", {"window_size": (torch.tensor([2, 3]), 0)}, "window_size is .* 64-bit int"),
        ("kvpacked_func", {"kv": torch.ones(2, 9, 3, 2, 64)}, r"kv must be \[batch, seqlen, 2, "),
        ("varlen_qkvpacked_func", {"qkv": torch.ones(1, 9, 3, 2, 64)}, r"qkv must be \[tokens, 3"),
        ("varlen_func", {"q": torch.ones(1, 150, 4, 64)}, r"q must be \[tokens, heads, head_dim\]"),
        ("varlen_func", {"cu_seqlens_k": None}, "cu_seqlens_k must be a tensor"),
        ("varlen_func", {"cu_seqlens_q": torch.tensor([0, 90, 30, 150])}, "cu_seqlens_q"),
        ("varlen_func", {"max_seqlen_q": 119}, "max_seqlen_q must be at least 120, got 119"),
        ("varlen_func", {"max_seqlen_k": torch.tensor(-1)}, "max_seqlen_k must be at least 150"),
    ],
)
def test_wrong_arguments_are_refused(name, change, message):
    name = f"flash_attn_{name}"
    with pytest.raises(ValueError, match=message):
        getattr(flash_attn, name)(**arguments(name) | change)


@pytest.mark.parametrize("name", ["softcap", "window_size", "max_seqlen_q", "max_seqlen_k"])
def test_none_is_no_limit(name):
    given, function = arguments("flash_attn_varlen_func"), flash_attn.flash_attn_varlen_func
    assert torch.equal(function(**given | {name: None}), function(**given))


@pytest.mark.parametrize("options", [{"softcap": -3.0}, {"window_size": (-7, -2)}])
def test_any_negative_number_is_no_limit(options):
    given, function = arguments("flash_attn_func"), flash_attn.flash_attn_func
    assert torch.equal(function(**given, **options), function(**given))


@either_device
@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
def test_autocast_leaves_16_bit_inputs_alone(is_compiled, device):
    function = flash_attn.flash_attn_qkvpacked_func
    if is_compiled:
        function = torch.compile(function, fullgraph=True, backend="aot_eager")
    qkv = torch.randn(1, 20, 3, 2, 64, dtype=torch.bfloat16, device=device)
    qkv[:, :, 2] *= 2**20  # Too large for float16.
    with torch.autocast(device, torch.float16):
        out = function(qkv)
        assert function(qkv.float()).dtype == torch.float16
    torch.testing.assert_close(out, flash_attn.flash_attn_qkvpacked_func(qkv), rtol=0, atol=0)


@pytest.mark.gpu
def test_max_seqlen_on_the_device_is_not_waited_for():
    given = arguments("flash_attn_varlen_qkvpacked_func", "cuda")
    expected = flash_attn.flash_attn_varlen_qkvpacked_func(**given)
    given["max_seqlen"] = given["cu_seqlens"].diff().max()
    torch.cuda.set_sync_debug_mode("error")
    try:
        out = flash_attn.flash_attn_varlen_qkvpacked_func(**given)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(out, expected)


@either_device
@pytest.mark.parametrize("name", ["flash_attn_kvpacked_func", "flash_attn_varlen_qkvpacked_func"])
def test_compiles_into_one_graph_for_all_lengths(name, device):
    def call(given):
        options = {"window_size": (40, -1), "causal": True, "softcap": 2.0, "deterministic": True}
        return getattr(flash_attn, name)(**given, **options, return_attn_probs=True)

    torch.compiler.reset()
    compiled = torch.compile(call, fullgraph=True, dynamic=True, backend="aot_eager")
    for more, stance in ((0, "default"), (13, "fail_on_recompile")):
        given = arguments(name, device, more)
        with torch.compiler.set_stance(stance):
            out, lse, _ = compiled(given)
        expected_out, expected_lse, _ = call(given)
        torch.testing.assert_close(lse, expected_lse)
        torch.testing.assert_close(with_gradients(out, given), with_gradients(expected_out, given))

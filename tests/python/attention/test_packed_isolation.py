"""What is wrong with one packed sequence, or with the lengths, does no further harm."""

import math

import pytest
import torch

import bases
import tilewave
from accuracy import assert_accurate
from cases import thinned
from checks import assert_counted, differing, either_device

# The second and the fifth are spoiled. Each shares tiles with its neighbours on both sides.
Q_LEN, KV_LEN, SPOILED = (70, 37, 5, 150, 131, 20), (45, 90, 3, 150, 61, 140), (1, 4)

VARIANTS = {
    "plain": {},
    "causal": {"causal": True, "kv_len": KV_LEN, "align": "bottom_right"},
    "options": {"window": (30, 9), "softcap": 5.0, "sinks": torch.float32, "dropout_p": 0.1},
}


def is_spoiled(lengths, device):
    flags = torch.tensor([index in SPOILED for index in range(len(lengths))])
    return flags.repeat_interleave(torch.tensor(lengths)).to(device)


@bases.every_kernel
@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("is_deterministic", [False, True], ids=["any order", "deterministic"])
def test_nan_and_infinity_stay_in_their_sequence(base, variant, is_deterministic):
    case = base.but(q_len=Q_LEN, lse="used", deterministic=is_deterministic, **VARIANTS[variant])
    queries, keys = (is_spoiled(n, base.device) for n in (Q_LEN, case.kv_len or Q_LEN))

    def of_neighbours(results):
        rows = {"out": queries, "grad_q": queries, "grad_k": keys, "grad_v": keys}
        parts = {name: results[name][~spoiled] for name, spoiled in rows.items()}
        return parts | {"lse": results["lse"][:, ~queries]}

    clean = of_neighbours(case.call().run_on_nan())
    names = ("v", "q", "k", "grad_out", "grad_lse")
    trials = thinned(base, [(name, x) for name in names for x in (math.nan, math.inf)], 2)
    harmed = {}
    for name, value in trials:
        call = case.call()
        tensor = call.grad_lse.mT if name == "grad_lse" else getattr(call, name)
        tensor[keys if name in "kv" else queries] = value
        results = call.run_on_nan()
        # A loss scaler relies on seeing it.
        assert not results["grad_k"][keys].isfinite().all(), f"{value} in {name} has vanished"
        parts = of_neighbours(results)
        wrong = [n for n, part in parts.items() if (part.isfinite() != clean[n].isfinite()).any()]
        if wrong := differing(parts, clean) if is_deterministic else wrong:
            harmed[f"{value} in {name}"] = wrong
    assert harmed == {}
    assert all(part.isfinite().all() for name, part in clean.items() if name != "lse")
    assert_counted(base.device, len(trials) + 1, len(trials) + 1)


# For 300 tokens.
MALFORMED = {
    "decreasing": [0, 200, 100, 300],
    "decreasing at the end": [0, 100, 300, 0],
    "negative": [-1, 100, 200, 300],
    "one past the end": [0, 100, 200, 301],
    "far past the end": [0, 100, 2**31 - 1, 2**31 - 1],
    "overflowing": [0, -(2**31), 2**31 - 1, 300],
    "valid in its low 32 bits": [0, 100, 2**32 + 200, 300],
}


@bases.every_family_on_gpu
@pytest.mark.parametrize("name", MALFORMED)
def test_malformed_lengths_on_the_gpu_give_nan_and_no_gradient(base, name):
    values = MALFORMED[name]
    starts = torch.tensor(values, dtype=torch.int64 if max(values) >= 2**31 else torch.int32).cuda()
    base = base.but(q_len=(100, 100, 100), kv_len=(100, 100, 100), causal=True)
    other = base.but(deterministic=True, sinks=torch.float32, lse="used")
    for case, argument in ((base, "cu_seqlens_q"), (other, "cu_seqlens_k")):
        call = case.call()
        call.options[argument] = starts
        results = call.run_on_nan()
        assert [n for n in ("out", "lse") if not results[n].isnan().all()] == [], argument
        assert [n for n in "qkv" if results[f"grad_{n}"].count_nonzero()] == [], argument
    call = base.call()
    assert_accurate(call.run_on_nan(), call)
    assert_counted("cuda", 3, 3)


@bases.every_family_on_gpu
def test_one_malformed_length_among_thousands(base):
    call = base.but(q_len=(2,) * 5000).call()
    call.options["cu_seqlens_q"][4321] -= 3
    assert call.run_on_nan()["out"].isnan().all()
    assert_counted("cuda", 1, 1)


@either_device
@pytest.mark.parametrize("argument", ["cu_seqlens_q", "cu_seqlens_k"])
def test_malformed_lengths_on_the_cpu_are_refused(device, argument):
    q = torch.zeros(300, 2, 64, dtype=torch.bfloat16, device=device)
    valid = dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), torch.tensor([0, 100, 200, 300]))
    for values in MALFORMED.values():
        with pytest.raises(ValueError, match=f"^attention: .*{argument}"):
            tilewave.attention(q, q, q, **valid | {argument: torch.tensor(values)})

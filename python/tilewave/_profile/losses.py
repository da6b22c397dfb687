"""Estimates what each cause costs a step, and says what to do about it."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from tilewave._profile.parts import CUDNN, Kind
from tilewave._profile.step import Family, StepProfile
from tilewave._profile.trace import DATA_LOADER

# Rules of thumb. A large 16-bit product reaches this share of the peak, and attention that share of
# a product's rate. Fusing saves about so much of the time of unfused kernels.
_PRODUCT_SHARE, _ATTENTION_SHARE, _FUSING_SAVES = 0.65, 0.75, 2 / 3
_SLOW = 0.8  # A product is slow below this share of the rate that it should reach.
_SIXTEEN_BITS = "c10::BFloat16", "c10::Half"
_LAYERS = {"The loss": "log_softmax|nll_loss|cross_entropy", "Norms": "_norm"}


class Loss(NamedTuple):
    seconds: float
    cause: str
    remedy: str


@dataclass
class Evidence:
    """`profile` sums several steps. Times `per_step`, it stands for one typical step."""

    profile: StepProfile
    per_step: float
    parts: Mapping[Kind, float]  # These and the rest are of one step.
    waiting: float
    stalled: float  # By the meter's times of all steps.
    attention_flops: float  # Useful ones.
    peak_flops: float | None  # In bfloat16, for each second.
    steps: int
    on_gpu: bool

    def fair_rate(self, dtype: str) -> float:
        """The best that this step's products reach in a dtype, or that the GPU should."""
        profile = self.profile
        rates = [
            profile.product_flops[family] / seconds
            for family, seconds in profile.product_seconds.items()
            if family.dtype == dtype and seconds > 0
        ]
        least = _PRODUCT_SHARE * (self.peak_flops or 0) if dtype in _SIXTEEN_BITS else 0
        return max([least, *rates])


def losses_of(evidence: Evidence) -> list[Loss]:
    """The largest first."""
    finders = _slow_products, _slow_attention, _unfused_layers, _waits, _whole_parts
    found = [loss for find in finders for loss in find(evidence) if loss.seconds > 0]
    return sorted(found, reverse=True)


def _slow_products(evidence: Evidence) -> Iterator[Loss]:
    profile = evidence.profile
    # A layer's products stay together when the number of tokens changes from step to step.
    by_cause: defaultdict[object, list[tuple[float, Family]]] = defaultdict(list)
    for family, seconds in profile.product_seconds.items():
        fair = evidence.fair_rate(family.dtype)
        if fair and profile.product_flops[family] < _SLOW * fair * seconds:
            lost = seconds - profile.product_flops[family] / fair
            by_cause[_vocabulary(family, profile) or family].append((lost, family))
    for members in by_cause.values():
        _, family = max(members)
        rate = profile.product_flops[family] / profile.product_seconds[family]
        vocabulary = _vocabulary(family, profile)
        subject = "The head's products" if vocabulary else "The products"
        cause = (
            f"{subject} of {' x '.join(f'{size:,}' for size in family.sizes)} run at "
            f"{rate / evidence.fair_rate(family.dtype):.0%} of the rate of a large one."
        )
        lost = evidence.per_step * sum(lost for lost, _ in members)
        yield Loss(lost, cause, _remedy_for(family, vocabulary, on_gpu=evidence.on_gpu))


def _vocabulary(family: Family, profile: StepProfile) -> int | None:
    """If these are the products of a head. Smaller embeddings are those of positions."""
    largest = max(profile.vocabularies, default=None)
    return largest if largest in family.sizes else None


def _remedy_for(family: Family, vocabulary: int | None, *, on_gpu: bool) -> str:
    odd = [size for size in family.sizes if size % 8 and size > 64]
    if not (odd and on_gpu and family.dtype in _SIXTEEN_BITS):
        return "Small or thin products cannot fill the device: use a larger batch, or join them."
    size = max(odd, key=lambda size: (size == vocabulary, size))
    padded = -(-size // 64) * 64
    remedy = f"{size:,} is no multiple of 8, so cuBLAS takes a slow kernel: pad it to {padded:,}"
    return f"{remedy}, or call tilewave.fuse(model)." if size == vocabulary else f"{remedy}."


def _slow_attention(evidence: Evidence) -> Iterator[Loss]:
    profile = evidence.profile
    seconds = evidence.per_step * sum(profile.others_attention.values())
    fair = _ATTENTION_SHARE * max(map(evidence.fair_rate, _SIXTEEN_BITS))
    if not (evidence.on_gpu and seconds and fair):
        return
    lost = seconds * (1 - evidence.attention_flops / fair / evidence.parts[Kind.ATTENTION])
    if profile.hand_backs:
        reasons = "; ".join(sorted(profile.hand_backs))
        remedy = "Change what the reason names. TILEWAVE_STRICT=1 raises at the call."
        yield Loss(lost, f"Attention calls were handed back to PyTorch ({reasons}).", remedy)
    else:
        cause = f"Attention runs on {' and '.join(sorted(profile.backends)) or 'other kernels'}."
        yield Loss(lost, cause, "On a Hopper GPU, call tilewave.enable() or set TILEWAVE=1.")


def _unfused_layers(evidence: Evidence) -> Iterator[Loss]:
    groups: defaultdict[str, dict[str, float]] = defaultdict(dict)
    for name, seconds in evidence.profile.unfused.items():
        fits = (layer for layer, pattern in _LAYERS.items() if re.search(pattern, name))
        groups[next(fits, "Activations and other elementwise work")][name] = seconds
    for layer, operators in groups.items():
        longest = sorted(operators, key=operators.__getitem__, reverse=True)[:3]
        yield Loss(
            _FUSING_SAVES * evidence.per_step * sum(operators.values()),
            f"{layer}: unfused, mostly in {', '.join(longest)}.",
            "Call tilewave.fuse(model), whose result says what it leaves, or torch.compile.",
        )


def _waits(evidence: Evidence) -> Iterator[Loss]:
    profile = evidence.profile
    seen = sum(profile.stalls.values()) / evidence.steps
    stalled = min(max(seen, evidence.stalled), evidence.waiting)
    where = max(profile.stalls, key=profile.stalls.__getitem__, default="")
    if "cudnn" in where or (not where and CUDNN in profile.backends):
        cause = (
            f"Stalls, {'as' if where else 'perhaps as'} cuDNN builds a plan for each new length."
        )
        remedy = "Pad to a few lengths, or for attention call tilewave.enable()."
    elif where.startswith(DATA_LOADER):
        cause, remedy = "Stalls in the data loader.", "Give it more workers, or prepare data ahead."
    else:
        cause = f"Stalls{f' in {where}' if where else ''}."
        remedy = "Look for saving, logging, compiling, garbage collection and cudaMalloc."
    yield Loss(stalled, cause, remedy)

    reads = profile.calls.get("aten::_local_scalar_dense", 0)
    advice = " Each .item() of a GPU's tensor also makes the host wait." if reads else ""
    yield Loss(
        evidence.waiting - stalled,
        "The GPU waits for the host." if evidence.on_gpu else "Time outside any operator.",
        f"Use a larger batch, tilewave.fuse, torch.compile or a CUDA graph.{advice}",
    )


def _whole_parts(evidence: Evidence) -> Iterator[Loss]:
    parts = evidence.parts
    if not evidence.profile.has_fused_optimizer:
        remedy = "Pass fused=True, if it is one of PyTorch's that takes it."
        yield Loss(_FUSING_SAVES * parts[Kind.OPTIMIZER], "The optimizer is unfused.", remedy)
    yield Loss(
        parts[Kind.LAYOUTS] + parts[Kind.TRANSFERS],
        "Copies to another layout, dtype or device.",
        "Look for contiguous(), casts, repeated KV heads, and transfers from unpinned memory.",
    )
    yield Loss(
        parts[Kind.COMMUNICATION],
        "Communication that no computation hides, with any wait for a slower rank.",
        "Prefetch, or accumulate gradients; for tensor parallelism see tilewave.distributed.",
    )

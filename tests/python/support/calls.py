"""One call of attention: its arguments, and how to run both of its passes."""

import dataclasses
from contextlib import contextmanager, nullcontext

import torch

import tilewave
from inputs import poison_free_memory


@contextmanager
def deterministic(warn_only=False):
    torch.use_deterministic_algorithms(True, warn_only=warn_only)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@dataclasses.dataclass(frozen=True, repr=False)
class Call:
    """The arguments of a call, and the gradients of its results. None leaves a result unused."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    grad_out: torch.Tensor | None
    grad_lse: torch.Tensor | None = None
    options: dict = dataclasses.field(default_factory=dict)
    is_sdpa: bool = False  # It calls `scaled_dot_product_attention`, not `tilewave.attention`.
    kept: torch.Tensor | None = None  # The weights that dropout keeps, for the reference.
    label: str = "tensors of the test"

    def __repr__(self):
        def show(x):
            if not torch.is_tensor(x):
                return repr(x)
            learned = ", learned" if x.requires_grad else ""
            return f"<{x.dtype} {list(x.shape)}, strides {list(x.stride())}{learned}>"

        return ", ".join([self.label, *(f"{name}={show(x)}" for name, x in self.options.items())])

    def but(self, **changes):
        """Any name that is not a field is an option."""
        own = {name: changes.pop(name) for name in vars(self) if name in changes}
        return dataclasses.replace(self, **own, options=self.options | changes)

    @property
    def function(self):
        return tilewave.scaled_dot_product_attention if self.is_sdpa else tilewave.attention

    @property
    def is_packed(self):
        return self.options.get("cu_seqlens_q") is not None

    @property
    def scores(self):
        """The shape of the scores, and so of a mask that is not broadcast."""
        return (*self.q.shape[:-1], self.k.size(-2))

    def batched(self, tensor):
        """A tensor of this call, with its dimensions as a dense call has them."""
        if tensor is None or not self.is_packed:
            return tensor
        return tensor[None] if tensor.dim() == 2 else tensor.transpose(0, 1)[None]

    def run(self, function=None, before_each_pass=lambda: None):
        """Gives "out", any "lse", and "grad_q" and so on. Inputs keep their strides."""
        options = {"enable_gqa": True} | self.options if self.is_sdpa else self.options
        leaves = {name: getattr(self, name).detach().requires_grad_() for name in "qkv"}
        # PyTorch's function has no such option, and follows the global setting.
        with deterministic() if self.is_sdpa and options.pop("deterministic", 0) else nullcontext():
            before_each_pass()
            returned = (function or self.function)(*leaves.values(), **options)
            out, lse = returned if options.get("return_lse") else (returned, None)
            leaves |= {n.removeprefix("attn_"): x for n, x in options.items() if is_learned(x)}
            pairs = (out, self.grad_out), (lse, self.grad_lse)
            used, given = zip(*((t, g.to(t)) for t, g in pairs if g is not None), strict=True)
            before_each_pass()
            grads = torch.autograd.grad(
                used, [*leaves.values()], given, materialize_grads=not self.is_sdpa
            )
        results = {"out": out.detach()} | ({} if lse is None else {"lse": lse.detach()})
        return results | {f"grad_{name}": grad for name, grad in zip(leaves, grads, strict=True)}

    def run_on_nan(self, function=None):
        """The same, with results and workspace that begin as NaN."""
        return self.run(function, poison_free_memory if self.q.is_cuda else lambda: None)


def sdpa_call(q, k, v, grad_out, **options):
    """A call of `scaled_dot_product_attention`, in which `enable_gqa` is on by default."""
    return Call(q, k, v, grad_out, is_sdpa=True).but(**options)


def is_learned(argument):
    return getattr(argument, "requires_grad", False)


def forward_and_backward(function, q, k, v, grad_out, **options):
    """Runs any function on just these options. Gives its output, and each gradient in order."""
    inputs = [t.detach().requires_grad_() for t in (q, k, v)]
    out = function(*inputs, **options)
    inputs += filter(is_learned, options.values())
    return out.detach(), *torch.autograd.grad(out, inputs, grad_out)


def kept_weights(call):
    """Which weights this call will keep if it is the next, and the calls made to find that out.

    With equal scores and columns of the identity as values, the output is the weights themselves.
    The generator is left as it was.
    """
    q, k = call.q.new_zeros(call.q.shape), call.k.new_zeros(call.k.shape)
    placing = ("causal", "window", "align", "cu_seqlens_q", "cu_seqlens_k", "dropout_p")
    options = {name: value for name, value in call.options.items() if name in placing}
    if call.is_sdpa:
        options["enable_gqa"] = min(q.dim(), k.dim()) > 2
    kv_len, value_dim = call.batched(call.v).shape[-2:]
    keys = torch.arange(kv_len, device=q.device)[:, None]
    generator = torch.cuda if q.is_cuda else torch
    state = generator.get_rng_state()
    parts = []
    for first in range(0, kv_len, value_dim):
        values = q.new_empty(call.v.shape)
        call.batched(values).copy_(keys == torch.arange(first, first + value_dim, device=q.device))
        parts.append(call.batched(call.function(q, k, values, **options)) != 0)
        generator.set_rng_state(state)
    return torch.cat(parts, dim=-1)[..., :kv_len], len(parts)

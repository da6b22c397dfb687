"""Layers as users write them. No class or function here has a name that says what it is."""

import math

import torch
import torch.nn.functional as F
from torch import nn

WIDTH = 96


class Layer(nn.Module):
    """Its `forward` is `formula`, which may use two vectors and three projections."""

    def __init__(self, formula, width=WIDTH, projections=False):
        super().__init__()
        self.formula, self.eps = formula.__get__(self), 1e-3
        if projections:
            self.a, self.b = nn.Linear(width, 2 * width), nn.Linear(width, 2 * width)
            self.c, self.half_c = nn.Linear(2 * width, width), nn.Linear(width, width)
            self.f = nn.SiLU()
        else:
            self.w, self.v = (nn.Parameter(torch.randn(width) / 2) for _ in range(2))

    def forward(self, x):
        return self.formula(x)


class Columns(nn.Module):
    """A linear layer whose weight is [inputs, outputs], as GPT-2's are."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.outputs = outputs
        self.matrix = nn.Parameter(torch.randn(inputs, outputs) / inputs**0.5)
        self.offset = nn.Parameter(torch.randn(outputs))

    def forward(self, x):
        sizes = *x.size()[:-1], self.outputs
        return torch.addmm(self.offset, x.view(-1, x.size(-1)), self.matrix).view(sizes)


def unit(x, eps):
    x = x.float()
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)


def centred(x):
    return x.float() - x.float().mean(-1, keepdim=True)


NORMS = {
    "llama": lambda self, x: self.w * unit(x, self.eps).to(x.dtype),
    "olmo": lambda self, x: (self.w * unit(x, self.eps)).to(x.dtype),
    "gemma": lambda self, x: (unit(x, self.eps) * (1.0 + self.w.float())).type_as(x),
    "no weight": lambda self, x: unit(x, 1e-6).type_as(x),
    "by a root": lambda self, x: x / (x.square().sum(-1)[..., None] / x.size(-1) + 1e-5).sqrt(),
    "by a power": lambda self, x: x * ((x * x).mean(-1, True) + self.eps) ** -0.5 * self.w,
    "torch's": lambda self, x: F.rms_norm(x, self.w.shape, self.w),
    "centred": lambda self, x: (unit(centred(x), self.eps) * self.w + self.v).to(x.dtype),
    "torch's centred": lambda self, x: F.layer_norm(x, (WIDTH,), self.w + 1, self.v, self.eps),
}


def spelt_out(x):
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * torch.pow(x, 3.0))))


def halves(self, x):
    up, gate = self.a(x).chunk(2, dim=-1)
    return self.half_c(up * self.f(gate))


ACTIVATIONS = {
    "tanh": lambda self, x: spelt_out(x),
    "erf": lambda self, x: x * 0.5 * (1.0 + torch.erf(x / 1.41421356)),
    "sigmoid": lambda self, x: x * torch.sigmoid(1.702 * x),
    "exp": lambda self, x: x / (1 + torch.exp(-x)),
}
MLPS = {
    "llama": lambda self, x: self.c(self.f(self.a(x)) * self.b(x)),
    "up first": lambda self, x: self.c(self.b(x) * F.gelu(self.a(x))),
    "gemma": lambda self, x: self.c(F.gelu(self.a(x), approximate="tanh") * self.b(x)),
    "no dropout": lambda self, x: F.dropout(self.c(self.f(self.a(x)) * self.b(x)), 0.0),
    "joined": halves,
    "plain": lambda self, x: self.c(spelt_out(self.a(x))),
}


def swapped(x):
    return torch.cat((-x[..., x.shape[-1] // 2 :], x[..., : x.shape[-1] // 2]), dim=-1)


def neighbours(x):
    return torch.stack([-x[..., 1::2], x[..., ::2]], dim=-1).flatten(-2)


def whole(q, k, cos, sin, dim=1):
    cos, sin = cos.unsqueeze(dim), sin.unsqueeze(dim)
    return q * cos + swapped(q) * sin, k * cos + swapped(k) * sin


def in_float32(q, k, cos, sin):
    return tuple(x.to(q.dtype) for x in whole(q.float(), k.float(), cos, sin))


def partial(q, k, cos, sin):
    width = cos.size(-1)
    turned = whole(q[..., :width], k[..., :width], cos, sin)
    return tuple(torch.cat([y, x[..., width:]], -1) for x, y in zip((q, k), turned))  # noqa: B905


def interleaved(q, k, sin, cos):
    return tuple(x * cos[:, None] + neighbours(x) * sin[:, None] for x in (q, k))


def one_for_each_pair(q, k, cos, sin):
    return interleaved(q, k, sin.repeat_interleave(2, -1), cos.repeat_interleave(2, -1))


def one_for_both_halves(q, k, cos, sin):
    return whole(q, k, torch.cat([cos, cos], -1), torch.cat([sin, sin], -1))


def half_of_the_table(q, k, cos, sin):
    return one_for_each_pair(q, k, *(t[..., : t.size(-1) // 2] for t in (cos, sin)))


def the_other_way(q, k, cos, sin):
    cos, sin = (t.view(*t.shape[:1], 1, *t.shape[1:]) for t in (cos, sin))
    return q * cos - swapped(q) * sin, k * cos - swapped(k) * sin


# With the share of a head that their tables are wide.
ROTARIES = {
    whole: 1,
    in_float32: 1,
    partial: 0.5,
    interleaved: 1,
    one_for_each_pair: 0.5,
    one_for_both_halves: 0.5,
    half_of_the_table: 1,
    the_other_way: 1,
}


def caller_of(function):
    """A module that calls `function` as attention does: by a global's name, among other work."""
    scope = {"nn": nn, "function": function, "__name__": __name__}
    exec(
        "class Caller(nn.Module):\n"
        "    def forward(self, q, k, cos, sin):\n"
        "        return function(q.transpose(1, 2), k.transpose(1, 2), cos, sin)",
        scope,
    )
    return scope["Caller"]()


def rows(device, *shape, dtype=torch.bfloat16):
    return torch.randn(shape or (3, 5, WIDTH), device=device).to(dtype).requires_grad_()


def heads_and_tables(device, share=1, dtype=torch.bfloat16, tables=None, batch=2):
    q, k = rows(device, 2, 7, 6, 32, dtype=dtype), rows(device, 2, 7, 2, 32, dtype=dtype)
    cos, sin = torch.randn(2, batch, 7, int(32 * share), device=device).to(tables or dtype)
    return q, k, cos, sin

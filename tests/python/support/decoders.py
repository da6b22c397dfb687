"""Small decoders of `transformers` with a window, a soft cap and sinks, and batches for them."""

import copy
from contextlib import contextmanager
from functools import cache

import pytest
import torch

from checks import assert_counted
from models import IGNORED, TOKEN_IDS, VOCABULARY, padded_text

WINDOW = 24
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "sliding_window": WINDOW,
    "initializer_range": 0.1,  # Scores of about 1, so that the weights are far from even.
    **TOKEN_IDS,
}
SETTINGS = {
    "mistral": {},
    "gemma2": {"attn_logit_softcapping": 1.5, "query_pre_attn_scalar": 24},
    # Every token goes to both experts, so that no rounding can change its route.
    "gpt_oss": {"num_local_experts": 2, "num_experts_per_tok": 2},
}
DOCUMENTS = (70, 1, 9, 60)

every_decoder = pytest.mark.parametrize("name", SETTINGS)


def new_model(name, **settings):
    """With random weights that bfloat16 holds exactly."""
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(name, **SIZES | SETTINGS.get(name, {}) | settings)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(
            config, attn_implementation="tilewave", experts_implementation="eager"
        )
        for parameter_name, parameter in model.named_parameters():
            if parameter_name.endswith("sinks"):
                torch.nn.init.uniform_(parameter, 0, 4)
            parameter.data = parameter.data.bfloat16().float()
    return model.eval()


_shared_model = cache(new_model)


def decoder(name, device="cpu", implementation="tilewave"):
    model = copy.deepcopy(_shared_model(name)).to(device)
    model.set_attn_implementation(implementation)
    return model


def on(device, batch):
    return {name: x.to(device) if torch.is_tensor(x) else x for name, x in batch.items()}


def packed_text(rows=1, with_lengths=False):
    """A batch as `DataCollatorWithFlattening` makes it. Later rows have other boundaries."""
    lengths = [n for row in range(rows) for n in DOCUMENTS[row:] + DOCUMENTS[:row]]
    positions = torch.cat([torch.arange(n) for n in lengths]).view(rows, -1)
    tokens = torch.randint(3, VOCABULARY, positions.shape)
    batch = {
        "input_ids": tokens,
        "position_ids": positions,
        "labels": tokens.where(positions > 0, IGNORED),
    }
    if with_lengths:
        ends = torch.tensor([0, *lengths]).cumsum(dim=0).int()
        batch |= {"cu_seq_lens_q": ends, "cu_seq_lens_k": ends}
        batch |= {"max_length_q": max(lengths), "max_length_k": max(lengths)}
    return batch


def plain_text():
    batch = padded_text(lengths=(140, 140))
    del batch["attention_mask"]
    return batch


# Whether there is a cache decides whether the mask functions are shown the position ids.
BATCHES = {
    "plain": plain_text,
    "padded": lambda: padded_text(lengths=(140, 97, 20)),
    "left-padded": lambda: padded_text(lengths=(140, 97, 20), left=True),
    "packed by lengths": lambda: packed_text(with_lengths=True) | {"use_cache": False},
    "packed by positions": lambda: packed_text(rows=2) | {"use_cache": False},
    "packed with a cache": lambda: packed_text() | {"use_cache": True},
}


def loss_by_documents(model, batch):
    """The loss of a batch, whose documents are run one by one if they are packed."""
    if "position_ids" not in batch:
        return model(**batch).loss
    starts = (batch["position_ids"].flatten() == 0).nonzero().flatten().tolist()
    documents = [d[None] for d in batch["input_ids"].flatten().tensor_split(starts[1:])]
    labelled = [(d, d.numel() - 1) for d in documents if d.numel() > 1]
    total = sum(model(d, labels=d).loss * count for d, count in labelled)
    return total / sum(count for _, count in labelled)


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return {name: p.grad.double() for name, p in model.named_parameters()}


def assert_close_in_float32(results, expected):
    """Each tensor of a dict is off by no more than the rounding of a whole model in float32."""
    __tracebackhide__ = True
    assert results.keys() == expected.keys()
    errors = {name: ((results[name] - x).norm() / x.norm()).item() for name, x in expected.items()}
    wrong = {name: f"{error:.2g}" for name, error in errors.items() if not error <= 3e-5}
    assert not wrong, f"relative errors: {wrong}"


@contextmanager
def every_call_counted(model, backward=False):
    """Each call of the model's attention layers ran on the kernels, or on the CPU was counted."""
    __tracebackhide__ = True
    calls = []
    for layer in model.model.layers:
        layer.self_attn.register_forward_hook(lambda *_: calls.append(None))
    yield
    assert calls
    assert_counted(model.device.type, len(calls), len(calls) if backward else 0)

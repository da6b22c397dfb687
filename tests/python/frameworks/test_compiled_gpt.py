"""A GPT that is trained as nanoGPT's is: compiled whole, under autocast, with dropout."""

import statistics

import pytest
import torch
from torch import nn
from torch.nn import functional

import stock

LAYERS, HEADS, WIDTH, VOCABULARY, TOKENS = 2, 2, 64, 16, 48
DROPOUT, STEPS, SEEDS = 0.2, 30, range(10)


class Layer(nn.Module):
    def __init__(self, attention_dropout):
        super().__init__()
        self.attention_dropout = attention_dropout
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.merge = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Dropout(DROPOUT))
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH),
            nn.Linear(WIDTH, 4 * WIDTH),
            nn.GELU(),
            nn.Linear(4 * WIDTH, WIDTH),
            nn.Dropout(DROPOUT),
        )

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        heads = functional.scaled_dot_product_attention(
            q, k, v, dropout_p=self.attention_dropout, is_causal=True
        )
        x = x + self.merge(heads.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Gpt(nn.Module):
    def __init__(self, attention_dropout):
        super().__init__()
        self.words = nn.Parameter(0.1 * torch.randn(VOCABULARY, WIDTH))
        self.places = nn.Parameter(0.1 * torch.randn(TOKENS, WIDTH))
        self.layers = nn.Sequential(*(Layer(attention_dropout) for _ in range(LAYERS)))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY))

    def forward(self, tokens, targets):
        logits = self.head(self.layers(functional.embedding(tokens, self.words) + self.places))
        return functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def final_loss(seed, device, is_compiled=False, attention_dropout=DROPOUT):
    """The target is a row's first token, which only attention can fetch. `seed` is dropout's."""
    torch.manual_seed(0)
    model = Gpt(attention_dropout).to(device)
    batches = torch.randint(VOCABULARY, (STEPS, 32, TOKENS)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    model = torch.compile(model, fullgraph=True, disable=not is_compiled)
    torch.manual_seed(seed)
    losses = []
    for tokens in batches:
        with torch.autocast(device, torch.bfloat16):
            loss = model(tokens, tokens[:, :1].repeat(1, TOKENS))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses[-5:]).mean().item()


@stock.on_gpu
@pytest.mark.usefixtures("fresh_compiler")
def test_loss_is_within_the_spread_between_seeds(device):
    theirs = [final_loss(seed, device) for seed in SEEDS]
    assert final_loss(0, device, attention_dropout=0.0) < min(theirs), "dropout makes no difference"
    calls = LAYERS * STEPS * len(SEEDS)
    with stock.every_call_served(device, calls, calls):
        ours = [final_loss(seed, device, is_compiled=True) for seed in SEEDS]
    assert len(set(ours)) == len(SEEDS)
    assert min(theirs) <= statistics.mean(ours) <= max(theirs), (ours, theirs)

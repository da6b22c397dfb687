"""An unchanged Llama from `transformers`."""

# The constructors of transformers have no annotations.
# mypy: allow-untyped-calls

import torch

from tilewave._commands.terminal import import_optional
from tilewave.demo.recipe import Recipe


def build_llama(recipe: Recipe) -> torch.nn.Module:
    """A byte-level Llama in float32. A recipe always gives the same weights."""
    transformers = import_optional("transformers", "the demo")
    config = transformers.LlamaConfig.from_dict(
        {
            "vocab_size": 256,
            "hidden_size": recipe.hidden,
            "intermediate_size": 2 * recipe.hidden,
            "num_hidden_layers": recipe.layers,
            "num_attention_heads": recipe.heads,
            "num_key_value_heads": recipe.kv_heads,
            "head_dim": recipe.head_dim,
            "max_position_embeddings": max(recipe.lengths) + 1,
            "use_cache": False,
        }
    )
    torch.manual_seed(recipe.seed)
    with torch.device(recipe.device):
        model: torch.nn.Module = transformers.AutoModelForCausalLM.from_config(
            config, attn_implementation="sdpa"
        )
    return model.train()

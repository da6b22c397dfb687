"""The contenders' names, in `--contender` and in the report."""

from tilewave.bench import contenders

STOCK = contenders.PYTORCH_DEFAULT.name
CUDNN = contenders.CUDNN.name
FA2 = contenders.FLASH_ATTENTION_2.name
EFFICIENT = contenders.MEMORY_EFFICIENT.name
ENABLED = contenders.TILEWAVE.name
FUSED = "fused"
NO_LOGITS = "no-logits"
COMPILED = "compiled"
LIGER, LIGER_FA3, LIGER_SDPA = "Liger", "Liger+FA3", "Liger+SDPA"

RESTRICTED = (CUDNN, FA2, EFFICIENT)  # To one of PyTorch's attention backends.
OURS = (FUSED, NO_LOGITS, ENABLED)
STACKS = (COMPILED, LIGER_FA3, LIGER_SDPA)

# In the order of their first steps, so that it is the fused step that pays for loading our kernels.
CHOICES = (STOCK, *RESTRICTED, *OURS, COMPILED, LIGER)
DEFAULTS = (STOCK, FUSED, ENABLED, COMPILED, LIGER)


def choice_of(name: str) -> str:
    """The value of `--contender` that gives the report's contender `name`."""
    return name.partition("+")[0]

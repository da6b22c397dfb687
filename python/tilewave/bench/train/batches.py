"""Random batches for a job, on the device."""

from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import torch

from tilewave.bench.train.jobs import Job

_IGNORED_LABEL = -100
_IMAGE_SHAPES = ([2, 2], [1, 2])  # In tiles. The second image is padded to the first's four.


@dataclass(frozen=True)
class Batch:
    """A model's inputs, by whether they run along the tokens, and its rows' lengths."""

    text: dict[str, torch.Tensor]
    images: dict[str, torch.Tensor]
    row_lengths: tuple[int, ...]
    packed: bool

    @property
    def length(self) -> int:
        """Of the longest row."""
        return max(self.row_lengths)

    @property
    def tokens(self) -> int:
        """Without padding."""
        return sum(self.row_lengths)

    def arguments(self) -> dict[str, Any]:
        """Packed rows come as from `DataCollatorWithFlattening(return_flash_attn_kwargs=True)`."""
        if not self.packed:
            return self.text | self.images
        rows = zip(self.text["input_ids"], self.row_lengths, strict=True)
        tokens = torch.cat([row[:length] for row, length in rows])[None]
        places = [torch.arange(length) for length in self.row_lengths]
        positions = torch.cat(places).to(tokens)[None]
        starts = tokens.new_tensor([0, *accumulate(self.row_lengths)], dtype=torch.int32)
        return {
            "input_ids": tokens,
            "labels": tokens.where(positions > 0, _IGNORED_LABEL),
            "position_ids": positions,
            "cu_seq_lens_q": starts,
            "cu_seq_lens_k": starts,
            "max_length_q": self.length,
            "max_length_k": self.length,
        }

    def shortened(self, tokens: int) -> "Batch":
        """The same batch, cut to be shorter by so much."""
        length = self.length - tokens
        return replace(
            self,
            text={name: tensor[:, :length].contiguous() for name, tensor in self.text.items()},
            row_lengths=tuple(min(row, length) for row in self.row_lengths),
        )


def make_batch(job: Job, config: Any, length: int, device: torch.device) -> Batch:
    """The same for the same length."""
    row_lengths = job.row_lengths(length)
    generator = torch.Generator().manual_seed(length)
    vocab_size = config.get_text_config().vocab_size
    tokens = torch.randint(vocab_size, (job.batch, length), generator=generator)
    is_real = torch.arange(length) < torch.tensor(row_lengths)[:, None]
    text = {"input_ids": tokens, "labels": tokens.where(is_real, _IGNORED_LABEL)}
    if job.padded:
        text["attention_mask"] = is_real.long()

    images = {}
    if (vision := getattr(config, "vision_config", None)) is not None:
        images = _images(vision, job.dtype, generator)
        # Each row starts with its image, which all its text then sees.
        tokens[:, 0], text["labels"][:, 0] = config.image_token_index, _IGNORED_LABEL
        tiles = images["aspect_ratio_mask"][:, None]
        text["cross_attention_mask"] = tiles * is_real[:, :, None, None]

    def on_device(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        return {name: tensor.to(device) for name, tensor in tensors.items()}

    return Batch(on_device(text), on_device(images), row_lengths, job.packed)


def _images(config: Any, dtype: torch.dtype, generator: torch.Generator) -> dict[str, torch.Tensor]:
    """One for each of two rows."""
    counts = torch.tensor([rows * columns for rows, columns in _IMAGE_SHAPES])
    is_real = torch.arange(config.max_num_tiles) < counts[:, None, None]
    tile = (config.num_channels, config.image_size, config.image_size)
    pixels = torch.randn(*is_real.shape, *tile, generator=generator, dtype=dtype)
    ids = [[1 + config.supported_aspect_ratios.index(shape)] for shape in _IMAGE_SHAPES]
    return {
        "pixel_values": pixels * is_real[..., None, None, None],
        "aspect_ratio_ids": torch.tensor(ids),
        "aspect_ratio_mask": is_real.long(),
    }

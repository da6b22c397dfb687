"""Marks that give a test its `base`: the case of `tilewave.attention` that it varies."""

import pytest
import torch

from cases import OptionCase
from inputs import ALL_DTYPES, KERNELS


def _param(device, dtype, head_dim):
    name = f"{device}-{str(dtype).removeprefix('torch.')}-d{head_dim}"
    base = OptionCase(device=device, dtype=dtype, head_dim=head_dim)
    return pytest.param(base, id=name, marks=pytest.mark.gpu if device == "cuda" else ())


def _bases(cpu, cuda):
    params = [_param("cpu", *each) for each in cpu] + [_param("cuda", *each) for each in cuda]
    return pytest.mark.parametrize("base", params)


_CPU, _DTYPES = [(torch.bfloat16, 16)], [(dtype, 64) for dtype in ALL_DTYPES]
_FAMILIES = [(torch.bfloat16, 128), (torch.float16, 64), (torch.bfloat16, 256), (torch.float32, 64)]
every_kernel = _bases(_CPU, KERNELS)
every_kernel_on_gpu = _bases([], KERNELS)
every_kernel_and_cpu_dtype = _bases([(dtype, 16) for dtype in ALL_DTYPES], KERNELS)
every_family = _bases(_CPU, _FAMILIES)
every_family_on_gpu = _bases([], _FAMILIES)
every_dtype = _bases(_CPU, _DTYPES)
either_device = _bases(_CPU, _DTYPES[:1])
on_gpu = _bases([], _DTYPES[:1])

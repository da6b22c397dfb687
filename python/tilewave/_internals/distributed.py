"""What `tilewave.distributed` needs. Its import fails if one that eager code needs is gone."""

from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.distributed import ProcessGroup
from torch.distributed.constants import default_pg_timeout
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate

from tilewave._internals import Part

PART = Part("tilewave.distributed")

DispatchKey = PART.require("torch._C:DispatchKey")
DispatchKeySet = PART.require("torch._C:DispatchKeySet")
below_autograd = PART.require("torch._C:_AutoDispatchBelowAutograd")
excluding_keys = PART.require("torch._C:_ExcludeDispatchKeyGuard")
is_view = PART.require("torch:Tensor._is_view")
unsafe_view = PART.require("torch:ops.aten._unsafe_view.default")
PART.require("torch.autograd.forward_ad:_current_level")
forward_ad_level = partial(getattr, forward_ad, "_current_level")
make_wrapper = PART.require("torch:Tensor._make_wrapper_subclass")

resolve_process_group = PART.require("torch._C._distributed_c10d:_resolve_process_group")
all_gather_into_tensor = PART.require("torch:ops._c10d_functional.all_gather_into_tensor")
all_to_all_single = PART.require("torch:ops._c10d_functional.all_to_all_single")
reduce_scatter_tensor = PART.require("torch:ops._c10d_functional.reduce_scatter_tensor")
wait_tensor = PART.require("torch:ops._c10d_functional.wait_tensor")
PART.require("torch.distributed:ProcessGroup._device_types")
PART.require("torch.distributed:ProcessGroup._get_backend")
PART.require("torch._C._distributed_c10d:Backend.Options._timeout")

PART.require("torch.distributed.tensor:DTensor._local_tensor")
_Spec = PART.require("torch.distributed.tensor._dtensor_spec:DTensorSpec")
_Meta = PART.require("torch.distributed.tensor._dtensor_spec:TensorMeta")

# Our styles override these methods of PyTorch's, so `_styles.py` has to spell them too.
_STYLE = "torch.distributed.tensor.parallel.style:"
prepare_input = PART.require(_STYLE + "ColwiseParallel._prepare_input_fn")
prepare_output = PART.require(_STYLE + "ColwiseParallel._prepare_output_fn")
PART.require(_STYLE + "ColwiseParallel._partition_linear_fn")
PART.require(_STYLE + "RowwiseParallel._prepare_input_fn")
PART.require(_STYLE + "RowwiseParallel._prepare_output_fn")
PART.require(_STYLE + "ParallelStyle._apply")

_without_modes = PART.declare("torch.utils._python_dispatch:_disable_current_modes")
_lowerings = PART.declare("torch._inductor.lowering:lowerings")
_register_lowering = PART.declare("torch._inductor.lowering:register_lowering")
_new_collective = PART.declare("torch._inductor.ir:_CollectiveKernel.create_out_of_place")
_boxed = PART.declare("torch._inductor.ir:TensorBox.create")


def local_of(x: DTensor) -> torch.Tensor:
    """`to_local` with no operator, and so with no gradient."""
    return x._local_tensor


def replicated(local: torch.Tensor, mesh: DeviceMesh) -> DTensor:
    """`from_local`, likewise."""
    spec = _Spec(mesh, (Replicate(),), _Meta(local.shape, local.stride(), local.dtype))
    return DTensor(local, spec, requires_grad=False)


def backends_of(group: ProcessGroup) -> list[Any]:
    return [group._get_backend(device) for device in group._device_types]


def timeout_seconds(group: ProcessGroup) -> float:
    """The group's own; that of its CUDA backend where it has several."""
    for device in sorted(group._device_types, key=lambda d: d.type != "cuda"):
        with suppress(AttributeError, RuntimeError):  # Not every backend has options.
            return group._get_backend(device).options._timeout.total_seconds()
    return default_pg_timeout.total_seconds()


def _lower(op: Any, *arguments: Any) -> Any:
    made = _new_collective(op, *arguments)
    return [_boxed(node) for node in made] if isinstance(made, list) else _boxed(made)


def declare_collective(op: Any) -> None:
    """Have Inductor treat `op` as a collective.

    It would otherwise take it for pure: it would order calls by each rank's own sizes, and drop one
    whose result is empty on a rank that still has rows to send. Call this while `op` is traced, so
    that eager code is spared the seconds of importing Inductor.
    """
    with _without_modes():
        lowerings = _lowerings.get()
    if op not in lowerings:
        torch.fx.node.has_side_effect(op)
        _register_lowering(op, type_promotion_kind=None)(partial(_lower, op))

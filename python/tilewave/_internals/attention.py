"""What eager attention needs, and so `import tilewave`."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor
from torch.autograd.function import BackwardCFunction

from tilewave._internals import Part

PART = Part("tilewave")

DYNAMO = "torch._dynamo"
FakeTensor = PART.require("torch._subclasses.fake_tensor:FakeTensor")
FunctionalTensor = PART.require("torch._subclasses.functional_tensor:FunctionalTensor")
tree_map_only = PART.declare("torch.utils._pytree:tree_map_only")
flash_implementations = PART.declare("torch.nn.attention._registry:_FLASH_ATTENTION_IMPLS")
VARLEN = "torch.nn.attention.varlen"
_varlen = PART.declare(f"{VARLEN}:_varlen_attn")
_varlen_fake = PART.declare(f"{VARLEN}:_varlen_attn._abstract_fn")
disable_dynamo = PART.require("torch._compile:_disable_dynamo")

_FrameAction = PART.require("torch._C._dynamo.eval_frame:_FrameAction")
_FrameStrategy = PART.require("torch._C._dynamo.eval_frame:_FrameExecStrategy")
_set_strategy = PART.require("torch._C._dynamo.eval_frame:set_code_exec_strategy")
_interpreter_stack = PART.require("torch._C._functorch:get_interpreter_stack")
_VmapInterpreter = PART.require("torch._C._functorch:CVmapInterpreterPtr")
PART.declare("torch._C._functorch:TransformType.Vmap")
PART.declare("torch._C._functorch:RandomnessType.Different")
PART.declare("torch:ops.aten.mm.default._schema")
PART.declare("torch:ops.aten.mm.default._op")
PART.declare("torch:Tensor._version")
PART.declare("torch.autograd.function:BackwardCFunction._sequence_nr")


def skip_in_dynamo(function: Callable[..., object], *, callees_too: bool) -> None:
    callees = _FrameAction.SKIP if callees_too else _FrameAction.DEFAULT
    _set_strategy(function.__code__, _FrameStrategy(_FrameAction.SKIP, callees))


def transforms() -> tuple[list[str], int, int, bool]:
    """Those of `torch.func` that a call is under.

    Their names, and of the innermost: its level, its number of samples if it is a vmap, and whether
    it has `randomness="different"`.
    """
    stack = _interpreter_stack()
    names, innermost = [transform.key().name for transform in stack], stack[-1]
    if names[-1] != "Vmap":
        return names, innermost.level(), 1, False
    vmap = _VmapInterpreter(innermost)
    return names, innermost.level(), vmap.batchSize(), vmap.randomness().name == "Different"


def arguments_of(overload: Any) -> Any:
    """Those of an operator's schema."""
    return overload._schema.arguments


def builtin_of(overload: Any) -> Any:
    """What an operator calls. It spares a Python frame, but cannot be traced."""
    return overload._op


def wrap_varlen_fake(around: Callable[..., Any]) -> None:
    """It takes PyTorch's function first. This raises until torch has registered that."""
    if (stock := _varlen_fake.peek()) is None:
        raise LookupError(VARLEN)
    _varlen.get().register_fake(partial(around, stock))


def version_of(source: object) -> int:
    """It rises with each change of a tensor in place."""
    return source._version if isinstance(source, Tensor) and not source.is_inference() else 0


def outermost_forward() -> int | None:
    """The node number of the outermost `autograd.Function` whose `forward` is running."""
    frame, number = inspect.currentframe(), None
    while frame := frame and frame.f_back:
        if frame.f_code.co_name == "forward" and frame.f_code.co_argcount:
            context = frame.f_locals.get(frame.f_code.co_varnames[0])
            if isinstance(context, BackwardCFunction):
                number = context._sequence_nr()
    return number

"""The names of PyTorch's that only tracing needs, and that are not public."""

import logging
import threading
from collections.abc import Mapping
from importlib import import_module
from typing import Any

import torch
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
)
from torch._subclasses.functional_tensor import FunctionalTensor

from ..._frontends.torch import private

THREAD_NAME = "qknorm-trace"
PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter, FakeTensor, FunctionalTensor)
NEEDS_VALUES = (DataDependentOutputException, DynamicOutputShapeException)
is_any_autocast_enabled = torch._C._is_any_autocast_enabled
IS_ENABLED = "_enabled"  # the attribute of a `torch.autocast`

# A fake operation logs its errors before it raises them.
logging.getLogger(FakeTensor.__module__).addFilter(
    lambda _: not threading.current_thread().name.startswith(THREAD_NAME)
)


class _FakeMode(FakeTensorMode):
    # With no GPU, PyTorch 2.10 would give the whole process a stand-in that dies with this thread.
    avoid_device_init = False


def fake_mode() -> Any:
    return _FakeMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)


def is_builtin_operator(function: Any) -> bool:
    """Such as `torch.cat`, as against `torch.set_num_threads`."""
    return getattr(torch._C._VariableFunctions, function.__name__, None) is function


def number_of(size: Any) -> Any:
    """The value that a symbolic number has in the call that is being compiled."""
    return size.node.hint if isinstance(size, (torch.SymInt, torch.SymFloat)) else size


def while_compiling(action: Any, value: Any) -> None:
    """In code that `torch.compile` reads: call `action(value, writes)` there and then.

    Tensors in `value` are fake. `writes` holds what the compiled code has set so far, and the real
    objects do not show yet, by the object's id and the attribute's name.
    """
    from torch._dynamo.comptime import comptime

    comptime(_call_action)


def contents_of(cell: Any) -> Any:
    """After a plain `cell.cell_contents`, `torch.compile` fails on a function with that cell."""
    if not torch.compiler.is_dynamo_compiling():
        return cell.cell_contents
    from torch._dynamo.comptime import comptime

    contents = None
    comptime(_load_cell)
    return contents


def _load_cell(context: Any) -> None:
    dynamo: Any = import_module("torch._dynamo")
    frame = private.translator_of(context)
    cell, effects = frame.symbolic_locals["cell"].realize(), frame.output.side_effects
    if not isinstance(cell, dynamo.variables.CellVariable):
        real, source = cell.value, cell.source
        if not isinstance(
            cell := effects.id_to_variable.get(id(real)), dynamo.variables.CellVariable
        ):
            where = dynamo.source.AttrSource(source, "cell_contents")
            contents = dynamo.variables.VariableTracker.build(frame, real.cell_contents, where)
            cell = effects.track_cell_existing(source, real, contents)
    frame.symbolic_locals["contents"] = effects.load_cell(cell)


def _call_action(context: Any) -> None:
    frame = private.translator_of(context)
    action, value = (_python_value(frame.symbolic_locals[name]) for name in ("action", "value"))
    effects = frame.output.side_effects
    writes = {
        (id(owner.value), name): _python_value(x)
        for owner, attributes in list(effects.store_attr_mutations.items())
        if owner.source is not None and hasattr(owner, "value")
        for name, x in attributes.items()
    }
    action(value, writes)


def _python_value(variable: Any) -> Any:
    """What cannot be had becomes an object that nothing can be done with."""
    variables: Any = import_module("torch._dynamo.variables")
    match variable := variable.realize():
        case variables.TensorVariable() | variables.SymNodeVariable():
            return number_of(variable.as_proxy().node.meta["example_value"])
        case variables.TupleVariable() | variables.ListVariable():
            items = [_python_value(x) for x in variable.items]
            return getattr(cls := variable.python_type(), "_make", cls)(items)
        case variables.ConstDictVariable() if isinstance(variable.items, Mapping):
            return {_python_value(k.vt): _python_value(x) for k, x in variable.items.items()}
        case variables.UserMethodVariable():
            return variable.fn.__get__(_python_value(variable.obj))
        case variables.UserDefinedObjectVariable() if variable.source is not None:
            return variable.value
    try:
        return variable.as_python_constant()
    except Exception:
        return object()

"""Each name of PyTorch's that qknorm uses and that is not public. Any release may drop one.

Importing a name from here looks it up. If it is gone, its public stand-in is used, or else an
`ImportError` says what is missing.
"""

import pkgutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn
from torch.autograd import forward_ad
from torch.compiler import is_compiling
from torch.nn.modules import module as every_module

_Function = TypeVar("_Function", bound=Callable[..., Any])

PATHS = {
    "core_library": "torch._C:__file__",
    "empty_strided_cpu": "torch._C:_dynamo.guards._empty_strided_cpu",
    "increment_version": "torch._C:_increment_version",
    "foreach_add": "torch:_foreach_add",
    "is_zero_tensor": "torch:_is_zerotensor",
    "is_profiling": "torch.autograd:_profiler_enabled",
    "RecordFunction": "torch._C:_profiler._RecordFunctionFast",
    "overlapping": "torch._C:_dynamo.guards.compute_overlapping_tensors",
    "install_guard": "torch._dynamo.guards:install_guard",
    "GuardBuilder": "torch._dynamo.guards:GuardBuilder",
    "PropertySource": "torch._dynamo.source:TensorPropertySource",
    "TensorProperty": "torch._dynamo.source:TensorProperty",
    "translator_of": (
        "torch._dynamo.comptime:"
        "ComptimeContext._i_will_not_complain_if_bc_breaks_InstructionTranslator"
    ),
    "traced_assert": "torch:_assert",
    "has_storage": "torch._C:_has_storage",
    "is_tracing": "torch._C:_is_tracing",
    "are_transforms_active": "torch._C:_are_functorch_transforms_active",
    "dispatch_mode_count": "torch._C:_len_torch_dispatch_stack",
    "forward_ad_level": "torch.autograd.forward_ad:_current_level",
    "FakeTensor": "torch._subclasses.fake_tensor:FakeTensor",
    "FunctionalTensor": "torch._subclasses.functional_tensor:FunctionalTensor",
    "AsyncCollectiveTensor": "torch.distributed._functional_collectives:AsyncCollectiveTensor",
    "all_reduce": "torch.distributed._functional_collectives:all_reduce",
    "wait_tensor": "torch.distributed._functional_collectives:wait_tensor",
    "tree_map_only": "torch.utils._pytree:tree_map_only",
    "disable_current_modes": "torch.utils._python_dispatch:_disable_current_modes",
    "current_function_mode": "torch.overrides:_get_current_function_mode",
    "pop_mode": "torch.overrides:_pop_mode_temporarily",
    "top_saved_tensor_hooks": "torch._C:_autograd._top_saved_tensors_default_hooks",
    "pop_saved_tensor_hooks": "torch._C:_autograd._pop_saved_tensors_default_hooks",
    "push_saved_tensor_hooks": "torch._C:_autograd._push_saved_tensors_default_hooks",
    "current_graph_task_id": "torch._C:_current_graph_task_id",
    "BackendCompilerFailed": "torch._dynamo.exc:BackendCompilerFailed",
    "CompileError": "torch._dynamo.exc:TorchDynamoException",
    "Compiler": "torch._dynamo.eval_frame:OptimizeContext",
    "skip_code": "torch._dynamo.eval_frame:skip_code",
    "without_recompile_limit": "torch._dynamo.utils:disable_cache_limit",
    "IndexingUnderVmap": "torch._dynamo._trace_wrapped_higher_order_op:TransformGetItemToIndex",
    "is_mkldnn_bf16_supported": "torch:ops.mkldnn._is_mkldnn_bf16_supported",
}


def _empty_strided(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Any:
    return torch.empty_strided(shape, strides, dtype=dtype, device="cpu")


STAND_INS: dict[str, Any] = {  # each is slower, or less precise
    "BackendCompilerFailed": RuntimeError,
    "is_mkldnn_bf16_supported": lambda: False,
    "top_saved_tensor_hooks": lambda even_while_tracing: None,
    "empty_strided_cpu": _empty_strided,
    "increment_version": torch.autograd.graph.increment_version,
    "is_tracing": torch.jit.is_tracing,  # type: ignore[attr-defined]
}


_HOOKS = ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks")
# What the functions below read. `patch` and `monitor` call `check_module_fields` first.
MODULE_FIELDS = (
    "_parameters",
    "_buffers",
    "_modules",
    "_compiled_call_impl",
    "_forward_pre_hooks_with_kwargs",
    *(f"_{x}" for x in _HOOKS),
)


def _missing(name: str) -> ImportError:
    return ImportError(
        f"qknorm needs {name}, which PyTorch {torch.__version__} does not have: "
        "install PyTorch 2.10 to 2.14, or a newer qknorm"
    )


def __getattr__(name: str) -> Any:
    if name not in PATHS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        return pkgutil.resolve_name(PATHS[name])
    except (ImportError, AttributeError) as error:
        if name in STAND_INS:
            return STAND_INS[name]
        raise _missing(PATHS[name].replace(":", ".")) from error


__getattr__("forward_ad_level")  # it changes, so it is read anew each time
_are_transforms_active, _dispatch_mode_count, _is_tracing = map(
    __getattr__, ("are_transforms_active", "dispatch_mode_count", "is_tracing")
)


def is_transformed() -> bool:
    """By `torch.func`, or by forward mode."""
    return _are_transforms_active() or forward_ad._current_level >= 0


def is_intercepted() -> bool:
    """Whether something must see each operation, so that none may bypass PyTorch."""
    return (  # a decode step would notice a call of `is_transformed`
        is_compiling()
        or _are_transforms_active()
        or forward_ad._current_level >= 0
        or _dispatch_mode_count() > 0
        or _is_tracing()
    )


@contextmanager
def without_saved_tensor_hooks() -> Iterator[None]:
    hooks = []
    try:
        while (top := __getattr__("top_saved_tensor_hooks")(True)) is not None:
            __getattr__("pop_saved_tensor_hooks")()
            hooks.append(top)
        yield
    finally:
        for pack, unpack in reversed(hooks):
            __getattr__("push_saved_tensor_hooks")(pack, unpack)


def check_module_fields() -> None:
    wanted = [(nn.Module(), name) for name in MODULE_FIELDS]
    for owner, name in wanted + [(every_module, f"_global_{x}") for x in _HOOKS]:
        if not hasattr(owner, name):
            raise _missing(f"torch.nn.Module's {name}")


class Members(NamedTuple):
    """A module's own dicts, with their entries of None."""

    parameters: dict[str, Any]
    buffers: dict[str, Any]
    children: dict[str, Any]


def members_of(module: nn.Module) -> Members:
    return Members(module._parameters, module._buffers, module._modules)


def child_of(module: nn.Module, name: str) -> Any:
    """The one that is registered, whatever `getattr` would give."""
    return module._modules.get(name)


def pre_hooks_of(module: nn.Module) -> dict[int, Any]:
    return module._forward_pre_hooks


def has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_pre_hooks) or has_other_hooks(module)


def has_other_hooks(module: nn.Module) -> bool:
    """Other than its own forward pre-hooks that take no keywords."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks_with_kwargs
        or module._backward_hooks
        or module._backward_pre_hooks
        or every_module._global_forward_hooks
        or every_module._global_forward_pre_hooks
        or every_module._global_backward_hooks
        or every_module._global_backward_pre_hooks
    )


def base_of(view: Any) -> Any:
    """None if it is no view. In inference mode, only a `FunctionalTensor` keeps track of that."""
    if torch.is_inference_mode_enabled():
        return getattr(view, "_inference_mode_base", view._base)
    return view._base


def version_of(x: torch.Tensor) -> int | None:
    """It counts the writes to a tensor. One made in inference mode has none."""
    return None if x.is_inference() else x._version


def is_compiled_in_place(module: nn.Module) -> bool:
    return module._compiled_call_impl is not None


def has_compiled_forward(module: nn.Module) -> bool:
    return hasattr(module.__dict__.get("forward"), "_torchdynamo_orig_callable")


def is_inductor(compiler: Any) -> bool:
    return compiler.compiler_config is not None


def argument_names(operator: Any) -> list[str]:
    return [each.name for each in getattr(operator, "default", operator)._schema.arguments]


def is_under_join(ddp: Any) -> bool:
    """It stays true once `join()` has ended."""
    return ddp._join_config.enable


def run_while_compiling(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, which would take seconds to import the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function

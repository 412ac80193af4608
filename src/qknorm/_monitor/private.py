"""The names of PyTorch's that are not public, and that only the monitor uses."""

from collections.abc import Iterable
from types import FrameType
from typing import Any


def skip_code(code: object) -> None:
    from torch._dynamo.eval_frame import skip_code

    skip_code(code)  # type: ignore[arg-type]


def compiler_of(frames: Iterable[FrameType]) -> Any:
    """That of the innermost `torch.compile`, if any. It compiles a function in the same way."""
    from torch._dynamo.eval_frame import OptimizeContext

    owners = (f.f_locals.get("self") for f in frames if "self" in f.f_code.co_freevars)
    return next((owner for owner in owners if isinstance(owner, OptimizeContext)), None)


def is_inductor(compiler: Any) -> bool:
    return compiler.compiler_config is not None


def without_recompile_limit() -> Any:
    from torch._dynamo.utils import disable_cache_limit

    return disable_cache_limit()


def compile_error() -> type[Exception]:
    from torch._dynamo.exc import TorchDynamoException

    return TorchDynamoException


def indexing_under_vmap() -> Any:
    from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex

    return TransformGetItemToIndex()


def argument_names(operator: Any) -> list[str]:
    return [each.name for each in getattr(operator, "default", operator)._schema.arguments]


def is_under_join(ddp: Any) -> bool:
    """It stays true once `join()` has ended."""
    return ddp._join_config.enable

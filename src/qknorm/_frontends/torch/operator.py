"""A call as one of the registered operators, which tracers and dispatch modes can see."""

import torch

from ..._spec.call import Arrays, Call, Results
from .plain import write
from .views import can_compile_writes

_INTERLEAVED = (
    "PyTorch cannot compile a write into inputs that interleave in memory, if they have dynamic "
    "shapes, and were made in inference mode or PyTorch is older than 2.13. Pass their pool, and "
    "take the views inside"
)


def run(call: Call) -> Arrays:
    written = *(call.out or ()), *(call.cache[2:4] if call.cache else ())
    if torch.compiler.is_dynamo_compiling() and not can_compile_writes(written):
        return torch.compiler.disable(_run, reason=_INTERLEAVED)(call)
    return _run(call)


def _run(call: Call) -> Arrays:
    settings, operands, out, upstream, wanted, cache, numbers = call
    if cache is not None:
        rest = *cache[4:], *numbers, (out or operands).q.dtype
        q = torch.ops.qknorm.into_cache.default(*cache[:4], *operands, *settings, *rest)
        return write(out, Results(q))
    if upstream is None or wanted is None:
        return write(out, Results(*torch.ops.qknorm.forward.default(*operands, *settings)))
    used = upstream.q if wanted.q else None, upstream.k if wanted.k else None
    found = iter(torch.ops.qknorm.backward.default(*used, list(wanted), *operands, *settings))
    return tuple(next(found) if is_wanted else None for is_wanted in wanted)

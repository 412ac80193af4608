"""A call as one of the registered operators, which tracers and dispatch modes can see."""

import torch

from ..._spec.call import Arrays, Call, Results
from .plain import write


def run(call: Call) -> Arrays:
    settings, operands, out, upstream, wanted, cache = call
    if cache is not None:
        return write(
            out, Results(torch.ops.qknorm.into_cache.default(*cache, *operands, *settings))
        )
    if upstream is None or wanted is None:
        return write(out, Results(*torch.ops.qknorm.forward.default(*operands, *settings)))
    used = upstream.q if wanted.q else None, upstream.k if wanted.k else None
    found = iter(torch.ops.qknorm.backward.default(*used, list(wanted), *operands, *settings))
    return tuple(next(found) if is_wanted else None for is_wanted in wanted)

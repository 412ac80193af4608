"""The operator `qknorm::into_cache`, and those that a compiler lowers it to. See `views`."""

from typing import Any

import torch
from torch import Tensor, get_num_threads

from ..._spec.call import Cache, CacheSettings, Call, Operands, Results, Settings
from ..._spec.outputs import check_writes
from ..._spec.validate import check_cache, check_operands
from . import direct, router, tensors
from .private import FunctionalTensor
from .registration import ARGUMENTS, define, library, unpack
from .views import pool_and_place, view_at

_REST = (
    f"{ARGUMENTS}, Tensor? k_scales=None, Tensor? v_scales=None, float k_scale=1.0, "
    "float v_scale=1.0, int v_kind=0, float v_eps=0.0, bool v_whole_projection=False, "
    "ScalarType? dtype=None"
)
_SCALES = len(Operands._fields) + len(Settings._fields)
# PyTorch leaves out the last arguments if they have their defaults.
_DEFAULTS = (*Settings._field_defaults.values(), None, None, *CacheSettings(), None)


def _completed(rest: tuple[Any, ...]) -> tuple[Any, ...]:
    return rest + _DEFAULTS[len(rest) - _SCALES + len(Settings._field_defaults) :]


def _into_cache(v: Tensor, slots: Tensor, k_cache: Tensor, v_cache: Tensor, *rest: Any) -> Tensor:
    (k_pool, k_place), (v_pool, v_place) = pool_and_place(k_cache), pool_and_place(v_cache)
    arguments = v, slots, k_pool, v_pool, k_place, v_place, *rest
    if k_pool is v_pool or not _share_storage(k_pool, v_pool):
        return torch.ops.qknorm.into_pools.default(*arguments)
    # Inductor would copy the second of two changed tensors that share a storage. So two operators
    # that do nothing declare that change, one before it and one after.
    torch.ops.qknorm.changes.default(v_pool, None)
    q = torch.ops.qknorm.into_shared_pools.default(*arguments)
    torch.ops.qknorm.changes.default(v_pool, q)
    return q


def _share_storage(a: Any, b: Any) -> bool:
    if not (isinstance(a, FunctionalTensor) and isinstance(b, FunctionalTensor)):
        return False
    return a.from_functional().untyped_storage() is b.from_functional().untyped_storage()


def _into_pools(
    v: Tensor, slots: Tensor, k_pool: Tensor, v_pool: Tensor, k_at: Any, v_at: Any, *rest: Any
) -> Tensor:
    *rest, dtype = _completed(rest)  # type: ignore[assignment]
    settings, operands = unpack(rest[:_SCALES])
    caches = view_at(k_pool, k_at), view_at(v_pool, v_at)
    cache = Cache(v, slots, *caches, *rest[_SCALES : _SCALES + 2])
    numbers, q = CacheSettings(*rest[_SCALES + 2 :]), operands.q
    out = None if dtype in (None, q.dtype) else Results(q.new_empty(q.shape, dtype=dtype))
    options = settings, numbers
    results = direct.lookup_and_run(operands, out, None, options, False, get_num_threads(), cache)
    if results is None:
        call = Call(settings, operands, out, cache=cache, cache_settings=numbers)
        check_operands(tensors, settings, operands)
        check_cache(tensors, operands, cache, [None if x == 1 else x for x in numbers[:2]])
        check_writes(tensors, call)
        results = router.run(call, options, in_operator=True)
    return results[0]


def _query_shape(*arguments: Any) -> Tensor:
    q, *_, dtype = _completed(arguments[6:])
    return q.new_empty(q.shape, dtype=dtype)


_WRITE = "(Tensor v, Tensor slots, Tensor(a!) k_cache, {} v_cache, {}) -> Tensor"
_PLACES = f"SymInt[] k_place, SymInt[] v_place, {_REST}"
library.define(
    "into_cache" + _WRITE.format("Tensor(b!)", _REST), tags=[torch.Tag.pt2_compliant_tag]
)
library.impl("into_cache", _into_cache, "CompositeImplicitAutograd")
define("into_pools" + _WRITE.format("Tensor(b!)", _PLACES), _into_pools, _query_shape)
define("into_shared_pools" + _WRITE.format("Tensor", _PLACES), _into_pools, _query_shape)
define("changes(Tensor(a!) pool, Tensor? after) -> ()", lambda *_: None, lambda *_: None)

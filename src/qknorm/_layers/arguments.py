"""The one validation of a layer's arguments and of its cache, for every framework."""

from typing import Any

from .._spec.settings import Array, LayerConfig
from .._spec.validate import FLOATS, INTEGERS, Framework, check_like, dtype_name
from .._util.values import count, type_name


def check_inputs(
    framework: Framework, config: LayerConfig, x: Array, mask: Array, segment_ids: Array
) -> None:
    check_like(framework, "x", x, "x", x)
    if dtype_name(x) not in FLOATS:
        raise TypeError(f"x has dtype {dtype_name(x)}, but must have one of {', '.join(FLOATS)}")
    if x.ndim != 3 or x.shape[-1] != config.embed_dim:
        raise ValueError(f"x has shape {tuple(x.shape)}, but must be [B, T, {config.embed_dim}]")
    for name, array, dtypes, expected in (
        ("mask", mask, ("bool", *INTEGERS), "be Boolean, true for real tokens"),
        ("segment_ids", segment_ids, INTEGERS, "have an integer dtype"),
    ):
        if array is None:
            continue
        check_like(framework, name, array, "x", x)
        if dtype_name(array) not in dtypes:
            raise TypeError(f"{name} has dtype {dtype_name(array)}, but must {expected}")
        if tuple(array.shape) != tuple(x.shape[:2]):
            raise ValueError(
                f"{name} has shape {tuple(array.shape)}, but must be [B, T] = "
                f"{tuple(x.shape[:2])}, for the tokens of x alone"
            )


def weight_sizes(config: LayerConfig) -> tuple[int, int]:
    """The lengths of the queries' and the keys' norm weights."""
    if config.norm is not None and config.norm.extent == "projection":
        return config.num_heads * config.head_dim, config.num_kv_heads * config.head_dim
    return config.head_dim, config.head_dim


def cache_shape(config: LayerConfig, batch: int, max_tokens: int) -> tuple[int, int, int, int]:
    slots = min(count("max_tokens", max_tokens), config.window or max_tokens)
    return count("batch", batch), slots, config.num_kv_heads, config.head_dim


def check_cache(framework: Framework, config: LayerConfig, x: Array, cache: Any, cls: Any) -> None:
    if not isinstance(cache, cls):
        raise TypeError(f"cache must come from this layer's init_cache, but got {type_name(cache)}")
    check_like(framework, "cache", key := cache.key, "x", x)
    wanted = cache_shape(config, max(x.shape[0], 1), key.shape[1])
    if tuple(key.shape) != wanted or x.shape[0] == 0:
        raise ValueError(
            f"cache holds keys of shape {tuple(key.shape)}, but this layer and a batch of "
            f"{x.shape[0]} need {(x.shape[0], *wanted[1:])}"
        )


def can_overfill(config: LayerConfig, slots: int) -> bool:
    """A cache that holds a whole window drops its oldest keys instead."""
    return slots != config.window


def check_room(slots: int, held: int, coming: int) -> None:
    if held + coming > slots:
        raise ValueError(
            f"the cache is full: it holds {held} tokens and has room for {slots}, but {coming} "
            "more came. Give init_cache a larger max_tokens"
        )

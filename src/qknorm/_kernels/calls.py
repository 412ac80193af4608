"""What the extension's cache holds of a validated call, for either kernel."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from .._spec.call import Arrays, CacheSettings, Settings
from .._spec.settings import Array

Allocator: TypeAlias = Callable[[], Array]


class PreparedCall(NamedTuple):
    """How a valid call runs, and every later one with its signature. It must hold no array.

    Attributes:
        allocators: One for each result or gradient, or None for one that is not wanted.
        after: Turns `(results, *operands)` into what the call returns.
        launch: Takes `(operands, upstream, results, cache)` on a GPU, in the C++ kernel's place.
    """

    settings: Settings
    allocators: tuple[Allocator | None, ...]
    after: Callable[..., Arrays] | None = None
    launch: Callable[..., None] | None = None
    cache_settings: CacheSettings = CacheSettings()

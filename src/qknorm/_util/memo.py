"""A bounded record of the calls that have passed validation."""

from collections.abc import Hashable
from typing import TypeVar

_Value = TypeVar("_Value")
_CAPACITY = 1024


class Memo(dict[Hashable, _Value]):
    """A dict that starts afresh when full. Reading it is as quick as reading any dict."""

    def __setitem__(self, key: Hashable, value: _Value) -> None:
        if len(self) >= _CAPACITY:
            self.clear()
        super().__setitem__(key, value)

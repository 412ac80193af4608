from typing import Any

from .._spec.call import Arrays, Options
from .calls import PreparedCall

# `upstream` is None in a forward pass, and `threads` of 0 is OpenMP's own setting. With
# `grad_enabled`, `requires_grad` is part of the key. `lookup_and_run` gives None on a miss.
def lookup_and_run(
    operands: Arrays,
    out: Arrays | None,
    upstream: Arrays | None,
    options: Options,
    grad_enabled: bool,
    threads: int,
    cache: Arrays | None = None,
) -> Any: ...
def is_stored(
    operands: Arrays,
    out: Arrays | None,
    upstream: Arrays | None,
    options: Options,
    grad_enabled: bool,
    cache: Arrays | None = None,
) -> bool: ...

# The arrays of these two must have passed validation.
def store(
    operands: Arrays,
    out: Arrays | None,
    upstream: Arrays | None,
    options: Options,
    grad_enabled: bool,
    prepared: PreparedCall,
    cache: Arrays | None = None,
) -> None: ...
def run(
    operands: Arrays,
    out: Arrays | None,
    upstream: Arrays | None,
    prepared: PreparedCall,
    threads: int,
    cache: Arrays | None = None,
) -> Arrays: ...
def clear_cache() -> None: ...
def can_read(arrays: Arrays) -> bool: ...
def register_tensor_type(tensor_type: type) -> bool: ...
def xla_handler() -> object | None: ...
def supported_isas() -> list[str]: ...
def select_isa(name: str) -> None: ...
def selected_isa() -> str: ...
def share_openmp(library: str) -> None: ...
def default_threads() -> int: ...
def uses_openmp() -> bool: ...

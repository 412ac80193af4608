"""NumPy's dtypes by name, bfloat16 and float8 among them."""

from typing import Any

import numpy as np


def numpy_dtype(name: str) -> np.dtype[Any]:
    if not hasattr(np, name):
        import ml_dtypes  # noqa: F401 (it teaches NumPy the name)
    return np.dtype(name)

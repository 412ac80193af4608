"""Importing a package that belongs to an extra."""

import importlib
from types import ModuleType


def require(module: str, extra: str) -> ModuleType:
    """Import `module`, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        package = module.partition(".")[0]
        if error.name != package:
            raise
        raise ModuleNotFoundError(
            f"this needs {package}, which is not installed: run `pip install {package}`, "
            f'or `pip install ".[{extra}]"` in a clone of qknorm',
            name=package,
        ) from None

"""A model that was pickled while release 0.1.0 monitored it looks for its hooks here."""

from ..._monitor.passes import _Hook

__all__ = ["_Hook"]

"""Records that were pickled with release 0.1.0 look for their classes here."""

from ..._monitor.records import Heads, Record

__all__ = ["Heads", "Record"]

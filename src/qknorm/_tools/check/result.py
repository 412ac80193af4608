"""What a check found."""

import math
from dataclasses import asdict, dataclass
from typing import Any

FORMAT = {"format": "qknorm-check", "version": 1}


@dataclass(frozen=True)
class Fault:
    """`name` is for programs, and stays the same between releases. The rest is for people."""

    name: str
    problem: str
    fix: str


@dataclass(frozen=True)
class Element:
    """One element of the outputs. `error` is in units of what is allowed there."""

    array: str
    index: tuple[int, ...]
    position: int
    found: float
    expected: float
    error: float

    def __str__(self) -> str:
        return (
            f"{self.array}{list(self.index)}, at position {self.position}, is {self.found:.7g} "
            f"and should be {self.expected:.7g}"
        )


@dataclass(frozen=True)
class CheckResult:
    """True if the port is right.

    Attributes:
        worst: The element furthest from the right output.
        notes: What could not be checked, and why.
    """

    faults: tuple[Fault, ...]
    worst: Element
    notes: tuple[str, ...] = ()

    @property
    def ok(self) -> bool:
        return not self.faults

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        right = f"The port is right. Its worst error is {self.worst.error:.0%} of the tolerance."
        verdict = [f"{f.name}: {f.problem}\n  Fix: {f.fix}" for f in self.faults] or [right]
        return "\n".join([*verdict, *(f"Note: {note}" for note in self.notes)])

    def to_dict(self) -> dict[str, Any]:
        """The report as JSON holds it. A figure that is not finite is `None`."""
        worst = asdict(self.worst) | {"index": list(self.worst.index)}
        worst |= {
            k: None for k, v in worst.items() if isinstance(v, float) and not math.isfinite(v)
        }
        faults = list(map(asdict, self.faults))
        return FORMAT | {"ok": self.ok, "faults": faults, "worst": worst, "notes": list(self.notes)}

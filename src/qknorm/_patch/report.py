"""What `patch` did."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field

from .._frontends.torch.private import run_while_compiling

_NAMES_SHOWN = 3


class UnfusedWarning(RuntimeWarning):
    """A call of a patched model ran the model's own code."""


@run_while_compiling
def warn_unfused(part: str, reason: str) -> bool:
    message = f"qknorm left {part} to the model's own code, since {reason}"
    warnings.warn(message, UnfusedWarning, stacklevel=1)
    return True


@dataclass(frozen=True, repr=False)
class PatchReport:
    """Modules go by their names in `model.named_modules()`. Printing it gives every reason."""

    fused: list[str] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    norms: list[str] = field(default_factory=list)
    _why_norm_only: dict[str, str] = field(default_factory=dict)

    @property
    def norm_only(self) -> list[str]:
        """The fused layers whose RoPE still runs their own code."""
        return list(self._why_norm_only)

    def __repr__(self) -> str:
        summary = (
            f"Attention layers fused: {len(self.fused)} of {len(self.fused) + len(self.skipped)}. "
            f"Other norms on qknorm.rms_norm: {len(self.norms)}."
        )
        norm_only = _by_reason("Norms alone, without RoPE, in", self._why_norm_only)
        return "\n".join([summary, *norm_only, *_by_reason("Skipped", self.skipped)])


def _by_reason(label: str, reasons: dict[str, str]) -> Iterator[str]:
    for reason in dict.fromkeys(reasons.values()):
        names = [name or "the model" for name, why in reasons.items() if why == reason]
        more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
        yield f"{label} {', '.join(names[:_NAMES_SHOWN])}{more}: {reason}."

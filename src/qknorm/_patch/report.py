"""What `patch` did."""

from dataclasses import dataclass, field

_NAMES_SHOWN = 3


@dataclass(frozen=True, repr=False)
class PatchReport:
    """Modules go by their names in `model.named_modules()`."""

    fused: list[str] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    norms: list[str] = field(default_factory=list)

    def __repr__(self) -> str:
        lines = [
            f"Attention layers fused: {len(self.fused)} of {len(self.fused) + len(self.skipped)}. "
            f"Other norms on qknorm.rms_norm: {len(self.norms)}."
        ]
        for reason in dict.fromkeys(self.skipped.values()):
            names = [name or "the model" for name, why in self.skipped.items() if why == reason]
            more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
            lines.append(f"Skipped {', '.join(names[:_NAMES_SHOWN])}{more}: {reason}.")
        return "\n".join(lines)

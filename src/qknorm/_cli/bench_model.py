"""`qknorm bench --model`: time a whole Gemma 3 270M-shaped model, patched and unpatched."""

import sys
from typing import Any

from .._util.extras import require
from . import terminal
from .terminal import duration, say, show_table


def measure(rounds: int) -> dict[str, Any]:
    require("transformers", "transformers")
    from .._tools.bench import model

    cases = list(model.CASES)
    if not model.has_bfloat16_products():
        cases = [case for case in cases if (case.dtype, case.step) != ("bfloat16", "train")]
        reason = "PyTorch has no fast bfloat16 matrix products for this CPU"
        print(f"Skipped training in bfloat16: {reason}", file=sys.stderr)
    return model.run(model.gemma_config(), terminal.with_progress(cases), rounds)


def _verdict(value: float, target: float) -> str:
    return "met" if value >= target else "MISSED"


def show(report: dict[str, Any]) -> None:
    machine, rows = report["machine"], report["rows"]
    say(f"{machine['cpu']}, {machine['instruction_set']}, {machine['threads']} threads")
    say(f"Gemma 3 with {report['parameters'] / 1e6:.0f}M random parameters, batch 1")
    show_table(
        [
            "dtype",
            "part",
            "step",
            "tokens",
            "unpatched",
            "patched",
            "speed-up",
            "range",
            "target",
            "",
        ],
        [
            (
                *(row[name] for name in ("dtype", "part", "step", "tokens")),
                *(duration(row["seconds"][name]) for name in ("unpatched", "patched")),
                f"{row['speed_up']:.2f}x",
                "{:.2f} to {:.2f}".format(*row["speed_up_range"]),
                f"{row['target']:.2f}x",
                _verdict(row["speed_up"], row["target"]),
            )
            for row in rows
        ],
        text_columns=3,
    )
    show_table(
        ["saved for backward", "unpatched", "patched", "less by", "target", ""],
        [
            (
                f"{row['dtype']}, {row['part']}",
                *(f"{row['saved_bytes'][name] / 1e6:.0f} MB" for name in ("unpatched", "patched")),
                f"{row['saving']:.1%}",
                f"{row['saving_target']:.0%}",
                _verdict(row["saving"], row["saving_target"]),
            )
            for row in rows
            if "saved_bytes" in row
        ],
        text_columns=1,
    )

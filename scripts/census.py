"""Try `qknorm.patch` on every transformers family with QK-norm, and write the docs' table.

Each family is built small with random weights, and run patched and unpatched in float32.
The exit status is 1 if a result differs, or if a layer that was reported as fused is not.
"""

import argparse
import re
import sys
import warnings
from collections import Counter
from pathlib import Path

import transformers
from patch_models import all_fused, build, inputs_for, largest_error, outcome

import qknorm
from qknorm._patch.families import QUERY_NORM_NAMES

ROOT = Path(__file__).resolve().parents[1]
TOLERANCE = 1e-4
START, END = "<!-- census -->", "<!-- end of census -->"


def families() -> list[str]:
    pattern = re.compile(rf"self\.({'|'.join(QUERY_NORM_NAMES)}) *=")
    files = Path(transformers.__file__).parent.glob("models/*/modeling_*.py")
    return sorted(
        path.parent.name
        for path in files
        if path.stem == f"modeling_{path.parent.name}" and pattern.search(path.read_text("utf-8"))
    )


def summary(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:160]}"


def try_family(family: str) -> tuple[str, str]:
    """Its verdict, and a remark."""
    try:
        model = build(family)
        inputs = inputs_for(family, model)
        expected = outcome(model, **inputs)
    except Exception as error:
        return "not built", summary(error)
    try:
        report = qknorm.patch(model)
        with all_fused(model, report.fused):
            difference = largest_error(outcome(model, **inputs), expected)
    except Exception as error:
        return "WRONG", summary(error)
    if not difference <= TOLERANCE:
        return "WRONG", f"differs by {difference:.1e}"
    if not report.skipped:
        return "fused", f"differs by {difference:.1e}"
    reasons = "; ".join(dict.fromkeys(report.skipped.values()))
    return "partly fused" if report.fused else "left alone", reasons


def table(results: dict[str, tuple[str, str]]) -> str:
    groups: dict[tuple[str, str], list[str]] = {}
    for family, (verdict, remark) in results.items():
        explained = verdict in ("partly fused", "left alone")
        why = re.sub(r" \(\w+: .*", "", remark)  # a quoted exception is for the terminal
        groups.setdefault((verdict, why if explained else ""), []).append(family)
    order = ["fused", "partly fused", "left alone", "not built", "WRONG"]
    lines = [
        f"With transformers {transformers.__version__}, of {len(results)} families:",
        "",
        "| result | count | families | why |",
        "|---|---|---|---|",
    ]
    for verdict, why in sorted(groups, key=lambda group: order.index(group[0])):
        names = groups[verdict, why]
        lines.append(f"| {verdict} | {len(names)} | {', '.join(names)} | {why} |")
    return "\n".join(lines)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("family", nargs="*", help="default: all of them")
    parser.add_argument("--write", action="store_true", help="update the table in docs/models.md")
    args = parser.parse_args()
    if args.write and args.family:
        parser.error("--write needs all the families")
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    results = {}
    for family in args.family or families():
        results[family] = try_family(family)
        print(family, *results[family], sep=": ", flush=True)
    verdicts = Counter(verdict for verdict, _ in results.values())
    print(", ".join(f"{count} {verdict}" for verdict, count in verdicts.most_common()))
    if args.write:
        page = ROOT / "docs" / "models.md"
        before, _, rest = page.read_text("utf-8").partition(START)
        after = rest.partition(END)[2]
        page.write_text(f"{before}{START}\n{table(results)}\n{END}{after}", "utf-8")
    return 1 if verdicts["WRONG"] else 0


if __name__ == "__main__":
    sys.exit(main())

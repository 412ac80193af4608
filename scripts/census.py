"""Try `qknorm.patch` on every family with QK-norm in three libraries, and write the docs' table.

Each family is built small with random weights, and run patched and unpatched in float32.
The exit status is 1 if a result differs, or if a layer that was reported as fused is not.
"""

import argparse
import importlib
import logging
import sys
import warnings
from collections import Counter
from importlib.metadata import version
from pathlib import Path
from types import ModuleType

import torch
from patch_models import Rotations, all_fused, largest_error, outcome

import qknorm
from qknorm._patch.report import UnfusedWarning

ROOT = Path(__file__).resolve().parents[1]
TOLERANCE = 1e-4
START, END = "<!-- census -->", "<!-- end of census -->"
LIBRARIES = {"transformers": "patch_models", "diffusers": "diffusers_models", "timm": "timm_models"}
VERDICTS = ["fused with RoPE", "fused, no RoPE", "norms alone", "left alone", "not built", "WRONG"]

Results = dict[str, tuple[str, str]]


def summary(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:160]}"


def try_family(models: ModuleType, family: str) -> tuple[str, str]:
    """Its verdict, and a remark. One layer that is less than fused decides for the family."""
    try:
        model = models.build(family)
        inputs = models.inputs_for(family, model)
        expected = outcome(model, **inputs)
    except Exception as error:
        return "not built", summary(error)
    try:
        report = qknorm.patch(model)
        excused = ".*" if report.norm_only else ".*tables need a gradient"
        with all_fused(model, report.fused), warnings.catch_warnings(record=True) as caught:
            warnings.filterwarnings("always", excused, UnfusedWarning)
            difference = largest_error(outcome(model, **inputs), expected)
        if not report.norm_only:
            with all_fused(model, report.fused), Rotations() as rotations, torch.no_grad():
                model(**inputs)
    except Exception as error:
        return "WRONG", summary(error)
    if not difference <= TOLERANCE:
        return "WRONG", f"differs by {difference:.1e}"
    if report.skipped or report.norm_only:
        lines = [line.partition(": ")[2] for line in str(report).splitlines()[1:]]
        lines = [str(x.message).partition(", since ")[2] for x in caught] or lines
        reasons = "; ".join(dict.fromkeys(line.split(": ")[0].rstrip(".") for line in lines))
        if len(report.norm_only) < len(report.fused):
            reasons = f"in some layers, {reasons}"
        return "left alone" if report.skipped else "norms alone", reasons
    if caught:
        return "norms alone", "only while its RoPE tables are trained"
    return VERDICTS[0 if rotations.count else 1], f"differs by {difference:.1e}"


def try_forms(models: ModuleType, family: str) -> tuple[str, str]:
    """The worst of the family's models, such as "gemma4" and "gemma4 vision"."""
    forms = [x for x in getattr(models, "FAMILY_OPTIONS", ()) if x.startswith(f"{family} ")]
    results = [try_family(models, name) for name in (family, *forms)]
    return max(results, key=lambda result: VERDICTS.index(result[0]))


def table(library: str, results: Results) -> str:
    groups: dict[tuple[str, str], list[str]] = {}
    for family, (verdict, remark) in results.items():
        groups.setdefault((verdict, remark if "alone" in verdict else ""), []).append(family)
    lines = [
        f"With {library} {version(library)}, of {len(results)} families:",
        "",
        "| result | count | families | why |",
        "|---|---|---|---|",
    ]
    for verdict, why in sorted(groups, key=lambda group: VERDICTS.index(group[0])):
        names = groups[verdict, why]
        lines.append(f"| {verdict} | {len(names)} | {', '.join(names)} | {why} |")
    return "\n".join(lines)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", nargs="?", choices=LIBRARIES, help="default: all three")
    parser.add_argument("family", nargs="*", help="default: all of them")
    parser.add_argument("--write", action="store_true", help="update the tables in docs/models.md")
    args = parser.parse_args()
    if args.write and args.library:
        parser.error("--write needs all the libraries")
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    census: dict[str, Results] = {}
    for library in [args.library] if args.library else LIBRARIES:
        models, results = importlib.import_module(LIBRARIES[library]), {}
        for family in args.family or models.families():
            results[family] = try_forms(models, family)
            print(family, *results[family], sep=": ", flush=True)
        counts = Counter(verdict for verdict, _ in results.values()).most_common()
        print(f"{library}:", "; ".join(f"{count} {verdict}" for verdict, count in counts))
        census[library] = results
    if args.write:
        page = ROOT / "docs" / "models.md"
        before, _, rest = page.read_text("utf-8").partition(START)
        tables = "\n\n".join(table(*entry) for entry in census.items())
        page.write_text(f"{before}{START}\n{tables}\n{END}{rest.partition(END)[2]}", "utf-8")
    return any(verdict == "WRONG" for each in census.values() for verdict, _ in each.values())


if __name__ == "__main__":
    sys.exit(main())

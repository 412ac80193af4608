"""A report is the dict that `--json` writes. docs/performance.md has its fields."""

import operator
from collections.abc import Iterator
from itertools import product
from statistics import geometric_mean
from typing import Any

Report = dict[str, Any]
Row = dict[str, Any]
FORMAT, VERSION = "qknorm-bench", 2
_FORMATS_OF_VERSION_1 = FORMAT, f"{FORMAT}-model", f"{FORMAT}-suite", "qknorm-gpu-bench"
OURS, COPY = "qknorm", "copy"
_RELATIONS = {"<=": operator.le, "<": operator.lt, ">=": operator.ge}


def over_baseline(row: Row) -> float:
    return row["ratios"][row["subject"]]


def speed_up(row: Row) -> float:
    return 1 / over_baseline(row)


def fastest_peer(row: Row) -> str | None:
    own = OURS, row["baseline"], row["subject"]
    peers = (name for name in row["ratios"] if not name.startswith(own))
    return min(peers, key=row["ratios"].get, default=None)


def over_peers(row: Row) -> float | None:
    return row["ratios"][peer] / over_baseline(row) if (peer := fastest_peer(row)) else None


def memory_spared(row: Row) -> float | None:
    saved = row.get("saved_bytes")
    return saved and 1 - saved["patched"] / saved["unpatched"]


class Target:
    """A bound on the worst value, or the geometric mean, of the rows with the fields `where`."""

    def __init__(
        self, name: str, value: Any, relation: str, bound: float, mean: bool = False, **where: Any
    ) -> None:
        scope = (f"{key} {str(words).replace(' ', ' or ')}" for key, words in where.items())
        self.measure, self.where = ", ".join([name, *scope, *["mean"] * mean]), where.items()
        self.value, self.relation, self.bound = value, relation, bound
        self.summary: Any = geometric_mean if mean else min if relation == ">=" else max

    def __call__(self, rows: list[Any]) -> Iterator[Row]:
        rows = [row for row in rows if all(str(row[k]) in str(x).split() for k, x in self.where)]
        if values := [value for value in map(self.value, rows) if value is not None]:
            value, target = self.summary(values), f"{self.relation} {self.bound}"
            met = _RELATIONS[self.relation](value, self.bound)
            yield {"measure": self.measure, "value": value, "target": target, "met": met}


def migrated(stored: Report) -> Report:
    """Any release's report, as today's. It keeps all of its own fields."""
    found = stored.get("format"), stored.get("version")
    if found == (FORMAT, VERSION):
        return stored
    if found not in [(name, 1) for name in _FORMATS_OF_VERSION_1]:
        raise ValueError(f"the report's format is {found}, but must be {FORMAT}, up to {VERSION}")
    tables = {stored.get("suite", "the op"): stored["rows"]} | stored.get("suites", {})
    rows = [_migrated_row(row | {"benchmark": name}) for name in tables for row in tables[name]]
    for block, op in product(stored.get("blocks", []), ("stage", "block")):
        if op in block:
            case = {"benchmark": op, "case": "{model} {batch}x{tokens} {dtype}".format(**block)}
            rows.append(_migrated_row(block | block[op] | case))
    targets = [  # The first reports of a model had them in their rows alone.
        verdict
        for row in rows
        for key, bound in (("speed_up", "target"), ("saving", "saving_target"))
        if key in row
        for verdict in Target(f"{row['case']}, {key}", float, ">=", row[bound])([row[key]])
    ]
    return {"targets": targets} | stored | {"format": FORMAT, "version": VERSION, "rows": rows}


def _migrated_row(row: Row) -> Row:
    seconds = row["seconds"]
    others = [name for name in seconds if name != OURS and name not in row.get("ratios", {})]
    baseline = next(n for n in (COPY, "unpatched", "plain", "Gemma", *others) if n in seconds)
    subject = next(n for n in (OURS, "measured", *seconds) if n in seconds and n != baseline)
    ratios = {name: time / seconds[baseline] for name, time in seconds.items()}
    new: Row = {"baseline": baseline, "subject": subject, "ratios": ratios | row.get("ratios", {})}
    if "speed_up" in row:
        new["ratios"][subject] = 1 / row["speed_up"]
        new["range"] = [1 / x for x in reversed(row["speed_up_range"])]
    if "step" in row:
        new |= {"benchmark": "Gemma 3", "case": "{part} 1x{tokens} {dtype} {step}".format(**row)}
    elif "case" not in row:
        new["case"] = "{op} {model} {batch}x{tokens} {dtype} {mode}".format(**row)
    return row | new | ({"benchmark": "in JAX"} if row.get("framework") == "jax" else {})

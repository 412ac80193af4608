"""The speed targets, and how a report's rows stand against them."""

import operator
from collections.abc import Callable, Iterable, Iterator
from statistics import geometric_mean
from typing import Any, NamedTuple

from .grid import EAGER, EMPTY, LIMIT, OURS

Row = dict[str, Any]
GPU_MODELS = ("gemma3-4b", "gemma3-27b", "qwen3-8b")
_RELATIONS = {"<=": operator.le, "<": operator.lt, ">=": operator.ge}


class Target(NamedTuple):
    measure: str
    values: Iterable[float | None]
    summary: Callable[[list[float]], float]  # the worst case, or the mean
    relation: str
    bound: float


def judge(targets: Iterable[Target]) -> list[dict[str, Any]]:
    """One verdict for each target that has values."""
    verdicts = []
    for measure, values, summary, relation, bound in targets:
        if known := [value for value in values if value is not None]:
            value, target = summary(known), f"{relation} {bound}"
            met = _RELATIONS[relation](value, bound)
            verdicts.append({"measure": measure, "value": value, "target": target, "met": met})
    return verdicts


def fastest_peer(row: Row) -> str | None:
    peers = [name for name in row["seconds"] if not name.startswith((LIMIT, EMPTY, OURS))]
    return min(peers, key=row["seconds"].get, default=None)


def ratio(row: Row, name: str | None, base: str = OURS, clock: str = "seconds") -> float | None:
    seconds = row[clock]
    return seconds[name] / seconds[base] if name in seconds and base in seconds else None


def gpu_targets(all_rows: list[Row]) -> Iterator[Target]:
    def rows(mode: str, *, one_token: bool = False) -> list[Row]:
        kind = {"op": "qk_norm", "dtype": "bfloat16", "mode": mode}.items()
        found = [row for row in all_rows if kind <= row.items() and row["model"] in GPU_MODELS]
        return [row for row in found if (row["tokens"] == 1) == one_token]

    for mode, share in (("forward", 0.9), ("backward", 0.8)):
        shares = [ratio(row, LIMIT) for row in rows(mode)]
        yield Target(f"{mode}, share of a copy's bandwidth", shares, min, ">=", share)
    peers = [ratio(row, fastest_peer(row)) for row in rows("train")]
    measure = "forward plus backward, speed-up over the fastest peer"
    yield Target(f"{measure}, mean", peers, geometric_mean, ">=", 1.5)
    yield Target(f"{measure}, least", peers, min, ">=", 1)
    graphs = [ratio(row, OURS, EMPTY) for row in rows("graph", one_token=True)]
    yield Target("one token in a CUDA graph, time over an empty kernel", graphs, max, "<=", 1.5)
    calls = [ratio(row, EAGER, clock="host_seconds") for row in rows("forward", one_token=True)]
    yield Target("one token from Python, speed-up over eager code", calls, min, ">=", 5)


def model_targets(rows: list[Row]) -> Iterator[Target]:
    for row in rows:
        case = "{dtype} {part} {step}".format(**row)
        yield Target(f"{case}, speed-up", [row["speed_up"]], min, ">=", row["target"])
        if "saving" in row:
            measure = f"{case}, share of saved memory spared"
            yield Target(measure, [row["saving"]], min, ">=", row["saving_target"])


def block_targets(rows: list[Row]) -> Iterator[Target]:
    for row in rows:
        case = "{model} {dtype}".format(**row)
        for part in [part for part in ("stage", "block") if part in row]:
            found = row[part]
            yield Target(
                f"{case} {part}, speed-up", [found["speed_up"]], min, ">=", found["target"]
            )
        measure = f"{case}, share of saved memory spared"
        yield Target(measure, [row["saving"]], min, ">=", row["saving_target"])


def cpu_targets(report: dict[str, Any]) -> Iterator[Target]:
    """Those of the cases with peers. The suites that `--full` adds have their own."""
    rows = [r for r in report["rows"] if (r["framework"], r["op"]) == ("torch", "qk_norm")]
    peers = [ratio(row, fastest_peer(row)) for row in rows]
    yield Target("speed-up over the fastest peer, mean", peers, geometric_mean, ">=", 3.5)
    yield Target("speed-up over the fastest peer, least", peers, min, ">=", 1.5)
    decode = [r for r in rows if r["mode"] == "forward" and r["batch"] == r["tokens"] == 1]
    clones = [ratio(row, OURS, LIMIT) for row in decode]
    yield Target("one decode step, time over two clones", clones, max, "<=", 2)
    extra = report["growth"].get("extra_megabytes")
    yield Target("peak MB beyond inputs and outputs", [extra], max, "<", 2)

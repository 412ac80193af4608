"""The speed targets, and how a report's rows stand against them."""

import operator
from collections.abc import Callable, Iterable, Iterator
from statistics import geometric_mean
from typing import Any, NamedTuple

from .allocator import NEW_PAGES_BYTES
from .grid import AVX2, EAGER, EMPTY, LARGE_BYTES, LIMIT, OURS, PACKED, TRANSPOSED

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


def cpu_targets(report: dict[str, Any]) -> Iterator[Target]:
    def over_limit(rows: Iterable[Row]) -> list[float | None]:
        return [ratio(row, OURS, LIMIT) for row in rows]

    rows = [row for row in report["rows"] if row["framework"] == "torch"]
    large = [row for row in rows if row["bytes"] >= LARGE_BYTES]
    for mode, label, bounds in (
        ("out", "forward with out=", (1.1, 1.25)),
        ("train", "forward plus backward", (1.15, 1.4)),
    ):
        for kind, bound in zip(("float32", "16 bits"), bounds, strict=True):
            wide = kind == "float32"
            chosen = [r for r in large if r["mode"] == mode and (r["dtype"] == "float32") == wide]
            yield Target(
                f"time over the limit, {label}, {kind}", over_limit(chosen), max, "<=", bound
            )

    fresh = [row for row in rows if row["mode"] == "forward"]
    huge = (row for row in fresh if row["largest_bytes"] >= NEW_PAGES_BYTES)
    yield Target("fresh outputs over 32 MB, time over clone", over_limit(huge), max, "<", 1)
    decode = (r for r in fresh if r["op"] == "qk_norm" and r["batch"] == r["tokens"] == 1)
    yield Target("decode, batch 1, time over two clones", over_limit(decode), max, "<=", 3)

    for op in ("qk_norm", "rms_norm"):
        grid = [row for row in rows if row["op"] == op]
        eager = (ratio(row, EAGER) for row in grid if op == "qk_norm")
        yield Target(
            f"{op}, speed-up over transformers eager, mean", eager, geometric_mean, ">=", 20
        )
        peers = [ratio(row, fastest_peer(row)) for row in grid]
        yield Target(f"{op}, speed-up over the fastest peer, mean", peers, geometric_mean, ">=", 2)
        yield Target(f"{op}, speed-up over the fastest peer, least", peers, min, ">=", 1)

    yield Target("AVX2, time over AVX-512", (ratio(row, AVX2) for row in rows), max, "<=", 1.5)
    for name, label in ((TRANSPOSED, "transposed views"), (PACKED, "packed QKV")):
        yield Target(
            f"{label}, time over contiguous", (ratio(row, name) for row in rows), max, "<=", 1.15
        )
    jax = [row for row in report["rows"] if row["framework"] == "jax"]
    for mode, label in (("forward", "forward"), ("train", "forward plus backward")):
        chosen = [row for row in jax if row["mode"] == mode]
        yield Target(f"JAX, time over a jitted copy, {label}", over_limit(chosen), max, "<=", 1.5)
        peers = [ratio(row, fastest_peer(row)) for row in chosen]
        yield Target(f"JAX, speed-up over plain jax.numpy, {label}", peers, min, ">=", 3)
    growth = report["growth"]
    yield Target("peak MB beyond inputs and outputs", [growth.get("extra_megabytes")], max, "<", 2)
    yield Target("ten times the tokens, time", [growth.get("ten_times_the_tokens")], max, "<=", 11)

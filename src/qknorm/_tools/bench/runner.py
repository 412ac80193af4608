"""The one way to measure: gather a case's contenders, check them, time them in rounds, judge."""

import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import asdict, replace
from operator import truediv
from statistics import median
from typing import Any, NamedTuple

import torch

from ..._frontends.torch import fallback
from ..._frontends.torch.private import BackendCompilerFailed
from .. import timing
from ..machine import describe_gpu, describe_machine
from . import memory
from .case import Case, Contender, Unavailable
from .inputs import Inputs
from .report import FORMAT, VERSION, Report, Row

Source = Callable[[Any], Iterable[Contender]]


class Method(NamedTuple):
    clock: timing.Clock | None = None
    paired: bool = False  # a ratio is the median of the rounds' ratios, not that of the medians
    # A round takes in all cases, back to back, and only their last tokens are checked.
    together: bool = False
    prepare: Callable[[Case], Any] = Inputs  # what the sources take
    context: Callable[[], AbstractContextManager[object]] = nullcontext


class Benchmark(NamedTuple):
    """In each mode, the first contender is the baseline, and the second is the subject."""

    title: str
    cases: Sequence[Case]
    method: Method
    sources: Sequence[Source]
    targets: Sequence[Callable[[list[Row]], Iterable[Row]]] = ()
    peers: Mapping[str, Source] = {}  # without which a case still counts

    def __str__(self) -> str:
        return self.title if self.cases[1:] else f"{self.title}: {self.cases[0]}"


def pieces(benchmarks: Iterable[Benchmark]) -> list[Benchmark]:
    """What `run` takes: a benchmark for each case, or for the cases that are timed together."""
    return [
        benchmark._replace(cases=cases)
        for benchmark in benchmarks
        for cases in ([benchmark.cases] if benchmark.method.together else zip(benchmark.cases))
    ]


def run(pieces: Iterable[Benchmark], rounds: int, device: str = "cpu") -> Iterator[Report]:
    """The report after each piece. On a GPU, a case that fails does not stop the run."""
    machine = describe_machine() | {"threads": torch.get_num_threads()}
    report: Report = {"format": FORMAT, "version": VERSION, "machine": machine, "rounds": rounds}
    report |= {"device": device} | ({} if device == "cpu" else {"back_end": describe_gpu(device)})
    report |= {"allocator_pinned": memory.pin_thresholds(), "skipped": {}, "failed": {}, "rows": []}
    verdicts, errors = {}, () if device == "cpu" else Exception
    for piece in pieces:
        cases, title = [replace(case, device=device) for case in piece.cases], piece.title
        torch.compiler.reset()  # so that no call walks past the guards of earlier cases
        noted = _noted(report, str(piece), errors, "failed", str(piece))
        with noted, fallback.forbidden(), piece.method.context(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Torchinductor does not support code gen.* complex")
            contenders = {case: _checked(piece, case, report) for case in cases}
            report["rows"] += _timed(piece, contenders, rounds)
        rows = [row for row in report["rows"] if row["benchmark"] == title]
        found = (verdict for target in piece.targets for verdict in target(rows))
        verdicts[title] = [v | {"measure": f"{title}: {v['measure']}"} for v in found]
        yield report | {"targets": [verdict for part in verdicts.values() for verdict in part]}


def warm_up(piece: Benchmark, device: str) -> None:
    """Run each contender once, to compile it. What fails is left for `run` to report."""
    torch.compiler.reset()
    for case in piece.cases:
        with suppress(Exception), piece.method.context():
            _checked(piece, replace(case, device=device), {"skipped": {}}, checks=False)


@contextmanager
def _noted(report: Report, name: str, errors: Any, field: str, place: str) -> Iterator[None]:
    """What is missing goes under `name` into "skipped", and `errors` under `place` into `field`."""
    try:
        yield
    except ModuleNotFoundError as error:
        report["skipped"][name] = f"{error.name} is not installed"
    except Unavailable as reason:
        report["skipped"][name] = str(reason)
    except errors as error:
        report[field][place] = f"{type(error).__name__}: {error}"[:300]


@contextmanager
def _setting(contender: Contender) -> Iterator[None]:
    with torch.set_grad_enabled(contender.mode == "train"), contender.setting():
        yield


def _checked(
    benchmark: Benchmark, case: Case, report: Report, *, checks: bool = True
) -> list[Contender]:
    inputs, found = benchmark.method.prepare(case), []
    # On a GPU, peers build their kernels as they run, and fail in any way.
    excused = BackendCompilerFailed if case.device == "cpu" else Exception

    def admit(contender: Contender) -> None:
        if contender.mode in case.modes:
            with _setting(contender):
                if checks and contender.results:
                    inputs.check(contender, whole=not benchmark.method.together)
                else:
                    contender.run()  # to warm up
            found.append(contender)

    for contender in (c for source in benchmark.sources for c in source(inputs)):
        admit(contender)
    for name, source in benchmark.peers.items():
        with _noted(report, name, excused, "skipped", f"{name} on {case}"):
            for c in source(inputs):
                with _noted(report, c.name, excused, "skipped", f"{c.name} on {case} {c.mode}"):
                    admit(c)
    return sorted(found, key=lambda contender: contender.mode)


def _timed(benchmark: Benchmark, cases: dict[Case, list[Contender]], rounds: int) -> Iterator[Row]:
    method = benchmark.method
    every = {(case, i): c for case in cases for i, c in enumerate(cases[case])}
    runs, setting = {key: c.run for key, c in every.items()}, lambda key: _setting(every[key])
    samples = timing.in_rounds(runs, rounds, setting, method.clock, one_pool=method.together)
    for case, mode in ((each, name) for each in cases for name in each.modes):
        baseline, subject, *_ = dict.fromkeys(c.name for c in cases[case] if c.mode == mode)
        row: Row = {"benchmark": benchmark.title, "case": f"{case} {mode}", **asdict(case)}
        row |= {"mode": mode, "baseline": baseline, "subject": subject}
        best: dict[str, list[float]] = {baseline: [math.inf], subject: [math.inf]}
        for i, c in enumerate(cases[case]):
            is_peer = c.name not in (baseline, subject)  # which need not use `out=`
            if c.mode == mode or (is_peer and (c.mode, mode) == ("forward", "out")):
                times = [time / c.calls for time in samples[case, i]]
                best[c.name] = min(best.get(c.name, times), times, key=median)
                row |= {key: row.get(key, {}) | {c.name: x} for key, x in c.figures.items()}
        row["seconds"] = seconds = {name: median(times) for name, times in best.items()}
        row["ratios"] = {name: time / seconds[baseline] for name, time in seconds.items()}
        if method.paired:
            each = {name: [*map(truediv, times, best[baseline])] for name, times in best.items()}
            row["ratios"] = {name: median(ratios) for name, ratios in each.items()}
            row["range"] = [min(each[subject]), max(each[subject])]
        yield row

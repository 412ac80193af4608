"""Build against this Python, run the benchmarks and the GPU tests, and write one JSON report.

Nothing is installed from a network. The report is written again after each result, so a run that is
cut short keeps what it has. `make gpu` and `make sweep` call this.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
SITE = ROOT / "build" / "gpu" / sys.implementation.cache_tag
INDUCTOR_CACHE = SITE.parent / "inductor"
TESTS = [
    "tests/tools/test_monitor_cuda.py",
    *(f"tests/triton/test_triton{name}.py" for name in ("_cuda", "")),
    *(
        f"tests/op/test_{name}.py"
        for name in ("pitfalls", "memory", "cache_formats", "conformance")
    ),
]
# The results on real activations, and a training step in a graph.
CHECK = "real_activations or a_graph_replays"
ROUNDS, WORKERS = 5, 15
# Each step's share of the time. What one leaves goes to the next.
STEPS = {"check": 0.15, "compile": 0.2, "op": 0.35, "model": 0.1, "tests": 0.2}


class Run:
    """The report, and the steps that fill it in."""

    def __init__(self, path: Path, seconds: float, rehearses: bool) -> None:
        self.path, self.seconds, self.start = path, seconds, time.monotonic()
        self.report: dict[str, Any] = {
            "format": "qknorm-gpu-run",
            "version": 2,
            "rehearsal": rehearses,
            "steps": {},
        }

    def step(self, name: str, share: float, work: Callable[[Callable[..., None]], bool]) -> bool:
        """`work(keep)` may last until `share` of the time is gone. It says if all was well."""
        begun = time.monotonic()
        entry = self.report["steps"][name] = {"state": "cut short", "seconds": 0.0, "result": None}

        def keep(result: object) -> None:
            entry.update(result=result, seconds=time.monotonic() - begun)
            draft = self.path.with_name(f".{self.path.name}.part")
            draft.write_text(json.dumps(self.report, indent=1) + "\n")
            draft.replace(self.path)

        keep(None)
        if (left := self.start + share * self.seconds - begun) > 0:
            signal.setitimer(signal.ITIMER_REAL, left)
            try:
                entry["state"] = "passed" if work(keep) else "failed"
            except KeyboardInterrupt:
                if signal.getitimer(signal.ITIMER_REAL)[0]:  # from the keyboard, not the clock
                    raise
            except Exception as error:  # the later steps may still have something to say
                entry.update(state="failed", error=repr(error))
            finally:
                signal.setitimer(signal.ITIMER_REAL, 0)
        keep(entry["result"])
        print(f"{name}: {entry['state']} after {entry['seconds']:.0f} s", entry.get("error", ""))
        return entry["state"] == "passed"


def build(keep: Callable[..., None]) -> bool:
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--disable-pip-version-check"]
    command = [sys.executable, "-m", "pip", "install", "--quiet", "--upgrade", *offline]
    subprocess.run([*command, f"-Cbuild-dir={SITE}-build", "--target", SITE, ROOT], check=True)
    sys.path.insert(0, str(SITE))
    os.environ["PYTHONPATH"] = os.pathsep.join(
        [str(SITE), *filter(None, [os.getenv("PYTHONPATH")])]
    )
    return True


def test(chosen: str, workers: int, keep: Callable[..., None]) -> bool:
    """In a process of its own, since the tests change settings, such as JAX's optimisations."""
    options = ["-q", "--tb=short", "-pno:cacheprovider", "-k", chosen, "--dist=worksteal"]
    options += [f"--numprocesses={min(os.cpu_count() or 1, workers)}"]
    options += [str(ROOT / path) for path in TESTS]
    result: dict[str, Any] = {"passed": 0, "skipped": 0, "failed": {}}
    outcomes, sender = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.get_context("spawn").Process(target=_pytest, args=(options, sender))
    child.start()
    sender.close()
    try:
        while True:
            outcome, name, text = outcomes.recv()
            if outcome == "failed":
                result["failed"][name] = text
            else:
                result[outcome] += 1
            keep(result)
    except EOFError:
        child.join()
    finally:
        if child.is_alive():
            os.kill(child.pid, signal.SIGINT)  # so that it ends its workers
            child.join(10)
            child.kill()
    return child.exitcode == 0 and result["passed"] > 0


def _pytest(options: list[str], sender: Any) -> None:
    import pytest

    class Sender:
        def pytest_runtest_logreport(self, report: Any) -> None:
            if not report.passed or report.when == "call":
                sender.send((report.outcome, report.nodeid, report.longreprtext[-2000:]))

    os.environ["JAX_PLATFORMS"] = "cpu"
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.exit(int(pytest.main(options, [Sender()])))


@contextlib.contextmanager
def _pieces(names: list[str], args: argparse.Namespace) -> Iterator[tuple[list[Any], str]]:
    """Of these steps, and the device to run them on."""
    import gpu_cases
    import torch

    from qknorm._tools.bench import runner

    op = partial(gpu_cases.op, args.peers)
    lists = {"op": op, "model": gpu_cases.model, "tiles": gpu_cases.sweep}
    benchmarks = [benchmark for name in names for benchmark in lists[name]()]
    device, setting = "cuda:0", contextlib.nullcontext()
    if args.rehearse:
        import rehearsal

        device, setting = rehearsal.DEVICE, rehearsal.gpu_machine()
        benchmarks = map(rehearsal.shortened, benchmarks)
    try:
        with setting:
            yield runner.pieces(benchmarks), device
    finally:
        torch.cuda.empty_cache()  # for other processes


def benchmark(name: str, args: argparse.Namespace, keep: Callable[..., None]) -> bool:
    from qknorm._cli.bench_tables import show
    from qknorm._tools.bench import runner

    report = None
    try:
        with _pieces([name], args) as (pieces, device):
            for report in runner.run(pieces, ROUNDS, device):
                keep(report)
    finally:
        if report:
            show(report)
    return not report["failed"]


def fill_caches(names: list[str], args: argparse.Namespace, keep: Callable[..., None]) -> bool:
    """Compiling takes most of a benchmark's time, and one core. So all cores do it beforehand."""
    with _pieces(names, args) as (pieces, _):
        count = len(pieces)
    try:
        with multiprocessing.get_context("spawn").Pool(min(os.cpu_count() or 1, WORKERS)) as pool:
            pool.map(partial(_run_once, names, args), range(count), 1)
    finally:  # what Inductor chose on a busy GPU, it must choose again
        for choice in INDUCTOR_CACHE.rglob("*.best_config"):
            choice.unlink()
    return True


def _run_once(names: list[str], args: argparse.Namespace, index: int) -> None:
    from qknorm._tools.bench import runner

    with _pieces(names, args) as (pieces, device):
        if (piece := pieces[index]).cases[0].framework == "torch":
            runner.warm_up(piece, device)


def show_stored(path: Path) -> int:
    from qknorm._cli.bench_tables import show
    from qknorm._cli.terminal import say
    from qknorm._tools.bench.report import migrated
    from qknorm._util.texts import read_json

    stored = read_json(path)
    if stored.get("format") != "qknorm-gpu-run" or stored.get("version") not in (1, 2):
        raise SystemExit(f"{path} is not a report of `make gpu` or `make sweep`, of version 1 or 2")
    for name, step in stored["steps"].items():
        say(f"{name}: {step['state']} after {step['seconds']:.0f} s {step.get('error', '')}")
        result = step["result"] or {}
        if "rows" in result:
            show(migrated(result))
        elif result:
            say(f"{result['passed']} tests passed", *(f"FAILED {x}" for x in result["failed"]))
    return 0


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--sweep", action="store_true", help="try other tile sizes and warps instead")
    add("--peers", type=Path, metavar="FOLDER", help="also time the kernels of its peers.py")
    add("--steps", nargs="+", choices=STEPS, help="after the build, only these")
    add("--rehearse", action="store_true", help="without a GPU: see rehearsal.py")
    add("--seconds", type=float, default=465, help="when to stop; default 465")
    add("--report", type=Path, help="default build/gpu/run.json or sweep.json")
    add("--show", type=Path, metavar="FILE", help="run nothing, and print a stored report")
    args = parser.parse_args(argv)
    if args.show:
        return show_stored(args.show)
    if args.sweep and (args.peers or args.steps):
        parser.error("--peers and --steps would have no effect with --sweep")
    if args.peers and not (args.peers / "peers.py").is_file():
        parser.error(f"--peers is {args.peers}, but must be a folder with a peers.py")
    path = args.report or SITE.parent / f"{'sweep' if args.sweep else 'run'}.json"
    run = Run(path, args.seconds, args.rehearse)

    import torch

    if not (args.rehearse or torch.cuda.device_count()):
        parser.error(f"PyTorch {torch.__version__} sees no GPU: to rehearse, pass --rehearse")
    path.parent.mkdir(parents=True, exist_ok=True)
    # The steps let this one exception through, and tidy up after it.
    for number in (signal.SIGALRM, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # or JAX takes most of the GPU's memory
    os.environ["QKNORM_TEST_REHEARSAL"] = "1" if args.rehearse else ""
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(INDUCTOR_CACHE)
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    sys.stdout.reconfigure(line_buffering=True)

    if not run.step("build", 1, build):
        return 1
    work = {name: partial(benchmark, name, args) for name in ("op", "model", "tiles")}
    work["check"] = partial(test, f"cuda and ({CHECK})", 4)
    work["tests"] = partial(test, "cuda", WORKERS)
    shares = {name: share for name, share in STEPS.items() if name in (args.steps or STEPS)}
    shares, gone = {"compile": 0.5, "tiles": 0.5} if args.sweep else shares, 0.0
    timed = [name for name in ("model", "op", "tiles") if name in shares]  # the slowest first
    work["compile"] = partial(fill_caches, timed, args)
    for name, share in shares.items():
        gone += share / sum(shares.values())
        run.step(name, gone, work[name])
        if name == "check" and run.report["steps"][name]["state"] == "failed":
            print("The kernels failed the check, so no figure of theirs would mean anything")
            break
    print(f"The report is {path}")
    return 0 if all(step["state"] == "passed" for step in run.report["steps"].values()) else 1


if __name__ == "__main__":
    sys.exit(main())

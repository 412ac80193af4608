"""Build against this Python, run the GPU tests and then the benchmarks, and write one JSON report.

Nothing is installed from a network. The report is written again after each result, so a run that is
cut short keeps what it has. `make gpu` and `make sweep` call this.
"""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
SITE = ROOT / "build" / "gpu" / sys.implementation.cache_tag
TESTS = [
    *(f"tests/triton/test_triton{name}.py" for name in ("_cuda", "")),
    *(f"tests/op/test_{name}.py" for name in ("pitfalls", "memory", "conformance")),
]
ROUNDS = 5


class Run:
    """The report, and the steps that fill it in."""

    def __init__(self, path: Path, seconds: float, rehearses: bool) -> None:
        self.path, self.seconds, self.start = path, seconds, time.monotonic()
        self.report: dict[str, Any] = {
            "format": "qknorm-gpu-run",
            "version": 1,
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


def test(keep: Callable[..., None]) -> bool:
    import pytest

    result: dict[str, Any] = {"passed": 0, "skipped": 0, "failed": {}}

    class Counter:
        def pytest_runtest_logreport(self, report: Any) -> None:
            if report.failed:
                result["failed"][report.nodeid] = report.longreprtext[-2000:]
            elif report.skipped or report.when == "call":
                result[report.outcome] += 1
            keep(result)

    workers = f"--numprocesses={min(os.cpu_count() or 1, 14)}"
    options = ["-q", "--tb=short", "-pno:cacheprovider", "-k", "cuda", workers, "--dist=worksteal"]
    status = pytest.main([*options, *(str(ROOT / path) for path in TESTS)], [Counter()])
    if status == pytest.ExitCode.INTERRUPTED and not signal.getitimer(signal.ITIMER_REAL)[0]:
        raise KeyboardInterrupt
    return status == pytest.ExitCode.OK and result["passed"] > 0


def benchmark(name: str, rehearses: bool, keep: Callable[..., None]) -> bool:
    import torch

    from qknorm._cli.bench_tables import show
    from qknorm._tools.bench import gpu, suites

    device, setting = torch.device("cuda", 0), contextlib.nullcontext()
    if rehearses:
        import rehearsal

        device, setting = torch.device("cpu"), rehearsal.small_benchmarks()
    reports: list[dict[str, Any]] = []

    def note(report: dict[str, Any]) -> None:
        reports.append(report)
        keep(report)

    try:
        with setting:
            if name == "op":
                gpu.run(gpu.cases(), device, ROUNDS, note)
            elif name == "model":
                from qknorm._tools.bench import model

                cases = [c for c in model.CASES if (c.dtype, c.part) == ("bfloat16", "whole")]
                note(model.run(model.gemma_config(), cases, ROUNDS, device))
            else:
                suites.run(name, ROUNDS, device, note)
    finally:
        if reports:
            show(reports[-1])
    return not reports[-1].get("failed")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--sweep", action="store_true", help="try other tile sizes and warps instead"
    )
    parser.add_argument("--rehearse", action="store_true", help="without a GPU: see rehearsal.py")
    parser.add_argument("--seconds", type=float, default=465, help="when to stop; default 465")
    parser.add_argument("--report", type=Path, help="default build/gpu/run.json or sweep.json")
    args = parser.parse_args()
    path = args.report or SITE.parent / f"{'sweep' if args.sweep else 'run'}.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    run = Run(path, args.seconds, args.rehearse)
    # pytest and the benchmarks let this one exception through, and tidy up after it.
    for number in (signal.SIGALRM, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    # The tests import JAX, which would take most of the GPU's memory.
    os.environ |= {"JAX_PLATFORMS": "cpu", "QKNORM_TEST_REHEARSAL": "1" if args.rehearse else ""}
    sys.stdout.reconfigure(line_buffering=True)

    import torch

    if not (args.rehearse or torch.cuda.device_count()):
        parser.error(f"PyTorch {torch.__version__} sees no GPU: to rehearse, pass --rehearse")
    if not run.step("build", 1, build):
        return 1
    outcomes = [] if args.sweep else [run.step("tests", 0.5, test)]
    for name, share in [("tiles", 1)] if args.sweep else [("op", 0.9), ("model", 1)]:
        outcomes.append(run.step(name, share, partial(benchmark, name, args.rehearse)))
    print(f"The report is {path}")
    return 0 if all(outcomes) else 1


if __name__ == "__main__":
    sys.exit(main())

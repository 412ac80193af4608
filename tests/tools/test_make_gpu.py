"""The steps and the report of `make gpu`."""

import json
import subprocess
import sys
from pathlib import Path

import gpu as script
import pytest
import torch
from processes import output_of

from qknorm._cli.bench_tables import show

STORED = json.loads((Path(__file__).parents[1] / "formats" / "gpu-run-v1.json").read_text())


def test_a_step_that_is_cut_short_or_fails_keeps_what_it_has_and_the_next_one_runs(tmp_path):
    # pytest's workers may not run tests on the main thread, which alone gets signals.
    code = f"""
        import pathlib, signal, sys, time
        sys.path.insert(0, {str(Path(script.__file__).parent)!r})
        import gpu
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        run = gpu.Run(pathlib.Path({str(tmp_path / "run.json")!r}), 1000, False)
        run.step("slow", 0.001, lambda keep: (keep([1]), time.sleep(100), keep([1, 2])))
        run.step("late", 0.001, lambda keep: keep("never"))
        run.step("broken", 1, lambda keep: (keep("some"), 1 / 0))
        run.step("wrong", 1, lambda keep: False)
        run.step("right", 1, lambda keep: keep("all") or True)
    """
    output_of(code)
    report = json.loads((tmp_path / "run.json").read_text())
    assert {name: (s["state"], s["result"]) for name, s in report["steps"].items()} == {
        "slow": ("cut short", [1]),
        "late": ("cut short", None),
        "broken": ("failed", "some"),
        "wrong": ("failed", None),
        "right": ("passed", "all"),
    }
    assert "ZeroDivisionError" in report["steps"]["broken"]["error"]
    assert report.keys() == STORED.keys() and report["version"] == STORED["version"]
    assert report["steps"]["right"].keys() == STORED["steps"]["op"].keys()


def test_a_stored_runs_benchmarks_still_show(capsys):
    for step in ("op", "model"):
        show(STORED["steps"][step]["result"])
    assert "no GPU (a rehearsal)" in capsys.readouterr().out


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_with_no_gpu_it_stops_at_once_and_writes_nothing(tmp_path):
    command = [sys.executable, script.__file__, "--report", tmp_path / "run.json"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == 2 and "sees no GPU" in result.stderr and not [*tmp_path.iterdir()]

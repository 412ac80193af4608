"""The benchmark's bookkeeping. No test here depends on how long anything takes."""

import contextlib
import json
import sys
from pathlib import Path

import pytest
import rehearsal
import torch

from qknorm._cli import main
from qknorm._cli.bench_tables import show
from qknorm._frontends.torch import devices
from qknorm._kernels.cpu import kernel
from qknorm._kernels.triton.tiling import TUNINGS
from qknorm._tools import timing
from qknorm._tools.bench import gpu, monitor_cost, plot, tiles, torch_peers
from qknorm._tools.bench.grid import Case, Contender
from qknorm._tools.bench.inputs import Inputs
from qknorm._tools.bench.stub_driver import stub_driver
from qknorm._tools.bench.targets import cpu_targets, gpu_targets, judge

STORED, STORED_MODEL, STORED_GPU, STORED_SUITE = (
    json.loads((Path(__file__).parents[1] / "formats" / f"{name}-v1.json").read_text())
    for name in ("bench", "bench-model", "gpu-bench", "bench-suite")
)


def keeps_the_fields_of(stored, report):
    assert (report["format"], report["version"]) == (stored["format"], stored["version"])
    for new, old in [(report, stored), (report["rows"][0], stored["rows"][0])]:
        assert {key: type(new[key]) for key in old} == {key: type(old[key]) for key in old}


def test_a_run_has_every_peer_and_keeps_the_stored_format(small_benchmarks, tmp_path, capsys):
    assert main(["bench", "--rounds", "1", "--json", "--plot", str(tmp_path / "a.png")]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
    timed = {(row["op"], row["mode"]): set(row["seconds"]) for row in report["rows"]}
    common = {"qknorm", "copy", "transformers eager", "transformers compiled"}
    assert timed["qk_norm", "train"] == common | {"plain PyTorch compiled"}
    assert timed["qk_norm", "out"] == common | {"plain PyTorch compiled", "ONNX Runtime"}
    assert timed["rms_norm", "forward"] == common | {"F.rms_norm", "ONNX Runtime"}
    keeps_the_fields_of(STORED, report)


def test_the_model_benchmark_has_each_step_and_counts_what_is_saved(
    small_benchmarks, monkeypatch, capsys
):
    monkeypatch.setattr("qknorm._tools.bench.model.has_bfloat16_products", lambda: True)
    assert main(["bench", "--model", "--rounds", "1", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert [row["step"] for row in report["rows"]] == ["prefill", "decode", "train"] * 4
    saved = report["rows"][2]["saved_bytes"]
    assert 0 < saved["patched"] < saved["unpatched"]
    keeps_the_fields_of(STORED_MODEL, report)
    show(STORED_MODEL)
    assert f"{STORED_MODEL['rows'][2]['saving']:.1%}" in capsys.readouterr().out


def test_the_model_benchmark_skips_training_that_would_take_hours(
    small_benchmarks, monkeypatch, capsys
):
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: False, raising=False)
    assert main(["bench", "--model", "--rounds", "1", "--json"]) == 0
    out, err = capsys.readouterr()
    rows = json.loads(out)["rows"]
    assert [row["dtype"] for row in rows if row["step"] == "train"] == ["float32"] * 2
    assert len(rows) == 10
    assert "Skipped training in bfloat16" in err


GPU_CASES = [
    Case("qk_norm", "qwen3-8b", 1, 3, "bfloat16", ("forward", "backward", "train")),
    Case("qk_norm", "qwen3-8b", 1, 1, "bfloat16", ("forward", "graph")),
]
# Milliseconds on the stand-in clock. Each peer that is not listed takes 50.
GPU_TIMES = {
    ("qknorm", "forward"): 4,
    ("copy", "forward"): 3,
    ("qknorm", "backward"): 5,
    ("copy", "backward"): 4.5,
    ("qknorm", "train"): 10,
    ("plain PyTorch compiled", "train"): 12,
    ("qknorm", "graph"): 0.7,
    ("an empty kernel", "graph"): 0.5,
}


@pytest.fixture
def stand_in_gpu(monkeypatch):
    """The GPU benchmark's own steps, on a clock that gives each contender a time of its own."""
    timed = []

    @contextlib.contextmanager
    def setting(contender):
        timed.append((contender.name, contender.mode))
        with contender.setting():
            yield

    monkeypatch.setattr(gpu, "_when_idle", setting)
    monkeypatch.setattr(gpu, "_SCRATCH_BYTES", 4)
    monkeypatch.setattr(torch_peers, "_compile", lambda function: function)
    monkeypatch.setattr(rehearsal.Event, "elapsed_time", lambda *_: GPU_TIMES.get(timed[-1], 50))
    with rehearsal.clocks(), stub_driver():
        monkeypatch.setattr(devices, "GPU_TYPE", "cuda")  # so the C++ kernel gives the results
        yield lambda *on_case: gpu.run(GPU_CASES, torch.device("cpu"), 1, *on_case)
        monkeypatch.undo()


def test_the_gpu_benchmark_checks_times_and_judges(stand_in_gpu, capsys):
    rows_so_far = []
    report = stand_in_gpu(lambda report: rows_so_far.append(len(report["rows"])))
    assert rows_so_far == [3, 5] and not report["failed"]
    assert report["rows"][-1]["seconds"] == pytest.approx({"qknorm": 7e-6, "an empty kernel": 5e-6})
    found = [(t["value"], t["met"]) for t in report["targets"][:5]]
    expected = [(0.75, False), (0.9, True), (1.2, False), (1.2, True), (1.4, True)]
    assert found == [(pytest.approx(value), met) for value, met in expected]
    keeps_the_fields_of(STORED_GPU, report)
    show(report)
    assert "75%" in capsys.readouterr().out
    show(STORED_GPU)
    assert "100%" in capsys.readouterr().out


def test_a_call_from_python_is_judged_by_the_hosts_clock():
    row = {
        "op": "qk_norm",
        "model": "gemma3-4b",
        "dtype": "bfloat16",
        "tokens": 1,
        "mode": "forward",
    }
    row["seconds"] = {"qknorm": 1, "transformers eager": 100}
    row["host_seconds"] = {"qknorm": 10, "transformers eager": 40}
    assert [(t["value"], t["met"]) for t in judge(gpu_targets([row]))] == [(4, False)]


def test_a_gpu_row_fails_if_plain_code_would_run(stand_in_gpu, monkeypatch, capsys):
    kernel.clear_cache()
    monkeypatch.setattr(devices, "why_no_kernel", lambda device_type: "Triton 3.5 is too old")
    report = stand_in_gpu()
    assert not report["rows"] and not report["targets"] and len(report["failed"]) == 2
    monkeypatch.setattr("qknorm._cli.bench._gpu", lambda name: None)
    monkeypatch.setattr("qknorm._cli.bench._measure", lambda *arguments: report)
    assert main(["bench", "--device", "cuda"]) == 1
    assert "FAILED torch qk_norm qwen3-8b 1x3 bfloat16: plain" in capsys.readouterr().out


def test_the_cpu_benchmark_stops_if_plain_code_would_run(small_benchmarks, monkeypatch, capsys):
    kernel.clear_cache()
    monkeypatch.setattr(devices, "why_no_kernel", lambda device_type: "PyTorch 2.9 is too old")
    assert main(["bench", "--rounds", "1"]) == 2 and "2.9 is too old" in capsys.readouterr().err


def test_the_sweep_names_the_tuning_that_is_fastest_over_all_shapes():
    now = str(TUNINGS["backward"])
    rows = [
        {"mode": "backward", "seconds": {now: 8, "uneven": 2, "even": 4}},
        {"mode": "backward", "seconds": {now: 8, "uneven": 16, "even": 4}},
    ]
    (found,) = judge(tiles.targets(rows))
    assert found["measure"].endswith(", even") and found["value"] == pytest.approx(2)


def test_the_monitors_cost_counts_one_measured_step_in_a_hundred():
    rows = [{"case": "a", "seconds": {"plain": 2, "measured": 3, "hooks alone": 0.01}}]
    assert judge(monitor_cost.targets(rows))[0]["value"] == pytest.approx(0.995)


@pytest.mark.parametrize(("suite", "rows"), [("host", 2), ("norms", 8)])
def test_a_suite_keeps_the_stored_format(suite, rows, small_benchmarks, monkeypatch, capsys):
    monkeypatch.setattr("qknorm._tools.bench.host.GPU_MODELS", ["gemma3-4b"])
    assert main(["bench", "--suite", suite, "--rounds", "1", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert len(report["rows"]) == rows
    keeps_the_fields_of(STORED_SUITE, report)
    show(STORED_SUITE)
    assert "a plain Triton launch" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--device", "tpu"], "must be cpu, cuda or cuda:N"),
        (["--device", "cuda:99"], "but PyTorch"),
        (["--device", "cuda", "--full"], "--full would have no effect"),
        (["--suite", "tiles"], "--suite tiles needs cuda"),
        (["--suite", "host", "--full"], "--full would have no effect"),
        (["--model", "--plot", "a.png"], "--plot would have no effect"),
    ],
)
def test_flags_that_do_not_fit_are_named(flags, message, capsys):
    assert main(["bench", *flags]) == 2 and message in capsys.readouterr().err


def test_a_missing_peer_is_listed_as_skipped(small_benchmarks, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert main(["bench", "--rounds", "1"]) == 0
    assert "Skipped ONNX Runtime: onnxruntime is not installed" in capsys.readouterr().out


def test_a_stored_report_still_shows_and_plots(capsys):
    show(STORED)
    assert "qk_norm 4b 1x2048 bfloat16" in capsys.readouterr().out
    assert len(plot.figure(STORED).axes) == 6


@pytest.mark.parametrize("spoil", [lambda y: 1.1 * y, lambda y: y * torch.nan])
def test_a_contender_with_a_wrong_result_stops_the_run(spoil):
    inputs = Inputs(Case("qk_norm", "gemma3-1b", 1, 3, "bfloat16"))
    q, k = inputs.formula(*inputs.xs, *inputs.weights)
    inputs.check(Contender("right", "forward", lambda: (q, k)))
    with pytest.raises(ArithmeticError, match=r"cheat \(forward\) is wrong"):
        inputs.check(Contender("cheat", "forward", lambda: (q, spoil(k))))


def test_targets_take_the_worst_case_and_the_geometric_mean():
    row = STORED["rows"][0] | {"mode": "out", "dtype": "float32", "tokens": 512, "bytes": 10**7}
    rows = [
        row | {"seconds": {"qknorm": 1, "copy": 1, "transformers eager": 10, "other": 0.5}},
        row | {"seconds": {"qknorm": 3, "copy": 2, "transformers eager": 270, "other": 96}},
    ]
    found = {
        t["measure"]: (t["value"], t["met"])
        for t in judge(cpu_targets({"rows": rows, "growth": {}}))
    }
    assert found == {
        "time over the limit, forward with out=, float32": (1.5, False),
        "qk_norm, speed-up over transformers eager, mean": (pytest.approx(30), True),
        "qk_norm, speed-up over the fastest peer, mean": (pytest.approx(4), True),
        "qk_norm, speed-up over the fastest peer, least": (0.5, False),
    }


def test_contenders_take_turns_and_get_their_time_per_call(monkeypatch):
    now, order = [0.0], []
    monkeypatch.setattr(timing.time, "perf_counter", lambda: now[0])

    def taking(name, seconds):
        def function():
            now[0] += seconds
            order.extend([name] if order[-1:] != [name] else [])

        return function

    times = timing.interleaved({"a": taking("a", 1e-5), "b": taking("b", 2e-3)}, rounds=3)
    assert times == pytest.approx({"a": 1e-5, "b": 2e-3}) and order == ["a", "b", "a", "b"]

"""The benchmark's bookkeeping. No test here depends on how long anything takes."""

import contextlib
import importlib
import json
import sys
from pathlib import Path
from unittest import mock

import pytest
import rehearsal
import torch

from qknorm._cli import main
from qknorm._cli.bench_tables import show
from qknorm._frontends.torch import devices
from qknorm._kernels.cpu import kernel
from qknorm._kernels.triton.tiling import TUNINGS
from qknorm._tools import timing
from qknorm._tools.bench import (
    contenders,
    cpu,
    gpu,
    monitor_cost,
    openvino_peer,
    pairs,
    per_byte,
    plot,
    serving,
    sweep,
    tiles,
    torch_peers,
)
from qknorm._tools.bench.forms import OTHERS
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


def test_a_full_run_has_every_peer_and_target_and_keeps_the_stored_format(
    small_benchmarks, tmp_path, capsys
):
    flags = ["--full", "--rounds", "1", "--json", "--plot", str(tmp_path / "a.png")]
    assert main(["bench", *flags]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
    rows = [row for row in report["rows"] if row["framework"] == "torch"]
    timed = {(row["op"], row["model"], row["mode"]): set(row["seconds"]) for row in rows}
    ours, forward = {"qknorm", "copy"}, {"ONNX Runtime", "OpenVINO"}
    gemma, plain = {"transformers eager", "transformers compiled"}, {"plain PyTorch compiled"}
    assert timed["qk_norm", "gemma3-1b", "train"] == ours | gemma | plain
    assert timed["qk_norm", "gemma3-1b", "out"] == ours | gemma | plain | forward
    assert timed["qk_norm", "flux", "forward"] == ours | plain | forward
    assert timed["rms_norm", "gemma3-1b", "forward"] == ours | gemma | forward | {"F.rms_norm"}
    bounds = {"<= 1.3", "<= 1.8", "<= 2", "<= 3.5", "<= 1.1", "<= 1.15", ">= 2", ">= 3.5", ">= 1.5"}
    assert bounds <= {target["target"] for target in report["targets"]}
    keeps_the_fields_of(STORED, report)
    show(report)
    assert f"{report['suites']['serving'][0]['ratios']['qknorm']:.2f}x" in capsys.readouterr().out


@pytest.mark.parametrize("model", OTHERS)
def test_every_contender_computes_each_form(model, monkeypatch):
    """Each is checked against the benchmark's formula, which our own kernel must agree with."""
    monkeypatch.setattr(torch_peers, "_compile", lambda function: function)
    inputs, skipped = Inputs(Case("qk_norm", model, 2, 3, "float32")), {}
    names = {c.name for c in contenders._checked(cpu._SOURCES["torch"], inputs, skipped, KeyError)}
    assert {"qknorm", "plain PyTorch compiled", "ONNX Runtime", "OpenVINO"} <= names and not skipped
    (request,) = openvino_peer.requests(inputs)
    graph = request.get_compiled_model().get_runtime_model()
    nodes = {node.get_rt_info()["layerType"].astype(str) for node in graph.get_ops()}
    assert nodes & {"RMS", "MVN"} and ("RoPE" in nodes) == inputs.rotates


def test_openvino_is_kept_from_its_telemetry(tmp_path, monkeypatch):
    package = tmp_path / "openvino_telemetry"
    package.mkdir()
    (package / "backend.py").write_text("backend_ga4 = None")
    (package / "__init__.py").write_text("from unittest.mock import Mock\nTelemetry = Mock()")
    openvino_peer.import_without_telemetry()
    monkeypatch.syspath_prepend(tmp_path)

    def events_on_import(load):
        with mock.patch.dict(sys.modules):
            for name in [
                n for n in sys.modules if n == "openvino" or n.startswith("openvino.tools")
            ]:
                del sys.modules[name]
            load()
            return importlib.import_module("openvino_telemetry").Telemetry().send_event.call_count

    assert events_on_import(openvino_peer.import_without_telemetry) == 0
    assert events_on_import(lambda: importlib.import_module("openvino")) > 0


def test_a_pairing_is_judged_by_its_rounds_ratios_per_byte(monkeypatch):
    times = {"gemma": iter([1, 10, 2]), "ours": iter([3, 30, 100])}
    monkeypatch.setattr(pairs, "_short_turn", lambda function: function())
    entries = {
        name: pairs.Entry(Contender(name, "out", times[name].__next__), size)
        for name, size in (("gemma", 100), ("ours", 200))
    }
    (row,) = pairs.time_pairings([pairs.Pairing({}, entries)], 3)
    assert row["seconds"] == {"gemma": 2, "ours": 30} and row["ratios"] == pytest.approx(
        {"ours": 1.5}
    )


def verdicts(targets):
    return [(t["value"], t["met"]) for t in judge(targets)]


def test_the_suites_hold_each_row_to_its_own_bound():
    rows = [
        {"place": "in the cache", "head_dim": d, "ratios": {"qknorm": ratio}}
        for d, ratio in ((96, 1.4), (128, 1.0), (72, 1.7))
    ]
    assert verdicts(per_byte.targets(rows)) == [(1.4, False), (1.7, True)]
    rows = [
        {"model": model, "dtype": dtype, "mode": "out", "ratios": {"avx2": ratio}}
        for model, dtype, ratio in [
            ("d40", "float32", 2.1),
            ("d48", "float32", 1),
            ("d40", "bfloat16", 3),
            ("gemma3-4b", "float16", 1.2),
        ]
    ]
    assert verdicts(sweep.targets(rows)) == [(2.1, False), (3, True), (1.2, False)]
    rows = [
        {"seconds": {yardstick: 1}, "ratios": {"qknorm": ratio}}
        for yardstick, ratio in (("copy", 1.1), (serving.APART, 0.25), (serving.APART, 0.8))
    ]
    assert verdicts(serving.targets(rows)) == [(1.1, True), (1.25, False)]


def test_the_model_benchmark_has_each_step_and_counts_what_is_saved(
    small_benchmarks, monkeypatch, capsys
):
    monkeypatch.setattr("qknorm._tools.bench.patched.has_bfloat16_products", lambda: True)
    assert main(["bench", "--model", "gemma", "--rounds", "1", "--json"]) == 0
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
    assert main(["bench", "--model", "gemma", "--rounds", "1", "--json"]) == 0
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


@pytest.mark.parametrize(("suite", "rows"), [("host", 2), ("norms", 8), ("forms", 16)])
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
    for check in (inputs.check, inputs.check_last_tokens):
        with pytest.raises(ArithmeticError, match=r"cheat \(forward\) is wrong"):
            check(Contender("cheat", "forward", lambda: (q, spoil(k))))


def test_targets_take_the_worst_case_and_the_geometric_mean():
    decode = STORED["rows"][0]
    rows = [
        decode | {"seconds": {"qknorm": 3, "copy": 1, "transformers eager": 10, "other": 1.5}},
        decode | {"tokens": 9, "seconds": {"qknorm": 3, "copy": 0.1, "other": 96}},
    ]
    found = verdicts(cpu_targets({"rows": rows, "growth": {"extra_megabytes": 1}}))
    assert found == [(pytest.approx(4), True), (0.5, False), (3, False), (1, True)]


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

"""The benchmark's bookkeeping. No test here depends on how long anything takes."""

import json
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

from qknorm._cli import bench as command
from qknorm._cli import bench_gpu, bench_model, main
from qknorm._tools import timing
from qknorm._tools.bench import gpu, plot, torch_peers
from qknorm._tools.bench.grid import Case, Contender
from qknorm._tools.bench.inputs import Inputs
from qknorm._tools.bench.targets import judge

STORED, STORED_MODEL, STORED_GPU = (
    json.loads((Path(__file__).parents[1] / "formats" / f"{name}-v1.json").read_text())
    for name in ("bench", "bench-model", "gpu-bench")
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
    bench_model.show(STORED_MODEL)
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


def gpu_report_from_the_cpu():
    """The GPU benchmark's own steps, with a stand-in clock on which every call takes 2 ms."""
    event = mock.Mock(**{"query.return_value": False, "elapsed_time.return_value": 2.0})
    with (
        mock.patch.multiple(torch.cuda, Event=lambda **_: event, synchronize=lambda: None),
        mock.patch.multiple(
            gpu, _SCRATCH_BYTES=4, TARGET_TOKENS=3, describe_gpu=lambda _: "a stand-in"
        ),
        mock.patch.object(torch_peers, "_compile", lambda function: function),
    ):
        return gpu.run([Case("qk_norm", "gemma3-1b", 1, 3, "float32")], torch.device("cpu"), 1)


def test_the_gpu_benchmark_checks_times_and_judges(capsys):
    report = gpu_report_from_the_cpu()
    assert [row["seconds"]["qknorm"] for row in report["rows"]] == [0.002] * 3
    assert [(t["value"], t["met"]) for t in report["targets"]] == [(1, True)] * 3
    keeps_the_fields_of(STORED_GPU, report)
    bench_gpu.show(STORED_GPU)
    assert "100%" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--device", "tpu"], "must be cpu, cuda or cuda:N"),
        (["--device", "cuda:99"], "but PyTorch"),
        (["--device", "cuda", "--full"], "--full would have no effect"),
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
    command.show(STORED)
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
    found = {t["measure"]: (t["value"], t["met"]) for t in judge({"rows": rows, "growth": {}})}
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

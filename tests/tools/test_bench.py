"""The benchmarks' runner, table and command. No test here depends on how long anything takes."""

import importlib
import json
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch

from qknorm._cli import main
from qknorm._frontends.torch import devices
from qknorm._kernels.cpu import kernel
from qknorm._tools import timing
from qknorm._tools.bench import graph_peers, models, ours, runner, suites
from qknorm._tools.bench.case import Case, Contender, Unavailable
from qknorm._tools.bench.forms import FORMS, HEAD_SIZES
from qknorm._tools.bench.inputs import Inputs
from qknorm._tools.bench.runner import Benchmark, Method

STORED = json.loads((Path(__file__).parents[1] / "formats" / "bench-v2.json").read_text())
CASE = Case("gemma3-1b", "bfloat16", ("forward", "out", "train"), tokens=3)
ONCE = Method(lambda function: 1.0, together=False)

pytestmark = pytest.mark.usefixtures("small_benchmarks")


def measured(capsys, *flags):
    assert main(["bench", *flags, "--rounds", "1", "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def report_of(*benchmarks, rounds=1, device="cpu"):
    return list(runner.run(runner.pieces(benchmarks), rounds, device))[-1]


def test_a_full_run_has_every_peer_and_target_and_keeps_the_stored_format(tmp_path, capsys):
    report = measured(capsys, "--full", "--plot", str(tmp_path / "a.png"))
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
    rows = [row for row in report["rows"] if row["benchmark"] == "the op"]
    timed = {(row["op"], row["model"], row["mode"]): set(row["seconds"]) for row in rows}
    own, forward = {"qknorm", "copy"}, {"ONNX Runtime", "OpenVINO"}
    gemma, plain = {"transformers eager", "transformers compiled"}, {"plain PyTorch compiled"}
    avx2 = {"qknorm, AVX2"} if kernel.selected_isa() == "avx512" else set()
    views = {"qknorm, transposed", "qknorm, packed QKV"}
    assert timed["qk_norm", "gemma3-4b", "train"] == own | gemma | plain | avx2
    assert timed["qk_norm", "gemma3-4b", "out"] == own | gemma | plain | forward | avx2 | views
    assert timed["qk_norm", "phi-2", "forward"] == own | plain | forward
    assert timed["rms_norm", "gemma3-4b", "forward"] == own | gemma | forward | {"F.rms_norm"}
    titles = {row["benchmark"] for row in report["rows"]} - {"in JAX"}
    assert {target["measure"].partition(": ")[0] for target in report["targets"]} == titles
    for new, old in [(report, STORED), (rows[0], STORED["rows"][0])]:
        assert {key: type(new[key]) for key in old} == {key: type(old[key]) for key in old}
    assert (report["format"], report["version"]) == (STORED["format"], STORED["version"])


def test_the_bounds_of_each_suite():
    bounds = {
        name: [f"{t.relation} {t.bound}" for benchmark in suite for t in benchmark.targets]
        for name, suite in suites.SUITES.items()
        if name != "tiles"
    }
    assert {name: ", ".join(found) for name, found in bounds.items()} == {
        "default": ">= 3.5, >= 1.5, <= 2",
        "peers": ">= 3.5, >= 1.5, <= 2",
        "forms": "<= 1.3, <= 1.8, <= 1.3, <= 1.8",
        "sweep": "<= 2, <= 3.5, <= 1.1, <= 1.1",
        "cache": ">= 2, <= 1.15",
        "serving": "<= 1.1, <= 1.1, <= 1.3, >= 3, <= 1.1",
        "memory": "< 2",
        "norms": "",
        "host": "<= 1.5",
        "monitor": "< 1",
        "gemma": ">= 1.1, >= 0.25, >= 1.1, >= 0.25, >= 1.15, >= 0.25" + ", >= 1, >= 0" * 3,
        "flux": ">= 8, >= 0.2, >= 1",
        "wan": ">= 8, >= 0.2, >= 1",
        "vit": ">= 8, >= 0, >= 1",
        "gpu": ">= 0.9, >= 0.85, >= 1, <= 1.5, >= 5, >= 1.5, >= 1",
    }


SOME = {"lumina-next", "hunyuan", "stablelm-2", "vit-b", "qwen3-8b/yarn", "qwen3-8b/m-rope"}
SOME |= {"flux/full-table", "qwen3-8b/full-table"}


@pytest.mark.parametrize(
    "model",
    [
        pytest.param(name, marks=() if name in SOME else pytest.mark.exhaustive)
        for name in FORMS
        if name not in HEAD_SIZES
    ],
)
def test_every_contender_computes_each_form(model):
    """Each is checked against the benchmark's formula, which our own kernel must agree with."""
    case = replace(CASE, model=model, dtype="float32", batch=2)
    report = report_of(Benchmark("", [case], ONCE, suites.COPY, (), suites.CPU_PEERS))
    wanted = {"qknorm", "plain PyTorch compiled", "ONNX Runtime", "OpenVINO"}
    assert wanted <= report["rows"][0]["seconds"].keys() and not report["skipped"]
    (contender,) = graph_peers.openvino(Inputs(case))
    graph = contender.run.func.__self__.get_compiled_model().get_runtime_model()
    nodes = {node.get_rt_info()["layerType"].astype(str) for node in graph.get_ops()}
    # Its RMS node takes no weight for each head. No suite times it on those forms.
    assert bool(nodes & {"RMS", "MVN"}) != model.endswith("/per-head")
    assert ("RoPE" in nodes) == bool(case.form.rope)


def test_openvino_is_kept_from_its_telemetry(tmp_path, monkeypatch):
    package = tmp_path / "openvino_telemetry"
    package.mkdir()
    (package / "backend.py").write_text("backend_ga4 = None")
    (package / "__init__.py").write_text("from unittest.mock import Mock\nTelemetry = Mock()")
    graph_peers.import_without_telemetry()
    monkeypatch.syspath_prepend(tmp_path)

    def events_on_import(load):
        with mock.patch.dict(sys.modules):
            for name in [
                n for n in sys.modules if n == "openvino" or n.startswith("openvino.tools")
            ]:
                del sys.modules[name]
            load()
            return importlib.import_module("openvino_telemetry").Telemetry().send_event.call_count

    assert events_on_import(graph_peers.import_without_telemetry) == 0
    assert events_on_import(lambda: importlib.import_module("openvino")) > 0


def scripted(name, *times, mode="out", calls=1):
    """A contender that returns its own times, after one for the warm-up."""
    return Contender(name, mode, iter([0, *times]).__next__, None, calls=calls)


def scripted_rows(*contenders, modes=("out",), rounds=1, **method):
    how, case = Method(lambda function: function(), **method), replace(CASE, modes=modes)
    return report_of(Benchmark("", [case], how, [lambda _: contenders]), rounds=rounds)["rows"]


@pytest.mark.parametrize(("paired", "ratio"), [(True, 1.5), (False, 7.5)])
def test_a_ratio_is_of_single_rounds_if_paired_and_counts_the_work(paired, ratio):
    contenders = scripted("gemma", 1, 10, 2), scripted("ours", 3, 30, 100, calls=2)
    (row,) = scripted_rows(*contenders, rounds=3, paired=paired)
    assert row["seconds"] == {"gemma": 2, "ours": 15}
    assert row["ratios"] == {"gemma": 1, "ours": ratio}
    assert row.get("range") == ([1.5, 25] if paired else None)


def test_another_form_is_timed_by_the_byte_on_the_same_memory():
    inputs = Inputs(replace(CASE, modes=("out",)).sized(30_000))
    (other,) = ours.another_form(inputs, "gemma3-27b")
    assert other.calls == 3 * (32 + 16) * 128 / (12 * (4 + 1) * 256)
    assert other.run()[0].data_ptr() == inputs.outs[0].data_ptr()


def test_a_peer_enters_at_its_best():
    contenders = [
        scripted(name, time, mode=mode)
        for name, times in {"copy": (1, 2), "qknorm": (3, 4), "a": (5, 6), "b": (9, 8)}.items()
        for mode, time in zip(("forward", "out"), times, strict=True)
    ]
    forward, out = scripted_rows(*contenders, scripted("b", 7), modes=("forward", "out"))
    assert forward["seconds"] == {"copy": 1, "qknorm": 3, "a": 5, "b": 9}
    assert out["seconds"] == {"copy": 2, "qknorm": 4, "a": 5, "b": 7}


def row_with(tokens=9, **ratios):
    fields = {"op": "qk_norm", "mode": "forward", "tokens": tokens}
    return fields | {"baseline": "copy", "subject": "qknorm", "ratios": {"copy": 1} | ratios}


def verdicts(suite, rows):
    targets = suites.SUITES[suite][0].targets
    return [(found["value"], found["met"]) for target in targets for found in target(rows)]


def test_targets_take_the_worst_case_and_the_geometric_mean():
    rows = [row_with(1, qknorm=3, eager=10, other=1.5), row_with(qknorm=30, other=960)]
    rows += [row_with(qknorm=1, other=0.1) | {"op": "rms_norm"}, row_with(qknorm=1)]
    rows[1]["ratios"]["qknorm, AVX2"] = 1  # which is no peer
    assert verdicts("default", rows) == [(pytest.approx(4), True), (0.5, False), (3, False)]


def test_every_instruction_set_is_held_to_the_bound_of_the_sweep():
    rows = [row_with(qknorm=0.5, **{"qknorm, AVX2": 2.1}), row_with(qknorm=1)]
    assert verdicts("sweep", rows) == [(2.1, False)]


def test_the_monitors_cost_counts_one_measured_step_in_a_hundred():
    names = [contender.name for contender in models.monitored(suites.SUITES["monitor"][0].cases[0])]
    row = {"ratios": dict(zip(names, (1, 1.5, 0.005), strict=True))}
    assert verdicts("monitor", [row]) == [(pytest.approx(0.995), True)]


@pytest.mark.parametrize(
    ("index", "steps"), [(0, 1), pytest.param(1, 1, marks=pytest.mark.exhaustive), (2, 1), (4, 8)]
)
def test_the_monitor_measures_only_the_steps_that_are_called_so(index, steps, monkeypatch):
    made, (benchmark,) = [], suites.SUITES["monitor"]

    def monitor(*arguments, real=models.monitor, **options):
        made.append(real(*arguments, **options))
        return made[-1]

    monkeypatch.setattr(models, "monitor", monitor)
    loader = "transformers.AutoModelForCausalLM.from_pretrained"
    monkeypatch.setattr(loader, lambda *_, **__: models.build("gemma3-270m"))
    report = report_of(benchmark._replace(cases=[benchmark.cases[index]]))
    assert sorted(len(each.records) for each in made) == [0, steps, steps]  # the warm-up counts
    assert len(report["targets"]) == 1


def spoiled(spoil, mode):
    def source(inputs):
        (own,) = (contender for contender in ours.qknorm(inputs) if contender.mode == mode)
        yield own._replace(name="cheat", run=lambda: spoil(*own.run()))

    return source


@pytest.mark.parametrize("method", [ONCE, ONCE._replace(together=True)])
@pytest.mark.parametrize("spoil", [lambda q, k: (q, 1.1 * k), lambda q, k: (q * torch.nan, k)])
def test_a_peer_with_a_wrong_result_stops_the_run(method, spoil):
    benchmark = Benchmark("", [CASE], method, suites.COPY, (), {"": spoiled(spoil, "forward")})
    with pytest.raises(ArithmeticError, match=r"cheat \(forward\) is wrong"):
        report_of(benchmark)


def test_a_wrong_gradient_and_an_unwritten_output_stop_the_run():
    def idle(inputs):
        yield Contender("cheat", "out", lambda: inputs.outs)

    for source in (spoiled(lambda *found: [*found[:-1], 1.1 * found[-1]], "train"), idle):
        with pytest.raises(ArithmeticError, match="cheat"):
            report_of(Benchmark("", [CASE], ONCE, [*suites.COPY, source]))


def test_values_that_miss_the_cache_stop_the_run(monkeypatch):
    def without_values(q, k, v, *weights, real=ours.qk_norm_into_cache, **options):
        real(q, k, k, *weights, **options)

    monkeypatch.setattr(ours, "qk_norm_into_cache", without_values)
    with pytest.raises(ArithmeticError, match="the cached values differ"):
        report_of(*suites.SUITES["cache"])


def test_the_cpu_benchmark_stops_if_plain_code_would_run(monkeypatch, capsys):
    kernel.clear_cache()
    monkeypatch.setattr(devices, "why_no_kernel", lambda device_type: "PyTorch 2.9 is too old")
    assert main(["bench", "--rounds", "1"]) == 2 and "2.9 is too old" in capsys.readouterr().err


def test_what_cannot_run_is_listed_as_skipped(monkeypatch):
    def unable(inputs):
        raise Unavailable("no reason")

    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    peers = {name: suites.CPU_PEERS[name] for name in ("ONNX Runtime", "transformers eager")}
    report = report_of(
        Benchmark("one", [CASE], ONCE, [unable]),
        Benchmark("", [CASE], ONCE, suites.COPY, (), peers),
    )
    assert report["skipped"] == {
        f"one: {CASE}": "no reason",
        "ONNX Runtime": "onnxruntime is not installed",
    }
    assert [*report["rows"][0]["seconds"]] == ["copy", "qknorm", "transformers eager"]


@pytest.fixture
def fast_products(monkeypatch):
    def choose(is_fast):
        monkeypatch.setattr(models.private, "is_mkldnn_bf16_supported", lambda: is_fast)
        monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)

    return choose


def test_each_model_has_its_steps_and_its_memory(fast_products, capsys):
    fast_products(True)
    rows = measured(capsys, "--model")["rows"]
    steps = [(op, mode) for mode in ("prefill", "decode", "train") for op in ("whole", "layers")]
    parts = [("stage", "forward")] * 2 + [("block", "forward")] * 2
    assert [(row["op"], row["mode"]) for row in rows] == 2 * steps + 3 * parts
    saved = [row["saved_bytes"] for row in rows if "saved_bytes" in row and row["model"] != "vit-l"]
    assert len(saved) == 8 and all(0 < x["patched"] < 0.95 * x["unpatched"] for x in saved)


def test_what_would_take_hours_in_bfloat16_is_skipped(fast_products, capsys):
    fast_products(False)
    report = measured(capsys, "--model", "gemma", "vit")
    left = {(row["op"], row["mode"]) for row in report["rows"] if row["dtype"] == "bfloat16"}
    assert {mode for _, mode in left} == {"prefill", "decode", "forward"}
    assert ("block", "forward") not in left and len(report["skipped"]) == 3


def test_a_missing_library_is_skipped_unless_its_block_was_asked_for(monkeypatch, capsys):
    for suite in ("gemma", "flux", "wan"):
        monkeypatch.setitem(suites.SUITES, suite, [])
    for name in ["timm", *(name for name in sys.modules if name.startswith("timm."))]:
        monkeypatch.setitem(sys.modules, name, None)
    report = measured(capsys, "--model")
    assert not report["rows"] and len(report["skipped"]) == 4
    assert main(["bench", "--model", "vit"]) != 0
    assert "pip install timm" in capsys.readouterr().err


def test_what_is_saved_counts_each_storage_once_and_no_weight():
    model, x = torch.nn.Linear(8, 8), torch.ones(5, 8, requires_grad=True)
    found = models.saved_bytes(model, lambda m: m(x) + m(x).exp())
    assert found == {"saved_bytes": 2 * x.nbytes}  # x, and the result of exp


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can reset a process's peak")
def test_the_peak_shows_a_temporary_array(monkeypatch):
    def wasteful(*arguments, real=ours.qk_norm, **options):
        torch.ones(10_000_000)
        return real(*arguments, **options)

    monkeypatch.setattr(ours, "qk_norm", wasteful)
    (verdict,) = report_of(*suites.SUITES["memory"])["targets"]
    assert 30 < verdict["value"] < 50 and not verdict["met"]


@pytest.mark.parametrize(
    ("suite", "baseline"),
    [("host", "a plain Triton launch and two allocations"), ("norms", "gemma3-4b")],
)
def test_a_suite_has_its_baseline(suite, baseline, capsys):
    rows = measured(capsys, "--suite", suite)["rows"]
    assert {(row["baseline"], row["subject"]) for row in rows} == {(baseline, "qknorm")}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--device", "tpu"], "must be cpu, cuda or cuda:N"),
        (["--device", "cuda:99"], "but PyTorch"),
        (["--device", "cuda", "--full"], "--full would have no effect"),
        (["--suite", "tiles"], "--suite tiles needs cuda"),
        (["--suite", "host", "--full"], "--full would have no effect"),
        (["--model", "--plot", "a.png"], "--plot would have no effect"),
        (["--show", "a.json", "--rounds", "3"], "--rounds would have no effect"),
        (["--rounds", "0"], "--rounds"),
    ],
)
def test_flags_that_do_not_fit_are_named(flags, message, capsys):
    assert main(["bench", *flags]) == 2 and message in capsys.readouterr().err


def test_contenders_alternate_and_get_their_time_per_call(monkeypatch):
    now, order = [0.0], []
    monkeypatch.undo()
    monkeypatch.setattr(timing.time, "perf_counter", lambda: now[0])

    def taking(name, seconds):
        def function():
            now[0] += seconds
            order.extend([name] if order[-1:] != [name] else [])

        return function

    times = timing.interleaved({"a": taking("a", 1e-5), "b": taking("b", 2e-3)}, rounds=3)
    assert times == pytest.approx({"a": 1e-5, "b": 2e-3}) and order == ["a", "b", "a", "b"]

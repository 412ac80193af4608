"""The steps, the cases and the report of `make gpu`, with stand-ins for the GPU and the peers."""

import contextlib
import json
import re
import subprocess
import sys
import warnings
from dataclasses import replace
from pathlib import Path
from unittest import mock

import gpu as script
import gpu_cases
import pytest
import rehearsal
import torch
from processes import output_of

from qknorm._cli import main
from qknorm._frontends.torch import devices
from qknorm._kernels.cpu import kernel
from qknorm._kernels.triton import binaries, tiling
from qknorm._tools import timing
from qknorm._tools.bench import gpu, models, ours, runner, tiles, torch_peers
from qknorm._tools.bench.case import Contender

FORMATS = Path(__file__).parents[1] / "formats"
STORED = json.loads((FORMATS / "gpu-run-v2.json").read_text())
PEERS = """
import torch

def stage(x, weight, cos, sin, eps):
    y = torch.nn.functional.rms_norm(x.float(), x.shape[-1:], weight.float(), eps)
    n = cos.shape[-1]
    a, b = y[..., :n].chunk(2, -1)
    turned = y[..., :n] * cos[..., None, :] + torch.cat([-b, a], -1) * sin[..., None, :]
    return torch.cat([turned, y[..., n:]], -1).to(x.dtype)

def out_of_place(qkv, hq, hk, d, qw, kw, positions, base, interleaved, eps):
    if interleaved:
        raise NotImplementedError
    angles = (positions[:, None] * base ** -(torch.arange(0, d, 2) / d)).tile(2)
    xs = qkv.view(len(qkv), -1, d).split([hq, hk, hk], 1)
    return lambda: [stage(x, w, angles.cos(), angles.sin(), eps) for x, w in zip(xs, (qw, kw))]

def in_place(qkv, hq, hk, d, *rest):
    run, heads = out_of_place(qkv, hq, hk, d, *rest), qkv.view(len(qkv), -1, d)
    return lambda: heads[:, : hq + hk].copy_(torch.cat(run(), 1))

def training(q, k, qw, kw, cos, sin, eps):
    return stage(q, qw, cos, sin, eps), stage(k, kw, cos, sin, eps)

INFERENCE = {"server": in_place, "idle": lambda *arguments: lambda: None}
OUT_OF_PLACE = {"server": out_of_place}
TRAINING = {"axolotl": training, "liger": training}
"""
# Milliseconds on the stand-in clock. Each contender that is not listed takes 50.
TIMES = {
    ("qknorm", "forward"): 4,
    ("copy", "forward"): 3,
    ("qknorm", "backward"): 5,
    ("copy", "backward"): 4.5,
    ("qknorm", "train"): 10,
    ("axolotl", "train"): 12,
    ("qknorm", "graph"): 0.7,
    ("an empty kernel", "graph"): 0.5,
    ("server", "graph"): 0.63,
}


@pytest.fixture
def run(monkeypatch):
    """A rehearsal of the cases that `keep` picks, on a clock that gives each contender its time."""
    timed = []

    @contextlib.contextmanager
    def setting(contender, real=runner._setting):
        timed.append((contender.name, contender.mode))
        with real(contender):
            yield

    def run(benchmarks, keep=lambda case: True, *, compiles=False):
        chosen = [b._replace(cases=[*filter(keep, b.cases)]) for b in benchmarks]
        with rehearsal.gpu_machine(), pytest.MonkeyPatch.context() as patch:
            if not compiles:
                patch.setattr(devices, "GPU_TYPE", "cuda")  # so only the C++ kernel is reached
                patch.setattr(torch_peers, "compiled", lambda function: function)
            pieces = runner.pieces(map(rehearsal.shortened, chosen))
            return list(runner.run(pieces, 1, rehearsal.DEVICE))[-1]

    monkeypatch.setattr(runner, "_setting", setting)
    monkeypatch.setattr(timing, "_wait_until_idle", lambda: None)
    monkeypatch.setattr(timing.gc, "collect", lambda *generation: 0)
    monkeypatch.setattr(rehearsal.Event, "elapsed_time", lambda *_: TIMES.get(timed[-1], 50))
    yield run
    models._twins.cache_clear()


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "peers.py").write_text(PEERS)
    return tmp_path


def titled(benchmarks, *titles):
    return [benchmark for benchmark in benchmarks if benchmark.title in titles]


def test_every_form_has_every_length_and_the_bandwidth_comes_first():
    benchmarks = gpu_cases.op(None)
    cases = {(c.model, c.op, c.tokens, m) for b in benchmarks for c in b.cases for m in c.modes}
    for tokens in (1, 64, 2048, 16_384):
        for mode in ("forward", "backward", "train", "graph"):
            assert {(model, "qk_norm", tokens, mode) for model in gpu_cases.FORMS} <= cases
        assert {("qwen3-8b", "into_cache", tokens, mode) for mode in ("out", "graph")} <= cases
    assert benchmarks[0].title == "bandwidth" and len(gpu_cases.FORMS) == 15
    assert min(case.bytes for case in benchmarks[0].cases) >= 100e6


def test_the_op_is_checked_timed_and_judged_beside_the_folders_peers(run, folder):
    benchmarks = [b for b in gpu_cases.op(folder) if b.title != "JAX's plain code"]
    report = run(benchmarks, lambda case: (case.model, case.op) == ("qwen3-8b", "qk_norm"))
    found = [(t["value"], t["met"]) for t in report["targets"] if "host" not in t["measure"]]
    expected = [(0.75, False), (0.9, True), (0.9, False), (1.4, True), (1.2, False), (1.2, True)]
    assert found == [(pytest.approx(value), met) for value, met in expected]
    graph = next(row for row in report["rows"] if row["mode"] == "graph")
    per_call = {"an empty kernel": 5e-6, "qknorm": 7e-6, "server": 6.3e-6}
    assert graph["seconds"] == pytest.approx(per_call) and not report["failed"]
    assert "server" in report["rows"][-1]["seconds"]
    assert "idle (graph) is wrong" in report["skipped"][f"idle on {graph['case']}"]


def test_every_form_is_right_and_a_peer_gets_only_those_that_it_knows(run, folder):
    benchmarks = titled(gpu_cases.op(folder), "bandwidth", "in place", "training")
    report = run(benchmarks, lambda case: case.tokens == 16_384)
    assert not report["failed"] and len(report["rows"]) == 4 * 15 + 2
    assert {name.split()[0] for name in report["skipped"]} <= {"idle", "Liger-Kernel", "FlashInfer"}

    def forms_of(peer):
        return {row["model"] for row in report["rows"] if peer in row["seconds"]}

    usual = {"gemma3-1b", "gemma3-4b", "gemma3-27b", "qwen3-8b", "qwen3-8b/full-table"}
    assert forms_of("server") == usual and forms_of("liger") == usual | {"qwen3-8b/yarn"}
    assert forms_of("axolotl") == forms_of("liger") | {"glm-4.5", "qwen3.5"}


def test_without_a_folder_the_report_says_so_and_judges_nothing_against_it(run):
    report = run(titled(gpu_cases.op(None), "in place"), lambda case: case.model == "sd3.5")
    assert "--peers" in report["skipped"]["vLLM, SGLang and Axolotl"] and not report["targets"]


def test_jax_is_timed_beside_a_copy_or_skipped(run, monkeypatch):
    benchmarks = titled(gpu_cases.op(None), "JAX's plain code")
    cases = [replace(benchmarks[0].cases[0], modes=("forward",))]
    (row,) = run([benchmarks[0]._replace(cases=cases)])["rows"]
    assert [*row["seconds"]] == ["copy", "qknorm", "plain jax.numpy"]
    monkeypatch.setattr("jax.devices", lambda platform: (_ for _ in ()).throw(RuntimeError))
    assert set(run(benchmarks)["skipped"].values()) == {"JAX sees no CPU"}


def test_a_case_fails_if_plain_code_would_run(run, monkeypatch, tmp_path, capsys):
    kernel.clear_cache()
    monkeypatch.setattr(devices, "why_no_kernel", lambda device_type: "Triton 3.5 is too old")
    report = run(gpu_cases.op(None)[:1], lambda case: case.model == "qwen3-8b")
    assert not report["rows"] and not report["targets"] and len(report["failed"]) == 2
    (path := tmp_path / "a.json").write_text(json.dumps(report))
    assert main(["bench", "--show", str(path)]) == 1
    text = capsys.readouterr().out
    assert "FAILED bandwidth: qk_norm qwen3-8b 1x8 bfloat16: FallbackError: plain" in text


def test_a_wrong_case_fails_and_the_next_one_runs(run, monkeypatch):
    def wrong_with_a_bias(*arguments, real=ours.qk_norm, **options):
        q, k = real(*arguments, **options)
        return q if options["q_bias"] is None else -q, k

    monkeypatch.setattr(ours, "qk_norm", wrong_with_a_bias)
    report = run(gpu_cases.op(None)[:1], lambda case: case.model in ("vit-l", "gemma3-27b"))
    assert [name.split()[2] for name in report["failed"]] == ["vit-l"]
    assert {row["model"] for row in report["rows"]} == {"gemma3-27b"}


def test_a_call_that_the_gpu_reached_before_the_host_is_taken_again(monkeypatch):
    late, times = iter([True, True, *[False] * 5]), iter([1, 2, 3, 4, 5])
    monkeypatch.setattr(rehearsal.Event, "query", lambda _: next(late))
    monkeypatch.setattr(rehearsal.Event, "elapsed_time", lambda *_: next(times))
    sweeps, calls = [], []
    with rehearsal.gpu_machine(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(gpu, "scratch", lambda: sweeps.append(0) or torch.zeros(1))
        assert gpu.device_seconds(lambda: calls.append(len(sweeps))) == 0.003
    assert calls == [1, 3, 7, 11, 15, 19, 23]


def test_the_sweep_compiles_each_tuning_and_skips_one_that_fails(run, monkeypatch):
    before, seen = dict(tiling.TUNINGS), []

    def compiled(kind, real=binaries.binaries_of):
        seen.append(tuning := tiling.TUNINGS[tiling.tuning_name(kind)])
        return real(kind) if tuning != ("broken",) else 1 / 0

    def candidates(name, real=tiling.candidates):
        in_use, other, *_ = real(name)
        return [in_use, ("broken",), other]

    monkeypatch.setattr(binaries, "binaries_of", compiled)
    monkeypatch.setattr(tiling, "candidates", candidates)
    (sweep,) = gpu_cases.sweep()
    case = replace(sweep.cases[0], modes=("forward",))
    report = run([sweep._replace(cases=[case])], compiles=True)
    ((row,), (verdict,), (reason,)) = report["rows"], report["targets"], report["skipped"].values()
    assert f"Tuning{tuple(seen[-1])}" in verdict["measure"] and seen[-1] not in before.values()
    assert len(row["seconds"]) == 3 and "ZeroDivisionError" in reason and before == tiling.TUNINGS


def test_the_sweep_names_the_tuning_that_is_fastest_over_all_cases():
    rows = [
        {"ratios": {"copy": 1, "qknorm": 8, "a: uneven": 2, "a: even": 4, "a: once": 1}},
        {"ratios": {"copy": 1, "qknorm": 8, "a: uneven": 16, "a: even": 4}},
        {"ratios": {"copy": 1, "qknorm": 8, "b: slower": 16}},
    ]
    found = [(v["measure"], pytest.approx(v["value"]), v["met"]) for v in tiles.best(rows)]
    assert found == [
        ("speed-up of a: even, mean", 2, False),
        ("speed-up of b: slower, mean", 0.5, True),
    ]


@pytest.mark.parametrize("compiles", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_a_wait_that_the_patch_adds_misses_its_target(run, monkeypatch, compiles):
    def patch(model, real=models.patch):
        text = "called a synchronizing CUDA operation"
        if hasattr(model, "lm_head"):
            model.lm_head.register_forward_hook(lambda *_: warnings.warn(text, stacklevel=1))
        return real(model)

    monkeypatch.setattr(models, "patch", patch)
    monkeypatch.setitem(gpu_cases.QWEN3, "intermediate_size", 8)
    with pytest.warns(UserWarning, match="synchronizing"):
        report = run(gpu_cases.model()[:2], compiles=compiles)
    assert not report["failed"] and len(report["rows"]) == 9
    waits = [(t["value"], t["met"]) for t in report["targets"] if "waits" in t["measure"]]
    assert waits == [(8, False), (1, False)]  # a run of decoding has eight steps


def test_a_patched_model_with_other_results_fails(run, monkeypatch):
    def patch(block, real=models.patch):
        block.register_forward_hook(lambda module, inputs, ys: [1.2 * y for y in ys])
        return real(block)

    monkeypatch.setattr(models, "patch", patch)
    report = run(gpu_cases.model()[:1], lambda case: case.modes == ("forward",))
    assert "the patched model is off by 0.2" in str(report["failed"]) and not report["rows"]


@pytest.mark.parametrize(
    ("flags", "checks", "steps"),
    [
        ([], True, ["build", "check", "compile", "op", "model", "tests"]),
        ([], False, ["build", "check"]),
        (["--steps", "tests", "op"], True, ["build", "op", "tests"]),
        (["--sweep"], True, ["build", "compile", "tiles"]),
    ],
)
def test_the_benchmarks_come_after_a_short_check_and_before_the_tests(
    flags, checks, steps, tmp_path, monkeypatch
):
    monkeypatch.setattr(script, "build", lambda keep: True)
    monkeypatch.setattr(script, "test", lambda *arguments: checks)
    monkeypatch.setattr(script, "benchmark", lambda *arguments: True)
    monkeypatch.setattr(script, "fill_caches", lambda *arguments: True)
    monkeypatch.setattr(script, "signal", mock.MagicMock())
    monkeypatch.setattr(script.os, "environ", {})
    path = tmp_path / "run.json"
    assert script.main(["--rehearse", "--report", str(path), *flags]) == (0 if checks else 1)
    assert [*json.loads(path.read_text())["steps"]] == steps


def test_compiling_beforehand_runs_each_peer_and_keeps_no_choice_of_inductors(
    tmp_path, monkeypatch
):
    def peer(inputs):
        yield Contender("wrong", "graph", lambda: ran.append(inputs.case.model))
        raise RuntimeError

    ran, pool = [], mock.MagicMock()
    pool.Pool().__enter__().map = lambda work, indices, chunk: [*map(work, indices)]
    chosen = gpu_cases.every_form("graph", 1)[:2]
    benchmark = runner.Benchmark("some", chosen, runner.Method(), [peer])
    monkeypatch.setattr(gpu_cases, "op", lambda peers: [benchmark])
    monkeypatch.setattr(script.multiprocessing, "get_context", lambda method: pool)
    monkeypatch.setattr(script, "INDUCTOR_CACHE", tmp_path)
    for name in ("kernel.py", "kernel.best_config"):
        (tmp_path / name).touch()
    assert script.fill_caches(["op"], mock.Mock(rehearse=True), None)
    assert ran == ["qwen3-8b", "gemma3-4b"] and [*tmp_path.iterdir()] == [tmp_path / "kernel.py"]


def test_the_check_names_tests_that_exist():
    text = "".join((script.ROOT / path).read_text() for path in script.TESTS)
    assert all(re.search(rf"def test_\w*{name}", text) for name in script.CHECK.split(" or "))


def test_the_tests_run_in_another_process_and_are_counted(tmp_path, monkeypatch):
    (path := tmp_path / "test_some.py").write_text(
        "import os, pytest\n"
        "def test_cuda_a(): assert os.environ['JAX_PLATFORMS'] == 'cpu'\n"
        "def test_cuda_b(): pytest.skip()\n"
        "def test_cuda_c(): assert 1 == 2\n"
        "def test_other(): assert 1 == 3\n"
    )
    monkeypatch.setattr(script, "TESTS", [path])
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setenv("PYTEST_ADDOPTS", "-pxdist.plugin")
    results = []
    assert not script.test("cuda", 1, results.append)
    (text,) = results[-1].pop("failed").values()
    assert results[-1] == {"passed": 1, "skipped": 1} and "1 == 2" in text and len(results) == 3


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


@pytest.mark.parametrize(
    ("version", "line"),
    [
        (1, "0.2 us an empty kernel 0.1 us 1.06x"),
        (1, "whole 1x8 bfloat16 decode 7.73 ms unpatched 9.07 ms 0.84x"),
        (1, "tests: failed after 583 s"),
        (2, "Triton kernels on no GPU (a rehearsal)"),
    ],
)
def test_a_stored_run_still_prints(version, line, capsys):
    assert script.main(["--show", str(FORMATS / f"gpu-run-v{version}.json")]) == 0
    assert line in re.sub(" +", " ", capsys.readouterr().out)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_with_no_gpu_it_stops_at_once_and_writes_nothing(tmp_path):
    command = [sys.executable, script.__file__, "--report", tmp_path / "run.json"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == 2 and "sees no GPU" in result.stderr and not [*tmp_path.iterdir()]

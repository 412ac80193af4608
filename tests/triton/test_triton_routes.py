"""How a call on a GPU reaches the kernels or plain code. CPU tensors stand in for a GPU's."""

import contextlib
import warnings
from unittest import mock

import numpy as np
import pytest
import torch
from backends import DTYPES, FLOAT8, map_arrays
from cases import VARIANTS, cache_call, random_call
from oracle import check_cache_call, check_forward
from processes import output_of
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch_backends import from_torch, to_torch
from torch_calls import check_training_step, operator_arguments, tensors_of
from triton_backends import interpreter, kernels_alone

import qknorm
from qknorm import Norm, Rope
from qknorm._cli import main
from qknorm._frontends.torch import devices, direct, fallback, gpu, self_test
from qknorm._spec.call import Wanted
from qknorm._tools import machine

pytest.importorskip("triton")
from qknorm._kernels.triton import binaries, launch

pytestmark = pytest.mark.filterwarnings("error:qknorm runs plain")


@pytest.fixture
def launches(monkeypatch):
    """Each launch so far, as its direction and its number of tokens."""
    seen = []

    def note(self, operands, upstream, results, cache, call=launch.Launch.__call__):
        seen.append(("backward" if upstream else "forward", operands[0].shape[:-2].numel()))
        return call(self, operands, upstream, results, cache)

    monkeypatch.setattr(launch.Launch, "__call__", note)
    monkeypatch.setattr(self_test, "_MOST_TOKENS", 3)
    monkeypatch.setattr(fallback, "_announced", set())
    with interpreter():
        yield seen


FIRST_STEP = [("forward", 6), ("forward", 10), ("backward", 6), ("backward", 10)]


def test_a_kind_of_call_has_one_self_test_whatever_its_length_and_numbers(launches):
    state = torch.get_rng_state()
    check_training_step(qknorm.qk_norm, *random_call())
    assert launches == FIRST_STEP
    check_training_step(qknorm.qk_norm, *random_call(tokens=(7,), rope=Rope(base=500)))
    assert launches[4:] == [("forward", 7), ("backward", 7)]
    check_training_step(qknorm.qk_norm, *random_call(d=32))
    assert launches[6:] == FIRST_STEP
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("dtype", "variant"),
    [
        *((dtype, VARIANTS["everything"]) for dtype in DTYPES),
        (DTYPES[1], VARIANTS["float32-table"]),
        (DTYPES[0], {"d": 2, "norm": Norm(kind="layer", eps=0.1)}),
        (DTYPES[0], {"heads": (2, 0)}),
    ],
    ids=[*map(str, DTYPES), "table", "two-channels", "no-heads"],
)
def test_a_right_kernel_passes_its_self_test(launches, dtype, variant):
    results = qknorm.qk_norm(**tensors_of(random_call(dtype, **variant)[0]))
    torch.autograd.backward(results, results)
    assert launches == FIRST_STEP


@pytest.mark.parametrize(
    "context",
    [torch.inference_mode, torch.autograd.graph.save_on_cpu, lambda: torch.device("meta")],
    ids=["inference", "hooks", "default-device"],
)
def test_the_callers_modes_do_not_disturb_a_self_test(launches, context):
    x = torch.tensor([1.0, 2, 3, 4], requires_grad=True)
    y, ones = qknorm.rms_norm(x), torch.ones(4)
    with context():
        assert_close(qknorm.rms_norm(3 * ones, ones), 2 * ones)
        y.backward(ones)
    assert_close(x.grad, torch.tensor([0.243432, 0.121716, 0, -0.121716]))
    assert len(launches) == 6


def test_the_self_test_runs_the_binaries_that_the_call_runs(launches):
    with mock.patch.object(launch, "Launch", wraps=launch.Launch) as planned:
        check_training_step(qknorm.qk_norm, *random_call())
    tested, run, tested_backward, run_backward = (c.args[0] for c in planned.call_args_list)
    assert tested is run and tested_backward is run_backward and run is not run_backward


def test_a_repeated_call_is_neither_validated_nor_planned_again(launches):
    check_training_step(qknorm.qk_norm, *random_call())
    with mock.patch.object(gpu, "plan", side_effect=AssertionError):
        check_training_step(qknorm.qk_norm, *random_call(seed=1))
    assert launches[4:] == [("forward", 10), ("backward", 10)]


def ours(seen):
    return [str(warning.message) for warning in seen if "qknorm" in str(warning.message)]


def spoiling(direction, name, factor):
    def run(self, operands, upstream, results, cache, call=launch.Launch.__call__):
        call(self, operands, upstream, results, cache)
        if bool(upstream) == (direction == "backward") and operands[0].shape[-1] == 64:
            results[Wanted._fields.index(name)].mul_(factor)

    return mock.patch.object(launch.Launch, "__call__", run)


def not_compiling(error):
    def binaries_of(kind, compile=binaries.binaries_of):
        if kind.entries.q.shape[-1] == 64:
            raise error
        return compile(kind)

    return mock.patch.object(binaries, "binaries_of", binaries_of)


@pytest.mark.parametrize(
    ("fault", "reason", "still_run"),
    [
        (lambda: spoiling("forward", "q", 1.001), r"self-test .*q differs from plain code's", []),
        (
            lambda: spoiling("backward", "k_weight", torch.nan),
            "the gradient of k_weight differs",
            [("forward", 7)],
        ),
        (lambda: not_compiling(OSError("at 1:1\nno compiler")), "compile .*: no compiler", []),
    ],
    ids=["forward", "backward", "compiler"],
)
def test_a_faulty_kind_gives_one_warning_and_right_results_and_no_other_kind_suffers(
    launches, fault, reason, still_run
):
    with fault(), pytest.warns(RuntimeWarning, match=reason) as seen:
        check_training_step(qknorm.qk_norm, *random_call())
        launches.clear()
        check_training_step(qknorm.qk_norm, *random_call(tokens=(7,)))
        check_training_step(qknorm.qk_norm, *random_call(d=32))
    assert len(ours(seen)) == 1 and launches == still_run + FIRST_STEP


def test_a_kernel_that_fails_to_compile_still_fills_out(launches):
    arguments, _ = random_call()
    tensors = map_arrays(torch.clone, tensors_of(arguments, ()))
    with not_compiling(OSError), pytest.warns(RuntimeWarning):
        qknorm.qk_norm(**tensors, out=(tensors["q"], tensors["k"]))
    check_forward(map_arrays(from_torch, (tensors["q"], tensors["k"])), arguments)


@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError, torch.AcceleratorError, KeyboardInterrupt]
)
def test_the_devices_own_errors_in_a_self_test_are_no_fault_of_the_kernel(launches, error):
    with mock.patch.object(direct, "_on_gpu", side_effect=error), pytest.raises(error):
        check_training_step(qknorm.qk_norm, *random_call())
    check_training_step(qknorm.qk_norm, *random_call())
    assert launches == FIRST_STEP


def test_running_out_of_memory_while_a_binary_loads_is_no_fault_of_the_kernel(launches):
    error = RuntimeError("Triton Error [CUDA]: out of memory")
    with not_compiling(error), pytest.raises(torch.OutOfMemoryError):
        check_training_step(qknorm.qk_norm, *random_call())
    check_training_step(qknorm.qk_norm, *random_call())
    assert launches == FIRST_STEP


@pytest.mark.parametrize(
    ("options", "more"),
    [
        ({"stored": FLOAT8[0], "v_dim": 24}, {"k_scale": np.float32([2, 3]), "v_scale": 0.1}),
        ({**VARIANTS["axes"], "heads": (2, 1)}, {"v_norm": Norm(kind="layer")}),
        ({"table": True, "full": True}, {"out": np.zeros((2, 5, 4, 64), FLOAT8[1])}),
    ],
    ids=["float8", "axes", "float8-queries"],
)
def test_a_servers_step_passes_its_self_test(launches, options, more):
    arguments = cache_call(**options) | more
    q = qknorm.qk_norm_into_cache(**map_arrays(to_torch, arguments))
    arguments.pop("out", None)
    check_cache_call(from_torch(q), arguments)
    assert launches == FIRST_STEP[:2]


def test_an_error_in_a_real_launch_is_raised_and_changes_nothing(launches):
    check_training_step(qknorm.qk_norm, *random_call())
    failing = mock.patch.object(launch.Launch, "__call__", side_effect=RuntimeError("no launch"))
    with failing, pytest.raises(RuntimeError, match="no launch"):
        check_training_step(qknorm.qk_norm, *random_call(tokens=(7,)))
    check_training_step(qknorm.qk_norm, *random_call(tokens=(7,)))
    assert launches[4:] == [("forward", 7), ("backward", 7)]


def test_a_capture_holds_no_self_test_and_no_kernel_that_has_not_had_one(launches):
    capturing = mock.patch.object(gpu, "_is_capturing", return_value=True)
    with capturing, pytest.warns(RuntimeWarning, match="not warmed up"):
        check_training_step(qknorm.qk_norm, *random_call())
    assert not launches
    check_training_step(qknorm.qk_norm, *random_call())
    with capturing:
        check_training_step(qknorm.qk_norm, *random_call(tokens=(7,)))
    assert launches == [*FIRST_STEP, ("forward", 7), ("backward", 7)]


def test_kernels_launch_with_the_tensors_device_as_the_current_one(launches):
    x, current = torch.ones(1, 1, 4), [1]
    qknorm.qk_norm(x, None)

    @contextlib.contextmanager
    def device(chosen):
        current.append(chosen.index)
        yield
        current.pop()

    streams = mock.Mock(return_value=0)
    with (
        mock.patch.multiple(
            launch.driver.active, get_current_device=lambda: current[-1], get_current_stream=streams
        ),
        mock.patch("torch.cuda.device", device),
    ):
        assert_close(qknorm.qk_norm(2 * x, None)[0], x)
    assert streams.call_args_list == [mock.call(x.device.index)] and current == [1]


def test_the_cpu_kernel_never_sees_a_call_that_was_planned_for_a_gpu(launches):
    with mock.patch.object(launch.Launch, "__call__") as nothing, kernels_alone():
        out = torch.zeros(4)
        for _ in range(2):
            qknorm.rms_norm(torch.ones(4), out=out)
    assert nothing.call_count == 2 and not out.any()


def test_out_bumps_the_version(launches):
    q, k = torch.randn(2, 1, 4), torch.randn(2, 1, 4)
    qknorm.qk_norm(q, k, out=(q, k))
    assert launches and q._version == k._version == 1


def test_compile_reaches_the_kernels_with_no_graph_break_and_no_recompile(launches):
    torch.compiler.reset()
    compiled = torch.compile(qknorm.qk_norm, fullgraph=True, dynamic=True, backend="aot_eager")
    check_training_step(compiled, *random_call(tokens=(10,)))
    with torch.compiler.set_stance("fail_on_recompile"):
        check_training_step(compiled, *random_call(tokens=(17,)))
    assert launches == [*FIRST_STEP, ("forward", 17), ("backward", 17)]


def test_the_operator_falls_back_too(launches):
    torch.compiler.reset()
    compiled = torch.compile(qknorm.qk_norm, fullgraph=True, backend="aot_eager")
    with not_compiling(OSError), pytest.warns(RuntimeWarning):
        check_training_step(compiled, *random_call())


def test_the_plain_backward_pass_has_the_strides_that_inductor_was_promised(launches):
    torch.compiler.reset()
    arguments, upstream = random_call(rope=None)
    arguments["q"], dq = (
        x.swapaxes(1, 2).copy().swapaxes(1, 2) for x in (arguments["q"], upstream[0])
    )
    with not_compiling(OSError), pytest.warns(RuntimeWarning):
        check_training_step(
            torch.compile(qknorm.qk_norm, fullgraph=True), arguments, (dq, upstream[1])
        )
        operands = operator_arguments(np.float32, ())
        dy, wanted = [torch.ones_like(x) for x in operands[:2]], [True] * 4 + [False] * 2
        assert all(g.is_contiguous() for g in torch.ops.qknorm.backward(*dy, wanted, *operands))


def test_cuda_tensors_are_traced_as_the_operator():
    def function(*arguments):
        return qknorm.qk_norm(*arguments[:4], rope=Rope(), positions=arguments[4])

    with torch._subclasses.FakeTensorMode():
        tensors = [torch.empty(s, device="cuda") for s in ((5, 4, 64), (5, 2, 64), (64,), (64,))]
        tensors.append(torch.empty(5, dtype=torch.int64, device="cuda"))
        assert "qknorm.forward" in make_fx(function)(*tensors).code


def test_opcheck(launches):
    torch.library.opcheck(torch.ops.qknorm.forward, operator_arguments(np.float32))
    assert ("backward", 10) in launches


def test_gradient_checkpointing(launches):
    def function(**arguments):
        return checkpoint(lambda: qknorm.qk_norm(**arguments), use_reentrant=False)

    check_training_step(function, *random_call())


def test_tensors_whose_memory_does_not_hold_their_values(launches):
    x = torch.randn(3, 4, dtype=torch.complex64).conj().imag
    expected = torch.from_numpy(qknorm.reference.rms_norm(x.resolve_neg())).float()
    assert_close(qknorm.rms_norm(x), expected)
    assert_close(qknorm.rms_norm(x, out=x), expected)
    with pytest.warns(RuntimeWarning, match="does not hold its values"):
        assert not qknorm.rms_norm(torch._efficientzerotensor(3, 4)).any()


def test_batched_and_second_derivatives(launches):
    x = torch.randn(1, 3, dtype=torch.float64, requires_grad=True)
    with pytest.warns(RuntimeWarning, match="qknorm runs plain"):
        assert torch.autograd.gradcheck(qknorm.rms_norm, x, check_batched_grad=True)
        assert torch.autograd.gradgradcheck(qknorm.rms_norm, x)


def test_qknorm_backend_forces_plain_code_with_no_warning_and_triton_is_not_loaded():
    code = """
        import sys, torch, qknorm
        from qknorm._frontends.torch import devices
        devices.GPU_TYPE = "cpu"
        print(qknorm.rms_norm(torch.full((2,), 300.0)).tolist(), "triton" in sys.modules)
        print(devices.why_no_kernel("cpu"))
    """
    found = output_of(code, QKNORM_BACKEND=" Plain", PYTHONWARNINGS="error:qknorm runs plain")
    assert found.splitlines() == ["[1.0, 1.0] False", "QKNORM_BACKEND is plain"]


def test_an_unknown_qknorm_backend_is_refused(monkeypatch):
    monkeypatch.setenv("QKNORM_BACKEND", "plane")
    with pytest.raises(ValueError, match="QKNORM_BACKEND is 'plane', but must be plain"):
        devices._is_plain_requested()


@pytest.mark.parametrize(
    ("version", "reason"),
    [
        ("3.5.1", "Triton 3.5.1 is older than 3.6"),
        (None, "Triton cannot be imported"),
        ("3.10.0", None),
    ],
)
def test_an_old_or_missing_triton_gives_one_warning_and_right_results(launches, version, reason):
    found = {"triton": version and mock.Mock(__version__=version)}
    with mock.patch.dict("sys.modules", found):
        why = devices._why_no_triton.__wrapped__()
    with (
        mock.patch.object(devices, "_why_no_triton", lambda: why),
        warnings.catch_warnings(record=True) as seen,
    ):
        warnings.simplefilter("always")
        for _ in range(2):
            check_training_step(qknorm.qk_norm, *random_call())
    assert [reason in message for message in ours(seen)] == ([True] if reason else [])
    assert bool(launches) == (reason is None)


def test_info_says_what_runs_on_each_gpu(launches, monkeypatch, capsys):
    describe = machine.describe_gpu
    monkeypatch.setattr(machine, "describe_gpu", lambda device: describe("cpu"))
    monkeypatch.setattr("torch.cuda.get_device_name", lambda device: "Mock 100")
    monkeypatch.setattr("torch.cuda.device_count", lambda: 1)
    assert main(["info"]) == 0
    assert "cuda:0:          Triton kernels on Mock 100\n" in capsys.readouterr().out
    gpu.forget()
    monkeypatch.setattr(binaries, "binaries_of", mock.Mock(side_effect=OSError("no ptxas")))
    assert main(["info"]) == 0
    expected = "on Mock 100, since the Triton kernel did not compile (OSError: no ptxas)"
    assert expected in capsys.readouterr().out
    monkeypatch.setattr("torch.cuda.device_count", lambda: 0)
    assert main(["info"]) == 0
    assert "GPU:             none that PyTorch sees" in capsys.readouterr().out

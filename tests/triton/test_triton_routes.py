"""How a call on a GPU reaches the kernels or plain code. CPU tensors stand in for a GPU's."""

from unittest import mock

import numpy as np
import pytest
import torch
from backends import DTYPES, map_arrays
from cases import VARIANTS, random_call
from oracle import check_forward
from processes import output_of
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch_backends import from_torch
from torch_calls import check_training_step, operator_arguments, tensors_of
from triton_backends import cpu_as_gpu, interpreter

import qknorm
from qknorm import Norm, Rope
from qknorm._cli import main
from qknorm._frontends.torch import gpu, trial
from qknorm._tools import machine

pytest.importorskip("triton")
from qknorm._kernels.triton import launch

pytestmark = pytest.mark.filterwarnings("error:qknorm runs plain")


@pytest.fixture
def launches(monkeypatch):
    """Each launch so far, as its direction and its number of tokens."""
    seen = []

    def note(settings, operands, out, upstream, wanted, launch=launch._launch):
        seen.append(("backward" if any(wanted) else "forward", operands[0].shape[:-2].numel()))
        return launch(settings, operands, out, upstream, wanted)

    monkeypatch.setattr(launch, "_launch", note)
    monkeypatch.setattr(trial, "_MOST_TOKENS", 3)
    with cpu_as_gpu(), interpreter():
        yield seen


FIRST_STEP = [("forward", 3), ("forward", 10), ("backward", 3), ("backward", 10)]


def test_a_kind_of_call_has_one_trial_whatever_its_length_and_numbers(launches):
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
def test_a_right_kernel_passes_its_trial(launches, dtype, variant):
    results = qknorm.qk_norm(**tensors_of(random_call(dtype, **variant)[0]))
    torch.autograd.backward(results, results)
    assert launches == FIRST_STEP


@pytest.mark.parametrize(
    "context",
    [torch.inference_mode, torch.autograd.graph.save_on_cpu, lambda: torch.device("meta")],
    ids=["inference", "hooks", "default-device"],
)
def test_the_callers_modes_do_not_disturb_a_trial(launches, context):
    x = torch.tensor([1.0, 2, 3, 4], requires_grad=True)
    y, ones = qknorm.rms_norm(x), torch.ones(4)
    with context():
        assert_close(qknorm.rms_norm(3 * ones, ones), 2 * ones)
        y.backward(ones)
    assert_close(x.grad, torch.tensor([0.243432, 0.121716, 0, -0.121716]))
    assert len(launches) == 6


def wrong_forward(settings, operands, out, forward=launch.forward):
    forward(settings._replace(weight_offset=1.001), operands, out)


def wrong_backward(*arguments, backward=launch.backward):
    q_weight, k_weight, *biases = backward(*arguments)
    return q_weight, k_weight * torch.nan, *biases


@pytest.mark.parametrize(
    ("name", "fault", "reason"),
    [
        ("forward", wrong_forward, "q differs from plain code's"),
        ("backward", wrong_backward, "the gradient of k_weight differs"),
        ("forward", mock.Mock(side_effect=RuntimeError("at 1:1\nno compiler")), ": no compiler"),
    ],
)
def test_a_faulty_kernel_gives_one_warning_and_right_results(launches, name, fault, reason):
    with mock.patch.object(launch, name, fault), pytest.warns(RuntimeWarning, match=reason) as seen:
        check_training_step(qknorm.qk_norm, *random_call())
        launches.clear()
        check_training_step(qknorm.qk_norm, *random_call(d=32))
    assert len(seen) == 1 and not launches


def test_a_kernel_that_fails_to_compile_after_its_trial_still_fills_out(launches):
    arguments, _ = random_call()
    tensors = map_arrays(torch.clone, tensors_of(arguments, ()))
    qknorm.qk_norm(**tensors)
    with mock.patch.object(launch, "forward", side_effect=OSError), pytest.warns(RuntimeWarning):
        qknorm.qk_norm(**tensors, out=(tensors["q"], tensors["k"]))
    check_forward(map_arrays(from_torch, (tensors["q"], tensors["k"])), arguments)


def test_running_out_of_memory_is_no_fault_of_the_kernel(launches):
    with (
        mock.patch.object(gpu, "new_like", side_effect=torch.OutOfMemoryError),
        pytest.raises(torch.OutOfMemoryError),
    ):
        qknorm.rms_norm(torch.ones(4))
    assert gpu.why_plain(torch.device("cpu")) is None


def test_a_capture_holds_no_trial_and_no_kernel_that_has_not_had_one(launches):
    capturing = mock.patch.object(gpu, "_is_capturing", return_value=True)
    with capturing:
        check_training_step(qknorm.qk_norm, *random_call())
    assert not launches
    check_training_step(qknorm.qk_norm, *random_call())
    with capturing:
        check_training_step(qknorm.qk_norm, *random_call())
    assert launches == [*FIRST_STEP, ("forward", 10), ("backward", 10)]


def test_kernels_launch_with_the_tensors_device_as_the_current_one(launches):
    x, guard = torch.ones(1, 1, 4), mock.MagicMock()
    guard.return_value.__enter__ = lambda self: launches.append("enter")
    guard.return_value.__exit__ = lambda self, *error: launches.append("exit")
    with mock.patch("torch.cuda.device_of", guard):
        qknorm.qk_norm(x, None)
    assert launches == ["enter", ("forward", 3), ("forward", 1), "exit"]
    assert guard.call_args.args[0] is x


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
    with mock.patch.object(launch, "forward", side_effect=OSError), pytest.warns(RuntimeWarning):
        check_training_step(compiled, *random_call())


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
    assert not qknorm.rms_norm(torch._efficientzerotensor(3, 4)).any()


def test_batched_and_second_derivatives(launches):
    x = torch.randn(1, 3, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(qknorm.rms_norm, x, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(qknorm.rms_norm, x)


def test_qknorm_backend_forces_plain_code_and_triton_is_not_loaded():
    code = """
        import sys, torch, qknorm
        from qknorm._frontends.torch import gpu, tensors
        tensors.GPU_TYPE, tensors.kernel.can_read = "cpu", lambda *arrays: None
        print(qknorm.rms_norm(torch.full((2,), 300.0)).tolist(), "triton" in sys.modules)
        print(gpu.why_plain(torch.device("cuda", 0)))
    """
    found = output_of(code, QKNORM_BACKEND=" Plain")
    assert found.splitlines() == ["[1.0, 1.0] False", "QKNORM_BACKEND is plain"]


def test_an_unknown_qknorm_backend_is_refused(monkeypatch):
    monkeypatch.setenv("QKNORM_BACKEND", "plane")
    with pytest.raises(ValueError, match="QKNORM_BACKEND is 'plane', but must be plain"):
        gpu.tensors._why_no_triton()


def test_info_says_what_runs_on_each_gpu(launches, monkeypatch, capsys):
    describe = machine.describe_gpu
    monkeypatch.setattr(machine, "describe_gpu", lambda device: describe("cpu"))
    monkeypatch.setattr("torch.cuda.get_device_name", lambda device: "Mock 100")
    monkeypatch.setattr("torch.cuda.device_count", lambda: 1)
    assert main(["info"]) == 0
    assert "cuda:0:          Triton kernels on Mock 100\n" in capsys.readouterr().out
    monkeypatch.setattr(launch, "backward", mock.Mock(side_effect=OSError("no ptxas")))
    assert main(["info"]) == 0
    expected = "plain tensor code on Mock 100, since the Triton kernel failed (OSError: no ptxas)"
    assert expected in capsys.readouterr().out
    monkeypatch.setattr("torch.cuda.device_count", lambda: 0)
    assert main(["info"]) == 0
    assert "GPU:             none that PyTorch sees" in capsys.readouterr().out

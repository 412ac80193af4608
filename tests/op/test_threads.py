"""Thread counts, Python threads, forks and what an import loads."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from backends import NumPy
from cases import random_call, same_bits
from oracle import check_forward, check_gradients
from processes import linux_only, output_of, run_python
from torch_backends import Torch

import qknorm
from qknorm._kernels.cpu import kernel


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_the_same_input_and_thread_count_give_the_same_bits(cpu_kernel, set_threads, threads):
    arguments, upstream = random_call(tokens=(3, 101), d=128)
    set_threads(1)
    alone = cpu_kernel.forward(**arguments)
    set_threads(threads)
    assert all(map(same_bits, cpu_kernel.forward(**arguments), alone))
    first, *others = (cpu_kernel.gradients(upstream, **arguments) for _ in range(4))
    check_gradients(first, upstream, arguments)
    assert all(same_bits(first[name], other[name]) for other in others for name in first)


@pytest.mark.parametrize(
    ("form", "transposed"),
    [
        ({}, False),
        ({}, True),
        ({"norm": qknorm.Norm(kind="layer")}, False),
        ({"per_head": True, "d": 24, "tokens": (3, 6001)}, False),
    ],
)
def test_the_bits_do_not_depend_on_which_thread_takes_a_task(set_threads, form, transposed):
    """With more threads than cores, some start late and the others take their tasks."""
    backend = Torch("torch")
    arguments, upstream = random_call(**{"tokens": (3, 1501), "d": 128} | form)
    if transposed:
        arguments |= {x: arguments[x].swapaxes(1, 2).copy().swapaxes(1, 2) for x in "qk"}
    set_threads(1)
    alone = backend.forward(**arguments)
    set_threads(5)
    assert all(all(map(same_bits, backend.forward(**arguments), alone)) for _ in range(4))
    first, *others = (backend.gradients(upstream, **arguments) for _ in range(6))
    check_gradients(first, upstream, arguments)
    assert all(same_bits(first[name], other[name]) for other in others for name in first)


@pytest.mark.parametrize("backend", [NumPy("numpy"), Torch("torch")], ids=repr)
def test_several_python_threads_at_once(backend):
    def work(seed):
        rope = qknorm.Rope(base=100 + seed)
        arguments, upstream = random_call(tokens=(2, 60), d=128, rope=rope, seed=seed)
        for _ in range(3):
            check_forward(backend.forward(**arguments), arguments)
            check_gradients(backend.gradients(upstream, **arguments), upstream, arguments)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(18)))


def test_other_python_threads_run_during_a_call():
    x = np.full((100_000, 256), 2, np.float32)
    rows, seen_midway = x[:, 0], False
    for _ in range(20):
        x[...] = 2
        worker = threading.Thread(target=qknorm.rms_norm, args=(x,), kwargs={"out": x})
        worker.start()
        while worker.is_alive():  # reading one element never gives up the GIL
            seen_midway |= rows[0] != 2 and rows[-1] == 2
        if seen_midway:
            break
    assert seen_midway


@linux_only
@pytest.mark.skipif(not kernel.uses_openmp(), reason="built without OpenMP")
@pytest.mark.parametrize(
    ("setup", "environment", "started"),
    [
        ("x = np.ones(shape)", "3", 2),
        ("x = np.ones(shape)", "1", 0),
        ("x = np.ones((4, 256))", "3", 0),
        ("import torch; x = torch.from_numpy(np.ones(shape)); torch.set_num_threads(4)", "1", 3),
    ],
)
def test_the_thread_count_follows_the_settings_and_the_work(setup, environment, started):
    code = f"""
        import os, numpy as np, qknorm
        shape = (4096, 256)
        {setup}
        before = len(os.listdir("/proc/self/task"))
        qknorm.rms_norm(x)
        print(len(os.listdir("/proc/self/task")) - before)
    """
    assert int(output_of(code, OMP_NUM_THREADS=environment)) == started


@linux_only
@pytest.mark.parametrize("imports", ["qknorm, torch", "torch, qknorm"])
def test_tensors_run_on_pytorchs_own_threads(imports):
    code = f"""
        import os, {imports}
        x = torch.ones(4096, 256).sin()
        before = os.listdir("/proc/self/task")
        qknorm.rms_norm(x)
        print(os.listdir("/proc/self/task") == before, qknorm._kernels.cpu.kernel.uses_openmp())
    """
    assert output_of(code, OMP_NUM_THREADS="2") == "True True"


@linux_only
@pytest.mark.parametrize(
    "parent",
    [
        "import qknorm; qknorm.rms_norm(x)",
        "import torch, qknorm; qknorm.rms_norm(torch.from_numpy(x))",
        "import torch; torch.from_numpy(x).sin()",
    ],
    ids=["numpy", "torch", "imported-after-the-fork"],
)
def test_a_child_forked_after_a_parallel_call(parent):
    code = f"""
        import os, signal, numpy as np
        x = np.full((4096, 256), 3, np.float32)
        {parent}
        if os.fork() == 0:
            signal.alarm(30)
            import qknorm
            os._exit(0 if np.allclose(qknorm.rms_norm(x), 1) else 1)
        print(os.wait()[1])
    """
    assert output_of(code, OMP_NUM_THREADS="2") == "0"


@linux_only
def test_pytorch_still_works_in_a_child_forked_after_a_parallel_call():
    """The first call is on our own OpenMP runtime, and the second on PyTorch's."""
    code = """
        import os, signal, numpy as np, qknorm, torch
        x = np.ones((512, 8, 128), "f4")
        for x in (x, torch.from_numpy(x)):
            qknorm.rms_norm(x)
            if os.fork() == 0:
                signal.alarm(20)
                os._exit(0 if (torch.ones(2000, 2000) + 1).sum() == 8e6 else 1)
            print(os.wait()[1], np.allclose(qknorm.rms_norm(x), 1))
    """
    assert output_of(code, OMP_NUM_THREADS="2").split() == ["0", "True"] * 2


def test_a_daemon_thread_inside_a_call_does_not_abort_the_exit():
    code = """
        import threading, time, numpy as np, qknorm
        class SlowExit:
            def __del__(self, sleep=time.sleep):
                sleep(0.2)
        def work(x=np.ones((512, 8, 128), "f4")):
            while True:
                qknorm.rms_norm(x)
        for _ in range(3):
            threading.Thread(target=work, daemon=True).start()
        time.sleep(0.1)
        qknorm.slow_exit = SlowExit()
    """
    assert run_python(code).returncode == 0


@pytest.mark.parametrize("flush", [True, False])
def test_every_worker_follows_the_callers_flush_to_zero(set_threads, flush):
    q = torch.from_numpy(np.full((2048, 1, 128), 1e-39, np.float32))
    set_threads(2)
    qknorm.qk_norm(q, None)  # the workers start with the usual mode
    if not torch.set_flush_denormal(flush):
        pytest.skip("this CPU has no such mode")
    try:
        y = qknorm.qk_norm(q, None, norm=None, query_scale=2.0)[0]
    finally:
        torch.set_flush_denormal(False)
    assert torch.equal(y, q * (0 if flush else 2))


@linux_only
@pytest.mark.skipif(
    not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="no such pages"
)
@pytest.mark.parametrize(("setting", "advised"), [("1", "True"), ("0", "False")])
def test_qknorm_huge_pages_turns_the_advice_off(setting, advised):
    code = """
        import numpy as np, qknorm
        y = qknorm.rms_norm(np.broadcast_to(np.ones(256, "f4"), (2**15, 256)))
        print(" hg" in open("/proc/self/smaps").read())
    """
    assert output_of(code, QKNORM_HUGE_PAGES=setting, NUMPY_MADVISE_HUGEPAGE="0") == advised


@linux_only
def test_data_loader_workers_can_use_the_op():
    code = """
        import torch, qknorm
        x = torch.full((4096, 256), 3.0)
        qknorm.rms_norm(x)
        loader = torch.utils.data.DataLoader(
            [0, 1], num_workers=2, timeout=30, multiprocessing_context="fork",
            collate_fn=lambda _: qknorm.rms_norm(x).mean().item(),
        )
        print(list(loader))
    """
    assert json.loads(output_of(code)) == pytest.approx([1, 1])


@linux_only
def test_far_positions_and_large_inputs_need_no_working_memory():
    code = """
        import re, numpy as np, qknorm
        from qknorm._kernels.calls import PreparedCall
        from qknorm._kernels.cpu import kernel
        from qknorm._spec.call import qk_norm_settings
        def peak(): return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
        q, dq = np.ones((2, 8192, 8, 256), np.float32)
        w, dw = np.ones((2, 256), np.float32)
        positions = np.arange(8192) * 10_000
        before = peak()
        qknorm.qk_norm(q, None, w, rope=qknorm.Rope(), positions=positions, out=(dq, None))
        settings = qk_norm_settings(256, qknorm.Rope(), True, 1.0, qknorm.Norm())
        prepared = PreparedCall(settings, (lambda: dq, None, lambda: dw, None, None, None))
        operands = (q, None, w, None, None, None, positions, None, None)
        kernel.run(operands, None, (q, None), prepared, 0)
        print(peak() - before)
    """
    assert int(output_of(code, OMP_NUM_THREADS="2")) < 2048  # KB


def test_numpy_arrays_need_no_framework():
    code = """
        import sys, numpy as np
        from qknorm import *
        x = np.ones((1, 1, 4))
        qk_norm(x, x, rope=Rope(), positions=np.array([1]))
        print(sorted({"torch", "jax", "ml_dtypes", "rich"} & set(sys.modules)))
    """
    assert output_of(code) == "[]"


def test_a_missing_framework_gives_the_install_command():
    result = run_python("import sys, qknorm; sys.modules['torch'] = None; qknorm.torch")
    assert "pip install torch" in result.stderr


def test_qknorm_isa_forces_an_instruction_set():
    code = "from qknorm._kernels.cpu import kernel; print(kernel.selected_isa())"
    assert output_of(code, QKNORM_ISA="generic") == "generic"
    assert "QKNORM_ISA is 'mmx'" in run_python(code, QKNORM_ISA="mmx").stderr

"""Memory over many calls, and when there is none."""

import pytest
from processes import linux_only, output_of

pytestmark = linux_only


def test_a_million_calls_grow_memory_by_nothing():
    code = """
        import gc, sys, numpy as np, psutil, torch, qknorm

        x, t = np.ones((2, 2, 8), np.float32), torch.ones(2, 2, 8)
        p, tp, weight = np.arange(2), torch.arange(2), torch.zeros(8, requires_grad=True)

        def calls(n):
            for i in range(n // 100):
                # New settings each time, so that every cache must forget old ones.
                rope = qknorm.Rope(base=2 + next(serial))
                for _ in range(32):
                    qknorm.qk_norm(x, x, rope=rope, positions=p)
                    qknorm.qk_norm(t, t, rope=rope, positions=tp, out=None)
                    qknorm.rms_norm(x, out=x)
                qknorm.rms_norm(t, weight).sum().backward()
                for bad in (p + 2**31, p[:1], "p"):
                    try:
                        qknorm.qk_norm(x, x, rope=rope, positions=bad)
                    except (ValueError, TypeError):
                        pass
            gc.collect()
            return psutil.Process().memory_info().rss, list(map(sys.getrefcount, (x, t, p, weight)))

        serial = iter(range(10**9))
        before, after = calls(200_000), calls(1_000_000)
        print(after[0] - before[0], after[1] == before[1])
    """
    growth, same_references = output_of(code).split()
    # The allocator moves by some pages. One smallest block for each hundredth call would show.
    assert int(growth) < 160_000 and same_references == "True"


@pytest.mark.parametrize(
    ("call", "error"),
    [
        ("qknorm.rms_norm(np.broadcast_to(np.float32(1), (2**30, 64)))", "MemoryError"),
        ("qknorm.rms_norm(torch.ones(1).expand(2**30, 64))", "RuntimeError"),
        ("qknorm.rms_norm(x, out=x)", "MemoryError"),  # the kernel's own tables do not fit
    ],
)
def test_running_out_of_memory_raises_and_the_next_call_works(call, error):
    code = f"""
        import resource, numpy as np, psutil, qknorm
        {"import torch; qknorm.rms_norm(torch.ones(4))" if "torch" in call else ""}
        x = np.full(2**24, 2, np.float32)
        limit = psutil.Process().memory_info().vms + 2**26
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        try:
            {call}
        except {error}:
            print(x.min(), qknorm.rms_norm(x[:4], eps=0.0)[0])
    """
    assert output_of(code) == "2.0 1.0"


def test_a_huge_broadcast_with_no_heads_returns_at_once():
    code = """
        import numpy as np, qknorm
        q, p = np.empty((2**40, 0, 4), np.float32), np.broadcast_to(7, (2**40,))
        print(qknorm.qk_norm(q, None, rope=qknorm.Rope(), positions=p)[0].shape[0] == 2**40)
    """
    assert output_of(code) == "True"

import os
import sys
from collections import Counter, defaultdict
from importlib.util import find_spec

import pytest
from backends import DTYPES, NUMPY_KERNELS, Backend
from benchmarks import small_benchmarks  # noqa: F401
from edge_backends import EDGE_BACKENDS
from hypothesis import HealthCheck, settings

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # whichever library imports ONNX Runtime first

# The conformance suite also runs where the frameworks are missing, as under an emulator.
KERNELS = [*NUMPY_KERNELS]
BACKENDS = [*NUMPY_KERNELS, *EDGE_BACKENDS]
if HAS_TORCH := find_spec("torch"):
    import torch
    from torch_backends import TORCH_KERNELS, TORCH_ROUTES
    from triton_backends import TRITON_BACKENDS

    KERNELS += TORCH_KERNELS
    BACKENDS += [*TORCH_KERNELS, *TORCH_ROUTES, *TRITON_BACKENDS]
if find_spec("jax"):
    from jax_backends import JAX_BACKENDS

    BACKENDS += JAX_BACKENDS

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)  # before `-m` chooses
def pytest_collection_modifyitems(items):
    """Each build of the C++ kernel runs every case in every dtype, through NumPy.

    Any other back end takes a test's cases in one dtype each, in rotation. The rest are exhaustive.
    """
    cases = defaultdict(list)
    for item in items:
        others = dict(item.callspec.params) if hasattr(item, "callspec") else {}
        backend = next((x for x in others.values() if isinstance(x, Backend)), None)
        if others.pop("dtype", None) is not None and backend and backend not in NUMPY_KERNELS:
            cases[item.function, backend, repr(others)].append(item)
    taken = Counter()
    for (test, backend, _), in_each_dtype in cases.items():
        taken[test, backend] += 1  # so the first case is in bfloat16
        del in_each_dtype[taken[test, backend] % len(in_each_dtype)]
        for item in in_each_dtype:
            item.add_marker(pytest.mark.exhaustive)


@pytest.fixture(params=BACKENDS, ids=repr)
def backend(request):
    return request.param


@pytest.fixture(params=[backend for backend in BACKENDS if backend.isa], ids=repr)
def compiled(request):
    """The back ends that choose a build of the C++ kernel."""
    return request.param


@pytest.fixture(params=[backend for backend in BACKENDS if backend.writes_out], ids=repr)
def writer(request):
    """The back ends that write into the caller's arrays."""
    return request.param


@pytest.fixture(params=KERNELS, ids=repr)
def cpu_kernel(request):
    """The back ends that hand the caller's own memory to the C++ kernel."""
    return request.param


@pytest.fixture(params=DTYPES, ids=str)
def dtype(request):
    return request.param


@pytest.fixture
def set_threads():
    if not HAS_TORCH:
        pytest.skip("the thread count is set through PyTorch")
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture(autouse=True)
def _seed():
    if HAS_TORCH:
        torch.manual_seed(0)


@pytest.fixture
def in_an_empty_folder(tmp_path, monkeypatch):
    """What a test imports from there is forgotten, so that another may use the same names."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for path in tmp_path.glob("*.py"):
        sys.modules.pop(path.stem, None)

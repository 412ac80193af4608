"""What the op runs on here."""

import importlib.metadata
import platform
import re
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from .._kernels.cpu import kernel
from .._op import qk_norm
from .._spec.settings import Rope

_PACKAGES = ("qknorm", "numpy", "torch", "triton", "jax", "transformers", "onnxruntime", "openvino")


def describe_machine() -> dict[str, Any]:
    cpu = platform.processor() or platform.machine()
    with suppress(OSError, IndexError):
        cpu = re.findall(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())[0]
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return {
        "cpu": cpu,
        "instruction_set": kernel.selected_isa(),
        "instruction_sets": kernel.supported_isas(),
        "threads": kernel.default_threads(),
        "openmp": kernel.uses_openmp(),
        "versions": versions,
    }


def describe_tensors() -> dict[str, str]:
    """What runs the op on PyTorch's tensors: on the CPU, and on each GPU that it sees."""
    if not find_spec("torch"):
        return {"GPU": "none that PyTorch sees"}
    import torch

    reason = why_plain("cpu")
    on_cpu = f"plain tensor code, since {reason}" if reason else "the C++ kernel"
    devices = [torch.device("cuda", i) for i in range(torch.cuda.device_count())]
    gpus = {str(device): describe_gpu(device) for device in devices}
    return {"CPU tensors": on_cpu} | (gpus or {"GPU": "none that PyTorch sees"})


def describe_gpu(device: Any) -> str:
    import torch

    name = torch.cuda.get_device_name(device)
    reason = why_plain(device)
    return f"plain tensor code on {name}, since {reason}" if reason else f"Triton kernels on {name}"


def why_plain(device: Any) -> str | None:
    """Runs a small call on tensors, since that is what decides between a kernel and plain code."""
    import torch

    from .._frontends.torch import fallback

    q = torch.ones(1, 4, 128, device=device, requires_grad=True)
    weight = torch.zeros(128, device=device, requires_grad=True)
    positions = torch.zeros(1, dtype=torch.int64, device=device)
    try:
        with fallback.forbidden(), torch.enable_grad():
            y, _ = qk_norm(q, None, weight, rope=Rope(), positions=positions)
            y.backward(torch.ones_like(y))
    except fallback.FallbackError as error:
        return error.reason
    return None

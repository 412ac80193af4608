"""The kernels as a launch would compile them for three GPUs, none of which need be present."""

import re
import subprocess
from unittest import mock

import numpy as np
import pytest
import torch
from backends import BF16, call_op, differentiable, map_arrays
from cases import random_call
from torch_backends import to_torch
from triton_backends import TARGETS, cpu_as_gpu, kernels_alone

from qknorm import Norm, Rope

triton = pytest.importorskip("triton")


def compiled_kernels(target, arguments, upstream):
    """Those of a forward and a backward pass."""
    found = []

    def compile_only(self, *args, warmup, run=triton.runtime.JITFunction.run, **kwargs):
        found.append(run(self, *args, warmup=True, **kwargs))

    tensors, upstream = map_arrays(lambda x: to_torch(x).clone(), (arguments, upstream))
    leaves = [tensors[name].requires_grad_() for name in differentiable(tensors)]
    with (
        cpu_as_gpu(target),
        kernels_alone(),
        mock.patch.object(triton.runtime.JITFunction, "run", compile_only),
    ):
        results = [y for y in call_op(tensors) if y is not None]
        torch.autograd.grad(results, leaves, upstream[: len(results)])
    return found


def spilled_bytes(kernel, folder):
    if "amdgcn" in kernel.asm:
        return int(re.search(r"\.private_segment_fixed_size: +(\d+)", kernel.asm["amdgcn"])[1])
    (path := folder / "kernel.cubin").write_bytes(kernel.asm["cubin"])
    command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", path]
    usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return sum(map(int, re.search(r"STACK:(\d+) .*LOCAL:(\d+)", usage).groups()))


def loads(kernel):
    """Whether each of a thread's loads from global memory takes 128 bits, but for single bytes."""
    if "amdgcn" in kernel.asm:
        kinds = re.findall(r"(?:global|buffer)_load_(\w+)", kernel.asm["amdgcn"])
    else:
        kinds = re.findall(r"ld\.global(\S+)", kernel.asm["ptx"])
    wide = ("dwordx4", ".v4.b32", ".v2.b64")
    return [kind.endswith(wide) for kind in kinds if not kind.endswith(("byte", ".b8"))]


def rms_call(dtype, width):
    x = np.ones((4, width), dtype)
    return {"x": x, "weight": x[0]}, (x, None)


CALLS = {
    "4b-bfloat16": lambda: random_call(BF16, heads=(8, 4), d=256),
    "27b-float32": lambda: random_call(np.float32, heads=(32, 16), d=128),
    "1b-float16-table": lambda: random_call(np.float16, heads=(4, 1), d=256, table=True),
    "cohere": lambda: random_call(
        BF16, d=128, norm=Norm(kind="layer"), per_head=True, rope=Rope(interleaved=True)
    ),
    "olmo2": lambda: random_call(BF16, heads=(32, 32), d=128, norm=Norm(extent="projection")),
    "rms_norm": lambda: rms_call(BF16, 5376),
}


@pytest.mark.parametrize(
    ("target", "name"),
    # The two NVIDIA targets share their code but for the last step, so one takes all the calls.
    [
        (t, name)
        for t in TARGETS
        for name in CALLS
        if t != "sm_80" or name.startswith(("4b", "27b"))
    ],
)
def test_contiguous_heads_load_128_bits_at_a_time_and_nothing_spills(target, name, tmp_path):
    arguments, upstream = CALLS[name]()
    if "positions" in arguments:  # as bytes, their loads can be told from all others
        arguments["positions"] = arguments["positions"].astype(np.int8)
    forward, backward = compiled_kernels(target, arguments, upstream)
    for kernel in (forward, backward):
        assert len(loads(kernel)) >= 2 and all(loads(kernel))
        assert spilled_bytes(kernel, tmp_path) == 0
        assert "atomic" not in kernel.asm["ttir"]


def test_strided_channels_are_seen_to_load_narrowly():
    x = np.ones((4, 512), BF16)
    with mock.patch.object(torch.Tensor, "clone", lambda self: self):
        forward, _ = compiled_kernels("sm_90", {"x": x[:, ::2]}, (x[:, ::2], None))
    assert len(loads(forward)) > 2 and not any(loads(forward))


@pytest.mark.parametrize("target", TARGETS)
def test_the_rarest_forms_compile(target):
    norm = Norm(kind="layer", extent="projection", after_rope=True)
    rope = Rope(rotary_dim=34)
    kernels = compiled_kernels(
        target, *random_call(np.float64, heads=(70,), d=91, norm=norm, rope=rope)
    )
    assert [kernel.name for kernel in kernels] == ["measure", "stage"] * 2

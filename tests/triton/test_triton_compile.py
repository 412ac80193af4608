"""The kernels as a launch would compile them for three GPUs, none of which need be present."""

import contextlib
import re
from unittest import mock

import numpy as np
import pytest
import torch
from backends import BF16, FLOAT8, call_op, differentiable, map_arrays
from cases import VARIANTS, cache_call, listed, random_call
from marks import only
from torch_backends import to_torch
from triton_backends import kernels_alone

import qknorm
from qknorm import Norm, Rope

triton = pytest.importorskip("triton")
from instructions import MODELS, Model, cost_of, machine_code, usage  # noqa: E402

from qknorm._tools.bench.stub_driver import TARGETS, stub_driver  # noqa: E402


@contextlib.contextmanager
def compilations(target="sm_90"):
    """Each kernel that Triton is asked for, even one that it has on disk."""
    found = []

    def note(*arguments, compile=triton.compile):
        found.append(compile(*arguments))
        return found[-1]

    with stub_driver(target), kernels_alone(), mock.patch("triton.compile", note):
        yield found


def training_step(arguments, upstream):
    tensors, upstream = map_arrays(to_torch, (arguments, upstream))
    leaves = [tensors[name].requires_grad_() for name in differentiable(tensors)]
    results = [y for y in call_op(tensors) if y is not None]
    torch.autograd.grad(results, leaves, upstream[: len(results)])


def compiled_kernels(target, arguments, upstream):
    """Those of a forward and a backward pass."""
    with compilations(target) as found:
        training_step(arguments, upstream)
    return found


def spilled_bytes(kernel):
    if "amdgcn" in kernel.asm:
        return int(re.search(r"\.private_segment_fixed_size: +(\d+)", kernel.asm["amdgcn"])[1])
    return usage(kernel)[1]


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


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("target", TARGETS)
def test_contiguous_heads_load_128_bits_at_a_time_and_nothing_spills(target, name):
    arguments, upstream = CALLS[name]()
    if "positions" in arguments:  # as bytes, their loads can be told from all others
        arguments["positions"] = arguments["positions"].astype(np.int8)
    forward, backward, finish = compiled_kernels(target, arguments, upstream)
    for kernel in (forward, backward, finish):
        assert len(loads(kernel)) >= 2 and all(loads(kernel))
        assert spilled_bytes(kernel) == 0
        assert "atomic" not in kernel.asm["ttir"]


def test_rows_that_cannot_be_aligned_are_seen_to_load_narrowly():
    x = np.ones((4, 255), BF16)
    forward, _ = compiled_kernels("sm_90", {"x": x}, (x, None))
    assert len(loads(forward)) > 2 and not any(loads(forward))


OTHER_HEADS = {
    "Qwen3 0.6B": Model((16, 8), 128),
    "Qwen3 14B": Model((40, 8), 128),
    "Qwen3 235B": Model((64, 4), 128),
    "Gemma 3 27B": Model((32, 16), 128),
    "odd heads": Model((21, 7), 128),
    "ViT-B": MODELS["ViT-L"]._replace(heads=(12, 12)),
    "Wan 1.3B": MODELS["Wan 14B"]._replace(heads=(12, 12)),
}
QUICK = ("Gemma 3 4B", "GLM-4.5", "Lumina 2", "paged write, float8", "Wan 14B")


@pytest.mark.parametrize("name", only(QUICK, MODELS | OTHER_HEADS))
def test_an_h100_runs_few_instructions_spills_nothing_and_moves_16_bytes_at_a_time(name):
    model = (MODELS | OTHER_HEADS)[name]
    limits = (16, 26) if model.norm == Norm() else (20, 32)
    for backward in (False,) if model.cache else (False, True):
        limit = limits[backward] * (1.25 if name == "Gemma 3 1B" else 1)  # it has five heads
        cost = cost_of(model, backward)
        assert cost.instructions <= limit + (4 if model.cache == torch.float8_e4m3fn else 0)
        assert (cost.spilled_bytes, cost.head_bytes) == (0, 16)


def test_a_kernel_that_starts_early_waits_before_it_touches_memory():
    for kernel in compiled_kernels("sm_90", *CALLS["4b-bfloat16"]()):
        names = list(machine_code(kernel)[0].values())
        before = names[: names.index("ACQBULK")]  # which is PTX's griddepcontrol.wait
        assert not [name for name in before if name.startswith(("LDG", "STG", "BRA", "EXIT"))]
        assert kernel.metadata.launch_pdl and "atomic" not in kernel.asm["ttir"]


@pytest.mark.parametrize("target", only(["sm_90"], TARGETS))
def test_float8_is_rounded_once_from_float32(target):
    with compilations(target) as found:
        call_op(map_arrays(to_torch, cache_call(BF16, stored=FLOAT8[1], **VARIANTS["axes"])))
    (kernel,) = found
    casts = set(re.findall(r"cvt\S*e5m2\S*", kernel.asm.get("ptx", "")))
    assert casts == ({"cvt.rn.satfinite.e5m2x2.f32"} if target == "sm_90" else set())
    assert kernel.name == "qknorm_into_cache"


@pytest.mark.exhaustive
@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
@pytest.mark.parametrize(
    "rope",
    [{"rope": listed(64, magnitude=1.1)}, {"table": "positions"}],
    ids=["frequencies", "looked-up"],
)
def test_a_servers_step_is_one_kernel_of_wide_loads_that_spills_nothing(target, rope):
    arguments = cache_call(BF16, heads=(32, 8), d=128, **rope)
    arguments |= {name: arguments[name].astype(np.int8) for name in ("positions", "slots")}
    with compilations(target) as found:
        call_op(map_arrays(to_torch, arguments))
    (kernel,) = found
    assert all(loads(kernel)) and spilled_bytes(kernel) == 0


def test_after_one_warm_up_no_size_base_layout_or_address_compiles_anything():
    def call(tokens, **variant):
        return random_call(BF16, tokens=tokens, heads=(8, 4), d=256, **variant)

    with compilations() as found:
        training_step(*call((2, 5)))
        assert [kernel.name for kernel in found] == [
            "qknorm_forward",
            "qknorm_backward",
            "qknorm_weight_gradients",
        ]
        for tokens in [(1,), (1, 1), (16, 1), (3, 16), (1, 3000), (2, 3, 4)]:
            training_step(*call(tokens))
        for rope in (Rope(base=1e6, factor=8), Rope(base=2), Rope(base=1e30, factor=1e-3)):
            training_step(*call((2, 5), rope=rope, norm=Norm(eps=1, weight_offset=0)))
        arguments, upstream = call((2, 6))
        training_step(arguments | {"positions": arguments["positions"][1]}, upstream)
        for name in ("q", "k_weight", "positions"):
            x = arguments[name]
            shifted = np.empty(x.size + 1, x.dtype)[1:].reshape(x.shape)
            training_step(arguments | {name: shifted}, upstream)
        heads_first = arguments["q"].swapaxes(1, 2).copy().swapaxes(1, 2)
        training_step(arguments | {"q": heads_first}, upstream)
        tensors = map_arrays(to_torch, arguments)
        qknorm.qk_norm(**tensors, out=(tensors["q"], tensors["k"]))
        assert len(found) == 3


def test_after_one_warm_up_a_models_prefill_and_decode_compile_nothing():
    pytest.importorskip("transformers")
    from patch_models import build

    model = build("gemma3")
    assert not qknorm.patch(model).skipped

    def generate(batch, length):
        ids = torch.ones(batch, length, dtype=torch.int64)
        with mock.patch.object(model.lm_head, "forward", lambda x: torch.zeros(*x.shape[:2], 64)):
            model.generate(ids, min_new_tokens=3, max_new_tokens=3, do_sample=False)

    with compilations() as found:
        model(torch.ones(2, 5, dtype=torch.int64))
        warmed = len(found)
        for size in [(1, 1), (1, 16), (3, 7), (16, 33)]:
            generate(*size)
        assert len(found) == warmed == 2  # the stage, and the blocks' other norms


@pytest.mark.exhaustive
@pytest.mark.parametrize("target", TARGETS)
def test_the_rarest_forms_compile(target):
    norm = Norm(kind="layer", extent="projection", after_rope=True)
    rope = Rope(rotary_dim=34)
    kernels = compiled_kernels(
        target, *random_call(np.float64, heads=(70,), d=91, norm=norm, rope=rope)
    )
    # Each pass has a launch that measures, and one that writes.
    names = ["measure", "forward", "measure", "backward", "weight_gradients"]
    assert [kernel.name for kernel in kernels] == [f"qknorm_{name}" for name in names]

"""What the Triton kernels cost an H100, read from their machine code. It needs no GPU.

    python scripts/instructions.py [MODEL...]

An instruction outside a loop counts once for each thread, whether or not a branch skips it. One
inside counts for each trip, but for the branch that rescales a head whose squares would overflow.
Threads and elements that only pad a tile count as cost, not as work.
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton

from qknorm import Norm, Rope
from qknorm._kernels.triton.binaries import binaries_of
from qknorm._kernels.triton.kinds import kind_of
from qknorm._kernels.triton.launch import Launch
from qknorm._spec.call import (
    Cache,
    Call,
    Operands,
    Results,
    Wanted,
    cache_settings,
    qk_norm_settings,
)
from qknorm._tools.bench.stub_driver import stub_driver

TOKENS = 16_384
BF16, FLOAT8 = torch.bfloat16, torch.float8_e4m3fn


class Model(NamedTuple):
    heads: tuple[int, int]
    d: int
    rope: Rope | None = Rope()
    table: torch.dtype | None = None  # in the place of positions
    norm: Norm = Norm()
    per_head: bool = False
    full: bool = True  # the table's width
    cache: torch.dtype | None = None
    v_norm: Norm | None = None
    v_dim: int | None = None


NEIGHBOURS, LAYER, WHOLE = Rope(interleaved=True), Norm(kind="layer"), Norm(extent="projection")
YARN = Rope(frequencies=[0.9**i for i in range(64)], magnitude=1.1)
MODELS = {
    "Gemma 3 1B": Model((4, 1), 256),
    "Gemma 3 4B": Model((8, 4), 256),
    "Qwen3 8B": Model((32, 8), 128),
    "Qwen3 8B, YaRN": Model((32, 8), 128, YARN),
    "Qwen3 8B, table": Model((32, 8), 128, table=BF16),
    "Qwen3-VL, M-RoPE": Model((32, 8), 128, Rope(axes=[i % 3 * (i < 60) for i in range(64)])),
    "GLM-4.5": Model((96, 8), 128, Rope(rotary_dim=64), BF16),
    "Qwen3.5": Model((16, 4), 256, Rope(rotary_dim=64), BF16),
    "Flux": Model((24, 24), 128, NEIGHBOURS, torch.float32),
    "Lumina 2": Model((24, 8), 96, NEIGHBOURS, torch.float32, full=False),
    "SD3.5": Model((38, 38), 64, None),
    "paged write": Model((32, 8), 128, cache=BF16),
    "paged write, float8": Model((32, 8), 128, cache=FLOAT8),
    "paged write, v_norm": Model((8, 2), 256, cache=BF16, v_norm=Norm()),
    "paged write, narrow values": Model((32, 8), 128, cache=BF16, v_dim=64),
    "ViT-L": Model((16, 16), 64, None, norm=LAYER),
    "Command R+": Model((96, 8), 128, NEIGHBOURS, norm=LAYER, per_head=True),
    "OLMo 2 7B": Model((32, 32), 128, norm=WHOLE, per_head=True),
    "Wan 14B": Model((40, 40), 128, NEIGHBOURS, torch.float32, WHOLE, per_head=True),
}


class Cost(NamedTuple):
    instructions: float  # for each element
    registers: int
    spilled_bytes: int
    head_bytes: int  # of the narrowest access to the queries or keys


def call_of(model: Model, backward: bool, tokens: int = TOKENS) -> Call:
    def empty(*shape: int, dtype: Any = BF16) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device="meta")

    q, k = (empty(tokens, heads, model.d) for heads in model.heads)
    weights = [empty(*x.shape[1 if model.per_head else 2 :]) for x in (q, k)]
    biases = weights if model.norm.kind == "layer" and not model.per_head else [None, None]
    settings = qk_norm_settings(model.d, model.rope, model.rope is not None, 0.5, model.norm)
    operands = Operands(q, k, *weights, *biases)
    if model.table:
        table = empty(tokens, settings.rotary_dim // (1 if model.full else 2), dtype=model.table)
        operands = operands._replace(cos=table, sin=table)
    elif model.rope:
        axes = [max(settings.axes) + 1] if settings.axes else []
        operands = operands._replace(positions=empty(*axes, tokens, dtype=torch.int64))
    if backward:
        wanted = Wanted(*(x is not None for x in operands[:6]))
        return Call(settings, operands, None, Results(q, k), wanted)
    if model.cache is None:
        return Call(settings, operands)
    v = empty(*k.shape[:2], model.v_dim or model.d)
    caches = [empty(1024, 16, *x.shape[1:], dtype=model.cache) for x in (k, v)]
    scales = [empty(k.shape[1], dtype=torch.float32)] * 2 if model.cache == FLOAT8 else []
    cache = Cache(v, empty(tokens, dtype=torch.int64), *caches, *scales)
    return Call(
        settings, operands, cache=cache, cache_settings=cache_settings(None, None, model.v_norm)
    )


def dump(binary: Any, flag: str) -> str:
    tool = Path(triton.knobs.nvidia.cuobjdump.path)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(binary.asm["cubin"])
        command, found = [tool, flag, file.name], {"PATH": tool.parent}  # it needs its neighbours
        return subprocess.run(command, env=found, capture_output=True, text=True, check=True).stdout


def usage(binary: Any) -> tuple[int, int]:
    """Registers, and spilled bytes."""
    found = re.findall(r"(?:REG|STACK|LOCAL):(\d+)", dump(binary, "--dump-resource-usage"))
    registers, stack, local = map(int, found)
    return registers, stack + local


def machine_code(binary: Any) -> tuple[dict[int, str], list[tuple[int, int]]]:
    """The instructions' names by their addresses, and where each branch is and leads."""
    pattern = r"/\*([0-9a-f]{4,})\*/\s+(?:@\S+ )?([A-Z][^ ;]*)(.*?);"
    lines = [(int(at, 16), *rest) for at, *rest in re.findall(pattern, dump(binary, "-sass"))]
    branches = [(at, int(to.split("0x")[-1], 16)) for at, name, to in lines if "BRA" in name]
    return {at: name for at, name, _ in lines if name != "NOP"}, branches


def width(name: str) -> int:
    """The bytes of a load or a store."""
    bits = re.search(r"\.[US]?(8|16|64|128)\b", name)
    return int(bits[1]) // 8 if bits else 4


def cost_of(model: Model, backward: bool) -> Cost:
    call = call_of(model, backward)
    with stub_driver():
        binaries = binaries_of(kind_of(call))
        launch = Launch(binaries, call)
    (code, branches), sides = machine_code(binaries.stage), binaries.tiling.sides

    def between(first: int, last: int, prefix: str = "") -> list[str]:
        return [n for at, n in code.items() if first <= at <= last and n.startswith(prefix)]

    loops = [(to, at) for at, to in branches if to < at and between(to, at, "STG")]
    for at, to in branches:  # only the rescaling takes a maximum and stores nothing
        is_in_a_loop = any(first <= at < to <= last for first, last in loops)
        if is_in_a_loop and between(at, to - 1, "FMNMX") and not between(at, to - 1, "STG"):
            code = {address: name for address, name in code.items() if not at < address < to}

    total, head_bytes = launch.programs[0] * len(code), 16
    for (side, c), loop in zip(sides.items(), loops, strict=True):
        trips = launch.grid.runs * -(-launch.grid.span // c.tile_tokens) * c.head_blocks
        total += (trips - launch.programs[0]) * len(between(*loop))
        if side != "v":  # a float8 cache takes a byte for every two that came
            stores = [width(name) * (2 if c.float8 else 1) for name in between(*loop, "STG")]
            # A loop may load positions or scales too, but x and dy are its widest loads.
            loads = sorted(map(width, between(*loop, "LDG")))[-len(stores) * (1 + backward) :]
            head_bytes = min(head_bytes, *stores, *loads)
    elements = TOKENS * sum(c.heads * c.dim for c in sides.values())
    return Cost(total * binaries.tiling.threads / elements, *usage(binaries.stage), head_bytes)


if __name__ == "__main__":
    print(f"Triton {triton.__version__}: instructions, registers, spilled bytes, bytes at a time")
    for name in sys.argv[1:] or MODELS:
        passes = (False,) if MODELS[name].cache else (False, True)
        costs = ("{:7.1f}{:5}{:3}{:3}".format(*cost_of(MODELS[name], back)) for back in passes)
        print(f"{name:28}", *costs, flush=True)

"""The Triton kernels with other tile sizes and warps, beside those in use."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from statistics import geometric_mean

import torch

from ..._frontends.torch import direct, self_test
from ..._kernels.triton.binaries import binaries_of
from ..._kernels.triton.kinds import kind_of
from ..._kernels.triton.launch import Launch
from ..._kernels.triton.tiling import TUNINGS, Tuning
from ..._spec.call import Call, Operands, Results, Wanted, qk_norm_settings
from ..._spec.settings import GEMMA_NORM
from ..timing import interleaved
from . import gpu
from .grid import Case
from .inputs import Inputs
from .targets import GPU_MODELS, Row, Target


def candidates(now: Tuning) -> list[Tuning]:
    """The one in use, each size of program, and each other field changed alone."""
    sizes = product((64, 128, 256), (1, 2, 4))
    found = [now]
    for threads, depth in sizes:  # a deeper tile would spill under the limit
        registers = now.registers if depth <= now.depth else None
        found.append(now._replace(threads=threads, depth=depth, registers=registers))
    found += [now._replace(tile_heads=n) for n in (1, 2, 8)]
    found += [now._replace(registers=n) for n in (80, 128, None)]
    found += [now._replace(enough_threads=2**n) for n in (16, 17, 19)]
    return list(dict.fromkeys(found))


def rows(rounds: int, device: torch.device) -> Iterator[Row]:
    clock = gpu.device_clock(device)
    for model in GPU_MODELS:
        inputs = Inputs(Case("qk_norm", model, 1, gpu.TOKENS, "bfloat16"), device)
        settings = qk_norm_settings(inputs.form.head_dim, inputs.form.rope, True, 1.0, GEMMA_NORM)
        forward = Call(
            settings, Operands(*inputs.xs, *inputs.weights)._replace(positions=inputs.positions)
        )
        wanted = Wanted(True, True, True, True, False, False)
        backward = forward._replace(upstream=Results(*inputs.upstream), wanted=wanted)
        with torch.cuda.device_of(inputs.positions):
            for mode, call in (("forward", forward), ("backward", backward)):
                functions = {str(t): _tested(call, t) for t in candidates(TUNINGS[mode])}
                seconds = interleaved(functions, rounds, clock=clock)
                yield {"case": f"{inputs.case} {mode}", "mode": mode, "seconds": seconds}


def _tested(call: Call, tuning: Tuning) -> Callable[[], object]:
    binaries = binaries_of(kind_of(call), tuning)
    self_test.run(binaries)
    return partial(direct.run, call, launch=Launch(binaries, call))


def targets(rows: list[Row]) -> Iterator[Target]:
    """Names the best over all shapes. Within 2% of it, the one in use can stay."""
    for mode, now in TUNINGS.items():
        times = defaultdict(list)
        for row in rows:
            for name, seconds in row["seconds"].items() if row["mode"] == mode else ():
                times[name].append(seconds / row["seconds"][str(now)])
        if best := min(times, key=lambda name: geometric_mean(times[name]), default=None):
            gains = [1 / time for time in times[best]]
            yield Target(f"{mode}, speed-up of the best, {best}", gains, geometric_mean, "<=", 1.02)

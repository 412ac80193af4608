"""The host's time for a repeated call on a GPU. It needs no GPU, since the driver is a stub."""

from collections.abc import Callable, Iterator
from functools import partial
from unittest import mock

import torch

from ..._frontends.torch import self_test
from ..timing import interleaved
from . import ours
from .empty_kernel import empty
from .grid import OURS, Case
from .inputs import Inputs
from .stub_driver import stub_driver
from .targets import GPU_MODELS, Row, Target, ratio

_PLAIN = "a plain Triton launch and two allocations"


def rows(rounds: int, device: torch.device) -> Iterator[Row]:
    def plain(q: torch.Tensor, k: torch.Tensor) -> None:
        empty[(1,)](q, k, torch.empty_like(q), torch.empty_like(k), q.numel(), 128)

    with stub_driver(), mock.patch.object(self_test, "run"), torch.no_grad():
        for model in GPU_MODELS:
            inputs = Inputs(Case("qk_norm", model, 1, 1, "bfloat16"))
            for mode, out in (("forward", None), ("out", tuple(inputs.outs))):
                call = ours.call(inputs, inputs.xs + inputs.weights, out)
                functions: dict[str, Callable[[], object]] = {
                    _PLAIN: partial(plain, *inputs.xs),
                    OURS: call,
                }
                for function in functions.values():
                    function()  # which compiles
                yield {"case": f"{inputs.case} {mode}", "seconds": interleaved(functions, rounds)}


def targets(rows: list[Row]) -> Iterator[Target]:
    yield Target(f"time over {_PLAIN}", [ratio(row, OURS, _PLAIN) for row in rows], max, "<=", 1.5)

"""The Triton kernels with other tunings, such as tile sizes and warps, beside those in use."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any
from unittest import mock

from ..._frontends.torch import direct, gpu
from ..._spec.call import Call
from . import ours
from .case import Contender
from .gpu import in_a_graph
from .inputs import Inputs
from .report import OURS, Row, Target


def tuned(inputs: Inputs, *, others: bool = False) -> Iterator[Contender]:
    """A copy and the tuning in use, or the others. Each is launched in a graph, past autograd."""
    from ..._kernels.triton import binaries, kinds, launch, tiling

    def launched(call: Call, changes: dict[str, Any]) -> Callable[[], Any]:
        @cache  # not before its check, so that one which fails to compile is skipped alone
        def planned() -> Any:
            with mock.patch.dict(tiling.TUNINGS, changes):
                return launch.Launch(binaries.binaries_of(kinds.kind_of(call)), call)

        return lambda: [y for y in direct.run(call, launch=planned()) if y is not None]

    if not others:
        yield from (in_a_graph(inputs, copy, copy.mode) for copy in ours.copy(inputs))
    for own in (c for c in ours.qknorm(inputs) if c.mode in inputs.case.modes):
        gpu.forget()  # so that the call is validated again, and passes through `direct`
        with mock.patch.object(direct, "run", wraps=direct.run) as spy:
            own.run()
        name = tiling.tuning_name(kinds.kind_of(call := spy.call_args.args[0]))
        in_use, *rest = tiling.candidates(name)
        for tuning in rest if others else [in_use]:
            label = f"{OURS}, {name}: Tuning{tuple(tuning)}" if others else OURS
            run = launched(call, {name: tuning})
            yield in_a_graph(inputs, own._replace(name=label, run=run), own.mode)


def best(rows: list[Row]) -> Iterator[Row]:
    """For each entry of `TUNINGS`, the fastest of those that ran in all of its cases."""
    gains: dict[str, dict[str, list[float]]] = defaultdict(partial(defaultdict, list))
    for row in rows:
        for label, ratio in row["ratios"].items():
            if ": " in label:
                gains[label.partition(": ")[0]][label].append(row["ratios"][OURS] / ratio)
    for found in gains.values():
        label = max(found, key=lambda label: (len(found[label]), math.prod(found[label])))
        yield from Target(f"speed-up of {label}", float, "<=", 1.02, mean=True)(found[label])

"""Gathering a case's contenders, each checked before it is timed."""

from collections.abc import Callable, Iterable, Mapping

import torch

from . import ours, torch_peers
from .grid import COMPILED, EAGER, LIMIT, OURS, Contender, Unavailable
from .inputs import Inputs

Sources = Mapping[str, Callable[[Inputs], Iterable[Contender]]]

ON_ANY_DEVICE: Sources = {
    OURS: ours.qknorm,
    LIMIT: ours.limit,
    EAGER: torch_peers.transformers_eager,
    COMPILED: torch_peers.transformers_compiled,
    torch_peers.PLAIN: torch_peers.plain_compiled,
    torch_peers.FUNCTIONAL: torch_peers.functional,
}


def checked(
    sources: Sources, inputs: Inputs, skipped: dict[str, str], excused: type[Exception]
) -> list[Contender]:
    """A peer that is unavailable, or that fails with an `excused` error, goes into `skipped`."""
    torch.compiler.reset()  # so that no call walks past the guards of earlier cases
    contenders = []
    for name, source in sources.items():
        try:
            found = [c for c in source(inputs) if c.mode in inputs.case.modes]
            for contender in found:
                if contender.name != LIMIT:
                    inputs.check(contender)
            contenders += found
        except Unavailable as reason:
            skipped[name] = str(reason)
        except excused as error:
            if name in (OURS, LIMIT):
                raise
            skipped[f"{name} on {inputs.case}"] = repr(error)[:200]
    return contenders

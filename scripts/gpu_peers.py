"""Other projects' kernels, from a folder with a `peers.py`. docs/gpu.md says what that holds."""

import runpy
from collections.abc import Callable, Iterator
from copy import copy
from functools import partial
from pathlib import Path
from typing import Any

from qknorm._tools.bench import gpu
from qknorm._tools.bench.case import Contender, Unavailable
from qknorm._tools.bench.inputs import EPS, Inputs
from qknorm._tools.bench.runner import Source

# Of the peers for training, those that rotate only as many channels as the table has.
TAKE_PARTIAL_ROPE = ("axolotl",)


def sources(folder: Path | None) -> dict[str, dict[str, Source]]:
    """By the title of the benchmark that they join."""
    if folder is None:
        absent = {"vLLM, SGLang and Axolotl": _absent}
        return {"in place": absent, "training": absent}
    peers = runpy.run_path(str(folder / "peers.py"))

    def each(table: str, source: Callable[..., Iterator[Contender]]) -> dict[str, Source]:
        return {name: partial(source, name, peer) for name, peer in peers[table].items()}

    return {
        "in place": each("INFERENCE", _in_place),
        "training": each("TRAINING", _training),
        "among peers": each("OUT_OF_PLACE", _out_of_place),
    }


def _absent(inputs: Inputs) -> Iterator[Contender]:
    raise Unavailable("no folder was given with --peers")


def _is_rms_by_head_then_rope(inputs: Inputs) -> bool:
    form, norm = inputs.form, inputs.form.norm
    is_usual = (norm.kind, norm.extent, norm.after_rope) == ("rms", "head", False)
    return inputs.case.op == "qk_norm" and is_usual and bool(form.rope) and not form.per_head


def _bound(peer: Callable[..., Any], inputs: Inputs, packed: Any) -> Callable[[], Any] | None:
    """The query scale goes into the weight, where it costs nothing."""
    form, rope = inputs.form, inputs.form.rope
    if not _is_rms_by_head_then_rope(inputs) or rope.rotary_dim or rope.axes or rope.factor != 1:
        return None
    weights = [multiplier.to(inputs.dtype) for multiplier, _ in inputs.affine(*inputs.weights)]
    heads, positions = (form.heads, form.kv_heads, form.head_dim), inputs.positions.flatten()
    qkv = packed.view(len(positions), -1)
    try:
        return peer(qkv, *heads, *weights, positions, rope.base, rope.interleaved, EPS)
    except NotImplementedError:
        return None


def _in_place(name: str, peer: Callable[..., Any], inputs: Inputs) -> Iterator[Contender]:
    packed = inputs.packed.clone()
    if run := _bound(peer, inputs, packed):
        reset = partial(packed.copy_, inputs.packed)
        contender = Contender(name, "out", run, lambda _: inputs.unpack(packed)[:2], reset=reset)
        yield gpu.in_a_graph(inputs, contender)


def _out_of_place(name: str, peer: Callable[..., Any], inputs: Inputs) -> Iterator[Contender]:
    if inputs.case.op == "qk_norm" and (run := _bound(peer, inputs, inputs.packed.clone())):
        yield Contender(name, "forward", run)


def _training(name: str, peer: Callable[..., Any], inputs: Inputs) -> Iterator[Contender]:
    """Like transformers, they leave the query scale to attention."""
    is_whole = 2 * inputs.cos.shape[-1] == inputs.form.head_dim
    is_known = not inputs.interleaved and (is_whole or name in TAKE_PARTIAL_ROPE)
    if _is_rms_by_head_then_rope(inputs) and is_known:
        (cos, sin), own = inputs.full_tables(inputs.dtype), copy(inputs)
        own.upstream = [dy.clone() for dy in inputs.upstream]  # which a peer may overwrite
        weights = [weight + inputs.form.norm.weight_offset for weight in inputs.weights]
        yield from own.passes(
            name, lambda *x: peer(*x, cos, sin, EPS), weights, scales_queries=False
        )

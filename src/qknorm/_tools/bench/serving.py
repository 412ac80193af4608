"""`qk_norm_into_cache` on packed QKV, beside a copy and beside the calls that it replaces."""

from collections.abc import Iterator
from itertools import product
from typing import Any

import torch
from torch import Tensor

from ..._op import qk_norm, qk_norm_into_cache
from .grid import LIMIT, OURS, PAST_CACHE_BYTES, Case, Contender, case_of
from .inputs import Inputs
from .pairs import Entry, Pairing, time_pairings
from .targets import Row, Target

APART = "qk_norm and two index_copy_"
_MODELS, _BLOCK = ("qwen3-8b", "gemma3-4b"), 16


def rows(rounds: int, device: torch.device) -> Iterator[Row]:
    for model, dtype in product(_MODELS, ("float32", "bfloat16")):
        decode = [Case("qk_norm", model, batch, 1, dtype) for batch in (1, 32)]
        prefill = case_of(model, PAST_CACHE_BYTES, dtype, ("out",))
        yield from time_pairings([_pairing(Inputs(case)) for case in (*decode, prefill)], rounds)


def _slots(case: Case) -> tuple[Tensor, int]:
    """Each sequence's tokens in blocks of its own, drawn at random; and how many there are."""
    blocks = -(-case.tokens // _BLOCK)
    drawn = torch.randperm(case.batch * blocks, generator=torch.Generator().manual_seed(0))
    slots = drawn.view(case.batch, blocks, 1) * _BLOCK + torch.arange(_BLOCK)
    return slots.flatten(1)[:, : case.tokens].contiguous(), len(drawn)


def _pairing(inputs: Inputs) -> Pairing:
    parts = [*inputs.xs, inputs.upstream[1]]
    packed = torch.cat(parts, 2)
    q, k, v = packed.split([x.shape[2] for x in parts], 2)
    (q_out, k_out), (slots, blocks) = inputs.outs, _slots(inputs.case)
    k_cache, v_cache = (k.new_zeros(blocks, _BLOCK, *k.shape[2:]) for _ in range(2))
    k_slots, v_slots, k_rows, v_rows, places = (
        x.flatten(0, 1) for x in (k_cache, v_cache, k_out, v, slots)
    )
    settings: dict[str, Any] = {"rope": inputs.form.rope, "positions": inputs.positions}
    settings["query_scale"] = inputs.scales[0]
    q_weight, k_weight = inputs.weights

    def fused() -> None:
        qk_norm_into_cache(
            q, k, v, q_weight, k_weight, k_cache=k_cache, v_cache=v_cache, slots=slots, out=q_out,
            **settings,
        )  # fmt: skip

    def apart() -> None:
        qk_norm(q, k, q_weight, k_weight, out=(q_out, k_out), **settings)
        k_slots.index_copy_(0, places, k_rows)
        v_slots.index_copy_(0, places, v_rows)

    def checked(name: str, step: Any) -> Contender:
        k_cache.zero_()
        v_cache.zero_()
        inputs.check_last_tokens(
            contender := Contender(name, "out", step, lambda _: (q_out, k_slots[slots]))
        )
        if not torch.equal(v_slots[slots], v):
            raise ArithmeticError(f"{name} is wrong on {inputs.case}: the cached values differ")
        return contender

    if inputs.case.tokens == 1:
        yardstick = checked(APART, apart)
    else:
        target = torch.zeros_like(packed)
        yardstick = Contender(LIMIT, "out", lambda: target.copy_(packed))
    entries = {c.name: Entry(c, packed.nbytes) for c in (yardstick, checked(OURS, fused))}
    return Pairing(inputs.case.fields("out"), entries)


def targets(rows: list[Row]) -> Iterator[Target]:
    copies = [row["ratios"][OURS] for row in rows if LIMIT in row["seconds"]]
    yield Target("into a cache, time over a copy of q, k and v", copies, max, "<=", 1.15)
    gains = [1 / row["ratios"][OURS] for row in rows if APART in row["seconds"]]
    yield Target(f"into a cache, 1 and 32 tokens, speed-up over {APART}", gains, min, ">=", 2)

"""How q and k are cut into tiles. Sizes follow from register counts: none was tuned on a GPU."""

from math import gcd, prod
from typing import NamedTuple

from triton import cdiv, next_power_of_2

from ..._spec.call import LAYER_NORM, NO_NORM
from .arguments import Form
from .kinds import VECTOR_BYTES, Kind

_MOST_THREADS = 512
_LONGEST_GROUP = 8192  # elements that stay in registers, in float32


class Tuning(NamedTuple):
    """The sizes for heads that are normalised alone. `make sweep` tries others.

    Attributes:
        threads: The fewest of a program.
        tile_heads: The most of a tile. They share their angles.
        depth: How many pairs of vectors a thread works on at once.
        registers: The most of a thread, on NVIDIA. Left alone, its assembler takes a third more.
        enough_threads: Of a grid. Past this, programs take more tokens instead. It does not depend
            on the device, so the order of the weight gradients' sums does not.
    """

    threads: int
    tile_heads: int
    depth: int
    registers: int | None
    enough_threads: int


# An H100 holds 84,000 threads of 96 registers, so the backward grid is three to six waves.
TUNINGS = {"forward": Tuning(128, 4, 2, 96, 2**29), "backward": Tuning(128, 4, 1, 96, 2**18)}


class Tiling(NamedTuple):
    threads: int
    registers: int | None
    enough_programs: int
    forms: dict[str, Form]  # of each side that has work to do


def tiling_of(kind: Kind, tuning: Tuning | None = None) -> Tiling:
    """A thread takes two vectors of a head."""
    settings, tuning = kind.settings, tuning or TUNINGS["backward" if kind.wanted else "forward"]
    dim, item_size = kind.entries.q.shape[-1], kind.entries.q.dtype.itemsize
    head_counts = {s: prod(x.shape[:-1]) for s in "qk" if (x := kind.entry(s)) is not None}
    per_thread, slots = 2 * VECTOR_BYTES // item_size, next_power_of_2(cdiv(dim, 2))

    def together(side: str) -> int:
        return next_power_of_2(head_counts[side]) if settings.whole_projection else 1

    groups = {side: 2 * slots * together(side) for side in head_counts}
    fitting = [n for n in groups.values() if n <= _LONGEST_GROUP * 4 // max(4, item_size)]
    threads = max(tuning.threads, min(max(fitting, default=0) // per_thread, _MOST_THREADS))
    capacity = threads * per_thread
    is_tuned = threads == tuning.threads and not settings.whole_projection and bool(fitting)

    def form(side: str) -> Form:
        heads, group = head_counts[side], groups[side]
        _, weight, bias = kind.entries.of_side(side)
        per_head = [x is not None and prod(x.shape) != dim for x in (weight, bias)]
        sums = [getattr(kind.wanted, f"{side}_{part}", False) for part in ("weight", "bias")]
        tile_heads, tile_tokens, tile_slots = together(side), max(1, capacity // group), slots
        if group not in fitting:
            tile_slots = min(slots, capacity // 2)
            tile_heads = min(tile_heads, capacity // (2 * tile_slots))
        elif is_tuned:
            rows = tile_tokens * tuning.depth
            tile_heads = gcd(heads, tuning.tile_heads, rows)
            tile_tokens = rows // tile_heads
        return Form(
            double=item_size == 8,
            normalises=settings.kind != NO_NORM,
            centres=settings.kind == LAYER_NORM,
            whole_projection=settings.whole_projection,
            after_rope=settings.after_rope and settings.kind != NO_NORM,
            fits=group in fitting,
            heads=heads,
            dim=dim,
            pairs=settings.rotary_dim // 2,
            adjacent=settings.interleaved or settings.rotary_dim == 0,
            rising=settings.base < 1,
            listed=settings.frequencies is not None,
            magnified=settings.magnitude != 1,
            table_per_head=kind.table_per_head(),
            table_step=kind.table_step,
            weight_per_head=per_head[0],
            bias_per_head=per_head[1],
            sums_weight=sums[0],
            sums_bias=sums[1],
            tile_heads=tile_heads,
            tile_tokens=tile_tokens,
            tile_slots=tile_slots,
            head_blocks=cdiv(heads, tile_heads),
            slot_blocks=cdiv(dim, 2 * tile_slots),
        )

    enough = max(1, tuning.enough_threads // threads)
    is_lean = is_tuned and _is_lean(kind)
    forms = {side: form(side) for side in head_counts}
    return Tiling(threads, tuning.registers if is_lean else None, enough, forms)


def _is_lean(kind: Kind) -> bool:
    """Any other kind of call may spill under the limit on registers."""
    settings = kind.settings
    usual_norm = settings.kind != LAYER_NORM and not settings.after_rope
    usual_rope = not (settings.frequencies or kind.looks_up() or kind.table_per_head())
    return kind.entries.q.dtype.itemsize < 8 and usual_norm and usual_rope and kind.slots is None

"""How q, k and v are cut into tiles. Sizes follow from register counts: none was tuned on a GPU."""

from collections.abc import Iterator
from math import gcd, prod
from typing import NamedTuple

import torch
from triton import __version__, cdiv, next_power_of_2

from ..._spec.call import LAYER_NORM, NO_NORM, RMS_NORM
from .arguments import Constants
from .kinds import VECTOR_BYTES, Kind

_MOST_THREADS = 512
_LONGEST_GROUP = 8192  # elements that stay in registers, in float32
_EXPONENT_BITS: dict[object, int] = {torch.float8_e4m3fn: 4, torch.float8_e5m2: 5}
_FEWEST_HEADS = 3  # that are worth walking
# Of a tile's axes, over threads. With heads there, a thread finds the angles of one token alone.
_LAST_TO_SPREAD = int(__version__.startswith("3.6"))


class Tuning(NamedTuple):
    """`make sweep` tries others.

    Attributes:
        threads: The fewest of a program.
        depth: How many pairs of vectors a thread works on at once.
        enough_programs: Of a grid. Past this, programs take more steps instead. It does not depend
            on the device, so the order of the weight gradients' sums does not.
        most_steps: Of a program. A float32 sum can take 64 without losing digits.
    """

    threads: int
    depth: int
    enough_programs: int
    most_steps: int


TUNINGS = {
    "forward by heads": Tuning(64, 2, 2048, 16),
    "backward by heads": Tuning(64, 1, 2048, 32),
    "forward by tokens": Tuning(64, 2, 1024, 16),
    "backward by tokens": Tuning(128, 2, 512, 32),
}


def candidates(name: str) -> Iterator[Tuning]:
    """The tuning in use, and then each field halved and doubled."""
    yield (now := TUNINGS[name])
    for field, value in now._asdict().items():
        yield from (now._replace(**{field: n}) for n in (value // 2, 2 * value) if n)


class Tiling(NamedTuple):
    tuning: Tuning
    threads: int
    sides: dict[str, Constants]  # of each that has work to do


def tuning_name(kind: Kind) -> str:
    shapes = {side: kind.heads_and_dim(side) for side in kind.sides()}
    longest = _LONGEST_GROUP // 8
    walks_heads = (
        sum(heads for side, (heads, _) in shapes.items() if side != "v") >= _FEWEST_HEADS
        and all(dim <= longest for _, dim in shapes.values())
        and not any(kind.settings_of(side).whole_projection for side in shapes)
        and not any(map(kind.is_per_head, (*kind.summed_parameters(), "cos")))
    )
    return f"{'backward' if kind.wanted else 'forward'} by {'heads' if walks_heads else 'tokens'}"


def tiling_of(kind: Kind) -> Tiling:
    tuning, item_size = TUNINGS[name := tuning_name(kind)], kind.entries.q.dtype.itemsize
    per_thread = tuning.depth * 2 * VECTOR_BYTES // item_size

    def padded(side: str) -> tuple[int, int]:
        """The heads of a group, and the pairs of a head."""
        heads, dim = kind.heads_and_dim(side)
        together = heads if kind.settings_of(side).whole_projection else 1
        return next_power_of_2(together), next_power_of_2(max(2, cdiv(dim, 2)))

    groups = {side: 2 * prod(padded(side)) for side in kind.sides()}
    fitting = {
        side: n for side, n in groups.items() if n <= _LONGEST_GROUP * 4 // max(4, item_size)
    }
    widest = max((n for side, n in fitting.items() if side != "v"), default=0)
    threads = max(tuning.threads, min(widest // per_thread, _MOST_THREADS))
    capacity, sides, first_block = threads * per_thread, {}, 0
    walks_heads = name.endswith("heads")
    if kind.settings.whole_projection and widest < capacity:  # several tokens would spill
        capacity //= tuning.depth
    for side, group in groups.items():
        settings, (heads, dim) = kind.settings_of(side), kind.heads_and_dim(side)
        (tile_heads, tile_pairs), tile_tokens = padded(side), max(1, capacity // group)
        if side not in fitting:
            tile_pairs = min(tile_pairs, capacity // 2)
            tile_heads = min(tile_heads, capacity // (2 * tile_pairs))
        elif walks_heads:  # the sides share their tokens
            tile_heads = gcd(heads, tuning.depth)
            tile_tokens = max(1, capacity // tuning.depth // widest)
        elif not settings.whole_projection:  # heads share their angles
            tile_heads = gcd(heads, tile_tokens)
            tile_tokens //= tile_heads
        float8 = _EXPONENT_BITS.get(getattr(kind.entry(f"{side}_out"), "dtype", None), 0)
        axes, weight_per_head = settings.axes or (0,), kind.is_per_head(f"{side}_weight")
        folds = settings.kind == RMS_NORM and settings.rotary_dim > 0 and not settings.after_rope
        sides[side] = Constants(
            float64=item_size == 8,
            norm=settings.kind != NO_NORM,
            layer_norm=settings.kind == LAYER_NORM,
            whole_projection=settings.whole_projection,
            after_rope=settings.after_rope and settings.kind != NO_NORM,
            heads=heads,
            dim=dim,
            rotary_dim=settings.rotary_dim,
            interleaved=settings.interleaved,
            weight_per_head=weight_per_head,
            bias_per_head=kind.is_per_head(f"{side}_bias"),
            weight_gradient=f"{side}_weight" in kind.summed_parameters(),
            bias_gradient=f"{side}_bias" in kind.summed_parameters(),
            paged=side != "q" and kind.cache is not None,
            float8=float8,
            scale_per_head=kind.is_per_head(f"{side}_scale"),
            copied=side == "v" and settings.kind == NO_NORM and not float8,
            listed=settings.frequencies is not None,
            rising=settings.base < 1,
            magnified=settings.magnitude != 1,
            positions=max(axes) + 1,
            axes=sum(1 << axis * len(axes) + pair for pair, axis in enumerate(axes) if axis),
            full_table=kind.has_full_table(),
            table_per_head=kind.is_per_head("cos"),
            table_step=kind.table_step,
            walks_heads=walks_heads,
            head_axis=_LAST_TO_SPREAD if walks_heads else 0,
            weights_in_angles=folds and name == "forward by heads" and not weight_per_head,
            fits=side in fitting or settings.kind == NO_NORM,
            tile_heads=tile_heads,
            tile_tokens=tile_tokens,
            tile_pairs=tile_pairs,
            vector=min(kind.alignment(side), tile_pairs),
            head_blocks=(head_blocks := cdiv(heads, tile_heads)),
            channel_blocks=(channel_blocks := cdiv(dim, 2 * tile_pairs)),
            first_block=first_block,
        )
        first_block += head_blocks * channel_blocks
    return Tiling(tuning, threads, sides)

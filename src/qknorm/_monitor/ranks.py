"""Many ranks: which heads this one holds, and the tally of them all."""

import functools
import itertools
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from datetime import timedelta
from typing import Any

from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel

from .._frontends.torch.private import is_under_join
from .._util.values import type_name
from .intercept import loaded
from .modules import callers
from .tally import Tally

PATIENCE = timedelta(seconds=10)
_monitors_made: Counter[str] = Counter()  # by group, so that each has keys of its own in the store


class Ranks:
    """A monitor's group. Without one, this rank is all."""

    def __init__(self, group: object) -> None:
        if group is not None and not isinstance(group, distributed.ProcessGroup):
            raise TypeError(
                "group must be a torch.distributed.ProcessGroup that this rank is in, such as "
                f"torch.distributed.group.WORLD, or None, but got {type_name(group)}"
            )
        self.group: Any = group
        self.is_first = group is None or group.rank() == 0
        _monitors_made[name := getattr(group, "group_name", "")] += 1
        self._keys = map(f"qknorm/{_monitors_made[name]}/{{}}".format, itertools.count())
        self._under_join = False

    def look_for_join(self, modules: Iterable[nn.Module]) -> None:
        if self.group is not None:
            around = itertools.chain(modules, callers(nn.Module))
            wrappers = (m for m in around if isinstance(m, DistributedDataParallel))
            self._under_join |= any(map(is_under_join, wrappers))

    def all_come(self) -> bool:
        """Each rank that asks gets the same answer. Unlike a collective, a store can give up."""
        store, key = self.group.get_group_store(), next(self._keys)
        with suppress(RuntimeError):  # the time is up, or the store's rank has ended
            if store.add(f"{key}/ranks", 1) == self.group.size():
                store.compare_set(key, "", "all")
            with suppress(RuntimeError):
                store.wait([key], PATIENCE)
            return store.compare_set(key, "", "some") == b"all"
        return False

    def gathered(self, tally: Tally) -> Tally:
        """The ranks may have run different layers, so they exchange whole tallies."""
        if self.group is not None and self._under_join and not self.all_come():
            self.group = None
            tally.notes.add(
                "under DDP's join(), a rank has run out of data and missed a step, so from here on "
                "each rank's records cover that rank alone"
            )
        if self.group is None:
            return tally
        tallies: list[Any] = [None] * self.group.size()
        distributed.all_gather_object(tallies, tally, self.group)
        return functools.reduce(Tally.merge, tallies)


def is_dtensor(x: object) -> bool:
    return isinstance(x, loaded("torch.distributed.tensor", "DTensor"))


def local_part(x: Any) -> Any:
    return x.to_local() if is_dtensor(x) else x


def shard_of_dtensors(q: Any, k: Any, mask: Any) -> int | None:
    """Which heads this rank holds of `[..., H, T, d]`. None unless they have all that they need."""
    if k.placements != q.placements:
        return None
    if mask is not None:
        sizes = zip(local_part(mask).shape[::-1], local_part(q).shape[::-1], strict=False)
        if any(own not in (1, wanted) for own, wanted in list(sizes)[1:]):
            return None
    shard, mesh = 0, q.device_mesh
    for axis, placement in enumerate(q.placements):
        if placement.is_partial() or any(placement.is_shard(q.ndim - i) for i in (1, 2)):
            return None
        if q.ndim > 3 and placement.is_shard(q.ndim - 3):
            shard = shard * mesh.size(axis) + mesh.get_local_rank(axis)
    return shard


def shard_by_weights(heads: int, head_dim: int, value_dim: int) -> int:
    """Which of its layer's heads the running attention has, if they are plain tensors.

    They are a shard if one of its projections is split into pieces of just their width.
    """
    layers = (m for m in callers(nn.Module) if any(w.ndim == 2 for w in m.parameters()))
    is_spread = distributed.is_available() and distributed.is_initialized()
    if not is_spread or (layer := next(layers, None)) is None:
        return 0
    # By axis of a weight: the rows that make q, and the columns that take the output.
    widths = {0: heads * head_dim, 1: heads * value_dim}
    fully_sharded = loaded("torch.distributed.fsdp", "FSDPModule")
    if any(isinstance(m, fully_sharded) for m in layer.modules() if m is not layer):
        del widths[0]  # such a module's rows are split except while it runs
    weights: list[Any] = [w for w in layer.parameters() if w.ndim == 2 and is_dtensor(w)]
    for weight, (axis, width) in itertools.product(weights, widths.items()):
        for mesh_axis, placement in enumerate(weight.placements):
            ranks = weight.device_mesh.size(mesh_axis)
            if placement.is_shard(axis) and ranks > 1 and weight.shape[axis] == width * ranks:
                return weight.device_mesh.get_local_rank(mesh_axis)
    return 0

"""The monitor's checks for the two ranks of on_ranks.py."""

import json
import sys
import warnings
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.parallel import DistributedDataParallel
from watched_models import GPT, assert_figures, one_record, padded_ids, whole_matrix

import qknorm


def shard_layers(model, mesh):
    for module in (*model.layers, model):
        fully_shard(module, mesh=mesh)
    return model


def shard_projections(model, mesh):
    """Then a weight is split by rows while attention runs, as under tensor parallelism."""
    for layer in model.layers:
        layer.unused = torch.nn.Linear(16, 32)  # a rank's rows are as many as q has
        for projection in layer.children():
            fully_shard(projection, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def split_heads(model, mesh, gathered=False):
    layout = {"output_layouts": Replicate()} if gathered else {}
    plan = {f"layers.*.{name}": ColwiseParallel(**layout) for name in "qkv"}
    plan["layers.*.out"] = RowwiseParallel(input_layouts=Replicate() if gathered else None)
    return parallelize_module(model, mesh, plan)


def a_record_covers_the_group(spread, splits_batch, mesh):
    ids, rank = padded_ids(), dist.get_rank()
    model = spread(GPT(), mesh)
    expected = GPT().figures(ids, "module." if hasattr(model, "module") else "")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0, foreach=False)
    log = Path(sys.argv[1], f"monitor-{rank}.jsonl")
    log.unlink(missing_ok=True)
    m = qknorm.monitor(model, every=2, log=log, optimizer=optimizer, group=dist.group.WORLD)
    with m, mock.patch.object(dist, "all_gather_object", wraps=dist.all_gather_object) as sent:
        for _ in range(4):
            for row in (ids.chunk(2)[rank] if splits_batch else ids).chunk(2):
                model(row).sum().backward()
            optimizer.step()
            with torch.no_grad():
                getattr(model, "module", model).eval()
                model(padded_ids(1))
            model.train()
    assert sent.call_count == len(m.records) == 2
    for record in m.records:
        assert_figures(record, expected)
    if rank == 0:
        assert [json.loads(line)["step"] for line in log.read_text().splitlines()] == [0, 2]
    assert log.exists() == (rank == 0)


def each_head_of_a_split_block_keeps_its_figure(mesh):
    """test_monitor.py holds the block in one process to the whole matrix."""
    torch.manual_seed(0)
    sizes = {"num_heads": 4, "num_kv_heads": 2, "head_dim": 8, "query_scale": 0.3, "rope": None}
    block = qknorm.torch.Block(qknorm.LayerConfig(embed_dim=12, hidden_dim=12, **sizes))
    inputs = torch.randn(2, 6, 12), torch.arange(6)
    expected = one_record(block, *inputs).layers
    parallelize_module(block, mesh, block.parallel_plan())
    with qknorm.monitor(block, group=dist.group.WORLD) as m:
        block(*inputs)
    assert_figures(m.records[0], expected)


def each_head_of_dtensors_keeps_its_figure(mesh):
    class Bare(torch.nn.Module):
        def forward(self, q):
            return torch.nn.functional.scaled_dot_product_attention(q, q, q)

    q = torch.randn(2, 4, 5, 8, generator=torch.Generator().manual_seed(0))
    expected = {"Bare": whole_matrix(q, q)}
    for placement in (Shard(0), Shard(1), Replicate()):
        m = qknorm.monitor(model := Bare(), group=dist.group.WORLD)
        with m, sdpa_kernel(SDPBackend.MATH):  # the CPU's fused kernel takes no DTensors
            model(distribute_tensor(q, mesh, [placement]))
        assert_figures(m.records[0], expected)


def the_first_rank_of_a_subgroup_writes(mesh):
    group, log = dist.new_group([1]), Path(sys.argv[1], "subgroup.jsonl")
    if dist.get_rank() == 1:
        with qknorm.monitor(model := GPT(), group=group, log=log):
            model(padded_ids())
        assert json.loads(log.read_text())["step"] == 0


@contextmanager
def impatient(**options):
    """A DDP model under a monitor that gives up on a rank after two seconds."""
    model = DistributedDataParallel(GPT())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    options = {"optimizer": optimizer, "group": dist.group.WORLD} | options
    with (
        mock.patch("qknorm._monitor.ranks.PATIENCE", timedelta(seconds=2)),
        warnings.catch_warnings(record=True, action="always") as said,
        qknorm.monitor(model, **options) as m,
    ):
        yield model, optimizer, m, said
    dist.barrier()


def a_rank_that_has_joined_hangs_no_other(mesh, **options):
    rank, ids = dist.get_rank(), padded_ids()
    with impatient(**options) as (model, optimizer, m, said), model.join():
        for _ in range(4 if rank == 0 else 2):
            model(ids.chunk(2)[rank]).sum().backward()
            optimizer.step()
    assert len(m.records) == (4 if rank == 0 else 2)
    for record in m.records:
        assert_figures(record, GPT().figures(ids if record.step < 2 else ids[:2], "module."))
    assert sum("join()" in str(warning.message) for warning in said) == (rank == 0)


def validation_on_one_rank_hangs_no_other(mesh, first, **options):
    rank, ids = dist.get_rank(), padded_ids()

    def validate(model):
        with torch.no_grad():
            for _ in range(3 * (rank == 0)):
                model.eval()(padded_ids(1))
        model.train()
        dist.barrier()

    with impatient(every=2, **options) as (model, optimizer, m, said):
        if first:
            validate(model)
        for _ in range(4):
            model(ids.chunk(2)[rank]).sum().backward()
            optimizer.step()
            validate(model)
    assert m.step == 4 and [record.step for record in m.records] == [0, 2]
    for record in m.records:
        assert_figures(record, GPT().figures(ids, "module."))
    assert sum("validation" in str(warning.message) for warning in said) == (first and rank == 0)


def ranks_that_only_infer_have_the_figures_of_them_all(mesh):
    with qknorm.monitor(model := GPT().eval(), group=dist.group.WORLD) as m, torch.no_grad():
        for _ in range(2):
            model(padded_ids().chunk(2)[dist.get_rank()])
    assert_figures(m.records[1], model.figures(padded_ids()))


CHECKS = {
    "join": a_rank_that_has_joined_hangs_no_other,
    "join_by_calls": partial(a_rank_that_has_joined_hangs_no_other, optimizer=None),
    "validation": partial(validation_on_one_rank_hangs_no_other, first=False, optimizer=None),
    "validation_first": partial(validation_on_one_rank_hangs_no_other, first=True, optimizer=None),
    "inference": ranks_that_only_infer_have_the_figures_of_them_all,
    "ddp": partial(a_record_covers_the_group, lambda m, _: DistributedDataParallel(m), True),
    "fsdp2": partial(a_record_covers_the_group, shard_layers, True),
    "fsdp2_of_projections": partial(a_record_covers_the_group, shard_projections, True),
    "tensor_parallel": partial(a_record_covers_the_group, split_heads, False),
    "gathered_heads": partial(
        a_record_covers_the_group, partial(split_heads, gathered=True), False
    ),
    "split_block": each_head_of_a_split_block_keeps_its_figure,
    "dtensors": each_head_of_dtensors_keeps_its_figure,
    "subgroup": the_first_rank_of_a_subgroup_writes,
}

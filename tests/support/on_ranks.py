"""Checks that run on every rank of a gloo group, for test_distributed.py.

Starting the processes takes longer than the checks, so one group runs all of its size.
"""

import copy
import json
import os
import sys
import traceback
from dataclasses import replace
from datetime import timedelta
from functools import cache, partial
from pathlib import Path

import monitor_on_ranks
import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from backends import BF16, differentiable, map_arrays
from cases import ROPE, random_call, with_axes
from oracle import check_forward, check_gradients
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch_backends import from_torch, to_torch

import qknorm
from qknorm import Norm, Rope

CHECKS = {2: {}, 4: {}}
CONFIG = qknorm.LayerConfig(
    embed_dim=12,
    hidden_dim=21,
    num_heads=4,
    num_kv_heads=2,
    head_dim=8,
    query_scale=0.3,
    rope=Rope(),
    window=3,
)
WHOLE, BATCH, SEQUENCE, HEADS = Replicate(), Shard(0), Shard(1), Shard(2)
PROJECTION = Norm(extent="projection")


def on(ranks):
    return lambda check: CHECKS[ranks].setdefault(check.__name__, check)


@cache
def mesh():
    shape = (2,) * (dist.get_world_size() // 2)
    return init_device_mesh("cpu", shape, mesh_dim_names=("data", "tensor")[-len(shape) :])


def whole(x):
    return x.full_tensor() if isinstance(x, DTensor) else x


def split(x, placements):
    return distribute_tensor(x, mesh(), placements, src_data_rank=None)


def op_matches_the_maths(q, k=None, *, placed=(), sends=0, change=None, **options):
    """q and k get those placements, and so does each argument in `placed`. The rest stay plain."""
    arguments, upstream = random_call(**{"tokens": (3, 5), "heads": (6, 3), "d": 8} | options)
    arguments |= change(arguments) if change else {}
    tensors, placed = map_arrays(to_torch, arguments), {"q": q, "k": k or q, **dict(placed)}
    tensors |= {name: split(tensors[name], placements) for name, placements in placed.items()}
    leaves = {name: tensors[name].requires_grad_() for name in differentiable(tensors)}
    with CommDebugMode() as collectives:
        results = qknorm.qk_norm(**tensors)
    if sends is not None:
        counts = {str(op).split(".")[-1]: n for op, n in collectives.get_comm_counts().items()}
        assert counts == ({"all_reduce": sends} if sends else {}), counts
        assert [list(y.placements) for y in results] == [placed["q"], placed["k"]]
    check_forward([from_torch(y.full_tensor()) for y in results], arguments)
    dy = [split(to_torch(x), y.placements) for x, y in zip(upstream, results, strict=True)]
    found = dict(zip(leaves, torch.autograd.grad(results, list(leaves.values()), dy), strict=True))
    for name in placed.keys() & found.keys():
        assert list(found[name].placements) == placed[name], name
    check_gradients({name: from_torch(whole(g)) for name, g in found.items()}, upstream, arguments)


WEIGHTS = {"q_weight": [WHOLE], "k_weight": [WHOLE]}
for name, check in {
    "batch": partial(op_matches_the_maths, [BATCH]),
    "sequence": partial(op_matches_the_maths, [SEQUENCE]),
    "heads": partial(op_matches_the_maths, [HEADS]),
    "heads_with_dtensor_weights": partial(op_matches_the_maths, [HEADS], placed=WEIGHTS),
    "dtensor_positions": partial(
        op_matches_the_maths, [SEQUENCE], placed={"positions": [SEQUENCE]}
    ),
    "one_row_of_positions": partial(
        op_matches_the_maths, [BATCH], change=lambda a: {"positions": a["positions"][:1]}
    ),
    "positions_without_a_batch": partial(
        op_matches_the_maths, [SEQUENCE], change=lambda a: {"positions": a["positions"][0]}
    ),
    "axes_by_batch": partial(op_matches_the_maths, [BATCH], rope=with_axes(ROPE, 4)),
    "axes_by_sequence": partial(op_matches_the_maths, [SEQUENCE], rope=with_axes(ROPE, 4)),
    "full_table": partial(op_matches_the_maths, [SEQUENCE], table=True, full=True),
    "table": partial(op_matches_the_maths, [SEQUENCE], table=True),
    "table_with_heads": partial(op_matches_the_maths, [HEADS], heads=(6, 6), table="heads"),
    "looked_up_table": partial(op_matches_the_maths, [SEQUENCE], tokens=(2, 50), table="positions"),
    "an_empty_shard": partial(op_matches_the_maths, [SEQUENCE], tokens=(2, 1)),
    "one_shared_key_head": partial(op_matches_the_maths, [HEADS], [WHOLE], heads=(4, 1)),
    "a_weight_for_each_head": partial(
        op_matches_the_maths, [HEADS], norm=Norm(kind="layer"), per_head=True
    ),
    "split_inside_a_head": partial(op_matches_the_maths, [Shard(3)], sends=None),
    "projection_by_sequence": partial(op_matches_the_maths, [SEQUENCE], norm=PROJECTION),
    **{
        f"projection_by_heads_{name}": partial(
            op_matches_the_maths, [HEADS], sends=1, **{"norm": PROJECTION} | options
        )
        for name, options in {
            "rms": {},
            "bfloat16": {"dtype": BF16, "weight_dtype": np.float32},
            "split_weights": {"heads": (4, 2), "placed": dict.fromkeys(WEIGHTS, [Shard(0)])},  # noqa: RUF024
            "empty_shard": {"heads": (4, 1)},
            "huge_and_zero": {"change": lambda a: {"q": a["q"] * 1e30, "k": a["k"] * 0}},
            "layer_after_rope": {"norm": replace(PROJECTION, kind="layer", after_rope=True)},
        }.items()
    },
}.items():
    CHECKS[2][f"op_{name}"] = check
CHECKS[4]["op_batch_and_heads"] = partial(op_matches_the_maths, [BATCH, HEADS])
CHECKS[4]["op_sequence_twice"] = partial(op_matches_the_maths, [SEQUENCE, SEQUENCE])
CHECKS[4]["op_projection"] = partial(op_matches_the_maths, [BATCH, HEADS], norm=PROJECTION, sends=1)


@on(2)
def ranks_holding_ones_and_threes_share_one_norm():
    q = DTensor.from_local(torch.full((1, 1, 2), 1.0 + 2 * dist.get_rank()), mesh(), [Shard(1)])
    y = qknorm.qk_norm(q, None, norm=PROJECTION)[0].full_tensor()
    np.testing.assert_allclose(y[0, :, 0], [0.447214, 1.341641], atol=1e-6)


@on(2)
def a_partial_sum_is_completed_first_and_out_is_written():
    x = DTensor.from_local(torch.eye(2)[dist.get_rank(), None], mesh(), [Partial()])
    out = split(torch.zeros(1, 2), [WHOLE])
    assert qknorm.rms_norm(x, out=out) is out
    np.testing.assert_allclose(out.to_local(), 1, atol=1e-6)


@on(2)
def shards_that_do_not_fit_are_refused():
    q = split(torch.ones(1, 4, 2, 8), [SEQUENCE])
    with pytest.raises(TypeError, match="k must be a DTensor"):
        qknorm.qk_norm(q, torch.ones(1, 4, 2, 8))
    liar = DTensor.from_local(torch.ones(3), mesh(), [WHOLE], shape=(8,), stride=(1,))
    with pytest.raises(ValueError, match=r"q_weight has shape \(3,\)"):
        qknorm.qk_norm(q, None, liar)
    block = qknorm.torch.Block(replace(CONFIG, num_kv_heads=1))
    with pytest.raises(ValueError, match="multiples of 2, but they are 4 and 1"):
        parallelize_module(block, mesh(), block.parallel_plan())
    assert not any(isinstance(weight, DTensor) for weight in block.parameters())


def randomised(model):
    torch.manual_seed(0)
    for weight in model.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    return model


def tensor_parallel(block):
    return parallelize_module(block, mesh()["tensor"], block.parallel_plan())


def both_parallel(block):
    return fully_shard(tensor_parallel(block), mesh=mesh()["data"])


def equals_one_process(model, forward, inputs, spread, data_rank):
    """`data_rank` is the half of the batch that this rank gets, or None for all of it."""
    rows = slice(None) if data_rank is None else slice(2 * data_rank, 2 * data_rank + 2)
    parallel = spread(copy.deepcopy(model))
    expected, found = forward(model, *inputs), forward(parallel, *(x[rows] for x in inputs))
    torch.testing.assert_close(found, expected[rows], atol=1e-4, rtol=1e-4)
    for y in (expected, found):
        y.sin().mean().backward()
    for ours, theirs in zip(parallel.parameters(), model.parameters(), strict=True):
        assert (whole(ours.grad) - theirs.grad).abs().max() <= 1e-4 * theirs.grad.abs().max()


def block_equals_one_process(spread, data_rank, config=CONFIG):
    def forward(block, x, mask):
        return block(x, torch.arange(6), mask=mask)

    block = randomised(qknorm.torch.Block(config))
    inputs = torch.randn(4, 6, 12), torch.rand(4, 6) > 0.2
    equals_one_process(block, forward, inputs, spread, data_rank)


def patched_model_equals_the_unpatched_in_one_process(spread):
    from transformers import Gemma3ForCausalLM, Gemma3TextConfig

    def patch_and_spread(model):
        assert len(qknorm.patch(model).fused) == 2
        return spread(model)

    sizes = {"hidden_size": 16, "intermediate_size": 16, "head_dim": 8, "vocab_size": 32}
    model = randomised(Gemma3ForCausalLM(Gemma3TextConfig(**sizes, num_hidden_layers=2)))
    inputs = [torch.randint(1, 32, (4, 6))]
    equals_one_process(model, lambda m, x: m(x).logits, inputs, patch_and_spread, dist.get_rank())


def shard_each_layer(model):
    for layer in model.model.layers:
        fully_shard(layer, mesh=mesh())
    return fully_shard(model, mesh=mesh())


CHECKS[2] |= {
    "block_ddp": lambda: block_equals_one_process(DistributedDataParallel, dist.get_rank()),
    "block_fsdp2": lambda: block_equals_one_process(fully_shard, dist.get_rank()),
    "block_tensor_parallel": partial(block_equals_one_process, tensor_parallel, None),
    "block_tensor_parallel_projection": partial(
        block_equals_one_process, tensor_parallel, None, replace(CONFIG, norm=PROJECTION)
    ),
    "block_tensor_parallel_gemma2": partial(
        block_equals_one_process, tensor_parallel, None, replace(CONFIG, norm=None, soft_cap=2.0)
    ),
    "patched_ddp": partial(
        patched_model_equals_the_unpatched_in_one_process, DistributedDataParallel
    ),
    "patched_fsdp2": partial(patched_model_equals_the_unpatched_in_one_process, shard_each_layer),
}
CHECKS[4]["block_fsdp2_and_tensor_parallel"] = lambda: block_equals_one_process(
    both_parallel, mesh()["data"].get_local_rank()
)


@on(2)
@torch.no_grad()
def a_tensor_parallel_block_decodes_with_its_own_heads():
    block = randomised(qknorm.torch.Block(CONFIG))
    x = torch.randn(2, 6, 12)
    expected, cache = block(x, torch.arange(6)), tensor_parallel(block).init_cache(2, 6)
    found = [block(x[:, p], p, cache=cache) for p in torch.arange(6).split([4, 1, 1])]
    assert cache.key.shape == (2, 3, 1, 8)
    torch.testing.assert_close(torch.cat(found, 1), expected, atol=1e-4, rtol=1e-4)


@on(2)
def checkpoints_are_saved():
    for spread in (tensor_parallel, fully_shard):
        block = spread(randomised(qknorm.torch.Block(CONFIG)))
        checkpoint.save(block.state_dict(), checkpoint_id=Path(sys.argv[1], spread.__name__))


for name, check in monitor_on_ranks.CHECKS.items():
    CHECKS[2][f"monitor_{name}"] = lambda check=check: check(mesh())


if __name__ == "__main__":
    folder, rank, ranks = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
    store = (folder / "store").as_uri()
    dist.init_process_group("gloo", store, timedelta(minutes=2), ranks, rank)
    failures = {}
    for name, check in CHECKS[ranks].items():
        try:
            check()
            failures[name] = None
        except (Exception, pytest.fail.Exception):
            failures[name] = traceback.format_exc()
    (folder / f"{rank}.json").write_text(json.dumps(failures))
    dist.barrier()
    os._exit(0)  # gloo's threads can abort an interpreter that is shutting down

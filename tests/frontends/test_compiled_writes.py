"""Compiled calls that write into views of a pool write the right place, and copy nothing."""

import mmap
from unittest import mock

import psutil
import pytest
import torch
from torch.testing import assert_close

import qknorm
from qknorm import reference
from qknorm._frontends.torch import cache_operator, fallback
from qknorm._frontends.torch.views import LOSES_SIZES

LAYERS, BLOCK, HEADS, D = 3, 4, 2, 8
ENTRY = BLOCK, HEADS, D
SLOTS = torch.tensor([5, -1, 18])

# The shapes of the pools for so many blocks, and a layer's two caches in them.
WAYS = {
    "two-pools": (lambda n: [(LAYERS, n, *ENTRY)] * 2, lambda p, i: (p[0][i], p[1][i])),
    "halves": (lambda n: [(LAYERS, 2, n, *ENTRY)], lambda p, i: tuple(p[0][i])),
    "unbind": (lambda n: [(LAYERS, n, 2, *ENTRY)], lambda p, i: p[0][i].unbind(1)),
    "heads-first": (
        lambda n: [(n, LAYERS, 2, HEADS, BLOCK, D)],
        lambda p, i: p[0][:, i].transpose(2, 3).unbind(1),
    ),
    "rows": (
        lambda n: [(LAYERS, n * BLOCK, 2 * HEADS * D)],
        lambda p, i: p[0][i].view(-1, HEADS, 2 * D).split(D, -1),
    ),
    "another-dtype": (
        lambda n: [(LAYERS, n, 2, BLOCK, HEADS, 2 * D)],
        lambda p, i: p[0][i].view(torch.float64).unbind(1),
    ),
}


@pytest.fixture(autouse=True)
def _afresh():
    torch.compiler.reset()
    with fallback.forbidden():
        yield


def step(qkv, k_cache, v_cache):
    return qknorm.qk_norm_into_cache(*qkv, k_cache=k_cache, v_cache=v_cache, slots=SLOTS)


def case(way, where, dynamic, mode, usual=False):
    name = f"{way}-{where}-dynamic={dynamic}-{mode.__name__}"
    marks = () if usual else pytest.mark.exhaustive
    return pytest.param(way, where, dynamic, mode, id=name, marks=marks)


USUAL = [
    ("two-pools", "inside", True, torch.no_grad),
    ("unbind", "inside", None, torch.inference_mode),
    ("halves", "outside", False, torch.no_grad),
    ("unbind", "outside", False, torch.no_grad),
    ("unbind", "outside", True, torch.inference_mode),
]
CASES = [
    case(*settings, usual=settings in USUAL)
    for way in WAYS
    for where in ("inside", "outside")
    for dynamic in (False, None, True)
    for mode in (torch.no_grad, torch.inference_mode)
    for settings in [(way, where, dynamic, mode)]
]


@pytest.mark.parametrize(("way", "where", "dynamic", "mode"), CASES)
def test_each_layer_is_written_where_it_lies(way, where, dynamic, mode):
    shapes, caches_of = WAYS[way]
    interleave = where == "outside" and way not in ("two-pools", "halves")
    may_break = interleave and (
        mode is torch.inference_mode or (LOSES_SIZES and dynamic is not False)
    )
    function = step if where == "outside" else lambda qkv, *at: step(qkv, *caches_of(*at))
    compiled = torch.compile(function, dynamic=dynamic, fullgraph=not may_break)
    spy = mock.patch.object(cache_operator, "Cache", wraps=cache_operator.Cache)
    with mode():
        for blocks, layer in ((6, 1), (6, 2), (9, 0), (9, 2)):
            pools, expected = ([torch.zeros(shape) for shape in shapes(blocks)] for _ in "ab")
            caches = caches_of(pools, layer)
            qkv = torch.randn(3, len(SLOTS), HEADS, D, dtype=caches[0].dtype)
            with spy as seen:
                q = compiled(qkv, *(caches if where == "outside" else (pools, layer)))
            k_cache, v_cache = (x.numpy() for x in caches_of(expected, layer))
            exact = reference.qk_norm_into_cache(
                *qkv.numpy(), k_cache=k_cache, v_cache=v_cache, slots=SLOTS.numpy()
            )
            assert_close(q.double(), torch.from_numpy(exact), atol=1e-5, rtol=0)
            for i in range(LAYERS):
                assert_close(caches_of(pools, i), caches_of(expected, i))
            assert [x.data_ptr() for x in seen.call_args.args[2:4]] == [
                x.data_ptr() for x in caches
            ]


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize(
    "way", ["halves", "unbind", pytest.param("two-pools", marks=pytest.mark.exhaustive)]
)
def test_one_graph_serves_every_layer_unless_its_inputs_interleave(way, dynamic):
    shapes, caches_of = WAYS[way]

    def whole_layer(qkv, layer):
        return step(qkv, *layer.unbind(1))

    function = whole_layer if way == "unbind" else step
    compiled = torch.compile(function, dynamic=dynamic, fullgraph=True)
    pools, expected = ([torch.zeros(shape) for shape in shapes(6)] for _ in "ab")
    for i, stance in ((1, "default"), (2, "fail_on_recompile")):
        qkv = torch.randn(3, len(SLOTS), HEADS, D)
        with torch.compiler.set_stance(stance):
            compiled(qkv, *([pools[0][i]] if way == "unbind" else caches_of(pools, i)))
        step(qkv, *caches_of(expected, i))
        assert_close(pools, expected)


@pytest.mark.parametrize(
    "mode", [pytest.param(torch.no_grad, marks=pytest.mark.exhaustive), torch.inference_mode]
)
def test_the_pool_may_be_another_input_that_is_read_after_the_write(mode):
    shapes, caches_of = WAYS["halves"]

    def function(qkv, k_cache, v_cache, pool):
        step(qkv, k_cache, v_cache)
        return pool + 1

    compiled = torch.compile(function, dynamic=False, fullgraph=True)
    for layer in (1, 2):
        with mode():
            qkv, pools = (
                torch.randn(3, len(SLOTS), HEADS, D),
                [torch.zeros(*shapes(6)) for _ in "ab"],
            )
            found, expected = (
                f(qkv, *caches_of([pool], layer), pool)
                for f, pool in zip((compiled, function), pools, strict=True)
            )
        assert_close((found, pools[0]), (expected, pools[1]))


@pytest.mark.parametrize(
    ("way", "where"),
    [
        ("unbind", "inside"),
        ("halves", "outside"),
        *(
            pytest.param(*x, marks=pytest.mark.exhaustive)
            for x in [("halves", "inside"), ("two-pools", "inside"), ("unbind", "outside")]
        ),
    ],
)
def test_a_step_of_several_layers_reads_in_order_and_touches_little_of_a_large_pool(way, where):
    shapes, caches_of = WAYS[way]

    def untouched(shape):
        memory = mmap.mmap(-1, 4 * torch.Size(shape).numel())
        return torch.frombuffer(memory, dtype=torch.float32).view(shape)

    @torch.compile(fullgraph=True)
    def layers(qkv, given):
        found = []
        for i in (1, 2):
            k_cache, v_cache = given[i] if where == "outside" else caches_of(given, i)
            found.append(v_cache[1, 1] + 1)
            qkv = qkv + step(qkv, k_cache, v_cache)
            found.append(v_cache[1, 1] + k_cache[1, 1])
        return found

    def run(function):
        pools = [untouched(shape) for shape in shapes(2**18)]  # 400 MB
        given = [caches_of(pools, i) for i in range(LAYERS)] if where == "outside" else pools
        before = psutil.Process().memory_info()
        found = function(qkv, given)
        return found, psutil.Process().memory_info().shared - before.shared

    qkv = torch.randn(3, len(SLOTS), HEADS, D)
    run(layers)
    (found, touched), (expected, _) = run(layers), run(layers.__wrapped__)
    assert_close(found, expected)
    assert (found[0] == 1).all() and touched < 2**24


@pytest.mark.parametrize("where", ["inside", "outside"])
@pytest.mark.parametrize("dynamic", [pytest.param(False, marks=pytest.mark.exhaustive), True])
def test_out_may_be_views_of_a_packed_buffer_at_any_offset(where, dynamic):
    def stage(q, k):
        qknorm.qk_norm(q, k, out=(q, k))

    def heads_of(buffer, i):
        return buffer[i].split([3, 2, 2], 1)[:2]

    function = stage if where == "outside" else lambda *at: stage(*heads_of(*at))
    may_break = where == "outside" and dynamic and LOSES_SIZES
    compiled = torch.compile(function, dynamic=dynamic, fullgraph=not may_break)
    for tokens, i in ((5, 1), (5, 2), (6, 2)):
        buffer = torch.randn(3, tokens, 7, D)
        expected, heads = buffer.clone(), heads_of(buffer, i)
        for y, exact in zip(heads_of(expected, i), reference.qk_norm(*heads), strict=True):
            y.copy_(torch.from_numpy(exact))
        compiled(*(heads if where == "outside" else (buffer, i)))
        assert_close(buffer, expected)

"""The monitor on FlexAttention and flash attention, against the whole logit matrix."""

import math
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.attention import flex_attention as flex_file
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention
from torch.nn.attention.varlen import varlen_attn
from torch.utils.checkpoint import checkpoint
from watched_models import Calls, assert_figures, one_record, whole_matrix

import qknorm
from qknorm._frontends.torch import private
from qknorm._monitor import compiled

pytestmark = [
    pytest.mark.filterwarnings("error:qknorm.monitor"),
    pytest.mark.filterwarnings("ignore:flex_attention called without"),
]

T = 300
ROW, COLUMN = torch.arange(T)[:, None], torch.arange(T)
DOCUMENT = torch.stack([COLUMN // 70, COLUMN // 200])
REAL = torch.stack([COLUMN >= 20, COLUMN < 250])
CAUSAL = ROW >= COLUMN
MASKS = {  # as FlexAttention takes it, and as a matrix
    "causal": (lambda b, h, i, j: i >= j, CAUSAL),
    "document": (
        lambda b, h, i, j: (i >= j) & (DOCUMENT[b][i] == DOCUMENT[b, j]),
        CAUSAL & (DOCUMENT[:, None, :, None] == DOCUMENT[:, None, None]),
    ),
    "sliding": (lambda b, h, i, j: (i >= j) & (i - j < 40), CAUSAL & (ROW - COLUMN < 40)),
    "sinks and a window": (
        lambda b, h, i, j: (i >= j) & ((j < 4) | (i - j < 9)),
        CAUSAL & ((COLUMN < 4) | (ROW - COLUMN < 9)),
    ),
    "by head": (
        lambda b, h, i, j: (i - j).abs() <= 30 * h + 1,
        (ROW - COLUMN).abs() <= 30 * torch.arange(4)[:, None, None] + 1,
    ),
    "padded": (
        lambda b, h, i, j: (i >= j) & REAL[b, j],
        CAUSAL & REAL[:, None, None] & REAL[:, None, :, None],
    ),
}


class Graphs(list):
    """A back end that counts what it is given."""

    __name__ = "graphs"
    __eq__, __hash__ = object.__eq__, object.__hash__

    def __call__(self, graph, _):
        self.append(graph)
        return graph


def block_mask(name):
    return create_block_mask(MASKS[name][0], 2, 4, T, T, "cpu", BLOCK_SIZE=32)


def heads():
    return torch.randn(2, 4, T, 16), torch.randn(2, 2, T, 16)


@pytest.fixture
def as_if_fused(monkeypatch):
    """The monitor goes by the lists of blocks, as after Inductor, which takes long to compile."""
    monkeypatch.setattr(private, "is_inductor", lambda _: True)
    return partial(torch.compile, backend="eager")


@pytest.mark.parametrize("name", MASKS)
def test_flex_attention_has_the_figures_of_the_whole_matrix(name, as_if_fused):
    (q, k), options = heads(), {"block_mask": block_mask(name), "scale": 0.4, "enable_gqa": True}
    expected = {"Calls": whole_matrix(q, k, MASKS[name][1], scale=0.4)}
    for attend in (flex_attention, as_if_fused(flex_attention)):
        assert_figures(one_record(Calls(attend), q, k, **options), expected)


SLOPES = torch.tensor([0.5, 0.1, 0.02, 0.0])


def test_a_score_mod_counts_in_the_entropy_and_may_hide_keys():
    def score_mod(score, b, h, i, j):
        return torch.where(i >= j, 3 * torch.tanh(score / 3) - SLOPES[h] * (i - j), -math.inf)

    q, k = heads()
    logits = q @ k.repeat_interleave(2, 1).mT / 4
    bias = 3 * torch.tanh(logits / 3) - logits - SLOPES[:, None, None] * (ROW - COLUMN)
    record = one_record(Calls(flex_attention), q, k, score_mod, enable_gqa=True)
    assert_figures(record, {"Calls": whole_matrix(q, k, CAUSAL, bias=bias)})


@torch.no_grad()
def test_a_qknorm_before_flex_attention_keeps_attentions_own_scale():
    class Attention(nn.Module):
        def __init__(self):
            super().__init__()
            self.stage = qknorm.torch.QKNorm(head_dim=128, rope=qknorm.Rope(), heads_first=True)

        def forward(self, q, k):
            return flex_attention(*self.stage(q, k, COLUMN), k, block_mask=block_mask("causal"))

    model, (q, k) = Attention(), torch.randn(2, 2, 4, T, 128)
    expected = whole_matrix(*model.stage(q, k, COLUMN), CAUSAL)
    assert_figures(one_record(model, q, k), {"stage": expected})
    assert expected[0].max() < 128**0.5


@pytest.mark.parametrize("fullgraph", [False, True])
def test_compiled_flex_attention_stays_compiled_and_is_not_compiled_again(fullgraph):
    torch.compiler.reset()
    graphs, code, (q, k) = Graphs(), flex_attention.__code__, heads()
    model = Calls(torch.compile(flex_attention, backend=graphs, fullgraph=fullgraph))
    options = {"block_mask": block_mask("sliding"), "enable_gqa": True}
    with qknorm.monitor(model, every=2) as m:
        first = model(q, k, **options)
        assert len(graphs) == 1
        assert all(torch.equal(model(q, k, **options), first) for _ in range(2))
    assert len(graphs) == 1 and flex_attention.__code__ is code
    assert_figures(m.records[1], {"Calls": whole_matrix(q, k, MASKS["sliding"][1])})


def test_flex_attention_in_a_compiled_model_is_compiled_alone_in_a_measured_step():
    """Run eagerly, it would hold the whole matrix."""
    torch.compiler.reset()
    graphs, (q, k), mask = Graphs(), heads(), block_mask("document")
    model = torch.compile(Calls(flex_attention), backend=graphs, fullgraph=True)
    with qknorm.monitor(model, every=2) as m:
        for count in (1, 2, 2, 2):
            model(q, k, block_mask=mask, enable_gqa=True)
            assert len(graphs) == count and "flex_attention" in graphs[-1].code
    assert_figures(m.records[1], {"Calls": whole_matrix(q, k, MASKS["document"][1])})


def test_flex_attention_that_does_not_compile_alone_runs_unfused_with_a_warning():
    def refuse(*_):
        raise ValueError

    q, k = heads()
    model = torch.compile(Calls(flex_attention), backend=refuse)
    with pytest.warns(RuntimeWarning, match="runs unfused"):
        record = one_record(model, q, k, enable_gqa=True)
    assert_figures(record, {"Calls": whole_matrix(q, k)})


def test_checkpointing_repeats_flex_attention_as_it_ran_at_first(monkeypatch):
    """Its gradient on the CPU is refused, though unfused code has one."""
    monkeypatch.setattr(flex_file, "_validate_device", lambda *_: None)
    torch.compiler.reset()

    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.slopes = nn.Parameter(SLOPES.clone())

        def forward(self, q):
            return flex_attention(q, q, q, lambda s, b, h, i, j: s - self.slopes[h] * (i - j).abs())

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = Layer()
            self.layer.compile(backend="aot_eager")

        def forward(self, q):
            return checkpoint(self.layer, q, use_reentrant=False).square().sum()

    model, q = Model(), torch.randn(1, 4, 20, 16, requires_grad=True)
    plain = torch.autograd.grad(model(q), [q, model.layer.slopes])
    with qknorm.monitor(model) as m:
        torch.testing.assert_close(torch.autograd.grad(model(q), [q, model.layer.slopes]), plain)
    assert list(m.records[0].layers) == ["layer"] and not compiled.FLEX.users


def test_flex_attention_inside_another_compiled_function_is_left_out_and_still_runs():
    class Attention(Calls):
        pass

    attend = torch.compile(lambda *x: 2 * flex_attention(*x), backend="eager", fullgraph=True)
    model, q = Attention(attend), heads()[0]
    with pytest.warns(RuntimeWarning, match="of Attention is left out"), qknorm.monitor(model):
        watched = model(q, q)
    assert torch.equal(watched, model(q, q))


def only_blocks():
    """Each block of 128 rows sees the block before it whole, and its own causally."""
    counts, own = torch.ones(1, 1, 3, dtype=torch.int32), torch.arange(3, dtype=torch.int32)
    lists = [(own - back).clamp(0)[None, None, :, None].repeat(1, 1, 1, 3) for back in (0, 1)]
    mask = BlockMask.from_kv_blocks(
        counts, lists[0], counts * (own > 0), lists[1], mask_mod=lambda b, h, i, j: i >= j
    )
    order = torch.arange(384)
    return mask, (order[:, None] >= order) & (order[:, None] // 128 - order // 128 <= 1)


@pytest.mark.exhaustive
def test_inductors_kernel_goes_by_the_lists_of_blocks_and_keeps_its_bits():
    (mask, seen), (q, k, v) = only_blocks(), (torch.randn(1, 2, 384, 16) for _ in range(3))
    attend = torch.compile(flex_attention, dynamic=False)
    with qknorm.monitor(model := Calls(lambda q, k, _: attend(q, k, v, block_mask=mask))) as m:
        watched = model(q, k)
    assert torch.equal(watched, model(q, k))
    torch.testing.assert_close(watched, nn.functional.scaled_dot_product_attention(q, k, v, seen))
    assert_figures(m.records[0], {"Calls": whole_matrix(q, k, seen)})


def test_the_lists_of_blocks_count_only_where_the_kernel_is_fused(as_if_fused):
    (mask, seen), q = only_blocks(), torch.randn(1, 2, 384, 16)
    for attend, matrix in ((as_if_fused(flex_attention), seen), (flex_attention, None)):
        matrix = torch.ones_like(seen).tril() if matrix is None else matrix
        record = one_record(Calls(attend), q, q, block_mask=mask)
        assert_figures(record, {"Calls": whole_matrix(q, q, matrix)})


# flash-attn needs a GPU. These operators take the arguments of its own, and compute nothing.
MASKING = "float softmax_scale, bool causal, int window_size_left=-1, int window_size_right=-1"
FLASH_2 = f"float dropout_p, {MASKING}, float softcap=0.0, Tensor? alibi_slopes=None"
STARTS = "Tensor cu_seqlens_q, Tensor cu_seqlens_k, int max_seqlen_q, int max_seqlen_k"
OPERATORS = {
    "flash_2::_flash_attn_forward": FLASH_2,
    "flash_2::_flash_attn_varlen_forward": f"{STARTS}, {FLASH_2}, Tensor? block_table=None, "
    "Tensor? leftpad_k=None, Tensor? seqused_k=None",
    "flash_3::_flash_attn_forward": "Tensor? qv=None, Tensor? cu_seqlens_q=None, "
    "Tensor? cu_seqlens_k=None, float? softmax_scale=None, bool causal=False, "
    "int window_size_left=-1, int window_size_right=-1, int attention_chunk=0",
}
for name, arguments in OPERATORS.items():
    torch.library.define(name, f"(Tensor q, Tensor k, Tensor v, {arguments}) -> Tensor")
    torch.library.impl(name, "cpu", lambda q, *_: q.clone())


class FlashAttn(torch.autograd.Function):
    """As in flash-attn 2, heads are padded to a multiple of 8 inside an autograd function."""

    @staticmethod
    def forward(ctx, q, k, v, operator, starts, options):
        head_size_og = q.size(-1)
        q, k, v = (nn.functional.pad(x, [0, -head_size_og % 8]) for x in (q, k, v))
        return operator(q, k, v, *starts, 0.0, 0.3, **options)[..., :head_size_og]


def flash_2(q, k, v, *starts, causal=False, **options):
    library = torch.ops.flash_2
    operator = library._flash_attn_varlen_forward if starts else library._flash_attn_forward
    return FlashAttn.apply(q, k, v, operator, starts, options | {"causal": causal})


def by_flash_attns_docs(q, k, causal=False, window_size_left=-1, window_size_right=-1, **more):
    """The mask and the bias for one batch of `[B, H, T, d]`."""
    behind = torch.arange(q.shape[2])[:, None] + k.shape[2] - q.shape[2] - torch.arange(k.shape[2])
    seen = (behind >= 0) | (not causal)
    seen &= (behind <= window_size_left) | (window_size_left < 0)
    seen &= (-behind <= window_size_right) | (window_size_right < 0)
    bias = -more.get("alibi_slopes", torch.zeros(1))[..., None, None] * behind.abs()
    if cap := more.get("softcap"):
        logits = 0.3 * q @ k.repeat_interleave(2, 1).mT
        bias = bias + cap * torch.tanh(logits / cap) - logits
    return seen, bias


FLASH_CALLS = [
    {},
    {"causal": True},
    {"window_size_left": 7, "window_size_right": 3},
    {"causal": True, "window_size_left": 7, "window_size_right": 3, "softcap": 2.0},
    {"causal": True, "alibi_slopes": SLOPES},
    {"alibi_slopes": torch.stack([SLOPES, SLOPES.flip(0)])},
]


@pytest.mark.parametrize("options", FLASH_CALLS, ids=lambda options: " ".join(options))
@pytest.mark.parametrize(("tokens", "slots"), [(140, 140), (5, 140), (140, 9)])
def test_flash_attns_dense_function(options, tokens, slots):
    q, k = torch.randn(2, 4, tokens, 12, requires_grad=True), torch.randn(2, 2, slots, 12)
    seen, bias = by_flash_attns_docs(q, k, **options)
    record = one_record(Calls(flash_2), q.transpose(1, 2), k.transpose(1, 2), **options)
    assert_figures(record, {"Calls": whole_matrix(q, k, seen, scale=0.3, bias=bias.detach())})


def packed(q, k, q_starts, k_starts, seqused_k=None, scale=0.3, **options):
    """The figures for `[T, H, d]`, from a matrix with a block for each sequence."""
    q, k = q[None].transpose(1, 2), k[None].transpose(1, 2)
    seen = torch.zeros(q.shape[2], k.shape[2], dtype=torch.bool)
    bias = torch.zeros(1, 4, *seen.shape)
    for i in range(len(q_starts) - 1):
        end = k_starts[i + 1] if seqused_k is None else k_starts[i] + seqused_k[i]
        rows, keys, own = slice(*q_starts[i : i + 2]), slice(k_starts[i], end), dict(options)
        if own.get("alibi_slopes", SLOPES).ndim == 2:
            own["alibi_slopes"] = own["alibi_slopes"][i % 2]
        part = by_flash_attns_docs(q[:, :, rows], k[:, :, keys], **own)
        seen[rows, keys], bias[..., rows, keys] = part
    return {"Calls": whole_matrix(q, k, seen, scale=scale, bias=bias)}


Q_STARTS, K_STARTS = torch.tensor([[0, 140, 141, 141, 290], [0, 20, 200, 210, 300]]).int()


@pytest.mark.parametrize("options", FLASH_CALLS, ids=lambda options: " ".join(options))
@pytest.mark.parametrize("keys", ["the queries' own", "others", "partly used"])
def test_flash_attns_varlen_function(options, keys):
    q, k, given = torch.randn(T, 4, 12), torch.randn(T, 2, 12), dict(options)
    starts = Q_STARTS, Q_STARTS if "own" in keys else K_STARTS
    used = torch.tensor([20, 7, 0, 60]).int() if "used" in keys else None
    if options.get("alibi_slopes", SLOPES).ndim == 2:
        given["alibi_slopes"] = options["alibi_slopes"].repeat(2, 1)
    longest = [int(each.diff().max()) for each in starts]
    record = one_record(Calls(flash_2), q, k, *starts, *longest, seqused_k=used, **given)
    assert_figures(record, packed(q, k, *starts, used, **options))


def test_flash_attn_3_has_one_operator_for_both():
    q, k = torch.randn(T, 4, 16), torch.randn(T, 2, 16)
    model = Calls(torch.ops.flash_3._flash_attn_forward.default)
    record = one_record(model, q, k, None, Q_STARTS, Q_STARTS, causal=True)
    assert_figures(record, packed(q, k, Q_STARTS, Q_STARTS, scale=None, causal=True))
    whole = torch.tensor([0, T])
    assert_figures(one_record(model, q[None], k[None]), packed(q, k, whole, whole, scale=None))


@pytest.mark.parametrize("options", [{"qv": torch.ones(1)}, {"attention_chunk": 4}], ids=str)
def test_an_argument_of_flash_attn_that_is_not_understood_costs_the_figures(options):
    model, q = Calls(torch.ops.flash_3._flash_attn_forward), torch.randn(1, 9, 2, 8)
    message = f"cannot read {next(iter(options))}"
    with pytest.warns(RuntimeWarning, match=message), qknorm.monitor(model) as m:
        model(q, q, **options)
    assert not m.records


@pytest.mark.parametrize("causal", [False, True])
def test_pytorchs_varlen_attn(causal, monkeypatch):
    """Only the kernel under its operator is a stand-in."""

    def kernel(q, *_, **__):
        return q.clone(), *(torch.zeros(1) for _ in range(4))

    monkeypatch.setattr(torch.ops.aten, "_flash_attention_forward", kernel)
    q, k = torch.randn(2, T, 4, 8)
    options = {"window_size": (-1, 0)} if torch.__version__ >= "2.11" else {"is_causal": True}
    starts = Q_STARTS, K_STARTS, 149, 180
    record = one_record(Calls(varlen_attn), q, k, *starts, **options if causal else {})
    assert_figures(record, packed(q, k, *starts[:2], scale=None, causal=causal))

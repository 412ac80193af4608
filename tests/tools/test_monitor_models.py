"""The monitor on any model, against the whole logit matrix."""

import warnings
from unittest import mock

import peft
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention
from watched_models import (
    GPT,
    assert_figures,
    one_record,
    padded_ids,
    whole_matrix,
)

import qknorm

pytestmark = pytest.mark.filterwarnings("error:qknorm.monitor")

T, S = 140, 145  # more than one block of rows
REAL = torch.stack([torch.arange(T) >= 20, torch.arange(T) < 50])
KEYS = REAL[:, None, None]
BOTH_REAL = KEYS & KEYS.mT
RANDOM = torch.rand(2, 4, T, S, generator=torch.Generator().manual_seed(0))


class Bare(nn.Module):
    def forward(self, q, k, **options):
        return scaled_dot_product_attention(q, k, k, **options)


def lower(rows, columns, diagonal=0):
    return torch.ones(rows, columns, dtype=torch.bool).tril(diagonal)


def additive(seen):
    return torch.where(seen, 0.0, torch.finfo(torch.float32).min)


def test_each_layer_of_a_gpt_has_its_modules_name():
    model, ids = GPT(), padded_ids()
    assert_figures(one_record(model, ids), model.figures(ids))


CALLS = {
    "plain": (S, {}, True),
    "causal": (T, {"is_causal": True}, lower(T, T)),
    "causal from the top left": (S, {"is_causal": True}, lower(T, S)),
    "causal from the bottom right": (S, {"attn_mask": causal_lower_right(T, S)}, lower(T, S, 5)),
    "a mask for each head": (S, {"attn_mask": RANDOM > 0.5}, RANDOM > 0.5),
    "holes in the diagonal": (T, {"attn_mask": RANDOM[..., :T] > 0.5}, RANDOM[..., :T] > 0.5),
    "strictly causal": (T, {"attn_mask": lower(T, T, -1)}, lower(T, T, -1)),
    "causal and padded": (T, {"attn_mask": additive(KEYS & lower(T, T))}, BOTH_REAL.tril()),
    "keys that may be another text's": (T, {"attn_mask": KEYS}, KEYS),
}


@pytest.mark.parametrize("case", CALLS)
@pytest.mark.parametrize(("kv_heads", "scale"), [(4, None), (2, 0.7)])
def test_the_arguments_of_the_call_are_honoured(case, kv_heads, scale):
    slots, options, seen = CALLS[case]
    q, k = torch.randn(2, 4, T, 8), torch.randn(2, kv_heads, slots, 8)
    record = one_record(Bare(), q, k, scale=scale, enable_gqa=kv_heads < 4, **options)
    assert_figures(record, {"Bare": whole_matrix(q, k, seen, scale=scale)})


def test_a_bias_counts_in_the_entropy_alone():
    q, k, bias = torch.randn(2, 4, T, 8), torch.randn(2, 4, S, 8), 5 * RANDOM[0]
    record = one_record(Bare(), q, k, attn_mask=bias)
    assert_figures(record, {"Bare": whole_matrix(q, k, bias=bias)})


@pytest.mark.parametrize("low", [-1e4, -65_504.0, -1e9])
def test_a_logit_that_overcomes_an_additive_mask_is_seen(low):
    q, k, mask = torch.randn(1, 2, 4, 8), torch.randn(1, 2, 4, 8), low * ~lower(4, 4)
    q[..., 0], k[..., 0] = 0, 0
    q[0, :, 1, 0], k[0, :, 3, 0] = torch.tensor([1.5, 0.5]), -low  # only head 0 gets through
    seen = lower(4, 4).repeat(1, 2, 1, 1)
    seen[0, 0, 1, 3] = True
    weights = scaled_dot_product_attention(q, k, torch.eye(4).expand(1, 2, 4, 4), mask, scale=1.0)
    assert weights[0, :, 1, 3].tolist() == [1, 0]
    with qknorm.monitor(model := Bare(), threshold=None) as m:
        model(q, k, attn_mask=mask, scale=1.0)
    assert m.records[0].layers["Bare"].max_logit[0] == pytest.approx(-1.5 * low, rel=1e-3)
    assert_figures(m.records[0], {"Bare": whole_matrix(q, k, seen, scale=1.0, bias=mask)})


@pytest.mark.parametrize(
    ("q_axes", "k_axes", "batch", "heads"),
    [
        ((), (), 1, 1),
        ((3,), (3,), 3, 1),
        ((2, 3, 4), (2, 3, 4), 6, 4),
        ((2, 3, 4), (2, 1, 1), 6, 4),
        ((1, 4), (2, 4), 2, 4),
    ],
)
def test_any_number_of_leading_axes_broadcasts(q_axes, k_axes, batch, heads):
    q, k = torch.randn(*q_axes, 5, 8), torch.randn(*k_axes, 6, 8)
    axes = torch.broadcast_shapes(q_axes, k_axes)
    mask = (torch.rand(*axes, 5, 6) > 0.3) | lower(5, 6, 5).triu(5)
    flat = (x.expand(*axes, -1, -1).reshape(batch, heads, *x.shape[-2:]) for x in (q, k, mask))
    assert_figures(one_record(Bare(), q, k, attn_mask=mask), {"Bare": whole_matrix(*flat)})


def test_nested_tensors_have_the_figures_of_their_padded_form():
    rows = [torch.randn(length, 4, 8) for length in (3, 6)]
    x = torch.nested.nested_tensor(rows, layout=torch.jagged).transpose(1, 2)
    padded = nn.utils.rnn.pad_sequence(rows, batch_first=True).transpose(1, 2)
    real = (torch.arange(6) < torch.tensor([[3], [6]]))[:, None, None]
    assert_figures(one_record(Bare(), x, x), {"Bare": whole_matrix(padded, padded, real & real.mT)})


@pytest.mark.parametrize(("first", "slots"), [(0, 16), (3, 7), (3, 16)])
@pytest.mark.parametrize("real", [[1, 1, 0, 0], [0, 1, 1, 1]])
def test_padded_queries_are_left_out_when_keys_outnumber_them(first, slots, real):
    real = torch.tensor([1] * first + real + [0] * (slots - first - 4)).bool()
    q, k, mask = torch.randn(1, 2, 4, 8), torch.randn(1, 2, slots, 8), lower(4, slots, first) & real
    expected = whole_matrix(q, k, mask & real[first : first + 4, None])
    assert_figures(one_record(Bare(), q, k, attn_mask=mask), {"Bare": expected})


class Projecting(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.kv = nn.Linear(8, 8), nn.Linear(8, 16)

    def heads(self, x, context):
        both = torch.cat([self.q(x), self.kv(context)], -1)
        return both.unflatten(-1, (3, 2, 4)).permute(2, 0, 3, 1, 4)

    def forward(self, x, context):
        return scaled_dot_product_attention(*self.heads(x, context), KEYS)


@pytest.mark.parametrize("is_self", [True, False])
@pytest.mark.parametrize("adapted", [False, True])
def test_hidden_keys_are_padded_queries_in_self_attention_alone(is_self, adapted):
    model, x = Projecting(), torch.randn(2, T, 8)
    if adapted:
        lora = peft.LoraConfig(r=4, target_modules=["q", "kv"], init_lora_weights=False)
        peft.inject_adapter_in_model(lora, model)
    context = x if is_self else torch.randn(2, T, 8)
    expected = whole_matrix(*model.heads(x, context)[:2], BOTH_REAL if is_self else KEYS)
    assert_figures(one_record(model, x, context), {"Projecting": expected})


@pytest.mark.parametrize("is_self", [True, False])
def test_the_same_holds_with_the_heads_folded_into_the_batch(is_self):
    class Folding(Projecting):
        def forward(self, x, context):
            mask = KEYS.expand(-1, 2, -1, -1).flatten(0, 1)
            return scaled_dot_product_attention(*self.heads(x, context).flatten(1, 2), mask)

    model, x = Folding(), torch.randn(2, T, 8)
    context = x if is_self else torch.randn(2, T, 8)
    seen = (BOTH_REAL if is_self else KEYS).repeat_interleave(2, 0)
    expected = whole_matrix(*model.heads(x, context)[:2].flatten(1, 2)[:, :, None], seen)
    assert_figures(one_record(model, x, context), {"Folding": expected})


@pytest.mark.parametrize("tokens", [1, 3])
def test_rows_that_have_cached_fewer_tokens_are_not_padding(tokens):
    class Decoding(Projecting):
        def forward(self, x):
            q, _, _ = self.heads(x, x)
            return scaled_dot_product_attention(q, cache, cache, mask)

    mask = torch.stack([lower(tokens, 16, first) for first in (2, 9)])[:, None]
    model, x, cache = Decoding(), torch.randn(2, tokens, 8), torch.randn(2, 2, 16, 4)
    expected = whole_matrix(model.heads(x, x)[0], cache, mask)
    assert_figures(one_record(model, x), {"Decoding": expected})


def test_calls_of_one_module_with_different_numbers_of_heads_are_kept_apart():
    class Two(nn.Module):
        def forward(self, *inputs):
            return [scaled_dot_product_attention(x, x, x) for x in inputs]

    a, b = torch.randn(1, 2, 5, 8), torch.randn(1, 3, 5, 8)
    expected = {"Two (2 heads)": whole_matrix(a, a), "Two (3 heads)": whole_matrix(b, b)}
    assert_figures(one_record(Two(), a, b), expected)


def by_its_own_calls(model, *args, real=None, **kwargs):
    """The figures of what the model hands to `scaled_dot_product_attention`, in order."""
    figures = []

    def recording(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, **options):
        seen, bias = lower(query.shape[2], key.shape[2]) if is_causal else torch.tensor(True), 0.0
        if attn_mask is not None and attn_mask.dtype == torch.bool:
            seen = attn_mask
        elif attn_mask is not None:
            seen, bias = attn_mask > -5000, attn_mask.detach()
        seen = seen if real is None else seen & real[:, None, :, None]
        figures.append(whole_matrix(query, key, seen, scale=options.get("scale"), bias=bias))
        return scaled_dot_product_attention(
            query, key, value, attn_mask, dropout_p, is_causal, **options
        )

    with mock.patch.object(functional, "scaled_dot_product_attention", recording):
        model(*args, **kwargs)
    return figures


@pytest.mark.parametrize(
    "settings", [{}, {"bias": False}, {"add_bias_kv": True, "add_zero_attn": True}], ids=str
)
@pytest.mark.parametrize("need_weights", [True, False])
@pytest.mark.parametrize(
    ("masks", "real"),
    [
        ({}, None),
        ({"key_padding_mask": ~REAL}, REAL),
        ({"key_padding_mask": ~REAL.flip(0), "attn_mask": ~lower(T, T)}, REAL.flip(0)),
        ({"attn_mask": 5 * RANDOM.flatten(0, 1)[..., :T]}, None),
    ],
    ids=["none", "padded", "causal and padded", "bias"],
)
def test_multihead_attention_of_a_text_to_itself(settings, need_weights, masks, real):
    layer, x = nn.MultiheadAttention(16, 4, batch_first=True, **settings), torch.randn(2, T, 16)
    for weight in layer.parameters():
        nn.init.normal_(weight, std=0.3)
    (expected,) = by_its_own_calls(layer, x, x, 2 * x, need_weights=False, real=real, **masks)
    record = one_record(layer, x, x, 2 * x, need_weights=need_weights, **masks)
    assert_figures(record, {"MultiheadAttention": expected})


@pytest.mark.parametrize("batch", [(2,), ()], ids=["batched", "unbatched"])
def test_multihead_attention_to_another_text_of_the_same_length(batch):
    layer = nn.MultiheadAttention(16, 4, kdim=6, vdim=6)
    x, context = torch.randn(T, *batch, 16), torch.randn(T, *batch, 6)
    options = {"key_padding_mask": ~REAL if batch else ~REAL[0], "need_weights": False}
    (expected,) = by_its_own_calls(layer, x, context, context, **options)
    record = one_record(layer, x, context, context, **options)
    assert_figures(record, {"MultiheadAttention": expected})


@pytest.mark.parametrize("training", [True, False])
def test_pytorchs_transformer_is_seen_also_where_it_has_a_fused_path(training):
    model = nn.Transformer(16, 4, 1, 1, 16, dropout=0.0, batch_first=True)
    inputs, options = (torch.randn(2, 7, 16), torch.randn(2, 5, 16)), {"tgt_mask": ~lower(5, 5)}
    figures = by_its_own_calls(model, *inputs, **options)
    names = [name for name, m in model.named_modules() if isinstance(m, nn.MultiheadAttention)]
    with torch.set_grad_enabled(training):
        record = one_record(model.train(training), *inputs, **options)
    assert_figures(record, dict(zip(names, figures, strict=True)))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("part", ["encoder", "layers.0", "layers.0.self_attn"])
def test_a_frozen_encoder_keeps_the_bits_of_its_fused_path(part):
    class Frozen(nn.Module):
        def __init__(self):
            super().__init__()
            layer = nn.TransformerEncoderLayer(16, 4, 16, batch_first=True)
            encoder = nn.TransformerEncoder(layer, 2).requires_grad_(False).eval()
            self.part = encoder if part == "encoder" else encoder.get_submodule(part)

        def forward(self, x):
            if "attn" in part:
                return self.part(x, x, x, key_padding_mask=~real, need_weights=False)[0]
            return self.part(x, src_key_padding_mask=~real)

    model, x, real = Frozen(), torch.randn(2, T, 16), torch.arange(T) < torch.tensor([[T], [9]])
    forward = nn.MultiheadAttention.forward
    with qknorm.monitor(model) as m, qknorm.monitor(model):
        watched = model(x)
    assert torch.equal(watched, model(x)) and nn.MultiheadAttention.forward is forward
    figures = by_its_own_calls(model, x.requires_grad_(), real=real)  # which is never fused
    names = [name for name, m in model.named_modules() if isinstance(m, nn.MultiheadAttention)]
    assert_figures(m.records[0], dict(zip(names, figures, strict=True)))


@pytest.mark.parametrize("qk_norm", [False, True])
def test_timms_vision_transformer(qk_norm):
    vit = pytest.importorskip("timm.models.vision_transformer").VisionTransformer
    model = vit(img_size=16, patch_size=4, embed_dim=16, depth=2, num_heads=2, qk_norm=qk_norm)
    images = torch.randn(2, 3, 16, 16)
    expected = {f"blocks.{i}.attn": x for i, x in enumerate(by_its_own_calls(model, images))}
    assert len(expected) == 2
    assert_figures(one_record(model, images), expected)


@pytest.mark.parametrize("qk_norm", [None, "rms_norm"])
def test_diffusers_self_and_cross_attention(qk_norm):
    blocks = pytest.importorskip("diffusers.models.attention")
    model = blocks.BasicTransformerBlock(16, 2, 8, cross_attention_dim=6)
    model.attn1 = blocks.Attention(16, heads=2, dim_head=8, qk_norm=qk_norm)
    x, text = torch.randn(2, T, 16), torch.randn(2, T, 6)
    inputs = {"encoder_hidden_states": text, "encoder_attention_mask": -1e4 * ~REAL[:, None]}
    expected = dict(zip(["attn1", "attn2"], by_its_own_calls(model, x, **inputs), strict=True))
    assert_figures(one_record(model, x, **inputs), expected)


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.softmax = nn.Softmax(-1)

    def forward(self, x):
        return self.softmax(x @ x.mT) @ x


class KernelAttention(nn.Module):
    def forward(self, x):
        return x.cumsum(-2)


class Hidden(nn.Module):
    @torch.compile(backend="eager")
    def forward(self, x):
        return scaled_dot_product_attention(x, x, x)


class Router(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.experts = (nn.Parameter(torch.eye(16)) for _ in range(2))

    def forward(self, x):
        return (x @ self.gate).softmax(-1) @ self.experts


class Weights(nn.Module):
    def forward(self, x):
        return x[..., : x.shape[1]].softmax(-1)


class Mixer(nn.Module):
    """Its weights come from no product of its own, as with hyper-connections."""

    def __init__(self):
        super().__init__()
        self.weights = Weights()

    def forward(self, x):
        y = x @ torch.eye(16)
        return self.weights(x) @ y


def said_in_three_steps(model, *args):
    with warnings.catch_warnings(record=True, action="always") as said, qknorm.monitor(model) as m:
        for _ in range(3):
            model(*args)
    return [str(warning.message) for warning in said], m.records


class Scriptable(nn.Module):
    def forward(self, x):
        return scaled_dot_product_attention(x, x, x)


def traced():
    return torch.jit.trace(Scriptable(), torch.ones(1, 2, 16))


@pytest.mark.filterwarnings("ignore:`torch.jit.trace")
@pytest.mark.parametrize("unseen", [Head, KernelAttention, Hidden, traced])
def test_attention_that_cannot_be_seen_gets_one_warning_that_names_it(unseen):
    model = nn.Sequential(GPT(), unseen(), Router(), unseen(), Mixer())
    model[0].never_called = KernelAttention()
    (message,), records = said_in_three_steps(model, padded_ids())
    assert "the attention of 1, 3 is left out" in message
    assert "qknorm.torch.observe" in message or "TorchScript" in message
    assert [list(record.layers) for record in records] == [["0.layers.0", "0.layers.1"]] * 3


@pytest.mark.parametrize(
    ("model", "message"), [(nn.Linear(4, 4), "had no attention"), (Head(), "of Head is left out")]
)
def test_a_step_in_which_nothing_is_seen_has_a_warning_and_no_record(model, message):
    (said,), records = said_in_three_steps(model, torch.randn(1, 3, 4))
    assert message in said and not records


def test_attention_under_vmap_is_left_out_with_a_warning():
    class Mapped(nn.Module):
        def forward(self, x):
            return torch.vmap(lambda y: scaled_dot_product_attention(y, y, y))(x)

    (said,), records = said_in_three_steps(Mapped(), torch.randn(2, 3, 4))
    assert "of Mapped is left out" in said and "torch.func" in said and not records


def test_another_model_that_runs_inside_this_one_is_not_counted():
    student, teacher, ids = GPT(), GPT(), padded_ids()
    expected = student.figures(ids)
    student.layers[0].register_forward_hook(lambda *_: teacher(padded_ids(1)).sum().item() and None)
    assert_figures(one_record(student, ids), expected)

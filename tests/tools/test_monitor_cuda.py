"""The monitor on a GPU's own attention kernels, against the whole logit matrix."""

from inspect import signature

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention
from triton_backends import needs_gpu
from watched_models import GPT, Calls, assert_figures, one_record, padded_ids, whole_matrix

import qknorm

pytestmark = [needs_gpu, pytest.mark.filterwarnings("error:qknorm.monitor")]

T = 300
BEHIND = torch.arange(T)[:, None] - torch.arange(T)


def heads():
    return torch.randn(2, 1, 4, T, 64).bfloat16()


def test_a_model_on_padded_rows_keeps_its_bits():
    model, ids = GPT(), padded_ids()
    expected = model.figures(ids)
    with qknorm.monitor(model.cuda()) as m:
        watched = model(ids.cuda())
    assert torch.equal(watched, model(ids.cuda()))
    assert_figures(m.records[0], expected)


def test_autocast_does_not_round_the_figures():
    (q, k), model = heads(), Calls(scaled_dot_product_attention)
    with torch.autocast("cuda", torch.bfloat16):
        record = one_record(model, q.cuda(), k.cuda(), is_causal=True, scale=0.3)
    assert_figures(record, {"Calls": whole_matrix(q, k, BEHIND >= 0, scale=0.3)})


def test_compiled_flex_attention():
    q, k = heads()
    mask = create_block_mask(lambda b, h, i, j: (i >= j) & (i - j < 40), 1, 4, T, T, "cuda")
    model = Calls(torch.compile(flex_attention, dynamic=False))
    record = one_record(model, q.cuda(), k.cuda(), block_mask=mask)
    assert_figures(record, {"Calls": whole_matrix(q, k, (BEHIND >= 0) & (BEHIND < 40))})


def test_packed_sequences_in_flash_attention():
    (q, k), document = heads(), torch.arange(T) >= 140
    starts = torch.tensor([0, 140, T], dtype=torch.int32, device="cuda")
    has_window = "window_size" in signature(varlen_attn).parameters
    causal = {"window_size": (-1, 0)} if has_window else {"is_causal": True}
    rows = (x[0].transpose(0, 1).contiguous().cuda() for x in (q, k))
    record = one_record(Calls(varlen_attn), *rows, starts, starts, 160, 160, **causal)
    seen = (BEHIND >= 0) & (document[:, None] == document)
    assert_figures(record, {"Calls": whole_matrix(q, k, seen)})

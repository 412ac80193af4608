"""A small GPT, and the monitor's figures from the whole logit matrix."""

import numpy as np
import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention

import qknorm


def whole_matrix(q, k, seen=True, *, scale=None, bias=0.0):
    """`[4, H]` for q `[B, H, T, d]` and k `[B, Hkv, S, d]`. A query that sees nothing is out."""
    q, k = q.detach().double(), k.detach().double()
    k = k.repeat_interleave(q.shape[1] // k.shape[1], 1)
    logits = q @ k.mT * (scale or q.shape[-1] ** -0.5)
    seen = torch.as_tensor(seen).expand_as(logits)
    entropy = torch.special.entr((logits + bias).where(seen, -torch.inf).softmax(-1)).sum(-1)
    heads = []
    for h in range(q.shape[1]):
        queries, keys = seen[:, h].any(2), seen[:, h].any(1)
        sizes = (x.square().mean().sqrt() for x in (q[:, h][queries], k[:, h][keys]))
        heads.append([logits[:, h][seen[:, h]].max(), entropy[:, h][queries].mean(), *sizes])
    return torch.tensor(heads).T.numpy()


def assert_figures(record, expected):
    assert list(record.layers) == list(expected)
    for name, heads in record.layers.items():
        np.testing.assert_allclose(np.array(heads), expected[name], rtol=3e-5, err_msg=name)


def one_record(model, *args, **kwargs):
    with qknorm.monitor(model) as m:
        model(*args, **kwargs)
    (record,) = m.records
    return record


def causal_without_padding(real):
    """`[B, 1, T, T]`, in which a padded query sees nothing."""
    return (real[:, None, :, None] & real[:, None, None]).tril()


class SelfAttention(nn.Module):
    """With heads of 4, so that it runs on whatever share of them its projections give."""

    def __init__(self, dropout):
        super().__init__()
        self.q, self.k, self.v = nn.Linear(16, 16), nn.Linear(16, 8), nn.Linear(16, 8)
        self.out, self.dropout = nn.Linear(16, 16), dropout

    def heads(self, x):
        return [p(x).unflatten(-1, (-1, 4)).transpose(1, 2) for p in (self.q, self.k, self.v)]

    def forward(self, x, mask):
        y = scaled_dot_product_attention(*self.heads(x), mask, self.dropout, enable_gqa=True)
        return self.out(y.transpose(1, 2).flatten(2))


class GPT(nn.Module):
    """Token 0 is padding."""

    def __init__(self, wrap=lambda layer, *args: layer(*args), dropout=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.wrap = nn.Embedding(32, 16), wrap
        self.layers = nn.ModuleList(SelfAttention(dropout) for _ in range(2))

    def forward(self, ids):
        x = self.embed(ids)
        mask = (ids != 0)[:, None, None].expand(-1, 1, ids.shape[1], -1).tril()
        for layer in self.layers:
            x = x + self.wrap(layer, x, mask)
        return x

    @torch.no_grad()
    def figures(self, ids, prefix=""):
        x, seen, found = self.embed(ids), causal_without_padding(ids != 0), {}
        for i, layer in enumerate(self.layers):
            found[f"{prefix}layers.{i}"] = whole_matrix(*layer.heads(x)[:2], seen)
            x = x + layer(x, seen)
        return found


def padded_ids(seed=0):
    """Rows of unlike lengths, so that a mean of their means would be wrong."""
    ids = torch.randint(1, 32, (4, 9), generator=torch.Generator().manual_seed(seed))
    return ids * (torch.arange(9) < torch.tensor([[9], [2], [4], [7]]))

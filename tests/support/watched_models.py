"""A small GPT, and the monitor's figures from the whole logit matrix."""

import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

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


class Calls(nn.Module):
    def __init__(self, attend):
        super().__init__()
        self.attend = attend

    def forward(self, q, k, *args, **options):
        return self.attend(q, k, k, *args, **options)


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


class TwoThreads(nn.DataParallel):
    """`nn.DataParallel` needs GPUs. This has its replicas, and a thread for each, on the CPU."""

    def __init__(self, module):
        nn.Module.__init__(self)
        self.module, self.device_ids = module, [0, 1]

    def forward(self, *args, **kwargs):
        def copies(tensors, devices, *_, **__):
            return [[x.clone() for x in tensors] for _ in devices]

        file = sys.modules["torch.nn.parallel.replicate"]
        with mock.patch.multiple(
            file, _broadcast_coalesced_reshape=copies, _get_device_index=lambda i, _: i
        ):
            replicas = self.replicate(self.module, self.device_ids)

        def run(i):
            def half(x):
                return x.chunk(2)[i] if isinstance(x, torch.Tensor) and x.ndim else x

            return replicas[i](*map(half, args), **{name: half(x) for name, x in kwargs.items()})

        with ThreadPoolExecutor(2) as pool:
            outputs = list(pool.map(run, range(2)))
        if isinstance(outputs[0], torch.Tensor):
            return torch.cat(outputs)
        return {"loss": torch.stack([output["loss"] for output in outputs])}

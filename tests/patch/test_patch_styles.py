"""The usual ways to write attention by hand are fused, and the report says so beforehand."""

import copy

import pytest
import torch
from patch_models import Rotations, all_fused, largest_error, outcome, random_tensor, randomized
from torch import nn
from torch.nn import functional

import qknorm

HEADS, KV_HEADS, HEAD_DIM, WIDTH, LONGEST = 4, 2, 16, 64, 32
ANGLES = random_tensor(LONGEST, HEAD_DIM // 2)
COS, SIN = ANGLES.cos(), ANGLES.sin()


class Layer(nn.Module):
    def __init__(self, norm=nn.RMSNorm):
        super().__init__()
        self.n_head, self.head_dim = HEADS, HEAD_DIM
        self.wq = nn.Linear(WIDTH, WIDTH)
        self.wk, self.wv = (nn.Linear(WIDTH, KV_HEADS * HEAD_DIM) for _ in range(2))
        self.q_norm, self.k_norm = norm(HEAD_DIM), norm(HEAD_DIM)

    def project(self, x):
        return [w(x).view(*x.shape[:2], -1, self.head_dim) for w in (self.wq, self.wk, self.wv)]

    def tables(self, tokens):
        return {}


def attend(*heads):
    heads = (x.transpose(1, 2) for x in heads)
    return functional.scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=True)


class Rotary(nn.Module):
    def __init__(self):
        super().__init__()
        self.cos, self.sin = nn.Buffer(COS, persistent=False), nn.Buffer(SIN, persistent=False)

    def forward(self, x):
        assert self.cos.size(0) >= x.size(-3)
        cos, sin = self.cos[None, : x.size(-3), None, :], self.sin[None, : x.size(-3), None, :]
        x1, x2 = x.to(dtype=torch.float32).chunk(2, dim=-1)
        return torch.cat((x1 * cos + x2 * sin, x1 * (-sin) + x2 * cos), 3).type_as(x)


class ModuleWithTables(Layer):
    """As in nanoGPT's descendants."""

    def __init__(self):
        super().__init__()
        self.rotary = Rotary()

    def forward(self, x):
        q, k, v = self.project(x)
        q, k = self.rotary(self.q_norm(q)), self.rotary(self.k_norm(k))
        return attend(q, k, v)


def rope_as_complex(q, k, freqs_cis):
    zq, zk = (torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2)) for x in (q, k))
    assert freqs_cis.shape == (zq.shape[1], zq.shape[-1])
    turn = freqs_cis.view(*[n if i in (1, zq.ndim - 1) else 1 for i, n in enumerate(zq.shape)])
    return tuple(torch.view_as_real(z * turn).flatten(3).type_as(q) for z in (zq, zk))


class ComplexTable(Layer):
    def forward(self, x, freqs_cis, start_pos=0, mask=None):
        q, k, v = self.project(x)
        q, k = rope_as_complex(self.q_norm(q), self.k_norm(k), freqs_cis=freqs_cis)
        return attend(q, k, v)

    def tables(self, tokens):
        return {"freqs_cis": torch.complex(COS, SIN)[:tokens]}


def rope_of_pairs(x, table):
    pairs = x.float().reshape(*x.shape[:-1], -1, 2)
    table = table.view(-1, pairs.size(1), 1, pairs.size(3), 2)
    a = pairs[..., 0] * table[..., 0] - pairs[..., 1] * table[..., 1]
    b = pairs[..., 1] * table[..., 0] + pairs[..., 0] * table[..., 1]
    return torch.stack([a, b], -1).flatten(3).type_as(x)


class StackedTable(Layer):
    def forward(self, x, freqs_cis):
        q, k, v = self.project(x)
        q, k = self.q_norm(q), self.k_norm(k)
        return attend(rope_of_pairs(q, freqs_cis), rope_of_pairs(k, freqs_cis), v)

    def tables(self, tokens):
        return {"freqs_cis": torch.stack([COS, SIN], -1)[:tokens]}


class RotaryByPosition(nn.Module):
    def __init__(self):
        super().__init__()
        self.cache = nn.Buffer(torch.stack([COS, SIN], -1), persistent=False)

    def forward(self, x, *, input_pos=None):
        rows = self.cache[: x.size(1)] if input_pos is None else self.cache[input_pos]
        return rope_of_pairs(x, rows)


class Positions(Layer):
    def __init__(self):
        super().__init__()
        self.pos_embeddings = RotaryByPosition()

    def forward(self, x, *, input_pos=None):
        q, k, v = self.project(x)
        if self.q_norm is not None:
            q, k = self.q_norm(q), self.k_norm(k)
        if self.pos_embeddings is not None:
            q = self.pos_embeddings(q, input_pos=input_pos)
            k = self.pos_embeddings(k, input_pos=input_pos)
        return attend(q, k, v)

    def tables(self, tokens):
        return {"input_pos": torch.arange(2 * tokens).view(2, tokens) % LONGEST}


def rope_from_offset(x, cos, sin, offset=0):
    _, _, tokens, head_dim = x.shape
    a, b = x[..., : head_dim // 2], x[..., head_dim // 2 :]
    cos, sin = (t[offset : offset + tokens, :].unsqueeze(0).unsqueeze(0) for t in (cos, sin))
    return (x * cos + torch.cat((-b, a), dim=-1) * sin).to(dtype=x.dtype)


class InFloat32(nn.RMSNorm):
    def forward(self, x):
        return super().forward(x.float()).to(x.dtype)


class WholeTables(Layer):
    def __init__(self):
        super().__init__(InFloat32)

    def forward(self, x, mask, cos, sin, start_pos=0, cache=None):
        q, k, v = (y.transpose(1, 2) for y in self.project(x))
        if self.q_norm:
            q = self.q_norm(q)
        if self.k_norm:
            k = self.k_norm(k)
        q = rope_from_offset(q, cos, sin, offset=start_pos)
        k = rope_from_offset(k, cos, sin, offset=start_pos)
        return attend(*(y.transpose(1, 2) for y in (q, k, v)))

    def tables(self, tokens):
        tables = {"cos": COS.repeat(1, 2), "sin": SIN.repeat(1, 2)}
        return tables | {"mask": None, "start_pos": LONGEST - tokens}


class RotaryFromAngles(nn.Module):
    def __init__(self):
        super().__init__()
        self.inv_freq = nn.Buffer(100.0 ** -torch.linspace(0, 1, HEAD_DIM // 2))

    @torch.no_grad()
    def forward(self, x):
        positions = torch.arange(x.shape[1], device=x.device, dtype=self.inv_freq.dtype)
        angles = torch.einsum("i,j->ij", positions, self.inv_freq).repeat(1, 2)[:, None]
        return angles.cos().to(x.dtype), angles.sin().to(x.dtype)


class TablesMadeInBetween(Layer):
    def __init__(self):
        super().__init__(nn.LayerNorm)
        self.rotary_emb = RotaryFromAngles()

    @staticmethod
    def apply_rotary(x, cos, sin):
        a, b = x.split(x.size(-1) // 2, dim=-1)
        return x * cos + torch.cat([-b, a], -1) * sin

    def forward(self, x):
        q, k, v = self.project(x)
        q, k = self.q_norm(q), self.k_norm(k)
        cos, sin = self.rotary_emb(q)
        return attend(self.apply_rotary(q, cos, sin), self.apply_rotary(k, cos, sin), v)


@pytest.mark.parametrize("make", Layer.__subclasses__())
def test_it_is_fused_at_any_length(make):
    own = randomized(make, 0)
    report = qknorm.patch(model := copy.deepcopy(own))
    assert str(report) == "Attention layers fused: 1 of 1. Other norms on qknorm.rms_norm: 0."
    for tokens in (1, 2, 3, LONGEST):
        inputs = {"x": random_tensor(2, tokens, WIDTH)} | own.tables(tokens)
        with all_fused(model, [""]), Rotations() as rotations:
            found = outcome(model, **inputs)
        assert largest_error(found, outcome(own, **inputs)) <= 1e-4
        assert rotations.count == (1 if make is ComplexTable else 2)


def test_an_assertion_in_rope_still_fails():
    qknorm.patch(model := ModuleWithTables())
    with pytest.raises(AssertionError), pytest.warns(RuntimeWarning):
        model(random_tensor(2, LONGEST + 1, WIDTH))

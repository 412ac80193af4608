"""Attention modules as people write them by hand, put together from named parts.

The source of one is imported twice. One instance is patched, both get the same calls and later
edits, and all that can be seen of the two is compared.
"""

import contextlib
import copy
import importlib.util
import random
import sys
import textwrap
import warnings
from dataclasses import dataclass

import torch
from patch_models import Rotations
from torch import nn

import qknorm
from qknorm._patch.report import UnfusedWarning

HEADS, HEAD_DIM = 2, 8

SOURCE = """
import functools, math, random, types
import torch
import torch.nn.functional as F
from torch import nn

H, D, LOG, SETTINGS = {heads}, {head_dim}, [], {{"scale": 1.0}}
EPS, SCALE = 1e-6, 1.0


class Norm(nn.Module):
    calls = 0

    def __init__(self, size):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.ones(size)), nn.Parameter(torch.zeros(size))
        self.eps, self.config = 1e-6, types.SimpleNamespace(eps=1e-6)

    @property
    def epsilon(self):
        return self.config.eps

    def rms(self, x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps)

    def forward(self, x):
{norm}


def rotate_half(x):
    a, b = x.chunk(2, -1)
    return torch.cat([-b, a], -1)


def scaler(scale):
    def scaled(table):
        return table * scale

    def set_scale(new):
        nonlocal scale
        scale = new

    return scaled, set_scale


scaled, set_scale = scaler(1.0)


def tables(length, base=100.0):
    angles = torch.outer(torch.arange(length), base ** (-torch.arange(0, D, 2) / D)).repeat(1, 2)
    return angles.cos(), angles.sin()


class Rotary(nn.Module):
    def __init__(self):
        super().__init__()
        self.position, self.mscale, self.length, self.cached = 0, 1.0, 8, {{}}
        for name, table in zip(("cos", "sin"), tables(64)):
            self.register_buffer(name, table, persistent=False)

    def forward(self, x, cos=None, sin=None, factor=1.0):
{rope_in_module}


def apply_rope(x, cos, sin, self=Rotary(), factor=1.0):
{rope}


def rope_of_both(q, k, cos, sin):
    return apply_rope(q, cos, sin), apply_rope(k, cos, sin)


class Cache:
    def __init__(self):
        self.keys = []

    def update(self, k):
        self.keys.append(k.detach().float().mean(-2, keepdim=True).mean(0, keepdim=True))
        return k + sum(self.keys).to(k.dtype)


class Meddler:
    # Whatever is asked of it, it changes the keys of a layer.

    def __init__(self, layer):
        self.layer = layer

    def meddle(self, *_):
        self.layer.double_kept()
        return True

    __radd__ = __getitem__ = __bool__ = meddle
    size = property(meddle)

    def __iter__(self):
        return iter([self.meddle(), 0])


class Attention(nn.Module):
    calls = 0

    def __init__(self):
        super().__init__()
        self.q_proj, self.k_proj, self.v_proj = (nn.Linear(H * D, H * D) for _ in range(3))
        self.qkv, self.drop = nn.Linear(H * D, 3 * H * D), nn.Dropout(0.5, inplace=True)
        self.q_norm, self.k_norm = {norm_class}({norm_size}), {norm_class}({norm_size})
        self.rotary, self.cache, self.flag, self.kept = Rotary(), Cache(), False, None
        self.meddler = Meddler(self)

    def heads(self, x):
        return x.view(*x.shape[:2], H, D).transpose(1, 2)

    def double_kept(self):
        self.kept.detach().mul_(2).add_(1)

    @property
    def touched(self):
        self.double_kept()
        return 1

    def rope_method(self, x, cos, sin):
        return apply_rope(x, cos, sin, self.rotary)

    def forward(self, x, cos, sin):
        B, T, _ = x.shape
{body}
        y = F.scaled_dot_product_attention(q, k, v.to(q.dtype), dropout_p=0.2 * self.training)
        return y, q, k
"""

# Of each kind of part, those in the first table are plain: `patch` must fuse them.
_RMS = "return self.rms(x) * self.weight"
PLAIN_NORMS = {
    "nn.RMSNorm": "pass",
    "nn.LayerNorm": "pass",
    "rms": _RMS,
    "llama": "return self.weight * self.rms(x.float()).to(x.dtype)",
    "gemma": "return (self.rms(x.float()) * (1.0 + self.weight.float())).type_as(x)",
    "weightless": "return F.rms_norm(x, (x.size(-1),), eps=self.eps)",
    "layer": "y = x - x.mean(-1, keepdim=True)\n"
    "variance = y.square().sum(-1, True) / x.shape[-1]\n"
    "return y / (variance + self.eps).sqrt() * self.weight + self.bias",
    "global eps": "return x * (x.pow(2).mean(-1, keepdim=True) + EPS) ** -0.5 * self.weight",
    "eps in a config": "return F.rms_norm(x, self.weight.shape, self.weight, self.epsilon)",
    "in place on a temporary": "return self.rms(x).mul_(self.weight.detach())",
    "clamped weight": "return self.rms(x) * self.weight.clamp(max=2.5)",
    "reads all": "y = self.rms(x) * (self.weight * getattr(self, 'gain', 1))\n"
    "return y if self.epsilon == EPS else -y",
    "on a copy": "return self.rms(x.clone()) * self.weight",
}
NORMS = PLAIN_NORMS | {
    "clamped input": "return self.rms(x.clamp(-9, 9)) * self.weight",
    "clamped scale": "return x / x.pow(2).mean(-1, keepdim=True).sqrt().clamp(1e-3) * self.weight",
    "noise in training": f"x = x + torch.randn(x.shape).to(x) if self.training else x\n{_RMS}",
    "counts its calls": f"Norm.calls += 1\n{_RMS} * Norm.calls",
    "logs": f"LOG.append(x.shape[0])\n{_RMS}",
    "through float16": "return self.rms(x).half().to(x.dtype) * self.weight",
    "writes to its input": "return x.float().mul_(self.rms(x).detach() / x.detach()).to(x.dtype)",
    "by length": f"if x.shape[-2] > 8 or x.shape[1] > 8:\n    return x\n{_RMS}",
    "by value": f"if x.abs().max() > 20:\n    return x\n{_RMS}",
    "by requires_grad": f"if x.requires_grad:\n    return 2 * self.rms(x)\n{_RMS}",
    "by dtype": f"if x.dtype != torch.float32:\n    return -self.rms(x)\n{_RMS}",
    "by mode": f"if not torch.is_grad_enabled():\n    return -self.rms(x)\n{_RMS}",
    "by layout": f"if not x.is_contiguous():\n    return -self.rms(x)\n{_RMS}",
    "by a later attribute": f"{_RMS} * getattr(self, 'gain', 1)",
    "detached": "return x * torch.rsqrt(x.detach().pow(2).mean(-1, True) + self.eps) * self.weight",
    "hook on a gradient": f"if self.training and x.requires_grad:\n"
    f"    x.register_hook(lambda g: 2 * g)\n{_RMS}",
    "squeezes": "return self.rms(x.squeeze(0)).unsqueeze(0).reshape(x.shape) * self.weight",
    "tries": "try:\n    return self.rms(x) * self.gain\nexcept AttributeError:\n    " + _RMS,
}

_ROTATE = "return x * cos + rotate_half(x) * sin"
_OWN = "T = x.shape[-2]\ncos, sin = self.cos[{0}], self.sin[{0}]\n"
_HALF = "cos, sin = cos[..., : D // 2], sin[..., : D // 2]\n"
_PAIRS = _HALF + "a, b = x[..., ::2], x[..., 1::2]\n"
PLAIN_ROPES = {
    "halves": _ROTATE,
    "tables first": "return cos * x + sin * rotate_half(x)",
    "backwards": _HALF + "a, b = x.chunk(2, -1)\n"
    "return torch.cat((a * cos + b * sin, a * (-sin) + b * cos), 3).type_as(x)",
    "neighbours": _PAIRS
    + "return torch.stack([a * cos - b * sin, a * sin + b * cos], -1).flatten(-2)",
    "filled in": _PAIRS + "y = torch.empty_like(x)\ny[..., ::2] = a * cos - b * sin\n"
    "y[..., 1::2] = a * sin + b * cos\nreturn y",
    "complex": _HALF + "z = torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2))\n"
    "return torch.view_as_real(z * torch.complex(cos.float(), sin.float())).flatten(3).type_as(x)",
    "matrix": _HALF + "m = torch.stack([cos, -sin, sin, cos], -1).unflatten(-1, (2, 2))\n"
    "return (m * x.reshape(*x.shape[:-1], -1, 1, 2)).sum(-1).flatten(-2)",
    "partial": "a, b = x[..., :4], x[..., 4:]\n"
    "return torch.cat([a * cos[..., :4] + rotate_half(a) * sin[..., :4], b], -1)",
    "own tables": _OWN.format(":T") + "assert self.cos.size(0) >= T\n" + _ROTATE,
    "by position": _OWN.format("self.position : self.position + T") + _ROTATE,
    "mscale": "return (x * cos + rotate_half(x) * sin) * self.mscale",
    "global scale": "cos = cos * SCALE * SETTINGS['scale']\n" + _ROTATE,
    "closure": "cos = scaled(cos)\n" + _ROTATE,
    "default": "sin = sin * factor\n" + _ROTATE,
    "reads all": _OWN.format("self.position : self.position + T")
    + "cos, sin = scaled(cos) * SCALE * SETTINGS['scale'], sin * factor * self.mscale\n"
    + _ROTATE,
    "without autocast": "with torch.autocast('cpu', enabled=False):\n    " + _ROTATE,
    "makes its tables": "cos, sin = (t.to(x) for t in tables(x.shape[-2]))\n" + _ROTATE,
}
ROPES = PLAIN_ROPES | {
    "advances": _OWN.format("self.position : self.position + T")
    + "self.position = (self.position + 1) % 9\n"
    + _ROTATE,
    "random positions": "if self.training:\n    rows = torch.randperm(x.shape[-2])\n"
    "    cos, sin = cos[rows], sin[rows]\n" + _ROTATE,
    "python's random": "if self.training and random.random() < 0.5:\n    return x\n" + _ROTATE,
    "dynamic NTK": "if x.shape[-2] > self.length:\n    self.length = x.shape[-2]\n"
    "    self.cos, self.sin = (t.to(x) for t in tables(64, 10.0 * self.length))\n"
    + _OWN.format(":T")
    + _ROTATE,
    "caches": "if x.shape[-2] not in self.cached:\n"
    "    self.cached[x.shape[-2]] = tables(x.shape[-2], 10.0 + len(self.cached))\n"
    "cos, sin = (t.to(x) for t in self.cached[x.shape[-2]])\n" + _ROTATE,
    "first tokens": "a, b = x[:, :, :8], x[:, :, 8:]\n"
    "return torch.cat([a * cos[:8] + rotate_half(a) * sin[:8], b], 2)",
    "in chunks": "parts = x.split(8, 2)\nreturn torch.cat([y * cos[: y.shape[2]] "
    "+ rotate_half(y) * sin[: y.shape[2]] for y in parts], 2)",
    "scaled by length": _ROTATE + " * max(1.0, math.log(x.shape[-2], 8))",
    "by the type of a length": "if isinstance(x.shape[-2], int):\n    sin = -sin\n" + _ROTATE,
    "not for one token": "if x.shape[-2] == 1:\n    return x\n" + _ROTATE,
    "rolls the tokens": "x = x.roll(3 * 5 * 7 * 11 * 13, 2)\n" + _ROTATE,
    "one head only": "y = x.clone()\ny[:, :1] = (x * cos + rotate_half(x) * sin)[:, :1]\nreturn y",
    "in place": "return x.copy_(x * cos + rotate_half(x) * sin)",
    "writes to a table": "cos.mul_(0.9)\n" + _ROTATE,
    "logs": "LOG.append(tuple(x.shape))\n" + _ROTATE,
    "sets a global": "global SCALE\nSCALE += 0.1\n" + _ROTATE + " * SCALE",
    "sets a closure": "set_scale(float(x.shape[0]))\n" + _ROTATE + " * scaled(1)",
    "through bfloat16": "return (x * cos + rotate_half(x) * sin).bfloat16().to(x.dtype)",
    "without gradients": "with torch.no_grad():\n    y = rotate_half(x)\nreturn x * cos + y * sin",
    "by value": "if cos.min() < -0.9:\n    sin = -sin\n" + _ROTATE,
    "compares objects": "if cos is sin:\n    return x\n" + _ROTATE,
}

# Each leaves raw_q, raw_k and v as [B, H, T, D], and gives the code for the norms.
_NORMS = "q, k = self.q_norm(raw_q), self.k_norm(raw_k)"
_APART = "raw_q, raw_k = self.heads(self.q_proj(x)), self.heads(self.k_proj(x))\n"
_V = "v = self.heads(self.v_proj(x))"
PLAIN_PROJECTIONS = {
    "apart": (_APART + _V, _NORMS),
    "packed": ("raw_q, raw_k, v = self.qkv(x).view(B, T, 3, H, D).permute(2, 0, 3, 1, 4)", _NORMS),
    "contiguous": (_APART + "raw_q, raw_k = raw_q.contiguous(), raw_k.contiguous()\n" + _V, _NORMS),
    "one key head": (_APART + "raw_k = raw_k[:, :1]\n" + _V, _NORMS),
    "keys are values": (_APART + "v = raw_k", _NORMS),
    "queries are keys": (_APART + "raw_k = raw_q\n" + _V, _NORMS),
    "in one line": (
        _APART + _V,
        "q = self.q_norm(self.q_proj(x).view(B, T, H, D)).transpose(1, 2)\n"
        "k = self.k_norm(raw_k.transpose(1, 2)).permute(0, 2, 1, 3)",
    ),
    "over all heads": (
        _APART + _V,
        "q = self.q_norm(self.q_proj(x)).view(B, T, H, D).transpose(1, 2)\n"
        "k = self.k_norm(raw_k.transpose(1, 2).flatten(2)).unflatten(-1, (H, D)).transpose(1, 2)",
    ),
    "annotated": (
        _APART + _V,
        "q: torch.Tensor = torch.transpose(self.q_norm(raw_q.transpose(1, 2)), 1, 2)\n"
        "k: torch.Tensor = self.k_norm(raw_k)",
    ),
}
PROJECTIONS = PLAIN_PROJECTIONS | {
    "written to in one line": (
        _APART + _V,
        "q, k = self.q_norm(raw_q), self.k_norm(raw_q.detach().add_(1) * raw_k)",
    ),
    "in a loop": (_APART + _V + "\nq, k = raw_q, raw_k", "for _ in range(2):\n"
    "    q, k = self.q_norm(q + 1), self.k_norm(k)\n    raw_k.detach().add_(1)"),
}  # fmt: skip

PLAIN_BETWEENS = {
    "nothing": "",
    "values": _V,
    "scale": "q = q * 0.5",
    "scale first": "q = 0.5 * q\nk = k / math.sqrt(D)",
    "negative scale": "q, k = q * -2, k * (0.0 if B == 3 else 3.0)",
    "casts": "q, k = q.to(v.dtype), k.type_as(v)",
    "contiguous": "q, k = q.contiguous(), k.contiguous()",
    "shapes": "n = q.size(2) + k.shape[2]\nv = F.silu(v) * n",
    "tables": "cos, sin = (cos[:T], sin[:T]) if len(cos) > T else (cos, sin)",
    "joined": "q = torch.cat([q[:, :, :1], q[:, :, 1:]], dim=2) if T > 1 else q",
}
BETWEENS = PLAIN_BETWEENS | {
    "dropout in place": "v = v + self.drop(raw_k.detach())",
    "functional dropout in place": "F.dropout(raw_k.detach(), 0.5, self.training, True)",
    "relu in place": "F.relu(raw_k.detach(), inplace=True)",
    "out": "torch.add(raw_k.detach(), 1, out=raw_k.detach())",
    "item": "raw_q.detach()[..., 0] = 5",
    "augmented": "alias = raw_k.detach()\nalias += 1",
    "a method": "self.double_kept()",
    "a property": "v = v * self.touched",
    "another's property": "v = v * self.meddler.size",
    "an operator": "v = v * (1 + self.meddler)",
    "an index": "v = v * self.meddler[0]",
    "a test": "if self.meddler:\n    v = -v",
    "unpacking": "first, second = self.meddler",
    "a generator": "for _ in map(self.meddler.meddle, range(2)):\n    v = -v",
    "a projection": "v = self.heads(self.v_proj(x))",
    "a list": "for y in [raw_k.detach()]:\n    y.neg_()",
    "a comprehension": "[y.detach().add_(1) for y in (raw_q, raw_k)]",
    "an inner function": "def change():\n    raw_k.detach().add_(1)\nchange()",
    "the weight": "self.q_norm.weight.detach().mul_(0.9)",
    "a new weight": "self.q_norm.weight = nn.Parameter(self.q_norm.weight.flip(0))",
    "eps": "self.k_norm.eps = 0.5",
    "a view of the heads": "q[:, :, :1].mul_(2)",
    "the heads": "q *= 2",
    "part of the heads": "k[..., :2] = 0",
    "an alias": "other = q\nq = q * 2\nother += 1\nv = v + other",
    "read later": "before = k",
    "no gradients": "with torch.no_grad():\n    LOG.append(round(q.abs().max().item()) > 99)",
    "gradients off": "torch.set_grad_enabled(torch.is_grad_enabled())",
    "a cache": "k = self.cache.update(k)",
    "a class attribute": "type(self).calls += 1\nv = v * Attention.calls",
    "a global": "LOG.append(T)",
    "through float16": "q = q.half().to(v.dtype)",
    "a flag": "if self.flag:\n    q = q.flip(-1)",
    "swapped": "q, k = k.expand_as(raw_q), q",
    "a walrus": "v = v + (q := q + 1)",
    "an error": "try:\n    q = q.view(B, -1).view(q.shape)\nexcept RuntimeError:\n    q = -q",
}

PLAIN_CALLS = {
    "function": "q, k = apply_rope(q, cos, sin), apply_rope(k, cos, sin)",
    "keywords": "q = apply_rope(x=q, sin=sin, cos=cos)\nk = apply_rope(k, cos, sin=sin)",
    "both": "q, k = rope_of_both(q, k, cos, sin)",
    "method": "q = self.rope_method(q, cos, sin)\nk = self.rope_method(k, cos, sin)",
    "module": "q, k = self.rotary(q, cos, sin), self.rotary(k, cos, sin)",
    "inner function": "def rope(y, cos, sin):\n    return apply_rope(y, cos, sin)\n"
    "q, k = rope(q, cos, sin), rope(k, cos, sin)",
}
CALLS = PLAIN_CALLS | {
    "the input as a table": "q, k = apply_rope(q, cos, sin), apply_rope(k, raw_k, sin)",
    "one table twice": "q, k = apply_rope(q, cos, cos if self.flag else sin), k",
    "some tokens": "q = torch.cat([q[:, :, :1], apply_rope(q[:, :, 1:], cos[1:], sin[1:])], 2)",
    "some channels": "y = apply_rope(k[..., :4], cos[:, :4], sin[:, :4])\n"
    "k = torch.cat([y, k[..., 4:]], 3)",
    "written back": "q[:, :, 1:] = apply_rope(q[:, :, 1:], cos[1:], sin[1:])\n"
    "k[:, :, 1:] = apply_rope(k[:, :, 1:], cos[1:], sin[1:])",
    "twice": "q = apply_rope(apply_rope(q, cos, sin), cos, sin)",
}

PLAIN_AFTERS = {
    "nothing": "",
    "a cache": "k = self.cache.update(k)",
    "a view": "if self.flag:\n    q = q.view(B * H, T, D).view(q.shape)",
    "in place": "q.mul_(2)\nk[..., 0] = 1",
}
AFTERS = PLAIN_AFTERS | {"the input in place": "v = v + self.drop(raw_k)"}


def _set(path, value):
    def edit(layer, names):
        owner, _, name = path.rpartition(".")
        setattr(layer.get_submodule(owner) if owner else layer, name, value)

    return edit


def _rotaries(layer, names):
    return layer.rotary, names.apply_rope.__defaults__[0]


def _set_on_rotaries(name, value):
    return lambda *both: [setattr(x, name, value) for x in _rotaries(*both)]


def _negate_forward(layer, names):
    own = names.Norm.forward
    names.Norm.forward = lambda self, x: -own(self, x)


def _negate_forward_of_its_type(layer, names):
    class Negated(type(layer.k_norm)):
        def forward(self, x):
            return -super().forward(x)

    layer.k_norm.__class__ = Negated


def _replace_layer_forward(layer, names):
    own = names.Attention.forward
    names.Attention.forward = lambda self, x, cos, sin: own(self, x, sin, cos)


EDITS = {
    "nothing": lambda layer, names: None,
    "train": lambda *both: [x.train() for x in (both[0], *_rotaries(*both))],
    "eval": lambda *both: [x.eval() for x in (both[0], *_rotaries(*both))],
    "flag": _set("flag", True),
    "eps": _set("q_norm.eps", 0.5),
    "gain": _set("k_norm.gain", 3),
    "config": lambda layer, _: vars(getattr(layer.q_norm, "config", layer)).update(eps=0.5),
    "large weight": lambda layer, _: layer.q_norm.weight.data.mul_(4),
    "new weight": lambda layer, _: setattr(
        layer.k_norm, "weight", nn.Parameter(layer.k_norm.weight.detach() + 1)
    ),
    "freeze": lambda layer, _: layer.q_proj.requires_grad_(False),
    "position": _set_on_rotaries("position", 5),
    "mscale": _set_on_rotaries("mscale", 1.5),
    "buffer": lambda *both: [setattr(x, "cos", x.cos.flip(0)) for x in _rotaries(*both)],
    "globals": lambda _, names: vars(names).update(EPS=0.5, SCALE=1.5),
    "settings": lambda _, names: names.SETTINGS.update(scale=0.5),
    "closure": lambda _, names: names.set_scale(2.0),
    "default": lambda _, names: setattr(
        names.apply_rope, "__defaults__", (names.apply_rope.__defaults__[0], 0.5)
    ),
    "helper": lambda _, names: setattr(names, "rotate_half", lambda x: x.flip(-1)),
    "helper's code": lambda _, names: setattr(
        names.rotate_half, "__code__", (lambda x: x).__code__
    ),
    "norm's method": lambda _, names: setattr(names.Norm, "rms", lambda self, x: x.tanh()),
    "norm's forward": _negate_forward,
    "norm's class": _negate_forward_of_its_type,
    "layer's forward": _replace_layer_forward,
    "instance's forward": _set("q_norm.forward", torch.tanh),
    "new norm": lambda layer, _: setattr(
        layer, "k_norm", nn.RMSNorm(HEAD_DIM).to(layer.qkv.weight)
    ),
    "hook on RoPE": lambda layer, _: layer.rotary.register_forward_hook(lambda m, x, y: y * 1.5),
    "hook on a norm": lambda layer, _: layer.k_norm.register_forward_hook(lambda m, x, y: -y),
    "hook before a norm": lambda layer, _: layer.q_norm.register_forward_pre_hook(
        lambda m, x: x[0] + 1
    ),
    "hook that writes": lambda layer, _: layer.v_proj.register_forward_hook(
        lambda *_: (layer.kept is not None and layer.double_kept()) or None
    ),
    "float64": lambda *both: [x.double() for x in (both[0], *_rotaries(*both))],
    "bfloat16": lambda *both: [x.bfloat16() for x in (both[0], *_rotaries(*both))],
    "deepcopy": None,
}
MODES = {
    "plain": contextlib.nullcontext,
    "autocast": lambda: torch.autocast("cpu"),
    "inference": torch.inference_mode,
}
PLAIN_EDITS = ("nothing", "train", "eval", "eps", "large weight", "position", "mscale", "deepcopy")


@dataclass(frozen=True)
class Step:
    edit: str = "nothing"
    batch: int = 2
    tokens: int = 5
    size: float = 1
    gradients: bool = True
    mode: str = "plain"


@dataclass(frozen=True)
class Design:
    norm: str = "rms"
    rope: str = "halves"
    projection: str = "apart"
    between: str = "nothing"
    call: str = "function"
    after: str = "nothing"
    rope_first: bool = False
    steps: tuple[Step, ...] = (
        Step(),
        Step("train", tokens=11),
        Step("eval", 1, 1, gradients=False),
    )

    def source(self):
        projections, norms = PROJECTIONS[self.projection]
        stage = [norms, BETWEENS[self.between], CALLS[self.call]]
        if self.rope_first:
            stage = ["q, k = raw_q, raw_k", *stage[:0:-1], "q, k = self.q_norm(q), self.k_norm(k)"]
        lines = [projections, "self.kept, before = raw_k.detach(), v", *stage]
        lines += ["v = v + before", AFTERS[self.after]]
        parts = {"norm": NORMS[self.norm], "rope_in_module": ROPES[self.rope]}
        parts["body"] = "\n".join(filter(None, lines))
        return SOURCE.format(
            **{name: textwrap.indent(text, 8 * " ") for name, text in parts.items()},
            rope=textwrap.indent(ROPES[self.rope], 4 * " "),
            norm_class=self.norm if self.norm.startswith("nn.") else "Norm",
            norm_size="H * D" if self.projection == "over all heads" else "D",
            heads=HEADS,
            head_dim=HEAD_DIM,
        )


def random_design(seed):
    """With whether it is plain. The others are plain but for a part or two, and for their edits."""
    choose = random.Random(seed)
    is_plain = seed % 4 == 0
    tables = [
        (PLAIN_NORMS, NORMS),
        (PLAIN_ROPES, ROPES),
        (PLAIN_PROJECTIONS, PROJECTIONS),
        (PLAIN_BETWEENS, BETWEENS),
        (PLAIN_CALLS, CALLS),
        (PLAIN_AFTERS, AFTERS),
    ]
    parts = [choose.choice([*x[not is_plain and choose.random() < 0.35]]) for x in tables]
    steps = [
        Step(
            choose.choice(PLAIN_EDITS if is_plain or choose.random() < 0.3 else [*EDITS]),
            choose.choice([1, 2, 3]),
            choose.choice([1, 2, 5, 8, 11]),
            choose.choice([1, 1, 30]),
            choose.random() < 0.7,
            choose.choices([*MODES], [8, 1, 1])[0],
        )
        for _ in range(4)
    ]
    rope_first = choose.random() < 0.2 and (not is_plain or parts[3] in ("nothing", "values"))
    rope_first &= parts[2] != "over all heads"
    return Design(*parts, rope_first, (Step(), *steps)), is_plain


def imported(path):
    """Afresh each time, and under a name by which PyTorch 2.10's compiler can import it too."""
    spec = importlib.util.spec_from_file_location(f"{path.stem}_{len(sys.modules)}", path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


class Twin:
    def __init__(self, path):
        self.names = imported(path)
        torch.manual_seed(0)
        self.layer = self.names.Attention().eval()
        self.names.apply_rope.__defaults__[0].eval()
        for norm in (self.layer.q_norm, self.layer.k_norm):
            for weight in norm.parameters():
                weight.data += 0.3 * torch.randn_like(weight)

    def take(self, step, seed, backward=None):
        """All that can be seen after it. The layer's own errors are raised."""
        if step.edit == "deepcopy":
            self.layer = copy.deepcopy(self.layer)
        else:
            EDITS[step.edit](self.layer, self.names)
        torch.manual_seed(seed)
        random.seed(seed)
        layer, like = self.layer, self.layer.qkv.weight
        x = (step.size * torch.randn(step.batch, step.tokens, HEADS * HEAD_DIM)).to(like)
        cos, sin = (table.to(like) for table in self.names.tables(step.tokens))
        layer.zero_grad()
        with torch.set_grad_enabled(step.gradients), MODES[step.mode]():
            results = layer(x.requires_grad_(), cos, sin)
        tensors = dict(zip(("y", "q", "k", "cos"), (*results, cos), strict=True))
        loss = sum((y * torch.randn(y.shape)).sum() for y in results[1:])
        # The model's own code may have written to what its backward pass needs.
        with contextlib.suppress(*[RuntimeError] * (backward is None)):
            if loss.requires_grad and backward is not False:
                loss.backward()
                tensors |= {n: p.grad for n, p in layer.named_parameters() if p.grad is not None}
                tensors["dx"] = x.grad
        layouts = [
            [n for n, size in zip(y.stride(), y.shape, strict=True) if size > 1] for y in results
        ]
        state = [(r.position, r.length, len(r.cached)) for r in _rotaries(layer, self.names)]
        state += [list(self.names.LOG), torch.rand(()).item(), random.random()]
        return tensors, (layouts[1:], [(y.dtype, y.requires_grad) for y in results], state)


@dataclass
class Comparison:
    report: object
    fused_calls: list[int]  # in each step that the model's own code can take
    reasons: list[str]


def compare(design, folder, compiled=False):
    """Fails unless the patched layer does what its twin does."""
    (path := folder / f"layer_{len(list(folder.iterdir()))}.py").write_text(design.source())
    own, patched = Twin(path), Twin(path)
    state = torch.get_rng_state(), random.getstate()
    comparison = Comparison(qknorm.patch(patched.layer), [], [])
    assert torch.equal(torch.get_rng_state(), state[0]) and random.getstate() == state[1]
    is_narrow = False

    def count_in_graph(graph, _):
        calls = [x.args for x in graph.graph.nodes if "qknorm.forward" in str(x.target)]
        rotations.count += sum(args[2] is not None and args[7] is not None for args in calls)
        return graph

    if compiled:
        torch.compiler.reset()
        patched.layer.compile(backend=count_in_graph)
    for seed, step in enumerate(design.steps):
        try:
            expected, expected_facts = own.take(step, seed)
        except (RuntimeError, TypeError):  # not all parts go together
            break
        rotations = Rotations()
        watch = contextlib.nullcontext() if compiled else rotations  # which would stop the compiler
        with warnings.catch_warnings(record=True) as caught, watch:
            warnings.simplefilter("always", UnfusedWarning)
            found, facts = patched.take(step, seed, backward="dx" in expected)
        comparison.fused_calls.append(rotations.count)
        comparison.reasons += [str(x.message) for x in caught if x.category is UnfusedWarning]
        assert (facts, found.keys()) == (expected_facts, expected.keys()), step
        is_narrow &= bool(own.layer.cache.keys)  # which keeps the rounding of earlier steps
        is_narrow |= found["cos"].dtype == torch.bfloat16 or step.mode == "autocast"
        for name, y in expected.items():
            if not (is_narrow and name not in ("q", "k", "cos")):
                error = (found[name] - y).float().nan_to_num().abs().max()
                limit = 2**-5 if is_narrow else 1e-4
                assert error <= limit * y.nan_to_num().abs().max().clamp(1e-2), (step, name)
    return comparison

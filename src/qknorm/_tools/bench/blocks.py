"""One block each of Flux, Wan and a ViT, at their real widths, patched and unpatched."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn

from ..._frontends.torch import fallback
from .patched import savings, set_dtype, timings, with_twin

STAGE_CALLS = 5  # in each turn
_STAGE_SPEED_UP = 8.0
_SAVING = 0.2  # for a block with RoPE


class Size(NamedTuple):
    heads: int
    head_dim: int
    batch: int
    tokens: int

    @property
    def width(self) -> int:
        return self.heads * self.head_dim


class Inputs(NamedTuple):
    args: tuple[Tensor, ...]  # which take the dtype of the weights
    tables: dict[str, Any]  # which stay in float32


def _flux(size: Size) -> nn.Module:
    from diffusers.models.transformers.transformer_flux import FluxSingleTransformerBlock

    return FluxSingleTransformerBlock(size.width, size.heads, size.head_dim)


def _flux_inputs(size: Size) -> Inputs:
    from diffusers.models.transformers.transformer_flux import FluxPosEmbed

    side = size.head_dim * 7 // 32 * 2
    rope = FluxPosEmbed(10_000, [size.head_dim - 2 * side, side, side])
    image, text = torch.randn(2, size.batch, size.tokens // 2, size.width)
    tables = {"image_rotary_emb": rope(torch.randint(64, (size.tokens, 3)))}
    return Inputs((image, text, torch.randn(size.batch, size.width)), tables)


def _wan(size: Size) -> nn.Module:
    from diffusers.models.transformers.transformer_wan import WanTransformerBlock

    return WanTransformerBlock(size.width, size.width * 35 // 6, size.heads, cross_attn_norm=True)


def _wan_inputs(size: Size) -> Inputs:
    from diffusers.models.transformers.transformer_wan import WanRotaryPosEmbed

    rope = WanRotaryPosEmbed(size.head_dim, (1, 1, 1), size.tokens).float()
    lengths = size.tokens, size.tokens // 8, 6  # of the video, the text and the time's embedding
    tables = {"rotary_emb": rope(torch.empty(1, 1, 2, 2, size.tokens // 4))}
    return Inputs(tuple(torch.randn(size.batch, n, size.width) for n in lengths), tables)


def _vit(size: Size) -> nn.Module:
    from timm.models.vision_transformer import Block

    return Block(size.width, size.heads, qkv_bias=True, qk_norm=True)


def _vit_inputs(size: Size) -> Inputs:
    return Inputs((torch.randn(size.batch, size.tokens, size.width),), {})


class Block(NamedTuple):
    make: Callable[[Size], nn.Module]
    inputs: Callable[[Size], Inputs]
    attention: str  # the name of its self-attention layer
    size: Size


BLOCKS = {
    "flux": Block(_flux, _flux_inputs, "attn", Size(24, 128, 1, 512)),  # FLUX.1, single-stream
    "wan": Block(_wan, _wan_inputs, "attn1", Size(12, 128, 1, 1024)),  # Wan 2.1 1.3B
    "vit": Block(_vit, _vit_inputs, "attn", Size(16, 64, 4, 257)),  # ViT-L/14
}


def run(name: str, rounds: int, device: torch.device, time_bfloat16: bool) -> list[dict[str, Any]]:
    """A row for each dtype. Without `time_bfloat16`, that row has no time for the whole block."""
    block = BLOCKS[name]
    size = block.size
    torch.manual_seed(0)
    with device:
        own, inputs = block.make(size).eval(), block.inputs(size)
    models, rows = with_twin(own), []
    layers = {kind: model.get_submodule(block.attention) for kind, model in models.items()}
    for dtype in ("float32", "bfloat16"):
        set_dtype(own, dtype)
        forward = _forward(inputs, dtype)
        row = {"model": name, "dtype": dtype, "width": size.width} | size._asdict()
        with fallback.forbidden(), torch.no_grad():
            stage = _time_stage(layers, inputs.tables, size, rounds)
            row["stage"] = stage | {"target": _STAGE_SPEED_UP}
            if dtype == "float32" or time_bfloat16:
                steps = {kind: partial(forward, model) for kind, model in models.items()}
                row["block"] = timings(steps, rounds, device) | {"target": 1.0}
            row |= savings(models, forward)
        row["saving_target"] = _SAVING if inputs.tables else 0.0
        rows.append(row)
    return rows


def _forward(inputs: Inputs, dtype: str) -> Callable[[nn.Module], object]:
    args = [x.to(getattr(torch, dtype), copy=True).requires_grad_() for x in inputs.args]
    return lambda model: model(*args, **inputs.tables)


class _Attends(Exception):
    """The layer has come to the end of its stage."""


def _time_stage(
    layers: dict[str, Any], tables: dict[str, Any], size: Size, rounds: int
) -> dict[str, Any]:
    """The layer's own code from its projections, which cost nothing here, to its attention call."""
    weight = next(layers["unpatched"].parameters())
    x = weight.new_empty(size.batch, size.tokens, size.width)

    def stage(layer: nn.Module) -> None:
        for _ in range(STAGE_CALLS):
            with suppress(_Attends):
                layer(x, **tables)
                raise ValueError(f"{type(layer).__name__} does not use PyTorch's own attention")

    with _stage_alone(list(layers.values()), x):
        steps = {kind: partial(stage, layer) for kind, layer in layers.items()}
        return timings(steps, rounds, x.device, STAGE_CALLS)


@contextmanager
def _stage_alone(layers: list[nn.Module], x: Tensor) -> Iterator[None]:
    def stop(*args: object, **kwargs: object) -> None:
        raise _Attends

    with ExitStack() as stack:
        stack.enter_context(mock.patch("torch.nn.functional.scaled_dot_product_attention", stop))
        for twins in zip(*(layer.modules() for layer in layers), strict=True):
            if isinstance(twins[0], nn.Linear):
                y = x.new_empty(*x.shape[:-1], twins[0].out_features).normal_()
                for linear in twins:
                    stack.enter_context(mock.patch.object(linear, "forward", lambda _, y=y: y))
        yield

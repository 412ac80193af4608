"""Language models, and a block each of Flux, Wan and a ViT: as they are, patched or monitored."""

import copy
import timeit
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import lru_cache, partial
from importlib import import_module
from inspect import signature
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from ..._frontends.torch import private
from ..._monitor import monitor
from ..._patch import patch
from ..._spec.presets import preset
from ..study.recipe import Recipe
from ..study.training import ByteModel
from ..timing import one_call
from .case import Case, Contender, Unavailable
from .forms import FORMS

VOCABULARY = 262_144  # Gemma 3's
HOOKS = "qknorm, hooks alone"
_DECODE_STEPS, _STAGE_CALLS, _IDLE_STEPS = 8, 5, 200  # in one run
_ATTENTION = "torch.nn.functional.scaled_dot_product_attention"


def step_seconds(step: Callable[[], object]) -> float:
    finish = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    finish()
    return one_call(lambda: (step(), finish()))


def _gemma(name: str) -> nn.Module:
    library, c, layers = import_module("transformers"), preset(name)[0], len(preset(name))
    config = library.Gemma3TextConfig(
        vocab_size=VOCABULARY, hidden_size=c.embed_dim, intermediate_size=c.hidden_dim,
        num_hidden_layers=layers, num_attention_heads=c.num_heads,
        num_key_value_heads=c.num_kv_heads, head_dim=c.head_dim, sliding_window=c.window,
    )  # fmt: skip
    return library.AutoModelForCausalLM.from_config(config)


def _diffusers(name: str) -> Any:
    return import_module(f"diffusers.models.transformers.transformer_{name}")


def build(name: str) -> nn.Module:
    """With random weights, at its real width."""
    heads, d = FORMS[name].heads, FORMS[name].head_dim
    if name == "flux":
        return _diffusers(name).FluxSingleTransformerBlock(heads * d, heads, d)
    if name == "wan":
        block = _diffusers(name).WanTransformerBlock
        return block(heads * d, heads * d * 35 // 6, heads, cross_attn_norm=True)
    if name == "vit-l":
        block = import_module("timm.models.vision_transformer").Block
        return block(heads * d, heads, qkv_bias=True, qk_norm=True)
    return _gemma(name)


@lru_cache(1)
def _twins(name: str, device: str, build: Callable[[str], Any]) -> dict[str, Any]:
    torch.manual_seed(0)
    with torch.device(device):
        own = build(name)
    report = patch(patched := copy.deepcopy(own, {id(p): p for p in own.parameters()}))
    if report.skipped or report.norm_only:
        raise ValueError(f"this release's {type(own).__name__} cannot be measured. {report}")
    return {"unpatched": own, "patched": patched}


def twins(case: Case, build: Callable[[str], Any] = build) -> dict[str, Any]:
    """The two share their weights. As after `from_pretrained`, RoPE's frequencies stay float32."""
    models = _twins(case.model, case.device, build)
    for weight in models["unpatched"].parameters():
        weight.data = weight.data.to(getattr(torch, case.dtype))
    return {name: model.train("train" in case.modes) for name, model in models.items()}


def _need_fast_products(case: Case) -> None:
    """Without oneDNN's, PyTorch takes minutes over one bfloat16 backward pass of a small model."""
    is_slow = not (torch.backends.mkldnn.is_available() and private.is_mkldnn_bf16_supported())
    if is_slow and (case.device, case.dtype) == ("cpu", "bfloat16"):
        raise Unavailable("PyTorch has no fast bfloat16 matrix products for this CPU")


def saved_bytes(model: nn.Module, run: Callable[[Any], object]) -> dict[str, float]:
    """The size of the storages that autograd keeps for the backward pass, weights aside."""
    storages: dict[int, torch.UntypedStorage] = {}

    def keep(x: Tensor) -> None:
        storages[x.untyped_storage().data_ptr()] = x.untyped_storage()

    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x):
        run(model)
    weights = {p.untyped_storage().data_ptr() for p in model.parameters()}
    return {"saved_bytes": sum(s.nbytes() for at, s in storages.items() if at not in weights)}


def language_model(case: Case, build: Callable[[str], Any] = build) -> Iterator[Contender]:
    if "train" in case.modes:
        _need_fast_products(case)
    return _steps(case, twins(case, build))


def _steps(case: Case, models: dict[str, Any]) -> Iterator[Contender]:
    """The op "layers" leaves out the embedding and the output layer. Decoding follows `tokens`."""
    (mode,), (own, *_), is_whole = case.modes, models.values(), case.op == "whole"
    ids = torch.randint(own.config.vocab_size, (case.batch, case.tokens), device=case.device)
    optimizer = torch.optim.AdamW(own.parameters(), lr=1e-5, fused=True)

    def loss(model: Any) -> Tensor:
        if is_whole:
            return model(ids, labels=ids, use_cache=False).loss
        x = model.get_input_embeddings()(ids).detach()
        return model.model(inputs_embeds=x, use_cache=False).last_hidden_state.mean()

    def decode(read: Any, **cache: Any) -> list[Any]:
        return [read(ids[:, :1], use_cache=True, **cache) for _ in range(_DECODE_STEPS)]

    for name, model in models.items():
        read = partial(model, logits_to_keep=1) if is_whole else model.model
        if mode == "train":
            run = partial(_train, partial(loss, model), optimizer)
            yield Contender(name, mode, run, None, figures=saved_bytes(model, loss))
        elif mode == "decode":
            key = "cache" if "cache" in signature(model.forward).parameters else "past_key_values"
            cache = {key: torch.no_grad()(read)(ids, use_cache=True)[key]}
            yield Contender(name, mode, partial(decode, read, **cache), None, calls=_DECODE_STEPS)
        else:
            yield Contender(name, mode, partial(read, ids, use_cache=True), None)


def _train(loss: Callable[[], Tensor], optimizer: torch.optim.Optimizer) -> None:
    loss().backward()
    optimizer.step()
    optimizer.zero_grad()


def monitored(case: Case) -> Iterator[Contender]:
    """Two runs of 100 steps differ by more than the cost, so each kind of step is timed alone."""
    if case.model == "smollm2":
        load = import_module("transformers").AutoModelForCausalLM.from_pretrained
        model: Any = load("HuggingFaceTB/SmolLM2-135M-Instruct", dtype=torch.float32)
        (plain,) = _steps(case, {"plain": model})
    else:
        model, ids = (
            ByteModel(Recipe(), "qk-norm", 0),
            torch.randint(256, (case.batch, case.tokens)),
        )
        model = torch.compile(model) if case.model == "compiled-study" else model
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        plain = Contender("plain", "train", partial(_train, partial(model, ids), optimizer), None)
    yield plain._replace(figures={})
    yield plain._replace(name="measured", setting=partial(monitor, model), figures={})
    idle = nn.Identity()  # its steps are not measured, and cost nothing but the monitor's hooks
    (between := monitor(idle, every=10**9)).step = 1
    run = partial(timeit.timeit, partial(idle, None), number=_IDLE_STEPS)
    yield Contender(HOOKS, plain.mode, run, None, lambda: between, _IDLE_STEPS)


def block_inputs(case: Case) -> tuple[list[Tensor], dict[str, Any]]:
    """The activations, and the tables, which stay in float32."""
    tokens, d, tables = case.tokens, case.form.head_dim, {}
    lengths: list[tuple[int, ...]] = [(tokens,)]
    with torch.device(case.device):
        if case.model == "flux":  # of the image, the text and the time's embedding
            lengths, side = [(tokens // 2,), (tokens // 2,), ()], d * 7 // 32 * 2
            rope = _diffusers("flux").FluxPosEmbed(10_000, [d - 2 * side, side, side])
            tables["image_rotary_emb"] = rope(torch.randint(64, (tokens, 3)))
        elif case.model == "wan":
            lengths = [(tokens,), (tokens // 8,), (6,)]
            rope = _diffusers("wan").WanRotaryPosEmbed(d, (1, 1, 1), tokens).float()
            tables["rotary_emb"] = rope(torch.empty(1, 1, 2, 2, tokens // 4))
        random = partial(torch.randn, dtype=getattr(torch, case.dtype), requires_grad=True)
        return [random(case.batch, *n, case.form.heads * d) for n in lengths], tables


def block(case: Case) -> Iterator[Contender]:
    _need_fast_products(case)
    models, (xs, tables) = twins(case), block_inputs(case)
    for name, model in models.items():
        yield Contender(name, "forward", partial(model, *xs, **tables), None)


class _Attends(Exception):
    """The layer has come to the end of its stage."""


def stage(case: Case) -> Iterator[Contender]:
    """Self-attention's own code from its projections, which cost nothing here, to its attention."""
    models, (xs, tables) = twins(case), block_inputs(case)
    x = xs[0].new_empty(case.batch, case.tokens, xs[0].shape[-1])
    projected = lru_cache(lambda name, width: x.new_empty(*x.shape[:-1], width).normal_())

    def stop(*args: object, **kwargs: object) -> None:
        raise _Attends

    @contextmanager
    def alone(layer: nn.Module) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(mock.patch(_ATTENTION, stop))
            for name, linear in layer.named_modules():
                if isinstance(linear, nn.Linear):
                    y = projected(name, linear.out_features)
                    stack.enter_context(mock.patch.object(linear, "forward", lambda _, y=y: y))
            yield

    def run(layer: nn.Module) -> None:
        for _ in range(_STAGE_CALLS):
            with suppress(_Attends):
                layer(x, **tables)
                raise ValueError(f"{type(layer).__name__} does not use PyTorch's own attention")

    for name, model in models.items():
        layer = model.attn1 if case.model == "wan" else model.attn
        setting, saved = partial(alone, layer), saved_bytes(model, lambda m: m(*xs, **tables))
        yield Contender(name, "forward", partial(run, layer), None, setting, _STAGE_CALLS, saved)

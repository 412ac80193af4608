"""What `make gpu` and `make sweep` time: the GPU's benchmarks on every form and length.

Each list is in the order of its use to a run that is cut short.
"""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import gpu_peers
import torch

from qknorm._tools.bench import jax_peers, models, torch_peers
from qknorm._tools.bench.case import Case, Contender
from qknorm._tools.bench.report import Row, Target
from qknorm._tools.bench.runner import Benchmark
from qknorm._tools.bench.suites import BF16, SINGLY, STEPS, SUITES, cases, faster

FORMS = [  # the most used first
    *("qwen3-8b", "gemma3-4b", "flux/full-table", "qwen3-8b/full-table", "wan-14b", "qwen3.5"),
    *("glm-4.5", "sd3.5", "gemma3-1b", "qwen3-8b/yarn", "lumina-2", "olmo-2", "vit-l"),
    *("command-r-plus", "gemma3-27b"),
]
LONGEST = 16_384
PAST_L2_BYTES = 100_000_000
TOLERANCE = 0.1  # for many layers in bfloat16
QWEN3 = {
    "vocab_size": 151_936,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "tie_word_embeddings": True,
}


def every_form(modes: str, *lengths: int, paged: str = "") -> list[Case]:
    """With the write into a paged cache in the mode `paged`, if any."""
    found = cases(FORMS, modes, BF16)
    found[2:2] = cases("qwen3-8b", paged, BF16, op="into_cache") if paged else []
    return [replace(case, tokens=tokens) for tokens in lengths for case in found]


def op(peers: Path | None) -> list[Benchmark]:
    """First what needs no `torch.compile`, which takes most of the time."""
    folder = gpu_peers.sources(peers)
    own = {b.title: b._replace(peers={**b.peers, **folder.get(b.title, {})}) for b in SUITES["gpu"]}
    long = every_form("forward backward", LONGEST, paged="out")
    long = [replace(case, batch=-(-PAST_L2_BYTES // case.bytes)) for case in long]
    short = every_form("forward backward", 2048, 64, 1, paged="out")
    in_jax = [replace(case, modes=("forward", "train"), framework="jax") for case in long[:2]]
    return [
        own["bandwidth"]._replace(cases=long),
        own["in place"]._replace(cases=every_form("graph", 1, LONGEST, 64, 2048, paged="graph")),
        own["on the host"],
        Benchmark("JAX's plain code", in_jax, SINGLY, [jax_peers.contenders]),
        own["training"]._replace(cases=every_form("train", LONGEST)),
        own["bandwidth"]._replace(title="shorter inputs", cases=short, targets=()),
        own["training"]._replace(cases=every_form("train", 2048, 64, 1)),
        own["among peers"],
    ]


def sweep() -> list[Benchmark]:
    """A form's lengths follow each other, since they share what is compiled."""
    forms = every_form("forward backward", 1, paged="out")
    found = [replace(case, tokens=tokens) for case in forms for tokens in (LONGEST, 1, 64, 2048)]
    return [SUITES["tiles"][0]._replace(cases=found)]


def model() -> list[Benchmark]:
    targets = faster(1), Target("waits for the GPU that the patch adds", _added_waits, "<=", 0)
    qwen = partial(Case, "qwen3-0.6b", BF16, op="whole")
    passes = [qwen(("prefill",), 2048), qwen(("train",), 2048)]
    flux = [Case("flux", BF16, (mode,), 4608, op="block") for mode in ("forward", "train")]
    eager, compiled = [passes[0], qwen(("decode",), 128), passes[1], *flux], [*flux, *passes]
    gemma = [b._replace(cases=b.cases[:1]) for b in SUITES["gemma"] if b.cases[0].dtype == BF16]
    return [
        Benchmark("patched, eager", eager, STEPS, [partial(_compared, _eager)], targets),
        Benchmark("patched, compiled", compiled, STEPS, [partial(_compared, _compiled)], targets),
        *gemma,
    ]


def _qwen3(name: str) -> Any:
    from transformers import Qwen3Config, Qwen3ForCausalLM

    return Qwen3ForCausalLM(Qwen3Config(**QWEN3))


def _eager(case: Case) -> Iterator[Contender]:
    return _block(case, lambda x: x) if case.op == "block" else models.language_model(case, _qwen3)


def _compiled(case: Case) -> Iterator[Contender]:
    """A language model's layers are compiled one by one, so that they share one graph."""
    if case.op == "block":
        yield from _block(case, torch_peers.compiled)
        return
    twins = models.twins(case, _qwen3)
    ids = torch.randint(QWEN3["vocab_size"], (case.batch, case.tokens), device=case.device)

    def step(model: Any) -> Any:
        if not model.training:
            return model(ids, use_cache=False, logits_to_keep=1).logits
        (output := model(ids, labels=ids, use_cache=False)).loss.backward()
        model.zero_grad()
        return output.logits[:, -1]

    for name, model in twins.items():
        for layer in model.model.layers:  # no eager case of this model comes later
            layer.forward = torch_peers.compiled(partial(type(layer).forward, layer))
        yield Contender(name, case.modes[0], partial(step, model), None)


def _block(case: Case, wrap: Callable[[Any], Any]) -> Iterator[Contender]:
    twins, (xs, tables) = models.twins(case), models.block_inputs(case)

    def step(block: Any, leaves: list[Any]) -> Any:
        ys = block(*xs, **tables)
        if torch.is_grad_enabled():
            torch.autograd.grad(sum(y.mean() for y in ys), leaves)
        return ys[-1]

    for name, block in twins.items():
        run = partial(step, wrap(block), [*xs, *block.parameters()])
        yield Contender(name, case.modes[0], run, None)


def _compared(source: Callable[[Case], Iterator[Contender]], case: Case) -> list[Contender]:
    """With their waits counted, once the patched model has given the unpatched one's results."""
    contenders, results = [], []
    for contender in source(case):
        with torch.set_grad_enabled(contender.mode == "train"):
            results.append(_tensor_in(contender.run()))  # this call waits for its self-tests
            figures = {**contender.figures, "waits": waits(contender.run)}
        contenders.append(contender._replace(figures=figures))
    own, patched = results
    if own is not None and not (error := float((patched - own).norm() / own.norm())) <= TOLERANCE:
        raise ArithmeticError(f"the patched model is off by {error:.2g} of its result's length")
    return contenders


def _tensor_in(result: Any) -> torch.Tensor | None:
    """A step that changes the weights has no result."""
    while not isinstance(result, torch.Tensor | None):
        result = result[0]
    return None if result is None else result.detach().float()


def waits(function: Callable[[], object]) -> int:
    """How often PyTorch makes the host wait for the GPU."""
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            function()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return sum("synchronizing CUDA operation" in str(warning.message) for warning in caught)


def _added_waits(row: Row) -> int:
    return row["waits"]["patched"] - row["waits"]["unpatched"]

"""The table of all benchmarks: their cases, their contenders and their targets."""

from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import torch

from .. import timing
from . import gpu, jax_peers, memory, models, ours, tiles, torch_peers
from .case import Case
from .forms import HEAD_SIZES, NORMS, OTHERS
from .graph_peers import onnx_runtime, openvino
from .report import OURS, Target, memory_spared, over_baseline, over_peers, speed_up
from .runner import Benchmark, Method

F32, BF16, BOTH = "float32", "bfloat16", "float32 bfloat16"
LARGE = 32_000_000  # bytes, which are past a CPU's cache
GEMMAS, SERVED = "gemma3-1b gemma3-4b gemma3-27b", "qwen3-8b gemma3-4b"
ON_GPUS = "gemma3-4b gemma3-27b qwen3-8b"

# Methods.
SINGLY, TOGETHER = Method(), Method(timing.short_sample, paired=True, together=True)
STEPS = Method(models.step_seconds, paired=True, prepare=replace)
DEVICE, HOST = Method(gpu.device_seconds), Method(gpu.host_seconds)

# Baselines and subjects, and peers.
COPY, ITS_ORIGINAL = (ours.copy, ours.qknorm), (ours.another_form, ours.qknorm)
GEMMA_27B = partial(ours.another_form, model="gemma3-27b"), ours.qknorm
APART = partial(ours.into_cache, name="qk_norm and scatters", apart=True)
EAGER = {torch_peers.EAGER: torch_peers.transformers}
PEERS = EAGER | {
    torch_peers.COMPILED: partial(torch_peers.transformers, name=torch_peers.COMPILED),
    torch_peers.PLAIN: torch_peers.plain,
    "PyTorch's norms": torch_peers.functional,
}
CPU_PEERS = PEERS | {"ONNX Runtime": onnx_runtime, "OpenVINO": openvino}
GPU_PEERS = PEERS | {"Liger-Kernel": torch_peers.liger, "FlashInfer": torch_peers.flashinfer}

# Targets.
slower = partial(Target, "time over the baseline", over_baseline, "<=")
slowest = partial(Target, "time over a copy", lambda row: max([*row["ratios"].values()][1:]), "<=")
faster = partial(Target, "speed-up over the baseline", speed_up, ">=")
ahead = partial(Target, "speed-up over the fastest peer", over_peers, ">=")
leaner = partial(Target, "share of saved memory spared", memory_spared, ">=")
EXTRA = Target("MB beyond inputs and outputs", lambda row: row["extra_bytes"][OURS] / 1e6, "<", 2)
PERCENT = Target(
    "percent of the run's time, with every=100",
    lambda row: row["ratios"]["measured"] - 1 + 99 * row["ratios"][models.HOOKS], "<", 1,
)  # fmt: skip

SUITES: dict[str, list[Benchmark]] = {}


def cases(names: Any, modes: str, dtypes: str = BOTH, size: int = 0, **more: Any) -> list[Case]:
    """Each form in each dtype. A string is a list of words."""
    pairs = product(dtypes.split(), names.split() if isinstance(names, str) else names)
    found = [Case(name, dtype, tuple(modes.split()), **more) for dtype, name in pairs]
    return [case.sized(size) if size else case for case in found]


def add(suite: str, title: str, of: Any, how: Method, who: Any, *goals: Any, **peers: Any) -> None:
    SUITES.setdefault(suite, []).append(Benchmark(title, of, how, who, goals, peers))


few = cases("gemma3-4b", "forward out", F32)
many = few + cases("gemma3-27b", "forward", BF16)  # not more, since each costs several compilations
few += cases("gemma3-4b", "forward out train", tokens=2048)
many += cases("gemma3-4b", "forward out train", F32, tokens=2048)
many += cases("gemma3-27b", "forward out train", BF16, tokens=2048)
many += cases(OTHERS, "forward train", F32, 12_000_000)
many += cases("flux glm-4.5", "forward train", BF16, 12_000_000)
many += cases("gemma3-4b", "forward", F32, tokens=2048, op="rms_norm")
in_jax = cases("gemma3-4b", "forward train", F32, tokens=2048, framework="jax")
for suite, chosen in (("default", few), ("peers", many)):
    goals = [ahead(3.5, op="qk_norm", mean=True), ahead(1.5, op="qk_norm")]
    goals += [slower(2, tokens=1, mode="forward")]
    add(suite, "the op", chosen, SINGLY, COPY, *goals, **CPU_PEERS, views=ours.layouts)
    add(suite, "in JAX", in_jax, SINGLY, [jax_peers.contenders])

for place, size in (("in the cache", 3_000_000), ("past the cache", LARGE)):
    every = cases(["gemma3-4b", *OTHERS], "out train", size=size)
    for step, bound in ((32, 1.3), (8, 1.8)):
        chosen = [case for case in every if (case.form.head_dim % 32 == 0) == (step == 32)]
        title = f"by the byte, {place}, d in {step}s"
        add("forms", title, chosen, TOGETHER, GEMMA_27B, slower(bound))
    chosen = cases("qwen3-8b/m-rope", "out train", size=size)
    add("serving", f"M-RoPE, {place}", chosen, TOGETHER, ITS_ORIGINAL, slower(1.1))

for dtype, bound in ((F32, 2), (BF16, 3.5)):
    chosen = cases(HEAD_SIZES, "out", dtype, LARGE)
    add("sweep", f"every d, {dtype}", chosen, TOGETHER, (*COPY, ours.on_avx2), slowest(bound))
chosen = cases(GEMMAS, "out train", f"{BOTH} float16", LARGE)
goals = [slower(1.1, mode="out"), slower(1.1, mode="train")]
add("sweep", "Gemma's forms", chosen, TOGETHER, COPY, *goals)

paged = partial(cases, SERVED, "out", op="into_cache")
chosen = paged() + paged(batch=32)
add("cache", "decoding into a cache", chosen, TOGETHER, (APART, ours.qknorm), faster(2))
add("cache", "prefill into a cache", paged(size=LARGE), TOGETHER, COPY, slower(1.15))
fp8 = partial(ours.into_cache, dtype=torch.float8_e4m3fn)
who = partial(ours.into_cache, name="a bfloat16 cache"), fp8
apart = partial(fp8, name="qk_norm, casts and scatters", apart=True)
chosen = paged(BF16, LARGE)
add("serving", "into an FP8 cache", chosen, TOGETHER, who, slower(1.3), ahead(3), apart=apart)
traced = partial(ours.into_cache, compiled=True)
who = partial(traced, name="6 blocks", spare_blocks=5), partial(traced, spare_blocks=2047)
chosen = cases("qwen3-8b", "out", BF16, op="into_cache")
add("serving", "a compiled step, in 2,048 blocks", chosen, TOGETHER, who, slower(1.1))

chosen = cases("gemma3-4b", "forward train", BF16, tokens=81_920)
add("memory", "memory", chosen, TOGETHER, (ours.copy, memory.with_peaks), EXTRA)
add("norms", "norms", cases(NORMS, "forward train", tokens=2048), TOGETHER, ITS_ORIGINAL)
chosen = cases(ON_GPUS, "forward out", BF16)
add("host", "on a stub", chosen, Method(context=gpu.stub), [gpu.on_a_stub], slower(1.5))

chosen = cases("study compiled-study", "train", F32, batch=16, tokens=97, op="whole")
for mode, tokens in (("train", 512), ("prefill", 2048), ("decode", 512)):
    chosen += cases("smollm2", mode, F32, tokens=tokens, op="layers")  # which is downloaded
add("monitor", "the monitor", chosen, STEPS, [models.monitored], PERCENT)

steps = [("prefill", 512, 1.10), ("decode", 128, 1.10), ("train", 256, 1.15)]
for (dtype, saving), (mode, tokens, bound) in product([(BF16, 0.25), (F32, 0)], steps):
    chosen = [Case("gemma3-270m", dtype, (mode,), tokens, op=part) for part in ("whole", "layers")]
    goals = [faster(bound if dtype == BF16 else 1), leaner(saving)]
    add("gemma", f"Gemma 3, {dtype}, {mode}", chosen, STEPS, [models.language_model], *goals)

for suite, name, batch, tokens, saving in [
    ("flux", "flux", 1, 512, 0.2),  # FLUX.1, single-stream
    ("wan", "wan", 1, 1024, 0.2),  # Wan 2.1 1.3B
    ("vit", "vit-l", 4, 257, 0),
]:
    part = partial(cases, name, "forward", batch=batch, tokens=tokens)
    title, goals = f"{name}'s stage, and its block's memory", [faster(8), leaner(saving)]
    add(suite, title, part(op="stage"), STEPS, [models.stage], *goals)
    add(suite, f"{name}'s block", part(op="block"), STEPS, [models.block], faster(1))

# 100 MB or more, which is twice an H100's L2 cache. `make gpu` gives these more cases.
long = partial(cases, ON_GPUS, dtypes=BF16, tokens=16_384)
goals = [faster(0.9, mode="forward out"), faster(0.85, mode="backward")]
add("gpu", "bandwidth", long("forward backward"), DEVICE, COPY, *goals)
goals = [ahead(1), slower(1.5, tokens=1, op="qk_norm", model=ON_GPUS)]
add("gpu", "in place", cases(ON_GPUS, "graph", BF16), DEVICE, [gpu.in_place], *goals)
chosen = cases(ON_GPUS, "forward train", BF16)
add("gpu", "on the host", chosen, HOST, COPY, ahead(5, mode="forward"), **EAGER)
add("gpu", "training", long("train"), DEVICE, COPY, ahead(1.5, mean=True), ahead(1), **GPU_PEERS)
chosen = long("forward") + cases("gemma3-4b", "forward backward train", F32, tokens=8192)
chosen += cases("gemma3-27b", "forward backward train", BF16, tokens=16_384, op="rms_norm")
add("gpu", "among peers", chosen, DEVICE, COPY, **GPU_PEERS)
others = partial(tiles.tuned, others=True)
add("tiles", "tunings", long("forward backward"), DEVICE, [tiles.tuned], tiles.best, others=others)

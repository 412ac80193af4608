"""What only a GPU can show. The conformance suite runs on it as the back end `triton-cuda`."""

import contextlib

import pytest
import torch
from backends import BF16, map_arrays
from cases import VARIANTS, cache_call, check_caches, listed, random_call, without_cache
from oracle import check_forward, check_gradients
from torch_backends import from_torch, to_torch
from triton_backends import IS_REHEARSAL, needs_gpu

import qknorm
from qknorm._frontends.torch import fallback

LEAVES = ("q", "k", "q_weight", "k_weight")
DEVICE = "cpu" if IS_REHEARSAL else "cuda"
pytestmark = [] if IS_REHEARSAL else needs_gpu


@pytest.fixture(autouse=True)
def _no_plain_code():
    with fallback.forbidden(), contextlib.ExitStack() as stack:
        if IS_REHEARSAL:
            stack.enter_context(pytest.importorskip("rehearsal").kernels())
        yield


class Step:
    """A training step whose tensors stay in place, so that a graph can hold it."""

    def __init__(self, device=DEVICE, function=qknorm.qk_norm, **variant):
        self.function, self.variant = function, {"tokens": (3, 701)} | variant
        self.call = random_call(BF16, **self.variant)
        self.tensors, self.upstream = map_arrays(lambda x: to_torch(x).to(device), self.call)
        self.leaves = [self.tensors[name].requires_grad_() for name in LEAVES]

    def __call__(self):
        results = self.function(**self.tensors)
        gradients = torch.autograd.grad(results, self.leaves, self.upstream)
        return [y.detach() for y in results], dict(zip(LEAVES, gradients, strict=True))

    def check(self, found):
        (results, gradients), (arguments, upstream) = map_arrays(from_torch, found), self.call
        check_forward(results, arguments)
        check_gradients(gradients, upstream, arguments)

    @torch.no_grad()
    def take_values_of(self, other):
        for name in (*LEAVES, "positions"):
            self.tensors[name].copy_(other.tensors[name])
        self.call = other.call[0], self.call[1]


@needs_gpu
@pytest.mark.parametrize("variant", ["gemma", "table", "everything"])
def test_after_its_self_test_a_step_never_waits_for_the_gpu(variant):
    step = Step(**VARIANTS[variant])
    step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        found = step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    step.check(found)


@needs_gpu
@pytest.mark.parametrize("warm", [True, False], ids=["kernel", "not-warmed-up"])
def test_a_graph_replays_a_step_on_new_values(warm, monkeypatch):
    d, graph, stream = 128 if warm else 46, torch.cuda.CUDAGraph(), torch.cuda.Stream()
    step, reasons = Step(d=d), []
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        Step(d=128, tokens=(2, 9))()  # another size, but the same kind of call
    if not warm:
        monkeypatch.setattr(fallback, "announce", lambda device, reason: reasons.append(reason))
    with torch.cuda.graph(graph, stream=stream):
        found = step()
    step.take_values_of(Step(d=d, seed=1))
    graph.replay()
    step.check(found)
    assert ["not warmed up" in reason for reason in reasons] == ([] if warm else [True])


@needs_gpu
def test_a_graph_replays_a_servers_step_on_new_slots():
    arguments = cache_call(BF16, d=128, rope=listed(64, magnitude=1.1))
    tensors = map_arrays(lambda x: to_torch(x).cuda(), arguments)
    slots, graph = tensors["slots"].clone(), torch.cuda.CUDAGraph()
    tensors["slots"].fill_(-1)
    qknorm.qk_norm_into_cache(**tensors)
    with torch.cuda.graph(graph):
        q = qknorm.qk_norm_into_cache(**tensors)
    tensors["slots"].copy_(slots)
    graph.replay()
    k = from_torch(qknorm.qk_norm(**without_cache(tensors))[1])
    check_forward((from_torch(q), k), without_cache(arguments))
    check_caches(map_arrays(from_torch, tensors), k)


FAMILIES = ["gemma3", "qwen3", "olmo2", "cohere", "glm4_moe", "stablelm"]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_patched_model_gives_the_models_own_logits_and_gradients(family):
    pytest.importorskip("transformers")
    from patch_models import build

    model = build(family).to(DEVICE)
    ids = torch.randint(3, 60, (2, 19), device=DEVICE)

    def outcome():
        logits = model(ids).logits
        return logits, *torch.autograd.grad(logits.square().mean(), list(model.parameters()))

    expected = outcome()
    assert not qknorm.patch(model).skipped
    for got, right in zip(outcome(), expected, strict=True):
        assert (got - right).abs().max() <= 1e-4 * right.abs().max()


@needs_gpu
def test_kernels_wait_for_earlier_work_on_the_current_stream():
    step, later, stream = Step(), Step(seed=1), torch.cuda.Stream()
    step()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10**8)
        step.take_values_of(later)
        step.check(step())


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_device_that_is_not_the_current_one():
    step = Step("cuda:1")
    step.check(step())
    assert torch.cuda.current_device() == 0


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_compile(mode):
    torch.compiler.reset()
    step = Step(function=torch.compile(qknorm.qk_norm, fullgraph=True, mode=mode), d=54)
    for _ in range(4):  # a warm-up, a capture, and replays
        step.check(step())


@pytest.mark.parametrize("d", [8, 72, 256, 5376])
def test_in_place_on_a_busy_gpu_equals_out_of_place(d):
    tensors = Step(d=d, tokens=(2**22 // d,)).tensors
    with torch.no_grad():
        expected = qknorm.qk_norm(**tensors)
        found = qknorm.qk_norm(**tensors, out=(tensors["q"], tensors["k"]))
    assert all(map(torch.equal, found, expected))

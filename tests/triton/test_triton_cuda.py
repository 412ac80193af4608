"""What only a GPU can show. The conformance suite runs on it as the back end `triton-cuda`."""

import pytest
import torch
from backends import BF16, map_arrays
from cases import VARIANTS, random_call
from oracle import check_forward, check_gradients
from torch_backends import from_torch, to_torch

import qknorm

LEAVES = ("q", "k", "q_weight", "k_weight")
pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.filterwarnings("error:qknorm runs plain"),
]


class Step:
    """A training step whose tensors stay in place, so that a graph can hold it."""

    def __init__(self, device="cuda", function=qknorm.qk_norm, **variant):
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


@pytest.mark.parametrize("variant", ["gemma", "table", "everything"])
def test_after_its_trial_a_step_never_waits_for_the_gpu(variant):
    step = Step(**VARIANTS[variant])
    step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        found = step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    step.check(found)


@pytest.mark.parametrize(("d", "warm"), [(128, True), (46, False)], ids=["kernel", "untried"])
def test_a_graph_replays_a_step_on_new_values(d, warm):
    step, graph, stream = Step(d=d), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        (step if warm else Step(d=128))()
    with torch.cuda.graph(graph, stream=stream):
        found = step()
    step.take_values_of(Step(d=d, seed=1))
    graph.replay()
    step.check(found)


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

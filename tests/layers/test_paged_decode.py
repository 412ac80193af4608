"""examples/paged_decode.py, against transformers' `generate`."""

import runpy
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from transformers import DynamicCache

import qknorm
from qknorm._frontends.torch import fallback

EXAMPLE = str(Path(__file__).parents[2] / "examples" / "paged_decode.py")
PROMPTS, STEPS = [list(b"Queries and keys"), list(b"RoPE")], 24


class RoundingCache(DynamicCache):
    def __init__(self, k_scales):
        super().__init__()
        self.k_scales = k_scales

    def update(self, k, v, layer, *rest, **more):
        scale = self.k_scales[layer]
        k, v = (x.to(torch.float8_e4m3fn).float() for x in (k / scale, v))
        return super().update(k * scale, v, layer, *rest, **more)


@pytest.fixture
def example():
    return SimpleNamespace(**runpy.run_path(EXAMPLE))


@pytest.fixture
def model(example):
    model = example.small_qwen3()
    for name, weight in model.named_parameters():
        if "norm" in name:
            torch.nn.init.normal_(weight, 1, 0.3)
    return model


def generated(model, k_scales=None):
    def one(prompt):
        options = {"max_new_tokens": STEPS, "do_sample": False}
        if k_scales:
            options["cache"] = RoundingCache(k_scales)
        return model.generate(torch.tensor([prompt]), **options)[0, len(prompt) :].tolist()

    return [one(prompt) for prompt in PROMPTS]


def test_the_script_prints_a_line_for_each_prompt(capsys, monkeypatch):
    monkeypatch.setattr("sys.argv", [EXAMPLE, "--fp8"])
    runpy.run_path(EXAMPLE, run_name="__main__")
    assert [len(line.split()) for line in capsys.readouterr().out.splitlines()] == [24, 24]


def test_the_paged_loop_gives_the_tokens_of_generate_and_needs_all_of_yarn_for_it(example, model):
    server, expected = example.Server(model), generated(model)
    assert server.generate(PROMPTS, STEPS) == expected

    yarn = server.rope
    for server.rope in (replace(yarn, magnitude=1), qknorm.Rope(magnitude=yarn.magnitude)):
        assert server.generate(PROMPTS, STEPS) != expected


@pytest.mark.parametrize(
    "compiler", [None, "aot_eager", pytest.param("inductor", marks=pytest.mark.exhaustive)]
)
def test_a_float8_pool_gives_the_tokens_of_a_cache_that_rounds(example, model, compiler):
    torch.compiler.reset()
    server = example.Server(model, compile=compiler is not None, fp8=True)
    with fallback.forbidden(), torch.compiler.set_stance(force_backend=compiler):
        found = server.generate(PROMPTS, STEPS)
    assert found == generated(model, server.k_scales) != generated(model)


@pytest.mark.exhaustive
def test_one_graph_serves_the_prefill_and_each_decode_step(example, model):
    torch.compiler.reset()
    server = example.Server(model, compile=True)
    server.generate(PROMPTS[:1], 1)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert server.generate(PROMPTS, STEPS) == generated(model)

"""examples/paged_decode.py, against transformers' `generate`."""

import runpy
from dataclasses import replace
from pathlib import Path

import torch

import qknorm

EXAMPLE = Path(__file__).parents[2] / "examples" / "paged_decode.py"


def test_the_paged_loop_gives_the_tokens_of_generate_and_needs_all_of_yarn_for_it(capsys):
    example = runpy.run_path(str(EXAMPLE), run_name="__main__")
    assert [len(line.split()) for line in capsys.readouterr().out.splitlines()] == [24, 24]
    model, prompts, steps = example["small_qwen3"](), example["prompts"], 24
    for name, weight in model.named_parameters():
        if "norm" in name:
            torch.nn.init.normal_(weight, 1, 0.3)
    expected = [
        model.generate(torch.tensor([p]), max_new_tokens=steps, do_sample=False)[
            0, len(p) :
        ].tolist()
        for p in prompts
    ]
    server = example["Server"](model)
    assert server.generate(prompts, steps) == expected

    yarn = server.rope
    for server.rope in (replace(yarn, magnitude=1), qknorm.Rope(magnitude=yarn.magnitude)):
        assert server.generate(prompts, steps) != expected

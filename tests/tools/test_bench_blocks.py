"""The bookkeeping of the benchmark of single blocks. Nothing here depends on a time."""

import json
import sys
from pathlib import Path

import pytest
import torch

from qknorm._cli import main
from qknorm._cli.bench_tables import show
from qknorm._tools.bench import allocator, blocks, patched

STORED = json.loads(
    (Path(__file__).parents[1] / "formats" / "bench-model-blocks-v1.json").read_text()
)
SIZE = blocks.Size(heads=2, head_dim=24, batch=1, tokens=16)


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    small = {name: block._replace(size=SIZE) for name, block in blocks.BLOCKS.items()}
    monkeypatch.setattr(blocks, "BLOCKS", small)
    monkeypatch.setattr(allocator, "pin_thresholds", lambda: False)


def measured(capsys, *names):
    assert main(["bench", "--model", *names, "--rounds", "1", "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_each_block_has_its_stage_its_whole_and_its_memory(monkeypatch, capsys):
    monkeypatch.setattr(patched, "has_bfloat16_products", lambda: True)
    report = measured(capsys, "flux", "wan", "vit")
    for new, old in zip(report["blocks"], STORED["blocks"], strict=True):
        assert (new["model"], new["dtype"]) == (old["model"], old["dtype"])
        assert {key: type(new[key]) for key in old} == {key: type(old[key]) for key in old}
    assert [x["measure"] for x in report["targets"]] == [x["measure"] for x in STORED["targets"]]
    assert all(row["saving"] > 0.05 for row in report["blocks"] if row["model"] != "vit")
    show(STORED)
    assert f"{STORED['blocks'][1]['saving']:.1%}" in capsys.readouterr().out


def test_a_whole_block_is_not_timed_on_slow_matrix_products(monkeypatch, capsys):
    monkeypatch.setattr(patched, "has_bfloat16_products", lambda: False)
    report = measured(capsys, "vit")
    assert ["block" in row for row in report["blocks"]] == [True, False]
    assert list(report["skipped"]) == ["timing whole blocks in bfloat16"]
    show(report)


def test_a_missing_library_is_skipped_unless_its_block_was_asked_for(
    small_benchmarks, monkeypatch, capsys
):
    monkeypatch.setattr("qknorm._tools.bench.model.CASES", [])
    for name in ("diffusers", "timm"):
        monkeypatch.setitem(sys.modules, name, None)
    assert "pip install diffusers" in measured(capsys)["skipped"]["wan"]
    assert main(["bench", "--model", "vit"]) != 0
    assert "pip install timm" in capsys.readouterr().err


def test_what_is_saved_counts_each_storage_once_and_no_weight():
    model, x = torch.nn.Linear(8, 8), torch.ones(5, 8, requires_grad=True)
    found = patched.savings({"unpatched": model, "patched": model}, lambda m: m(x) + m(x).exp())
    assert found["saved_bytes"]["unpatched"] == 2 * x.nbytes  # x, and the result of exp

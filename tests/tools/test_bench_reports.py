"""The benchmarks' stored reports, of every release."""

import json
import re
from pathlib import Path

import pytest

from qknorm._cli import main
from qknorm._tools.bench import plot
from qknorm._tools.bench.report import migrated

FORMATS = Path(__file__).parents[1] / "formats"
# A line of each, whose figures are the stored times and their quotients.
LINES = {
    "bench-v1": [
        "qk_norm gemma3-4b 1x2048 bfloat16 forward 525.7 us copy 375.1 us 1.40x 2.98x plain",
        "JAX, speed-up over plain jax.numpy, forward 6.93 >= 3 met",
        "Skipped ONNX Runtime",
    ],
    "bench-full-v1": [
        "phi-2 1x2 float32 out 26.0 us gemma3-27b 16.6 us 1.87x",
        "d72 1x3 float32 out 20.9 us copy 20.5 us 0.95x 1.90x avx2",
        "qwen3-8b 32x1 float32 out 115.0 us qk_norm and two index_copy_ 380.4 us 0.27x",
    ],
    "bench-model-v1": [
        "whole 1x8 bfloat16 prefill 50.05 ms unpatched 22.97 ms 2.18x 2.18 to 2.18 0.46x unpatched",
        "56.0%",
        "whole 1x8 bfloat16 train, speed_up 0.11 >= 1.15 MISSED",
        "whole 1x8 bfloat16 train, saving 0.56 >= 0.25 met",
    ],
    "bench-model-blocks-v1": [
        "flux 1x512 bfloat16 1.43 ms unpatched 13.09 ms 0.10x 0.07 to 0.20 10.01x unpatched",
        "unpatched 79 MB, patched 60 MB 23.9%",
        "flux 1x512 float32 977.64 ms unpatched 978.61 ms",
    ],
    "bench-suite-v1": ["forward 21.7 us a plain Triton launch and two allocations 18.0 us 1.20x"],
    "gpu-bench-v1": ["a stand-in", "float32 forward 2.00 ms copy 2.00 ms 1.00x", "qknorm 7.9 us"],
    "bench-v2": ["1x2048 float32 forward 1.09 ms copy 1.42 ms 0.77x 2.88x plain PyTorch compiled"],
}


def stored(name):
    return json.loads((FORMATS / f"{name}.json").read_text())


@pytest.mark.parametrize("name", LINES)
def test_a_stored_report_prints_its_figures(name, capsys):
    assert main(["bench", "--show", str(FORMATS / f"{name}.json")]) == 0
    text = re.sub(" +", " ", capsys.readouterr().out)
    assert LINES[name] and [line for line in LINES[name] if line not in text] == []


@pytest.mark.parametrize("name", LINES)
def test_the_order_of_a_reports_keys_changes_no_baseline(name):
    reports = stored(name), json.loads(json.dumps(stored(name), sort_keys=True))
    first, second = ({(r["case"], r["baseline"]) for r in migrated(x)["rows"]} for x in reports)
    assert first == second


@pytest.mark.parametrize("name", LINES)
def test_a_migrated_report_keeps_every_field(name, capsys):
    assert main(["bench", "--show", str(FORMATS / f"{name}.json"), "--json"]) == 0
    old, new = stored(name), json.loads(capsys.readouterr().out)
    assert (new["format"], new["version"]) == ("qknorm-bench", 2) and migrated(new) == new
    assert all(new[key] == old[key] for key in old.keys() - {"format", "version", "rows"})
    for before, after in zip(old["rows"], new["rows"], strict=False):
        assert all(after[key] == before[key] for key in before.keys() - {"ratios"})


@pytest.mark.parametrize(
    ("name", "panels"), [("bench-v1", 2), ("bench-full-v1", 3), ("bench-v2", 2)]
)
def test_a_stored_report_plots(name, panels):
    axes = plot.figure(migrated(stored(name))).axes
    assert len(axes) == panels and axes[0].patches


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 3}, "but must be qknorm-bench, up to 2"),
        ({"format": "qknorm-check"}, "but must be qknorm-bench"),
        ({"rows": [{}]}, "is not a whole report"),
        ({"machine": None}, "is not a whole report"),
    ],
)
def test_another_file_is_refused(change, message, tmp_path, capsys):
    (path := tmp_path / "a.json").write_text(json.dumps(stored("bench-v2") | change))
    assert main(["bench", "--show", str(path)]) == 2 and message in capsys.readouterr().err


def test_a_report_without_peers_has_no_picture(tmp_path, capsys):
    flags = ["--show", str(FORMATS / "bench-suite-v1.json"), "--plot", str(tmp_path / "a.png")]
    assert main(["bench", *flags]) == 2 and "no such case" in capsys.readouterr().err
    assert not [*tmp_path.iterdir()]

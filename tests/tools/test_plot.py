"""`qknorm plot`, and the example whose logs the docs show with it."""

import gzip
import json
import runpy
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from qknorm._cli import main
from qknorm._monitor import log
from qknorm._tools.plot import figures
from qknorm._tools.plot.history import History

ROOT = Path(__file__).parents[2]
SAMPLE = (ROOT / "tests" / "formats" / "monitor-v1.jsonl").read_bytes()


def line(step, **layers):
    """Each layer is given as its heads' logits. Their entropy is 1 / logit."""

    def heads(logits):
        entropy = [x and 1 / x for x in logits]
        return {"max_logit": logits, "entropy": entropy, "q_rms": logits, "k_rms": logits}

    layers = {name: heads(logits) for name, logits in layers.items()}
    record = {"format": "qknorm-monitor", "version": 1, "step": step, "layers": layers}
    return f"{json.dumps(record)}\n".encode()


GROWING = b"".join(
    line(10 * i, calm=[1, 2.0], wild=[1.0, x]) for i, x in enumerate([1, 50, 1000, 4000, None])
)


@pytest.fixture
def shown(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(data, *options, status=0):
        Path("log").write_bytes(data)
        assert main(["plot", "log", *options]) == status
        return capsys.readouterr()[bool(status)]

    return run


def rows(text):
    return [each.split() for each in text.splitlines()]


def test_the_terminal_shows_each_layer_against_the_step(shown):
    found = rows(shown(GROWING))
    assert ["calm", "▂▂▂▂▂", "2"] in found and ["wild", "▁▅█!x", "not", "finite"] in found
    assert ["calm", "▅▅▅▅▅", "0.5"] in found and ["wild", "█▁▁▁█", "1"] in found
    assert ["step", "0", "40"] in found
    assert ["wild", "4,000.00", "30", "30", "40", "0.000"] in found
    assert "1 of 2 layers passed the threshold of 1,000." in shown(GROWING)
    assert ["wild", "4,000.00", "30", "10", "40", "0.000"] in rows(shown(GROWING, "--threshold=9"))


def test_the_image_has_a_line_for_each_layer_and_the_threshold(shown):
    shown(GROWING, "--plot", "run.png")
    assert Path("run.png").read_bytes().startswith(b"\x89PNG")
    top, bottom = figures.of_runs([("run", History(Path("log"), 300))], 300).axes
    calm, wild, broken, threshold = top.lines
    assert list(wild.get_xdata()) == [0, 10, 20, 30, 40] and list(broken.get_xdata()) == [40]
    assert list(wild.get_ydata()[:4]) == [1, 50, 1000, 4000] and set(calm.get_ydata()) == {2}
    assert list(bottom.lines[1].get_ydata()) == [1, 1 / 50, 1 / 1000, 1 / 4000, 1]
    assert set(threshold.get_ydata()) == {300}


@pytest.mark.parametrize("layers", [1, 13])
def test_odd_names_and_figures_are_drawn_and_stay_text(shown, layers):
    names = {f"_$\\x[b]\x1b{i}$": [-3.0] for i in range(layers)}
    text = shown(line(5, **names) + line(6, late=[None]), "--plot", "run.svg")
    assert r"_$\x[b]\x1b0$" in text and "\x1b" not in text


def test_the_last_releases_log_opens_whole(shown):
    text = shown(SAMPLE)
    assert "2 records" in text
    assert ["blocks.0.self_attn", "3.26", "0", "0.715"] in rows(text)
    assert ["blocks.1.self_attn", "2.79", "0", "0.463"] in rows(text)


@pytest.mark.parametrize(
    "edit",
    [
        lambda data: data + line(50, calm=[9e9])[:-9],
        lambda data: data + b'{"for',
        lambda data: data.rstrip(),
        lambda data: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n\r\n"),
        lambda data: data.replace(b"\n", b"\r"),
        lambda data: data.decode().encode("utf-16"),
        lambda data: b"".join(data.splitlines(keepends=True)[::-1]),
        lambda data: data.replace(b', "layers"', b'.0, "layers"'),
    ],
    ids=["growing", "just begun", "no newline", "Windows", "CR", "UTF-16", "reversed", "floats"],
)
def test_a_log_as_it_may_be_found_gives_the_same_picture(shown, edit):
    assert shown(edit(GROWING)) == shown(GROWING)


LINES = GROWING.splitlines(keepends=True)
BEFORE, AFTER = b"".join(LINES[:2]), b"".join(LINES[2:])
POWER_CUTS = {
    "at the end": GROWING + LINES[0][:30] + bytes(4096),
    "resumed by release 0.1": BEFORE + LINES[2][:30] + bytes(4096) + b"\n" + AFTER,
    "between lines": BEFORE + bytes(4096) + AFTER,
    "over a line's end": BEFORE[:-1] + bytes(4096) + AFTER,
    "within a line": BEFORE + LINES[2][:30] + bytes(40) + LINES[2][70:] + AFTER,
    "at the start": bytes(4096) + b"\n" + GROWING,
    "longer than a line may be": BEFORE + bytes((4 << 20) - 20) + AFTER + bytes(5 << 20),
}


@pytest.mark.parametrize("where", POWER_CUTS)
def test_the_zeros_of_a_power_cut_cost_no_whole_line(shown, where):
    assert shown(POWER_CUTS[where]) == shown(GROWING)


def test_a_line_that_is_finished_during_the_reading_is_no_error(tmp_path, monkeypatch):
    (path := tmp_path / "log").write_bytes(GROWING[:-9])
    is_torn = log._is_torn

    def finish_it(last):
        path.write_bytes(GROWING)
        return is_torn(last)

    monkeypatch.setattr(log, "_is_torn", finish_it)
    assert [step for step, _ in log.read(path)] == [0, 10, 20, 30]


def test_a_long_log_keeps_its_extremes_in_little_memory(tmp_path):
    lines = (line(step, a=[5000.0 if step == 1777 else 2.0] * 20) for step in range(2500))
    (path := tmp_path / "log").write_bytes(b"".join(lines))
    tracemalloc.start()
    history = History(path, 1000)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < path.stat().st_size / 3
    curves = history.curves()
    (spike,) = np.flatnonzero(curves.max_logit[0] == 5000)
    assert len(curves.steps) <= 512 and curves.steps[spike] <= 1777 < curves.steps[spike + 1]
    assert curves.entropy[0, spike] == 1 / 5000 and history.layers["a"].peak == (5000, 1777)


BAD = {
    "holds no record": b"",
    "line 1 is not valid JSON": b"step,loss\n0,2.5\n",
    "it is not UTF-8": gzip.compress(GROWING),
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\n",
    "line 1 has format None": b'{"loss": 1}\n',
    "line 1 holds a list": b"[1]\n",
    "line 1 has version 2": GROWING.replace(b'"version": 1', b'"version": 2'),
    "line 2 has the step '10'": GROWING.replace(b'"step": 10', b'"step": "10"'),
    "line 2 has the step 10.5": GROWING.replace(b'"step": 10', b'"step": 10.5'),
    "line 1 has no layers": line(0),
    "no list of numbers for max_logit of calm": GROWING.replace(b"2.0]", b'"2"]'),
    "line 6 is not valid JSON": GROWING + GROWING[:50] + b"\n" + GROWING,
    "limit of 4 MiB": b"[" * (5 << 20),
    "line 1 is longer": bytes(40 << 20),
    "limit of 64 levels": b'{"a":' * 5000,
    "limit of 1,024": line(0, **{str(i): [1] for i in range(1025)}),
}


@pytest.mark.parametrize("cause", BAD)
def test_any_other_file_gets_one_line_that_names_the_cause(shown, cause):
    (message,) = shown(BAD[cause], "--plot", "run.png", status=2).splitlines()
    assert message.startswith("qknorm plot: error: log ") and cause in message
    assert not Path("run.png").exists()


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(ROOT / "examples" / "watch_logits.py")


def test_in_the_example_logits_grow_only_without_the_norm(example, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example["main"](["--steps=6", "--rate=0.1"])
    logs = ["no-norm.jsonl", "qk-norm.jsonl"]
    without, normed = (History(Path(name), 1000).curves().max_logit.max(0) for name in logs)
    # Five of Adam's steps take 1 + γ to about 1.5 at most, and the scale times d is 4.
    assert without[0] < 4 and without[1] > 4 * 1.5**2 > normed[1]
    assert main(["plot", *logs]) == 0

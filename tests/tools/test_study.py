"""The study: its recipe, its sums, resuming, and the command."""

import json
import math
import shutil
import sysconfig
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from processes import output_of

import qknorm
from qknorm._cli import main
from qknorm._cli.study import show
from qknorm._tools import study as package
from qknorm._tools.study import plot, workers
from qknorm._tools.study.corpus import Corpus
from qknorm._tools.study.recipe import CONTROLS, Recipe
from qknorm._tools.study.summary import sensitivities
from qknorm._tools.study.training import ByteModel, optimizer_for

FORMATS = Path(__file__).parents[1] / "formats"
TINY = Recipe(batch=4, tokens=16, layers=1, width=16, hidden=16, heads=2, held_out_rows=8)
TEXT = "the quick brown fox jumps over the lazy dog\n" * 300


@pytest.fixture(autouse=True)
def _tiny_in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(package, "Recipe", lambda steps: replace(TINY, steps=steps))
    Path("text").write_text(TEXT)


@pytest.fixture
def trained(monkeypatch):
    """The trials that were trained."""
    trials, train = [], workers.train
    monkeypatch.setattr(workers, "train", lambda t, *rest: trials.append(t) or train(t, *rest))
    return trials


def study(text="text", **options):
    return qknorm.study(text, **{"rates": [0.03], "steps": 3, **options})


def figures(report):
    return [{**run, "seconds": None} for run in report["runs"]]


def test_the_rate_rises_for_5_percent_and_falls_as_a_cosine():
    rates = [Recipe(steps=200).rate_at(step, 0.1) for step in range(200)]
    assert rates[:10] == pytest.approx([0.01 * i for i in range(1, 11)])
    assert rates[104] == pytest.approx((0.1 + 1e-5) / 2) and rates[-1] == pytest.approx(1e-5)
    assert rates[47] == pytest.approx(1e-5 + (0.1 - 1e-5) * math.cos(math.pi / 10) ** 2)


@pytest.mark.parametrize("peak", [3e-4, 0.3])
def test_weight_decay_is_1e_4_whatever_the_rate_and_spares_the_norms(peak):
    model = ByteModel(TINY, "qk-norm", 0).double()
    for weight in model.parameters():
        weight.grad = torch.zeros_like(torch.nn.init.ones_(weight))
    optimizer_for(model, TINY, peak).step()
    for weight in model.parameters():
        assert weight.mean().item() == pytest.approx(1 - 1e-4 * (weight.ndim > 1), abs=1e-9)


def test_the_controls_differ_in_nothing_else():
    none, capped, normed = (ByteModel(TINY, control, 0) for control in CONTROLS)
    configs = [model.blocks[0].config for model in (none, capped, normed)]
    assert [(c.soft_cap, c.norm) for c in configs] == [
        (None, None),
        (50, None),
        (None, qknorm.Norm()),
    ]
    for name, weight in none.state_dict().items():
        assert all(torch.equal(weight, other.state_dict()[name]) for other in (capped, normed))


def test_sensitivity_is_the_mean_excess_over_the_best_loss_of_each_seed():
    finals = {0: [3.0, 2.0, 9.0, None], 1: [1.0, 1.0, 1.0, 3.0]}
    runs = [
        {"control": "none", "rate": rate, "seed": seed, "initial_loss": 5.0, "final_loss": final}
        for seed, losses in finals.items()
        for rate, final in enumerate(losses)
    ]
    assert sensitivities(runs)["none"] == [(1 + 0 + 3 + 3) / 4, 2 / 4]


def test_training_learns_the_text_and_is_scored_on_the_part_held_out():
    Path("other end").write_text(TEXT + "0123456789" * 140)
    for run in study(steps=40)["runs"]:
        assert run["initial_loss"] > 5 and run["final_loss"] < 1.5
    assert all(run["final_loss"] > 4 for run in study("other end", steps=20)["runs"])


def test_a_huge_rate_grows_the_logits_most_without_qk_norm():
    none, capped, normed = (run["max_logit"] for run in study(rates=[0.5], steps=41)["runs"])
    assert min(none, capped) > max(50, 5 * normed)


def test_a_run_that_turns_to_nan_counts_as_untrained(capsys):
    report = study(rates=[0.03, 1e30], steps=5)
    good, bad = (run for run in report["runs"] if run["control"] == "none")
    assert bad["final_loss"] is None
    assert report["sensitivity"]["none"] == pytest.approx(
        [(bad["initial_loss"] - good["final_loss"]) / 2]
    )
    json.dumps(report, allow_nan=False)
    assert study(rates=[0.03, 1e30], steps=5) == report
    show(report, "qknorm-study")
    assert "1 diverged" in capsys.readouterr().out


def test_the_result_ignores_the_callers_settings_and_leaves_them_alone(set_threads):
    set_threads(1)
    first = study(folder=None)
    set_threads(2)
    state = torch.manual_seed(5).get_state()
    with torch.no_grad(), torch.autocast("cpu"):
        assert figures(study(folder=None)) == figures(first)
    assert torch.get_num_threads() == 2 and torch.equal(torch.get_rng_state(), state)
    assert torch.tensor(1e-40) * 1 > 0 and not Path("qknorm-study").exists()


def test_an_interrupted_study_resumes_to_the_same_result(trained, monkeypatch, set_threads):
    set_threads(1)
    whole, train = study(folder=None), workers.train

    def interrupted(trial, *rest):
        if trial.control == "qk-norm":
            raise KeyboardInterrupt
        return train(trial, *rest)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(workers, "train", interrupted)
        study()
    trained.clear()
    assert figures(study()) == figures(whole)
    assert [trial.control for trial in trained] == ["qk-norm"]


def test_runs_are_reused_only_for_the_same_text_and_recipe(trained):
    Path("é windows").write_text(TEXT, "utf-16", newline="\r\n")
    Path("longer").write_text(TEXT + "!")
    counts = []
    for text, steps in (("text", 1), ("é windows", 1), ("longer", 1), ("text", 2)):
        study(text, steps=steps)
        counts.append(len(trained))
    assert counts == [3, 3, 6, 9]


def test_the_full_study_has_63_runs_and_reuses_the_12_of_the_default(trained):
    assert len(qknorm.study("text", steps=1)["runs"]) == 12
    runs = qknorm.study("text", steps=1, full=True)["runs"]
    assert len(runs) == len(trained) == len(set(trained)) == 63
    assert sorted({run["rate"] for run in runs}) == [3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 0.1, 0.3]
    assert len({run["initial_loss"] for run in runs if run["control"] == "none"}) == 3


@pytest.mark.parametrize("edit", [lambda s: s[:50], lambda s: s.replace('"max_logit"', '"x"')])
def test_a_damaged_run_is_named(edit):
    study()
    file = next(Path("qknorm-study").iterdir())
    file.write_text(edit(file.read_text()))
    with pytest.raises(ValueError, match=f"delete .*{file.name}"):
        study()


def test_the_default_text_is_the_standard_library_without_site_packages(tmp_path, monkeypatch):
    assert b"class Fraction" in Corpus(None).training
    Path("site-packages").mkdir()
    for name in ("os.py", "abc.py", "sitecustomize.py", "site-packages/os.py"):
        Path(name).write_text(name * 2000)
    monkeypatch.setattr(sysconfig, "get_path", lambda _: tmp_path)
    corpus = Corpus(None)
    assert corpus.training + corpus.held_out == b"abc.py" * 2000 + b"os.py" * 2000


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"text": b"abc"}, TypeError, "text must be a path"),
        ({"text": "short"}, ValueError, "short has 3 bytes of text"),
        ({"rates": 0.1}, TypeError, "rates must be a list"),
        ({"rates": []}, ValueError, "rates is empty"),
        ({"rates": [0]}, ValueError, "rates must be positive"),
        ({"steps": 0}, ValueError, "steps must be at least 1"),
        ({"full": 1}, TypeError, "full must be True or False"),
        ({"progress": True}, TypeError, "progress must be a function"),
        ({"folder": "text"}, ValueError, "must be a folder"),
    ],
)
def test_bad_arguments_are_named_before_anything_is_written(options, error, message):
    Path("short").write_text("abc")
    with pytest.raises(error, match=message):
        study(**options)
    assert not Path("qknorm-study").exists()


def test_the_command_prints_a_table_or_json_and_draws_a_plot(capsys):
    command = ["study", "--text", "text", "--rates", "0.01", "0.1", "--steps", "2"]
    assert main([*command, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert main([*command, "--plot", "study.png"]) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["0.1", *(f"{run['final_loss']:.3f}" for run in report["runs"][3:])] in rows
    assert Path("study.png").read_bytes().startswith(b"\x89PNG")


def test_the_tables_give_each_controls_mean_and_range_over_seeds(capsys):
    runs = [
        {"control": control, "rate": 0.1, "seed": seed, "initial_loss": 9.0}
        | {"final_loss": i + 1 + seed, "max_logit": 10**i * (1 + 2 * seed)}
        for i, control in enumerate(CONTROLS)
        for seed in (0, 1)
    ]
    sensitivity = {control: [i, i + 0.5] for i, control in enumerate(CONTROLS)}
    show({"text": {"name": "a", "bytes": 1}, "runs": runs, "sensitivity": sensitivity}, "folder")
    assert {
        "0.1 1.500 (1.000 to 2.000) 2.500 (2.000 to 3.000) 3.500 (3.000 to 4.000)",
        "sensitivity 0.250 (0.000 to 0.500) 1.250 (1.000 to 1.500) 2.250 (2.000 to 2.500)",
        "0.1 2 (1 to 3) 20 (10 to 30) 200 (100 to 300)",
    } <= {" ".join(line.split()) for line in capsys.readouterr().out.splitlines()}


def test_a_version_1_run_is_resumed_from(trained):
    saved = json.loads((FORMATS / "study-run-v1.json").read_text())
    study()
    shutil.copy(FORMATS / "study-run-v1.json", next(Path("qknorm-study").glob("*-none-*")))
    assert study()["runs"][0]["seconds"] == saved["seconds"] and len(trained) == 3


def test_a_version_1_report_has_todays_fields_and_is_drawn():
    saved, new = json.loads((FORMATS / "study-v1.json").read_text()), study()
    assert saved.keys() == new.keys() and saved["runs"][0].keys() == new["runs"][0].keys()
    logits = [run["max_logit"] for run in saved["runs"] if run["control"] == "none"]
    assert list(plot.figure(saved).axes[1].lines[0].get_ydata()) == logits


def test_the_tools_and_their_commands_load_no_framework():
    code = """
        import sys, qknorm, qknorm._cli.monitor, qknorm._cli.study
        print(callable(qknorm.monitor), callable(qknorm.study), "torch" in sys.modules)
    """
    assert output_of(code) == "True True False"

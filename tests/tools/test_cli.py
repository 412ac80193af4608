"""info, demo and apply."""

import io
import re
import tomllib
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch
from backends import BF16
from cases import random_call
from oracle import check_forward
from processes import output_of
from torch.nn.functional import rms_norm

import qknorm
from qknorm import Norm, Rope
from qknorm._cli import main
from qknorm._kernels.cpu import kernel
from qknorm._tools import demo as demo_module
from qknorm._tools.demo import SAMPLE, Demo

ARRAYS = ("q", "k", "q_weight", "k_weight", "positions")
pytestmark = pytest.mark.usefixtures("in_an_empty_folder")


def arrays_of(arguments):
    return {name: arguments[name] for name in ARRAYS if name in arguments}


def applied(*flags, source="in.npz"):
    assert main(["apply", source, "-o", "out.npz", *flags]) == 0
    with np.load("out.npz") as file:
        return file["q"], file.get("k")


def test_info_names_the_version_instruction_set_and_threads(capsys):
    assert main(["info"]) == 0
    text = capsys.readouterr().out
    assert re.search(rf"version: +{qknorm.__version__}", text)
    assert re.search(rf"instruction set: +{kernel.selected_isa()}", text)
    assert re.search(rf"threads: +{kernel.default_threads()}", text)


def test_info_follows_the_project_file_and_the_environment():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text("utf-8"))
    code = "from qknorm._cli import main; main(['info'])"
    text = output_of(code, QKNORM_ISA="generic", OMP_NUM_THREADS="3")
    assert re.search(rf"version: +{project['project']['version']}\n", text)
    assert re.search(r"instruction set: +generic\b", text) and re.search(r"threads: +3\b", text)


@pytest.mark.parametrize("command", ["apply", "check", "inspect", "monitor", "plot", "study"])
def test_no_help_line_gives_only_a_default(command, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "300")
    with pytest.raises(SystemExit):
        main([command, "--help"])
    text = capsys.readouterr().out
    assert "show this help" in text and not re.search(r"  default\b", text)


def test_the_demo_needs_no_framework():
    code = """
        import runpy, sys
        sys.modules.update(dict.fromkeys(["torch", "jax", "ml_dtypes", "safetensors"]))
        sys.argv = ["qknorm", "demo"]
        runpy.run_module("qknorm", run_name="__main__")
    """
    text = output_of(code, QKNORM_ISA="generic")
    assert "Instruction set: generic" in text and "plain NumPy" in text
    assert SAMPLE.stat().st_size < 300_000


def test_the_demo_shows_what_the_maths_predicts():
    demo = Demo()
    rows = {(row.control, row.growth): row for row in demo.attention()}
    logit = {key: row.largest_logit for key, row in rows.items()}
    assert logit["no norm", 100] == pytest.approx(1e4 * logit["no norm", 1], rel=1e-4)
    assert logit["soft-cap", 1] == pytest.approx(50 * np.tanh(logit["no norm", 1] / 50))
    assert logit["QK-norm", 100] == pytest.approx(logit["QK-norm", 1], rel=1e-4)
    assert logit["QK-norm", 100] <= 8 and demo.error() <= 2e-6

    q, k = map(torch.from_numpy, qknorm.reference.qk_norm(demo.q, demo.k, **demo.settings))
    logits = torch.einsum("thd,shd->hts", q, k.repeat_interleave(3, 1))
    logits += torch.full_like(logits, -torch.inf).triu(1)
    entropy = torch.distributions.Categorical(logits=logits).entropy().mean()
    assert rows["QK-norm", 1].entropy == pytest.approx(entropy.item(), rel=1e-5)


def sample_in_pytorch(growth=1, multipliers=None):
    """The sample's finished q and k in float64, by code that shares nothing with the demo."""
    with np.load(SAMPLE) as file:
        heads = [growth * torch.from_numpy(file[side]).double() for side in "qk"]
        frequencies = float(file["rope_base"]) ** -(torch.arange(32).double() / 32)
    if multipliers is not None:
        heads = [rms_norm(x, (64,), eps=1e-6) * m for x, m in zip(heads, multipliers, strict=True)]
    turn = torch.exp(1j * torch.arange(len(heads[0]))[:, None, None] * frequencies)
    q, k = (torch.complex(*x.chunk(2, -1)) * turn for x in heads)
    return torch.cat([q.real, q.imag], -1) / 8, torch.cat([k.real, k.imag], -1)


def test_the_demo_prints_the_figures_of_attention_and_of_its_timings(capsys, monkeypatch):
    seconds = {"qknorm": 3e-5, "plain NumPy": 1.5e-3, "a copy": 2e-5}
    monkeypatch.setattr(Demo, "seconds", lambda _: seconds)
    assert main(["demo"]) == 0
    text = capsys.readouterr().out
    table = re.findall(r"x(\d+) +(no norm|soft-cap|QK-norm) +(\S+) +(\S+) +(\S+)", text)
    assert len({row[:2] for row in table}) == 9
    for growth, control, largest, entropy, pinned in table:
        q, k = sample_in_pytorch(int(growth), (1, 1) if control == "QK-norm" else None)
        logits = torch.einsum("thd,shd->hts", q, k.repeat_interleave(3, 1))
        seen = torch.ones_like(logits, dtype=torch.bool).tril()
        if control == "soft-cap":
            share = (logits[seen].abs() > 50 * np.arctanh(0.99)).double().mean().item()
            assert float(pinned.removesuffix("%")) == pytest.approx(100 * share, abs=0.06)
            logits = 50 * torch.tanh(logits / 50)
        else:
            assert pinned == "-"
        spread = torch.special.entr(logits.where(seen, -torch.inf).softmax(-1)).sum(-1).mean()
        assert float(entropy) == pytest.approx(spread.item(), abs=6e-4)
        assert float(largest.replace(",", "")) == pytest.approx(logits[seen].max().item(), abs=0.1)
    assert "no logit can pass sqrt(64) = 8." in text
    assert re.search(r"qknorm +30.0 us +1.5x\s+plain NumPy +1.50 ms +75.0x", text)


def test_the_demo_times_code_that_gives_the_right_result():
    demo = Demo()
    expected = sample_in_pytorch(1, [1 + torch.from_numpy(w).double() for w in demo.weights])
    for name in ("qknorm", "plain NumPy"):
        for found, exact in zip(demo.contenders()[name](), expected, strict=True):
            assert (
                (torch.from_numpy(found) - exact).abs() <= 2e-6 * exact.abs().amax(-1, True)
            ).all()


@pytest.mark.parametrize("side", [0, 1], ids=["q", "k"])
def test_the_demo_reports_an_error_that_is_put_into_the_op(monkeypatch, side):
    def spoilt(*arrays, **settings):
        results = qknorm.qk_norm(*arrays, **settings)
        results[side][7, 1] *= 1.001
        return results

    monkeypatch.setattr(demo_module, "qk_norm", spoilt)
    assert Demo().error() == pytest.approx(1e-3, rel=0.01)


def test_apply_with_a_preset_and_a_layer():
    arguments, _ = random_call(d=128, rope=Rope(base=1e6, factor=8))
    np.savez("in.npz", **arrays_of(arguments))
    results = applied("--preset", "gemma3-27b", "--layer", "5")
    check_forward(results, arguments | {"query_scale": 168**-0.5})


@pytest.mark.parametrize(
    ("flags", "variant"),
    [
        ("--eps 0.1 --weight-offset 0", {"norm": Norm(eps=0.1, weight_offset=0)}),
        ("--base 500 --factor 2", {"rope": Rope(base=500, factor=2)}),
        ("--rotary-dim 8 --interleaved", {"rope": Rope(rotary_dim=8, interleaved=True)}),
        ("--no-rope", {"rope": None, "heads": (3,)}),
        ("--no-norm", {"norm": None}),
        ("--preset gemma3-4b --layer 5 --factor 2", {"d": 256, "rope": Rope(base=1e6, factor=2)}),
    ],
)
def test_apply_with_single_flags(flags, variant):
    arguments, _ = random_call(**variant)
    np.savez("in.npz", **{n: x for n, x in arrays_of(arguments).items() if x is not None})
    check_forward(applied("--query-scale", "0.37", *flags.split()), arguments)


def test_apply_keeps_every_dtype_in_safetensors(dtype):
    arguments, _ = random_call(dtype)
    safetensors.numpy.save_file(arrays_of(arguments), "née 1.safetensors")
    assert main(["apply", "née 1.safetensors", "-o", "b.safetensors", "--query-scale=0.37"]) == 0
    results = safetensors.numpy.load_file("b.safetensors")
    check_forward((results["q"], results["k"]), arguments)


def test_apply_reads_a_file_however_it_was_saved(capsys):
    arguments, _ = random_call()
    np.savez_compressed(
        "in.npz",
        q=arguments["q"].astype(">f4"),
        k=np.asfortranarray(arguments["k"]),
        q_weight=arguments["q_weight"].astype(np.float64),
        k_weight=arguments["k_weight"],
        **{"[red]\x1b[2J": np.ones(1)},
    )
    check_forward(applied("--query-scale", "0.37"), arguments | {"positions": np.arange(5)})
    text = capsys.readouterr().out
    assert r"Ignored ['[red]\x1b[2J']" in text and "from 0 to 4" in text


def saved(save, *args, **arrays):
    save(*args, file := io.BytesIO(), **arrays)
    return file.getvalue()


def claiming_a_huge_array(file):
    with zipfile.ZipFile(file, "w") as archive, archive.open("q.npy", "w") as member:
        header = {"descr": "<f4", "fortran_order": False, "shape": (10**6, 10**6, 4)}
        np.lib.format.write_array_header_1_0(member, header)


Q = np.ones((3, 2, 4), np.float32)
BAD_RUNS = {
    "is empty": (b"", ""),
    "neither .npz nor .safetensors": (b"q,k\n1,2\n", ""),
    "Git LFS pointer": (b"version https://git-lfs.github.com/spec/v1\n", ""),
    "is a .npy file": (saved(np.save, arr=Q), ""),
    "cut-off .npz": (saved(np.savez, q=Q)[:-30], ""),
    "cut-off .safetensors": (safetensors.numpy.save({"q": Q})[:-3], ""),
    "pickle from torch.save": (saved(torch.save, {"q": torch.ones(1)}), ""),
    "pickled objects": (saved(np.savez, q=np.array([{}])), ""),
    "more than the file holds": (saved(claiming_a_huge_array), ""),
    "as .npz stores bfloat16": (saved(np.savez, q=Q.astype(BF16)), ""),
    "cannot hold bfloat16": (safetensors.numpy.save({"q": Q.astype(BF16)}), ""),
    "no array named q, only ['arr_0']": (saved(np.savez, arr_0=Q), ""),
    "positions has dtype float64": (saved(np.savez, q=Q, positions=np.zeros(3)), ""),
    "gemma3-4b has 256": (saved(np.savez, q=Q), "--preset gemma3-4b"),
    "has layers 0 to 33": (b"", "--preset gemma3-4b --layer 34"),
    "gemma3-270m, gemma3-1b": (b"", "--preset gemma"),
    "--layer would have no effect": (b"", "--layer 0"),
    "--base would have no effect with --no-rope": (b"", "--base 5 --no-rope"),
    "eps must be non-negative": (b"", "--eps=-1"),
    "must end in .npz or .safetensors": (b"", "-o out.txt"),
    "does not exist": (b"", "-o nowhere/out.npz"),
    "in.npz: No such file": (None, ""),
}


@pytest.mark.parametrize("message", BAD_RUNS)
def test_apply_names_the_cause_in_one_line_and_writes_nothing(tmp_path, capsys, message):
    contents, flags = BAD_RUNS[message]
    if contents is not None:
        (tmp_path / "in.npz").write_bytes(contents)
    (tmp_path / "out.npz").write_text("precious")
    assert main(["apply", "in.npz", "-o", "out.npz", *flags.split()]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert (tmp_path / "out.npz").read_text() == "precious"
    assert {path.name for path in tmp_path.iterdir()} <= {"in.npz", "out.npz"}

"""No command loses a file: what an output may replace, and what is left if writing fails."""

import io
import os
import pickle
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors
import safetensors.numpy
from backends import BF16
from checkpoints import random_weights, write_folder, write_gguf
from processes import linux_only, output_of, run_python

from qknorm._cli import main

Q = np.full((1, 2, 4), 2, np.float32)  # at position 0, so the result is 1 + weight


@pytest.fixture(autouse=True)
def _in_a_folder_with_inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_folder(Path("m"), random_weights())
    np.savez("in.npz", q=Q)


def everything():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "line",
    [
        "inspect m --json m/model.safetensors",
        "inspect m/model.safetensors --json m/../m/model.safetensors",
        "inspect m --json m/config.json",
        "inspect m --json symbolic.json",
        "inspect m/model.safetensors --json hard.json",
        "inspect m --plot symbolic.png",
        "inspect m --json both.svg --plot ./both.svg",
        *(f"inspect m --json {name}" for name in ("ck", "ck.gguf", "ck.pt", "ck.pkl", "in.npz")),
        "inspect ck.gguf --json m/config.json",
        "check --compare probe.json outputs.json --json outputs.json",
        "check --compare probe.json outputs.json --json probe.json",
        "check --config settings.json --write-probe settings.json",
        "check --write-probe m/model.safetensors",
        "check port:stage --json port.py",
        "monitor m --text text --json text",
        "plot symbolic.png --plot symbolic.png",
        "plot text --plot symbolic.png",
        "monitor m --text text --json m/tokenizer.json",
        "study --text text --json text",
        "bench --json ck",
        "apply in.npz -o m/model.safetensors",
        "apply m/model.safetensors -o symbolic.npz",
    ],
)
def test_no_output_replaces_an_input_or_a_checkpoint(line, capsys):
    for name in ("probe.json", "outputs.json", "port.py", "text", "m/tokenizer.json"):
        Path(name).write_text("{}")
    Path("settings.json").write_text('{"head_dim": 4}')
    Path("ck").write_bytes(Path("m/model.safetensors").read_bytes())
    Path("ck.pkl").write_bytes(pickle.dumps({}))
    write_gguf(Path("ck.gguf"), {})
    with zipfile.ZipFile("ck.pt", "w") as archive:
        archive.writestr("ck/data.pkl", b"")
    os.symlink("m/config.json", "symbolic.json")
    os.symlink("m/config.json", "symbolic.npz")
    os.symlink("m/model.safetensors", "symbolic.png")
    os.link("m/config.json", "hard.json")
    before = everything()
    assert main(line.split()) == 2
    (error,) = capsys.readouterr().err.splitlines()
    assert "would replace" in error or "name the same file" in error
    assert everything() == before


WRITERS = [
    "inspect m --json m/report.json",
    "apply in.npz -o out.npz",
    "apply in.npz -o out.safetensors",
    "check --preset gemma3-1b --write-probe probe.safetensors",
]


@pytest.mark.parametrize("line", WRITERS)
def test_an_earlier_output_is_replaced_with_its_mode_unless_it_is_read_only(line, capsys):
    path = Path(line.split()[-1])
    assert main(line.split()) == 0
    for mode, status in ((0o600, 0), (0o664, 0), (0o444, 2)):
        path.chmod(mode)
        before = path.stat()
        assert main(line.split()) == status and path.stat().st_mode & 0o777 == mode
        assert (path.stat().st_ino == before.st_ino) == bool(status)
    assert f"{path}: the file is read-only" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["out.npz", "out.safetensors"])
def test_a_new_output_has_the_usual_mode(name):
    assert main(["apply", "in.npz", "-o", name]) == 0
    assert Path(name).stat().st_mode == Path("in.npz").stat().st_mode


@linux_only
def test_a_pipe_is_written_to_and_not_replaced():
    os.mkfifo("pipe.safetensors")
    reader = os.open("pipe.safetensors", os.O_RDONLY | os.O_NONBLOCK)
    assert main(["apply", "in.npz", "-o", "pipe.safetensors"]) == 0
    np.testing.assert_allclose(safetensors.numpy.load(os.read(reader, 4096))["q"], 1, 1e-6)
    os.close(reader)
    assert Path("pipe.safetensors").is_fifo()


OTHERS = {"v": np.arange(3.0), "file": np.array(7, ">i2"), "q_weight": np.full(4, 0.5)}


def test_apply_in_place_keeps_all_else_in_an_npz():
    with zipfile.ZipFile("x.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        for name, x in (OTHERS | {"q": Q}).items():
            np.save(data := io.BytesIO(), x)
            archive.writestr(f"{name}.npy", data.getvalue())
        archive.writestr("notes.txt", "mine")
    os.symlink("x.npz", "link.npz")
    assert main(["apply", "x.npz", "-o", "link.npz"]) == 0
    with np.load("x.npz") as file:
        assert set(file) == {*OTHERS, "q", "notes.txt"} and file["notes.txt"] == b"mine"
        np.testing.assert_allclose(file["q"], 1.5, 1e-6)
        for name, x in OTHERS.items():
            np.testing.assert_array_equal(file[name], x, strict=True)


def test_apply_in_place_keeps_all_else_in_a_safetensors_file():
    others = {f"é {t}": np.arange(3).astype(t) for t in ("?", "u1", "i2", "u8", "f2", "f8", BF16)}
    others |= {"scalar": np.array(1.0), "empty": np.zeros((0, 2), "i4")}
    safetensors.numpy.save_file(others | {"q": Q}, "x.safetensors", {"step": "7"})
    assert main(["apply", "x.safetensors", "-o", "x.safetensors"]) == 0
    with safetensors.safe_open("x.safetensors", "numpy") as file:
        assert set(file.keys()) == {*others, "q"} and file.metadata() == {"step": "7"}
        np.testing.assert_allclose(file.get_tensor("q"), 1, 1e-6)
        for name, x in others.items():
            np.testing.assert_array_equal(file.get_tensor(name), x, strict=True)


@linux_only
def test_under_a_limit_a_write_works_or_its_error_names_the_output():
    code = """
        import contextlib, io, os, resource, numpy as np, psutil, safetensors.numpy
        from qknorm._cli import main

        def run(line, limit=resource.RLIMIT_CORE, value=0):
            before = resource.getrlimit(limit)
            resource.setrlimit(limit, (value, before[1]))
            with contextlib.redirect_stdout(io.StringIO()):
                with contextlib.redirect_stderr(io.StringIO()) as error:
                    status = main(line.split())
            resource.setrlimit(limit, before)
            print(status, error.getvalue().strip())

        run("apply in.npz -o /proc/out.npz")
        run("apply in.npz -o out.npz", resource.RLIMIT_FSIZE, 10)
        run("apply in.npz -o out.safetensors", resource.RLIMIT_FSIZE, 10)
        np.savez("in.npz", q=np.ones((8192, 8, 128), "f4"))
        for source, room in (("in.npz", 90), ("out.safetensors", 48)):
            most = psutil.Process().memory_info().vms + (room << 20)
            run(f"apply {source} -o out.safetensors", resource.RLIMIT_AS, most)
    """
    folder, size, other, fits, too_large = output_of(code, OMP_NUM_THREADS="1").splitlines()
    assert folder.startswith("2 qknorm apply: error: /proc/out.npz: ")
    assert size == "2 qknorm apply: error: out.npz: File too large"
    assert other.startswith("2 qknorm apply: error: out.safetensors: ") and "too large" in other
    assert fits.strip() == "0" and too_large.startswith("2 qknorm apply: error: ")
    assert sorted(os.listdir()) == ["in.npz", "m", "out.safetensors"]


@linux_only
def test_sigterm_during_a_write_leaves_the_folder_as_it_was():
    Path("out.npz").write_text("precious")
    before = everything()
    code = """
        import os, signal, numpy as np
        from qknorm._cli import main
        np.savez = lambda file, **_: os.kill(os.getpid(), signal.SIGTERM)
        main("apply in.npz -o out.npz".split())
    """
    assert run_python(code).returncode == -signal.SIGTERM and everything() == before


@pytest.mark.parametrize("program", [["-m", "qknorm"], ["bin/qknorm"]], ids=" ".join)
def test_an_invalid_qknorm_isa_gets_one_line(program):
    Path("bin").mkdir()
    Path("bin/qknorm").write_text("from qknorm._cli import main\nmain()")
    environment = os.environ | {"QKNORM_ISA": "mmx"}
    command = [sys.executable, *program, "info"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 2 and line.startswith("qknorm: error: QKNORM_ISA is 'mmx'")

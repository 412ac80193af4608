"""`qknorm check`, on Python ports and through files."""

import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from processes import output_of

from qknorm._cli import main

FORMATS = Path(__file__).parents[1] / "formats"
CONFIG = {
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 4,
    "query_pre_attn_scalar": 9,
}
PORT = """
import numpy as np

def right(q, k, q_weight, k_weight, positions, offset=1, scale=1 / 3):
    def stage(x, weight):
        y = x / np.sqrt(np.mean(x * x, -1, keepdims=True) + 1e-6) * (offset + weight)
        half = x.shape[-1] // 2
        turn = np.exp(1j * positions[..., None, None] / 1e4 ** (np.arange(half) / half))
        z = (y[..., :half] + 1j * y[..., half:]) * turn
        return np.concatenate([z.real, z.imag], -1)

    print("a line of the port's own")
    return stage(q, q_weight) * scale, stage(k, k_weight)

def wrong(*arrays):
    return right(*arrays, offset=0)

def gemma(*arrays):
    return right(*arrays, scale=1 / 16)

def broken(*arrays):
    raise RuntimeError("no such kernel")
"""
TINY = ["--config", "config.json"]


@pytest.fixture(autouse=True)
def _in_a_folder_with_a_port(in_an_empty_folder):
    Path("my_port.py").write_text(PORT)
    Path("config.json").write_text(json.dumps(CONFIG))


def outputs_for(probe, function):
    """What a port in another language would do."""
    if probe.suffix == ".json":
        arrays = json.loads(probe.read_text())
    else:
        arrays = safetensors.numpy.load_file(probe)
    exec(PORT, module := {})
    inputs = (np.array(arrays[name]) for name in ("q", "k", "q_weight", "k_weight", "positions"))
    return dict(zip("qk", module[function](*inputs), strict=True))


def save(arrays, name):
    if name.endswith(".json"):
        Path(name).write_text(json.dumps({n: x.ravel().tolist() for n, x in arrays.items()}))
    elif name.endswith(".npz"):
        np.savez(name, **arrays)
    else:
        safetensors.numpy.save_file(arrays, name)


def test_the_exit_status_is_1_on_a_fault(capsys):
    assert main(["check", "my_port:right", *TINY]) == 0
    assert main(["check", "my_port:wrong", *TINY]) == 1
    assert "offset_missing: The multiplier is the weight alone" in capsys.readouterr().out


def test_the_default_layer_needs_no_flag_and_no_framework():
    code = """
        import sys
        sys.modules.update(dict.fromkeys(["torch", "jax", "ml_dtypes", "safetensors"]))
        from qknorm._cli import main
        sys.exit(main(["check", "my_port:gemma"]))
    """
    assert "base 10,000, factor 1, query scale 0.0625, in float32" in output_of(code)


def test_flags_choose_the_layer_dtype_and_scale(capsys):
    port = Path("é a", "my port.v2.py")
    port.parent.mkdir()
    port.write_text(PORT)
    flags = ["--preset", "gemma3-1b", "--layer", "5", "--dtype", "float64", "--unscaled"]
    assert main(["check", f"{port}:gemma", *flags, "--json"]) == 1
    report = json.loads(capsys.readouterr().out)
    assert sorted(fault["name"] for fault in report["faults"]) == ["scale_twice", "wrong_base"]


@pytest.mark.parametrize("outputs", ["out.json", "out.npz", "out.safetensors"])
@pytest.mark.parametrize("probe", ["probe.json", "probe.safetensors"])
def test_a_port_in_another_language_is_checked_through_files(probe, outputs, capsys):
    assert main(["check", "--write-probe", probe, *TINY]) == 0
    for function, status in (("right", 0), ("wrong", 1)):
        save(outputs_for(Path(probe), function), outputs)
        assert main(["check", "--compare", probe, outputs]) == status
    assert "offset_missing" in capsys.readouterr().out


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_outputs_may_come_from_windows_and_hold_null(encoding, capsys):
    probe = FORMATS / "probe-v1.json"
    arrays = {name: x.tolist() for name, x in outputs_for(probe, "right").items()}
    arrays["k"][1][2][0][3] = None
    Path("out.json").write_text(json.dumps(arrays, indent=1), encoding, newline="\r\n")
    assert main(["check", "--compare", str(probe), "out.json"]) == 1
    assert "k[1, 2, 0, 3], at position 5, is nan" in capsys.readouterr().out


@pytest.mark.parametrize("probe", ["probe-v1.json", "probe-v1.safetensors"])
def test_stored_probes_and_reports_keep_their_meaning(probe):
    save(outputs_for(FORMATS / probe, "wrong"), "out.npz")
    assert main(["check", "--compare", str(FORMATS / probe), "out.npz", "--json", "r.json"]) == 1
    new, old = (json.loads(p.read_text()) for p in (Path("r.json"), FORMATS / "check-v1.json"))
    assert (new["format"], new["version"], new["ok"]) == (old["format"], old["version"], False)
    assert new["faults"][0]["name"] == old["faults"][0]["name"] == "offset_missing"
    assert new.keys() >= old.keys() and new["worst"].keys() >= old["worst"].keys()


@pytest.mark.parametrize("suffix", [".json", ".safetensors"])
def test_a_stored_probe_keeps_its_axes_and_its_lack_of_weights(suffix):
    """It is of NeoMME's local layers, whose pairs take rows and columns in turn."""
    path = FORMATS / f"probe-v2{suffix}"
    probe = json.loads(path.read_text()) if suffix == ".json" else safetensors.numpy.load_file(path)
    angles = np.moveaxis(probe["positions"], 0, -1)[..., None, :] * [1, 0.01]

    def stage(x):
        y = x / np.sqrt(np.mean(np.square(x), -1, keepdims=True) + 1e-6)
        z = (y[..., :2] + 1j * y[..., 2:]) * np.exp(1j * angles)
        return np.concatenate([z.real, z.imag], -1)

    save({"q": stage(probe["q"]) / 2, "k": stage(probe["k"])}, "out.npz")
    assert main(["check", "--compare", str(path), "out.npz"]) == 0 and "q_weight" not in probe


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["my_port"], "must be MODULE:FUNCTION"),
        (["no_such_port:f"], "No module named 'no_such_port'"),
        (["absent.py:f"], "absent.py: No such file"),
        (["my_port:np"], "my_port has no function named np"),
        (["my_port:broken"], "my_port:broken raised RuntimeError('no such kernel')"),
        (["my_port:right", "--layer", "34"], "has layers 0 to 33"),
        (["--write-probe", "p.txt"], "must end in .json or .safetensors"),
        (["--write-probe", "p.json", "--framework", "jax"], "--framework would have no effect"),
        (["--compare", "a", "b", "--layer", "0"], "--layer would have no effect"),
        (["--compare", "config.json", "config.json"], "config.json is not a probe"),
    ],
)
def test_an_error_has_status_2_and_names_its_cause(arguments, words, capsys):
    assert main(["check", *arguments]) == 2
    assert words in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize(
    ("in_probe", "in_outputs", "words"),
    [
        ({"version": 3}, {}, "a probe of version 3"),
        ({"config": {}}, {}, "damaged probe"),
        ({"positions": [0]}, {}, "positions in probe.json has shape (1,)"),
        ({}, {"q": [1, 2]}, "has shape (2,), but must have (2, 15, 2, 4) or (240,)"),
        ({}, {"q": [[1], [1, 2]]}, "only numbers"),
        ({}, {"q": ["a"]}, "only numbers"),
        ({}, {}, "no array named q"),
    ],
)
def test_a_bad_file_gets_one_line(in_probe, in_outputs, words, capsys):
    probe = json.loads((FORMATS / "probe-v1.json").read_text())
    Path("probe.json").write_text(json.dumps(probe | in_probe))
    Path("out.json").write_text(json.dumps(in_outputs))
    assert main(["check", "--compare", "probe.json", "out.json"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert words in line

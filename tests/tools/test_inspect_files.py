"""How inspect reads: huge, damaged and remote checkpoints."""

import json
import os
import pickle
import re
import struct
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

import gguf
import huggingface_hub.constants
import huggingface_hub.file_download
import numpy as np
import pytest
import safetensors.numpy
import torch
from checkpoints import D, plus, random_weights, write_folder, write_gguf
from processes import linux_only, output_of

import qknorm
from qknorm._cli import main

LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 4961251752\n"
INDEX = "model.safetensors.index.json"
NAME = "model.layers.0.self_attn.q_norm.weight"
pytestmark = pytest.mark.usefixtures("in_an_empty_folder")


def error_of(capsys, *arguments):
    assert main(["inspect", *map(str, arguments)]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    return line


def header(entries):
    text = json.dumps(entries).encode()
    return struct.pack("<Q", len(text)) + text


def write_shards(folder, layers, gap):
    """A shard for each layer, with the norm weights behind a hole of `gap` bytes."""
    weights, index = random_weights(layers), {}
    (write_folder(folder, {}, num_hidden_layers=layers) / "model.safetensors").unlink()
    for i in range(layers):
        name = f"model-{i + 1:05}-of-{layers:05}.safetensors"
        entries = {f"mlp.{i}": {"dtype": "U8", "shape": [gap], "data_offsets": [0, gap]}}
        for side, start in (("q", gap), ("k", gap + 4 * D)):
            entry = {"dtype": "F32", "shape": [D], "data_offsets": [start, start + 4 * D]}
            entries[f"model.layers.{i}.self_attn.{side}_norm.weight"] = entry
        with (folder / name).open("wb") as file:
            file.write(header(entries))
            file.seek(gap, os.SEEK_CUR)
            file.write(weights[i, "q"].tobytes() + weights[i, "k"].tobytes())
        index |= dict.fromkeys(entries, name)
    (folder / INDEX).write_text(json.dumps({"weight_map": index}))
    return folder


def write_huge_gguf(path, layers, size):
    """With a vocabulary as long as Gemma 3's, and a hole of `size` bytes."""
    writer = gguf.GGUFWriter(path, "gemma3")
    writer.add_block_count(layers)
    writer.add_embedding_length(4 * D)
    writer.add_head_count(4)
    writer.add_token_list([f"word{i}" for i in range(262_144)])
    writer.add_tensor_info("token_embd.weight", [size // 4], np.dtype("f4"), size)
    weights = plus(random_weights(layers), 1)
    for i, side in weights:
        writer.add_tensor_info(f"blk.{i}.attn_{side}_norm.weight", [D], np.dtype("f4"), 4 * D)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    with path.open("r+b") as file:
        file.seek(-(-path.stat().st_size // 32) * 32 + size)
        file.write(b"".join(x.tobytes() for x in weights.values()))
    return path


@linux_only
def test_50_gb_are_read_in_little_memory_with_no_framework():
    write_shards(Path("shards"), 62, 810_000_000)
    write_huge_gguf(Path("huge.gguf"), 62, 50_000_000_000)
    code = """
        import re, sys
        sys.modules.update(dict.fromkeys(["torch", "jax", "transformers", "safetensors"]))
        import qknorm
        report = qknorm.inspect("shards", against="huge.gguf")
        assert len(report.layers) == 62 and report.layers == report.against.layers
        print(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1])
    """
    assert int(output_of(code)) * 1024 < 200e6


@pytest.mark.parametrize("name", ["model.safetensors", "model.gguf"])
def test_a_file_cut_anywhere_is_called_truncated(name):
    write_folder(Path(), random_weights())
    write_gguf(Path("model.gguf"), random_weights())
    data = Path(name).read_bytes()
    for size in [*range(12), *range(12, len(data), 23), len(data) - 1]:
        Path(name).write_bytes(data[:size])
        with pytest.raises(ValueError, match=f"^{name} is truncated: it has {size:,} bytes"):
            qknorm.inspect(name)


@pytest.mark.parametrize("name", ["model.safetensors", "model.gguf"])
def test_a_damaged_byte_gives_a_report_or_a_value_error(name):
    write_folder(Path(), random_weights())
    write_gguf(Path("model.gguf"), random_weights())
    data, generator, refused = Path(name).read_bytes(), np.random.default_rng(0), 0
    for _ in range(300):
        damaged = bytearray(data)
        damaged[generator.integers(600)] = generator.integers(256)
        Path(name).write_bytes(damaged)
        try:
            json.dumps(qknorm.inspect(name).to_dict(), allow_nan=False)
        except ValueError as error:
            assert name in str(error)
            refused += 1
    assert refused > 50


def entry(dtype="F32", shape=(1,), offsets=(0, 4)):
    return header({NAME: {"dtype": dtype, "shape": shape, "data_offsets": offsets}}) + bytes(4)


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("model.safetensors", LFS, "is a Git LFS pointer"),
        ("model.gguf", LFS, "is a Git LFS pointer"),
        ("pytorch_model.bin", LFS, "is a Git LFS pointer"),
        (INDEX, LFS, "is a Git LFS pointer"),
        ("model.safetensors", pickle.dumps({"weight": 1}), "is a pickle"),
        ("model.safetensors", b"\n<!DOCTYPE html><html>", "it is a web page"),
        ("model.safetensors", struct.pack("<Q", 1 << 40) + b"{}", "the limit is 32 MiB"),
        ("model.safetensors", entry(offsets=(4, 0)), "misdescribes"),
        ("model.safetensors", entry(shape=(2,)), "do not fill the shape"),
        ("model.safetensors", entry(shape=(1 << 30,)), "must have 1 to 262,144"),
        ("model.safetensors", entry("I8", (4,)), "has dtype I8"),
        ("model.gguf", b"GGUF" + struct.pack(">IQQ", 3, 0, 0), "is big-endian GGUF"),
        ("model.gguf", b"GGUF" + struct.pack("<IQQ", 3, 1 << 60, 0), "is over 100,000"),
        ("model.gguf", b"GGUF" + struct.pack("<IQQQ", 3, 0, 1, 1) + b"\xe9", "is not UTF-8"),
        ("model.safetensors", entry().replace(b"q_", b"\xe9_"), "is not UTF-8 text at byte"),
        (INDEX, b"{}", "has no weight_map"),
        (INDEX, b'{"weight_map": {"a": "../b.safetensors"}}', "not in its folder"),
        ("notes.txt", b"", "holds no safetensors or GGUF file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_no_checkpoint_gets_one_line(name, content, words, capsys):
    Path(name).write_bytes(content)
    assert words in error_of(capsys, ".")


def test_nested_arrays_in_gguf_are_stepped_over(capsys):
    plain = qknorm.inspect(write_gguf(Path("a.gguf"), random_weights()))
    keys = {"numbers": [[1, 2], [3]], "words": [[["a"], ["b", "c"]]]}
    assert qknorm.inspect(write_gguf(Path("a.gguf"), random_weights(), keys=keys)) == plain
    start = b"GGUF" + struct.pack("<IQQQcI", 3, 0, 1, 1, b"a", 9)
    Path("a.gguf").write_bytes(start + struct.pack("<IQ", 9, 1) * 10_000)
    assert "nested deeper than the limit of 64" in error_of(capsys, "a.gguf")


@pytest.mark.parametrize("zipped", [True, False])
def test_pickles_are_named_and_never_opened(zipped, capsys):
    torch.save({NAME: torch.ones(D)}, "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    Path("index.json").write_text(json.dumps({"weight_map": {NAME: "pytorch_model.bin"}}))
    for path in (".", "pytorch_model.bin", "index.json"):
        assert "pytorch_model.bin is a pickle" in error_of(capsys, path)


@pytest.mark.parametrize("indexed", [True, False])
def test_a_missing_shard_is_named(indexed, capsys):
    write_shards(Path(), 3, 8)
    Path("model-00002-of-00003.safetensors").unlink()
    if not indexed:
        Path(INDEX).unlink()
    assert "model-00002-of-00003.safetensors is a missing shard" in error_of(capsys, ".")


def test_a_folder_with_two_checkpoints_asks_which(capsys):
    for name in ("q4.gguf", "mmproj-f16.gguf"):
        write_gguf(Path(name), random_weights())
    assert len(qknorm.inspect(".").layers) == 2
    write_gguf(Path("q8.gguf"), random_weights())
    assert "name one of q4.gguf, q8.gguf" in error_of(capsys, ".")


def test_a_weight_in_two_shards_is_refused(capsys):
    for i in (1, 2):
        safetensors.numpy.save_file({NAME: np.ones(D)}, f"m-0000{i}-of-00002.safetensors")
    assert f"{NAME} is in both" in error_of(capsys, ".")


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"query_pre_attn_scalar": 0}, "query_pre_attn_scalar must be positive"),
        ({"num_hidden_layers": 10**9}, "the limit is 10000"),
        ({"num_hidden_layers": "2"}, "num_hidden_layers must be an integer"),
        ({"text_config": [1]}, "text_config must be an object"),
    ],
)
def test_a_bad_setting_is_named(config, words, capsys):
    assert words in error_of(capsys, write_folder(Path("m"), random_weights(), **config))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_files_may_come_from_windows(encoding):
    folder = write_shards(Path("mon modèle"), 2, 8)
    clean = qknorm.inspect(folder)
    for file in folder.glob("*.json"):
        file.write_text(
            json.dumps(json.loads(file.read_text()), indent=1), encoding, newline="\r\n"
        )
    assert qknorm.inspect(folder) == clean


def test_the_argument_must_be_a_path():
    with pytest.raises(TypeError, match=r"path must be a PyTorch model, .* but got dict"):
        qknorm.inspect({})
    with pytest.raises(ValueError, match="against is empty"):
        qknorm.inspect(write_folder(Path(), {}), against="")


class Hub(BaseHTTPRequestHandler):
    """Serves the folder `served/NAME` as the repository `owner/NAME`."""

    def log_message(self, *_):
        pass

    def reply(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in ({"Content_Length": len(body)} | headers).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.server.sent.append(len(body))
        self.wfile.write(body)

    def do_GET(self):
        if self.server.busy and self.server.busy.pop(0):
            return self.reply(503)
        route = r"(?:/api/models)?/owner/(\w+)(?:/(resolve|tree|revision)/([\w%]+)/?([^?]*))?"
        if not (found := re.match(route, self.path)):
            return self.reply(401, X_Error_Code="RepoNotFound")
        name, action, revision, inside = map(unquote, found.groups(""))
        # The hub lists the files of some gated repositories, and refuses only their contents.
        if name == "gated" or (name == "listed" and action == "resolve"):
            return self.reply(401, X_Error_Code="GatedRepo")
        if not (folder := Path("served", name)).exists():
            return self.reply(401, X_Error_Code="RepoNotFound")
        if revision not in ("", "main", "v1", "refs/pr/1"):
            return self.reply(404, X_Error_Code="RevisionNotFound")
        if action in ("", "revision"):
            return self.reply(200, json.dumps({"id": f"owner/{name}"}).encode())
        if not (path := folder / inside).exists():
            return self.reply(404, X_Error_Code="EntryNotFound")
        if action == "tree":
            entries = [
                {
                    "type": "file" if entry.is_file() else "directory",
                    "path": entry.relative_to(folder).as_posix(),
                    "size": entry.stat().st_size,
                    "oid": "0",
                }
                for entry in path.iterdir()
            ]
            return self.reply(200, json.dumps(entries).encode())
        if not self.server.ranges:
            return self.reply(200, path.read_bytes())
        start, last = map(int, re.findall(r"\d+", self.headers["Range"]))
        with path.open("rb") as file:
            file.seek(start)
            return self.reply(206, file.read(last + 1 - start))


@pytest.fixture
def hub(monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub, bind_and_activate=False)
    server.sent, server.ranges, server.request_queue_size = [], True, 64
    server.busy = []  # whether each of the next requests finds it busy
    server.server_bind()
    server.server_activate()
    address = f"http://127.0.0.1:{server.server_port}"
    settings = {
        "ENDPOINT": address,
        "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_OFFLINE": False,
        "HF_HUB_CACHE": str(Path("cache").absolute()),
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }
    for name, value in settings.items():
        monkeypatch.setattr(huggingface_hub.constants, name, value)
        monkeypatch.setattr(huggingface_hub.file_download, name, value, raising=False)  # before 1.0
    assert huggingface_hub.hf_hub_url("a/b", "c").startswith(address)
    close_session = getattr(huggingface_hub, "close_session", None)
    close_session = close_session or huggingface_hub.utils.reset_sessions
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    close_session()
    Path("served").mkdir()
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()
    close_session()


def test_from_the_hub_only_headers_and_norm_weights_are_fetched(hub):
    folder = write_shards(Path("served/big"), 3, 10**8)
    assert qknorm.inspect("owner/big").layers == qknorm.inspect(folder).layers
    assert sum(hub.sent) < 250_000
    last = 1 + random_weights(3)[2, "k"]
    assert qknorm.inspect("owner/big").layers[2].k_range == (last.min(), last.max())


def test_a_hub_name_may_have_a_revision_a_folder_or_a_file(hub):
    Path("served/m").mkdir()
    expected = qknorm.inspect(write_folder(Path("served/m/sub"), random_weights())).layers
    write_gguf(Path("served/m/q8.gguf"), plus(random_weights(), 1))
    for name in ("m", "m@v1/q8.gguf", "m/sub", "m/sub/model.safetensors"):
        assert qknorm.inspect(f"owner/{name}").layers == expected


@pytest.mark.parametrize("name", ["refs/pr/1", "refs/pr/1/model.safetensors", "refs%2Fpr%2F1"])
def test_a_revision_may_be_a_pull_request(hub, name, capsys):
    expected = qknorm.inspect(write_folder(Path("served/m"), random_weights())).layers
    assert qknorm.inspect(f"owner/m@{name}").layers == expected
    error = error_of(capsys, f"owner/m@{name.replace('1', '2')}")
    assert "owner/m has no revision refs/pr/2" in error


@pytest.mark.parametrize("answered", [0, 1, 2])
def test_a_request_that_finds_the_hub_busy_is_repeated(hub, answered, monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda _: None)
    expected = qknorm.inspect(write_folder(Path("served/m"), random_weights())).layers
    hub.busy = [False] * answered + [True, True]
    assert qknorm.inspect("owner/m").layers == expected and hub.busy == []


@pytest.mark.parametrize("offline", [True, False], ids=["offline", "hub down"])
def test_a_cached_model_is_read_without_the_hub(hub, offline, monkeypatch, capsys):
    monkeypatch.setattr(time, "sleep", lambda _: None)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", offline)
    hub.busy, repository = [True] * 100, Path("cache/models--owner--m")
    for folder in ("refs", "snapshots"):
        (repository / folder).mkdir(parents=True)
    (repository / "refs/main").write_text("a" * 40)
    snapshot = write_folder(repository / "snapshots" / ("a" * 40), random_weights())
    report = qknorm.inspect("owner/m")
    assert report.layers == qknorm.inspect(snapshot).layers
    assert [note.kind for note in report.notes] == ["cached"]
    assert "cannot be read from the hub" in error_of(capsys, "owner/m@v1")


@pytest.mark.parametrize("path", ["served/m", "owner/m"])
def test_an_empty_config_is_called_empty(hub, path, capsys):
    (write_folder(Path("served/m"), random_weights()) / "config.json").write_text("")
    assert f"{path}/config.json is empty" in error_of(capsys, path)


def test_a_later_call_sees_what_the_hub_holds_by_then(hub):
    for layers in (2, 3):
        write_folder(Path("served/m"), random_weights(layers), num_hidden_layers=layers)
        assert len(qknorm.inspect("owner/m").layers) == layers


def test_json_on_the_hub_may_come_from_windows(hub):
    config = write_folder(Path("served/m"), random_weights()) / "config.json"
    config.write_text(config.read_text(), "utf-16")
    assert qknorm.inspect("owner/m").family == "gemma3"


def test_a_server_without_ranges_is_named(hub, capsys):
    hub.ranges = False
    write_shards(Path("served/big"), 1, 17 << 20)
    assert "cannot send a part of owner/big/model-00001" in error_of(capsys, "owner/big")


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("owner/absent", "neither on disk nor on the hub"),
        ("owner/gated", "is gated"),
        ("owner/listed", "is gated"),
        ("owner/m/absent", "owner/m/absent is neither on disk nor on the hub"),
        ("owner/m/absent/deeper", "is neither on disk nor on the hub"),
        ("owner/m@v9", "has no revision v9"),
        ("owner/m/a.gguf", "owner/m/a.gguf does not exist"),
        ("owner/m", "owner/m/pytorch_model.bin is a pickle"),
    ],
)
def test_a_hub_error_gets_one_line(hub, name, words, capsys):
    Path("served/m").mkdir()
    torch.save({}, "served/m/pytorch_model.bin")
    write_folder(Path("served/listed"), random_weights())
    assert words in error_of(capsys, name)


def test_offline_mode_is_named(hub, monkeypatch, capsys):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert "offline mode is enabled" in error_of(capsys, "owner/m")


@pytest.mark.parametrize("path", ["served/slip", "./a/b", "slip", "a/b.gguf", Path("owner/m")])
def test_a_slip_in_a_local_path_never_reaches_the_hub(hub, path):
    with pytest.raises(FileNotFoundError, match="No such file"):
        qknorm.inspect(path)
    assert hub.sent == []

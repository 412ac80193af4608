"""The one reader of text files, and the limits of what is read."""

import random

import pytest
from processes import linux_only, output_of

from qknorm._util.texts import read_json, read_text

TEXT = "née, the quick brown fox\n\njumps over the lazy dog\n"
THAI = "ภาษาไทยเป็นภาษาที่มีระดับเสียงของคำแน่นอน"
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-32"]
UNMARKED = [f"utf-{n}-{end}" for n in (16, 32) for end in ("le", "be")]
JAPANESE = "吾輩は猫である。名前はまだ無い。どこで生れたかとんと見当がつかぬ。"


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_text_is_the_same_however_it_was_saved(tmp_path, encoding, newline):
    (tmp_path / "é a.txt").write_text(TEXT, encoding, newline=newline)
    assert read_text(tmp_path / "é a.txt", 1000) == TEXT


@pytest.mark.parametrize("encoding", ["utf-8", *UNMARKED])
@pytest.mark.parametrize("text", [THAI, JAPANESE, "\x1b[31mred\x1b[0m"], ids=len)
def test_a_byte_order_mark_settles_the_encoding(tmp_path, text, encoding):
    (tmp_path / "a").write_text(f"\ufeff{text}", encoding)
    assert read_text(tmp_path / "a", 1000) == text


@pytest.mark.parametrize(
    "text",
    [
        "",
        "a",
        "hi",
        "ok!\n",
        "é",
        "🙂",
        "1,2,3,4\n",
        "{}[]();;",
        "Bush hid the facts",
        "ÀÉÎÕÜàéîõü",
        "\x1b[32mINFO\x1b[0m step 1\n" * 30,
        '<?xml version="1.0" encoding="latin-1"?>é',
        "# coding: utf-16 \n",
    ],
)
def test_a_short_or_odd_text_in_utf_8_is_read_as_it_is(tmp_path, text):
    (tmp_path / "a").write_text(text, "utf-8")
    assert read_text(tmp_path / "a", 1000) == text


@pytest.mark.parametrize(
    ("text", "encoding"),
    [(TEXT + "It\u2019s “fine” at the café. " * 5, "cp1252"), (JAPANESE * 5, "shift_jis")],
    ids=["Windows-1252", "Shift-JIS"],
)
def test_prose_in_an_older_encoding_is_read(tmp_path, text, encoding):
    (tmp_path / "a").write_text(text, encoding)
    assert read_text(tmp_path / "a", 1000) == text


@pytest.mark.parametrize("encoding", [*UNMARKED, "binary"])
def test_a_file_that_would_be_misread_is_refused(tmp_path, encoding):
    text = "the quick brown fox\n" * 30
    data = random.Random(0).randbytes(3000) if encoding == "binary" else text.encode(encoding)
    (tmp_path / "a").write_bytes(data)
    with pytest.raises(ValueError, match=r"a is not text .* save it as UTF-8"):
        read_text(tmp_path / "a", 10_000)


@pytest.mark.parametrize("encoding", ENCODINGS + UNMARKED)
def test_json_is_the_same_however_it_was_saved(tmp_path, encoding):
    (tmp_path / "a").write_text(f'{{\n"name": "{THAI}"\n}}\n', encoding, newline="\r\n")
    assert read_json(tmp_path / "a") == {"name": THAI}


@pytest.mark.parametrize("text", [TEXT + "\0", "\0" + TEXT, TEXT + "\0!"])
def test_a_stray_zero_byte_does_not_make_a_text_utf_16(tmp_path, text):
    (tmp_path / "a").write_text(text, "utf-8")
    assert read_text(tmp_path / "a", 1000) == text


@linux_only
def test_files_past_a_limit_are_refused_under_a_memory_cap(tmp_path):
    code = """
        import contextlib, io, os, resource, zipfile, numpy as np, psutil
        from qknorm._cli import main

        os.chdir(os.environ["FOLDER"])
        for name in ("huge.json", "huge.txt"):
            open(name, "wb").truncate(50 << 30)
        open("deep.json", "w").write('{"a":' * 500_000)
        with zipfile.ZipFile("claims.npz", "w") as archive, archive.open("q.npy", "w") as file:
            header = {"descr": "<f4", "fortran_order": False, "shape": (2**20, 2**10, 256)}
            np.lib.format.write_array_header_1_0(file, header)
        limit = psutil.Process().memory_info().vms + (100 << 20)
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        for line in (
            "check --write-probe p.json --config huge.json",
            "check --write-probe p.json --config deep.json",
            "inspect huge.json",
            "inspect deep.json",
            "study --text huge.txt",
            "monitor model --text huge.txt",
            "apply claims.npz -o out.npz",
        ):
            with contextlib.redirect_stderr(io.StringIO()) as error:
                print(main(line.split()), error.getvalue(), end="")
    """
    lines = output_of(code, FOLDER=str(tmp_path)).splitlines()
    causes = ["4 MiB", "64 levels", "32 MiB", "64 levels", "256 MiB", "256 MiB", "claims the shape"]
    for line, cause in zip(lines, causes, strict=True):
        assert line.startswith("2 qknorm") and cause in line

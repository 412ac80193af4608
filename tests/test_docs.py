"""Each page's examples run, in order, in an empty folder. The longest commands are cut short."""

import io
import re
import shlex
import subprocess
import sys
import tomllib
from contextlib import redirect_stdout
from pathlib import Path

import huggingface_hub
import pytest

from qknorm._cli import main

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def run_command(line):
    program, *arguments = shlex.split(line, comments=True)
    if program == "make":
        subprocess.run(["make", "--dry-run", *arguments], cwd=ROOT, check=True)
    elif program == "pip":  # `make packages` really installs
        extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
        wanted = re.findall(r"\w+", arguments[-1].partition("[")[2])
        assert arguments[0] == "install" and set(wanted) <= extras["optional-dependencies"].keys()
    elif program == "python":
        subprocess.run([sys.executable, *arguments], check=True)
    else:
        assert program == "qknorm"
        for name in (a for a in arguments if a.startswith("HuggingFaceTB/")):
            try:
                huggingface_hub.hf_hub_download(name, "config.json")
            except OSError as error:
                pytest.skip(f"{name} cannot be downloaded: {error}")
        shorter = {"study": ["--steps=1", "--rates=0.01"], "bench": ["--rounds=1"]}
        status = main([*arguments, *shorter.get(arguments[0], [])])
        assert status == (1 if "exits with 1" in line else 0), line


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path, in_an_empty_folder, small_benchmarks):
    sys.path.insert(0, str(tmp_path))
    names, printed = {"__name__": "example"}, None
    for language, code in re.findall(r"^```(\w*)\n(.*?)^```", page.read_text("utf-8"), re.M | re.S):
        assert language in ("python", "sh", "text")
        if language == "text" and printed:  # after an example that prints, it is the output
            assert code == printed
        output = io.StringIO()
        if language == "python":
            with redirect_stdout(output):
                exec(code, names)
        printed = output.getvalue()
        for line in code.splitlines() if language == "sh" else ():
            run_command(line)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.M)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]


def test_the_readme_lists_every_page():
    assert all(f"(docs/{page.name})" in PAGES[0].read_text("utf-8") for page in PAGES[1:])

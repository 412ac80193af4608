"""Each page's examples run, in order, in an empty folder. The longest commands are cut short."""

import importlib
import io
import pkgutil
import re
import shlex
import subprocess
import sys
import tomllib
from contextlib import redirect_stdout
from pathlib import Path

import huggingface_hub
import pytest

import qknorm
from qknorm._cli import main

ROOT = Path(__file__).parent.parent
MANUAL = sorted(ROOT.glob("docs/*.md"))
PAGES = [*sorted(ROOT.glob("*.md")), *MANUAL]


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
            assert anchor in [re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in headings]


def test_the_readme_lists_every_page():
    assert all(f"(docs/{page.name})" in (ROOT / "README.md").read_text("utf-8") for page in MANUAL)


def test_one_page_lists_every_public_name_of_every_public_module():
    page = (ROOT / "docs" / "names.md").read_text("utf-8")
    listed = {
        module: sorted(re.findall(r"^\| \[`(\w+)`\]\(.+\) \| .+ \|$", rows, re.M))
        for module, rows in re.findall(r"^## `([\w.]+)`\n(.*?)(?=^## )", page, re.M | re.S)
    }
    listed["qknorm.torch"].remove("MonitorCallback")  # which `import *` leaves out
    found = pkgutil.iter_modules(qknorm.__path__, "qknorm.")
    modules = ["qknorm", *(module.name for module in found if "._" not in module.name)]
    assert listed == {name: sorted(importlib.import_module(name).__all__) for name in modules}


def test_the_package_its_metadata_and_the_changelog_have_one_version():
    newest = re.search(r"^## (\S+)", (ROOT / "CHANGELOG.md").read_text("utf-8"), re.M)[1]
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert qknorm.__version__ == project["version"] == newest

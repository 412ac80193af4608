"""Put each of the four mistakes of ports into the C++ kernel, and see that its test fails.

Each mutant is built from a copy of the sources, which takes about a minute.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parent.parent

# The test that must fail, and the edit that must make it.
MISTAKES = {
    "test_norm_comes_before_rope": (
        "csrc/kernel/variants.h",
        "s.after_rope * kAfterRope",
        "(s.rotary_dim > 0) * kAfterRope",
    ),
    "test_queries_and_keys_have_a_weight_each": (
        "csrc/kernel/side.h",
        "tables.fill(scratch_.weight, side_.weight,",
        "tables.fill(scratch_.weight, plan.call.sides[0].weight,",
    ),
    "test_the_multiplier_is_one_plus_gamma": (
        "csrc/kernel/side.h",
        "settings.weight_offset",
        "0",
    ),
    "test_the_query_scale_is_applied_once_and_to_queries_alone": (
        "csrc/kernel/side.h",
        "? plan.call.settings.query_scale :",
        "? 1.0 :",
    ),
}
# An editable install finds its modules through a hook, which must not hide the mutant.
RUN_TEST = """
import sys, pytest
sys.meta_path[:] = [f for f in sys.meta_path if "ScikitBuild" not in type(f).__name__]
import qknorm
assert qknorm.__file__.startswith(sys.argv[1]), qknorm.__file__
sys.exit(10 + pytest.main(["-q", "--tb=no", "tests/op/test_pitfalls.py", "-k", sys.argv[2]]))
"""


def is_caught(test: str, file: str, right: str, wrong: str) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        copy, site = Path(folder, "source"), str(Path(folder, "site"))
        shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "build", "*.so"))
        source = (copy / file).read_text()
        if source.count(right) != 1:
            sys.exit(f"{file} no longer holds `{right}` exactly once: update this script")
        (copy / file).write_text(source.replace(right, wrong))
        install = ["pip", "install", "--quiet", "--no-deps", "--target", site, str(copy)]
        subprocess.run([sys.executable, "-m", *install], check=True)
        command = [sys.executable, "-c", RUN_TEST, site, test]
        result = subprocess.run(command, cwd=copy, env=os.environ | {"PYTHONPATH": site})
        return result.returncode == 11  # pytest's status 1: tests ran, and some failed


if __name__ == "__main__":
    survivors = [test for test, edit in MISTAKES.items() if not is_caught(test, *edit)]
    print(f"{len(MISTAKES) - len(survivors)} of {len(MISTAKES)} mistakes were caught")
    sys.exit(f"Not caught by: {', '.join(survivors)}" if survivors else 0)

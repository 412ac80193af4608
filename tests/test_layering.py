"""Imports point down the layers of docs/architecture.md."""

import ast
from pathlib import Path

import qknorm

LAYERS = [
    {"_util"},
    {"_spec", "reference"},
    {"_kernels"},
    {"_frontends"},
    {"_op"},
    {"_layers", "_patch", "torch", "flax"},
    {"_tools"},
    {"__init__"},
    {"_cli", "__main__"},
]
HEIGHT = {name: height for height, names in enumerate(LAYERS) for name in names}


def test_no_module_imports_from_a_layer_above_it():
    root, upward = Path(qknorm.__file__).parent, []
    for path in root.rglob("*.py"):
        parts = path.relative_to(root).with_suffix("").parts
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.level == len(parts):
                for name in [node.module] if node.module else [a.name for a in node.names]:
                    target = HEIGHT.get(name.split(".")[0], HEIGHT["__init__"])
                    upward += [f"{path}: {name}"] if target > HEIGHT[parts[0]] else []
    assert not upward

"""The op on four simulated JAX devices, which need a process of their own."""

import os
import re
import subprocess
import sys

import jax
import numpy as np
from backends import map_arrays
from cases import random_call
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from oracle import check_forward, check_gradients

import qknorm

NAMES = ("q", "k", "q_weight", "k_weight", "positions")
LAYOUTS = {  # of q, of k, and of the positions
    "batch": (P(("a", "b")), P(("a", "b")), P(("a", "b"))),
    "sequence": (P(None, ("a", "b")),) * 3,
    "heads": (P(None, None, ("a", "b")), P(None, None, ("a", "b")), P()),
    "batch and heads": (P("a", None, "b"), P("a", None, "b"), P("a")),
    "query heads alone": (P(None, None, "a"), P(), P()),
}


def holds(how, layout, norm):
    """The collectives of the forward pass, and of both passes, once the results are checked."""
    arguments, upstream = random_call(tokens=(4, 8), heads=(8, 4), d=16, norm=norm)
    kind = AxisType.Explicit if how == "explicit" else AxisType.Auto
    mesh = jax.make_mesh((2, 2), ("a", "b"), axis_types=(kind, kind))
    q, k, positions = LAYOUTS[layout]
    specs = (q, k, P(), P(), positions)

    def forward(*values):
        return qknorm.qk_norm(**arguments | dict(zip(NAMES, values, strict=True)))

    if how == "shard_map":
        forward = jax.shard_map(forward, mesh=mesh, in_specs=specs, out_specs=(q, k))

    def step(dy, *values):
        y, pullback = jax.vjp(lambda *learned: forward(*learned, values[4]), *values[:4])
        return y, pullback(dy)

    def place(arrays):
        return tuple(map(jax.device_put, arrays, (NamedSharding(mesh, spec) for spec in specs)))

    values, dy = place([arguments[name] for name in NAMES]), place(upstream)
    with jax.set_mesh(mesh):
        programs = [jax.jit(forward).lower(*values), jax.jit(step).lower(dy, *values)]
        programs = [program.compile() for program in programs]
        y, found = programs[1](dy, *values)
    assert y[0].sharding.is_equivalent_to(values[0].sharding, 4)
    y, found = map_arrays(np.asarray, (y, found))
    check_forward(y, arguments)
    check_gradients(dict(zip(NAMES, found, strict=False)), upstream, arguments)
    operations = r'(all-gather|all-reduce|all-to-all|collective-permute)\(|target="(qknorm)"'
    return [{a or b for a, b in re.findall(operations, p.as_text())} for p in programs]


def test_sharded_results_equal_unsharded_ones_and_nothing_is_gathered():
    command, paths = [sys.executable, __file__], {"PYTHONPATH": os.pathsep.join(sys.path)}
    result = subprocess.run(
        command, env=os.environ | paths, capture_output=True, text=True, timeout=900
    )
    assert result.returncode == 0, result.stderr


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 4)
    for how in ("auto", "explicit", "shard_map"):
        for layout in LAYOUTS:
            kernel = {"qknorm"} if how == "shard_map" and layout != "query heads alone" else set()
            found = holds(how, layout, qknorm.Norm())
            assert found == [kernel, kernel | {"all-reduce"}], (how, layout, found)
    found = holds("auto", "heads", qknorm.Norm(extent="projection"))
    assert found == [{"all-reduce"}] * 2, found

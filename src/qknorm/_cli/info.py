"""Show the version, back ends, instruction set and threads in use."""

import argparse

from .. import __version__
from .._tools.machine import describe_machine, describe_tensors
from .terminal import say


def run(args: argparse.Namespace) -> None:
    machine = describe_machine()
    others = {name: v for name, v in machine["versions"].items() if name != "qknorm"}
    for label, value in {
        "version": __version__,
        "back end": f"C++ kernel on {machine['cpu']}",
        "instruction set": (
            f"{machine['instruction_set']} (available: {', '.join(machine['instruction_sets'])})"
        ),
        "threads": f"{machine['threads']} ({'OpenMP' if machine['openmp'] else 'without OpenMP'})",
        **describe_tensors(),
        "installed": ", ".join(f"{name} {version}" for name, version in others.items()),
    }.items():
        say(f"{label + ':':17}{value}")

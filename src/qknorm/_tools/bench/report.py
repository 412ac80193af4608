"""A benchmark's result: the dict that `--json` writes."""

from typing import Any, TypeAlias

import torch

from ..machine import describe_machine

Report: TypeAlias = dict[str, Any]


def new_report(format: str, rounds: int, **fields: object) -> Report:
    machine = describe_machine() | {"threads": torch.get_num_threads()}
    head = {"format": format, "version": 1, "machine": machine, "rounds": rounds}
    return head | fields | {"skipped": {}, "rows": [], "targets": []}

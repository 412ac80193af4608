"""Patching a whole model."""

from contextlib import suppress

from torch import nn

from .._frontends.torch.private import check_module_fields
from .._util.values import flag, type_name
from . import attention, classes, probe
from . import norms as other_norms
from .families import NORM_NAMES, QUERY_NORM_NAMES
from .fusion import Plan
from .replica import Unfusable, sandbox
from .report import PatchReport


def patch(model: nn.Module, norms: bool) -> PatchReport:
    _check_model(model)
    flag("norms", norms)
    check_module_fields()
    layers = {name: m for name, m in model.named_modules() if attention.norms_of(m)}
    if not layers:
        raise ValueError(
            f"model is a {type(model).__name__}, which has no QK-norm, so there is nothing to "
            f"fuse: none of its layers holds a norm named {', '.join(QUERY_NORM_NAMES)}"
        )
    unpatch(model)
    report = PatchReport()
    verified: set[Plan] = set()
    with sandbox():
        for name, layer in layers.items():
            try:
                plan = probe.find_plan(layer, probe.rotaries_near(model, name), verified)
            except Unfusable as reason:
                report.skipped[name] = str(reason)
            else:
                verified.add(plan)
                classes.install(layer, attention.methods, plan)
                report.fused.append(name)
        for name, module in model.named_modules() if norms else ():
            if "RMSNorm" in type(module).__name__ and name.rpartition(".")[2] not in NORM_NAMES:
                with suppress(Unfusable):
                    classes.install(module, other_norms.methods, other_norms.find_plan(module))
                    report.norms.append(name)
    return report


def unpatch(model: nn.Module) -> None:
    _check_model(model)
    for module in model.modules():
        classes.remove(module)


def _check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, but got {type_name(model)}")

"""Patching a whole model."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from torch import nn

from .._frontends.torch.private import check_module_fields
from .._util.values import flag, type_name
from . import attention, classes
from . import norms as norm_classes
from .names import is_norm_name
from .probe import Probe, rotaries_near
from .replica import Unfusable, sandbox
from .report import PatchReport
from .steps import warn_unfused

_later_probe = Probe()  # processors are set on one layer after another, which share its search


def patch(model: Any, norms: bool) -> PatchReport:
    roots = _roots(model)
    flag("norms", norms)
    check_module_fields()
    roots = {k: root for k, root in roots.items() if any(map(attention.norms_of, root.modules()))}
    if not roots:
        raise ValueError(
            f"model is a {type(model).__name__}, in which no layer holds a norm named like q_norm, "
            "norm_q or query_layernorm. If it has QK-norm under another name, rename that module; "
            "if as a function, call qknorm.qk_norm in its place"
        )
    unpatch(model)
    report, probe = PatchReport(), Probe()
    with sandbox():
        for prefix, root in roots.items():
            for name, module in list(root.named_modules()):
                full_name = f"{prefix}.{name}".strip(".")
                if attention.norms_of(module):
                    _patch_layer(module, full_name, rotaries_near(root, name), probe, report)
                elif norms and _is_other_norm(name, module):
                    with suppress(Unfusable):
                        plan = norm_classes.find_plan(module, of_heads=False)
                        classes.install(module, norm_classes.methods, plan)
                        report.norms.append(full_name)
    return report


def _is_other_norm(name: str, module: nn.Module) -> bool:
    return "rmsnorm" in type(module).__name__.lower() and not is_norm_name(name.rpartition(".")[2])


def _patch_layer(
    layer: nn.Module, name: str, rotaries: Sequence[nn.Module], probe: Probe, report: PatchReport
) -> None:
    plans = {}
    for norm_name, norm in attention.norms_of(layer).items():
        try:
            plans[norm] = norm_classes.find_plan(norm, of_heads=True)
        except Unfusable as reason:
            report.skipped[name] = f"{norm_name} {reason}"
            return
    for norm, plan in plans.items():
        classes.install(norm, norm_classes.methods, plan)
    report.fused.append(name)
    if (reason_for_rope := _fuse_rope(layer, rotaries, probe)) is not None:
        report._why_norm_only[name] = reason_for_rope


def _fuse_rope(layer: nn.Module, rotaries: Sequence[nn.Module], probe: Probe) -> str | None:
    """Returns the reason if the layer's RoPE must run its own code."""
    plan = reason = None
    try:
        plan = probe.find_plan(layer, rotaries)
    except Unfusable as error:
        reason = str(error)
    if plan is not None or attention.processor_of(layer) is not None:
        classes.install(layer, _layer_methods, plan)
    return reason


def _layer_methods(base: Any) -> dict[str, Any]:
    """A processor that is set later is probed there and then."""

    def set_attribute(self: nn.Module, name: str, value: object) -> None:
        base.__setattr__(self, name, value)
        if name == "processor" and classes.STATE in self.__dict__:
            with sandbox():
                reason = _fuse_rope(self, (), _later_probe)
            if reason is not None:
                warn_unfused(reason)

    return {"forward": attention.forward_method(base.forward), "__setattr__": set_attribute}


def unpatch(model: Any) -> None:
    for module in _modules(model):  # each layer comes before its norms
        if isinstance(plan := module.__dict__.get(classes.STATE), attention.Plan):
            plan.steps.is_retired = True
        classes.remove(module)


def _modules(model: Any) -> Iterator[nn.Module]:
    for root in _roots(model).values():
        yield from root.modules()


def _roots(model: Any) -> dict[str, nn.Module]:
    """The model itself, or those that a diffusers pipeline holds."""
    if isinstance(model, nn.Module):
        return {"": model}
    if not isinstance(components := getattr(model, "components", None), dict):
        raise TypeError(
            f"model must be a torch.nn.Module or a diffusers pipeline, but got {type_name(model)}"
        )
    return {name: part for name, part in components.items() if isinstance(part, nn.Module)}

"""Patching a whole model."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from .._frontends.torch.private import check_module_fields
from .._util.values import flag, type_name
from . import classes, hooks
from .names import ROPE, TABLES, is_norm_name
from .norms import module as norm_module
from .norms.module import NormSite
from .report import PatchReport, warn_unfused
from .rope.attention import (
    Plan,
    code_of,
    forward_method,
    norms_of,
    processor_of,
    writes_in_place,
)
from .rope.dry_run import CANNOT_TELL, OWN_CODE, DryRuns
from .rope.steps import BY_HAND
from .tracing.proxy import Unfusable

_IN_A_HELPER = (
    "its `forward`, or its processor, does not itself call the norms: to fuse any RoPE, move both "
    "calls there"
)


def patch(model: Any, norms: bool) -> PatchReport:
    roots = _roots(model)
    flag("norms", norms)
    check_module_fields()
    roots = {k: root for k, root in roots.items() if any(map(norms_of, root.modules()))}
    if not roots:
        raise ValueError(
            f"model is a {type(model).__name__}, in which no layer holds a norm named like q_norm, "
            "norm_q or query_layernorm. If it has QK-norm under another name, rename that module; "
            "if as a function, call qknorm.qk_norm in its place"
        )
    unpatch(model)
    report, dry_runs = PatchReport(), DryRuns()
    for prefix, root in roots.items():
        for name, module in list(root.named_modules()):
            full_name = f"{prefix}.{name}".strip(".")
            if norms_of(module):
                _patch_layer(module, full_name, dry_runs, report)
            elif norms and _is_other_norm(name, module) and not norm_module.why_not_fusable(module):
                classes.install(module, norm_module.methods, NormSite(copies_input=True))
                report.norms.append(full_name)
    return report


def _is_other_norm(name: str, module: nn.Module) -> bool:
    return "rmsnorm" in type(module).__name__.lower() and not is_norm_name(name.rpartition(".")[2])


def _patch_layer(layer: nn.Module, name: str, dry_runs: DryRuns, report: PatchReport) -> None:
    norms = norms_of(layer)
    for norm_name, norm in norms.items():
        if reason := norm_module.why_not_fusable(norm):
            report.skipped[name] = f"{norm_name} {reason}"
            return
    for norm in norms.values():
        classes.install(norm, norm_module.methods, NormSite(writes_in_place(layer)))
    report.fused.append(name)
    try:
        plan = _install_plan(layer)
    except Unfusable as error:
        report._why_norm_only[name] = str(error)
        return
    if plan is not None:
        reasons = (f"{n} {why}" for n, x in norms.items() if (why := hooks.why_must_be_called(x)))
        if reason := next(reasons, None) or dry_runs.why_not_fused(layer, plan):
            report._why_norm_only[name], plan.warns = reason, reason == CANNOT_TELL


def _install_plan(layer: nn.Module) -> Plan | None:
    """None for a layer without RoPE. Raises `Unfusable` if it may have one that cannot be fused."""
    cls, processor = classes.own_class(layer), processor_of(layer)
    rope_names = frozenset(n for n, x in layer.named_children() if ROPE.search(type(x).__name__))
    if processor is not None:  # which may be swapped for a better one
        classes.install(layer, _layer_methods, None)
    if set(layer.children()) <= set(norms_of(layer).values()):
        raise Unfusable(f"it holds the norms alone, so any RoPE is outside it: {BY_HAND}")
    if not rope_names and not _may_rotate(code_of(layer)):
        return None
    if not hooks.runs_class_forward(layer):
        raise Unfusable("its forward has been replaced: call qknorm.patch before what replaces it")
    processor_class = None if processor is None else type(processor)
    plan = Plan(cls, processor_class, rope_names, writes_in_place(layer), warns=True)
    if not plan.attention.has_rope_call:
        code = code_of(layer)
        raise Unfusable(OWN_CODE if any(map(is_norm_name, code.co_names)) else _IN_A_HELPER)
    classes.install(layer, _layer_methods, plan)
    return plan


def _may_rotate(code: Any) -> bool:
    """Whether anything in the code is named like RoPE or its tables, or it is out of sight."""
    if code is None or not any(map(is_norm_name, code.co_names)):
        return True
    return any(map(TABLES.search, code.co_names + code.co_varnames + code.co_cellvars))


def _layer_methods(base: Any) -> dict[str, Any]:
    def set_attribute(self: nn.Module, name: str, value: object) -> None:
        base.__setattr__(self, name, value)
        if name == "processor" and classes.STATE in self.__dict__:
            try:
                _install_plan(self)
            except Unfusable as reason:
                warn_unfused("a layer's RoPE", str(reason))

    return {"forward": forward_method(base), "__setattr__": set_attribute}


def unpatch(model: Any) -> None:
    for module in _modules(model):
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

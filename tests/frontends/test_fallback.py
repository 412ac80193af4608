"""Plain code never runs in a kernel's place without a word."""

import pkgutil
import warnings
from unittest import mock

import pytest
import torch
from processes import output_of
from torch.testing import assert_close

import qknorm
from qknorm._frontends.torch import fallback, private

X = torch.tensor([[[3.0, 4.0]]])
NORM_X = X / 12.5**0.5


class Tagged(torch.Tensor):
    pass


def with_a_learned_table():
    table = qknorm.RopeTable(cos=torch.ones(1, 1, requires_grad=True), sin=torch.zeros(1, 1))
    return qknorm.qk_norm(X, None, rope=table)[0]


def with_a_second_derivative():
    y = qknorm.rms_norm(x := X.clone().requires_grad_())
    torch.autograd.grad(y.sum(), x, create_graph=True)
    return y


def with_batched_gradients():
    y = qknorm.rms_norm(x := X.clone().requires_grad_())
    torch.autograd.grad(y, x, torch.stack([X, X]), is_grads_batched=True)
    return y


def compiled_vmap():
    torch.compiler.reset()
    return torch.compile(torch.vmap(qknorm.rms_norm), fullgraph=True, backend="eager")(X)


ROUTES = {
    "RopeTable": with_a_learned_table,
    "second derivative": with_a_second_derivative,
    "torch.func": lambda: torch.vmap(qknorm.rms_norm)(X),
    "forward mode": compiled_vmap,
    "subclass": lambda: qknorm.rms_norm(X.as_subclass(Tagged)).as_subclass(torch.Tensor),
    "memory": with_batched_gradients,
}


@pytest.mark.parametrize("reason", ROUTES)
def test_each_route_to_plain_code_warns_once_and_can_be_forbidden(reason, monkeypatch):
    monkeypatch.setattr(fallback, "_announced", set())
    with pytest.warns(RuntimeWarning, match=f"plain tensor code on cpu.* since .*{reason}") as seen:
        for _ in range(2):
            assert_close(ROUTES[reason](), NORM_X)
    assert sum("qknorm" in str(warning.message) for warning in seen) == 1
    with fallback.forbidden(), pytest.raises(Exception, match="would replace the kernel"):
        ROUTES[reason]()


def test_meta_tensors_compute_nothing_and_so_warn_of_nothing():
    with warnings.catch_warnings(action="error"):
        assert qknorm.rms_norm(X.to("meta")).is_meta


def test_an_old_pytorch_runs_plain_code_with_one_warning_and_info_says_so():
    code = """
        import warnings, torch, qknorm
        from qknorm._cli import main
        torch.__version__ = "2.9.1+cu128"
        with warnings.catch_warnings(record=True, action="always") as seen:
            for _ in range(2):
                y = qknorm.rms_norm(torch.full((2,), 300.0, requires_grad=True))
                y.sum().backward()
        print(y.tolist(), [str(w.message) for w in seen if "qknorm" in str(w.message)])
        main(["info"])
    """
    first, *info = output_of(code).splitlines()
    reason = "since PyTorch 2.9.1+cu128 is older than 2.10"
    assert (
        first == f"[1.0, 1.0] ['qknorm runs plain tensor code on cpu, which is slower, {reason}']"
    )
    assert f"CPU tensors:     plain tensor code, {reason}" in info


@pytest.mark.parametrize("name", private.PATHS)
def test_this_pytorch_has_each_private_name(name):
    assert pkgutil.resolve_name(private.PATHS[name]) is not None


def test_this_pytorch_has_each_private_field_of_modules_and_functions():
    private.check_module_fields()
    module = torch.nn.Identity()
    assert not private.has_compiled_forward(module)
    module.forward = torch.compile(module.forward)
    assert private.has_compiled_forward(module)
    public = vars(torch.compiler.assume_constant_result(lambda: None))
    assert vars(private.run_while_compiling(lambda: None)).items() <= public.items()


def test_a_private_name_that_is_gone_has_a_stand_in_or_a_clear_error(monkeypatch):
    gone = dict.fromkeys(("is_tracing", "dispatch_mode_count"), "torch._C:_gone")
    with mock.patch.dict(private.PATHS, gone):
        assert private.is_tracing is torch.jit.is_tracing
        with pytest.raises(ImportError, match=r"qknorm needs torch\._C\._gone, which PyTorch 2"):
            from qknorm._frontends.torch.private import dispatch_mode_count  # noqa: F401
    monkeypatch.setattr(private, "MODULE_FIELDS", ("_gone",))
    with pytest.raises(ImportError, match=r"needs torch\.nn\.Module's _gone"):
        qknorm.patch(torch.nn.Identity())

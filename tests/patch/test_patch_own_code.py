"""People's own modules, and code that does more with its heads than `patch` first saw."""

import copy
import importlib.util
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from patch_models import Rotations, all_fused, largest_error, outcome, random_tensor, randomized
from torch import nn
from torch.nn.functional import scaled_dot_product_attention

import qknorm
from qknorm._patch.report import UnfusedWarning
from qknorm.torch import norm_of

HEADS, HEAD_DIM, TOKENS = 3, 8, 7
X = random_tensor(2, TOKENS, HEADS * HEAD_DIM)
ANGLES = random_tensor(TOKENS, HEAD_DIM // 2, seed=1).repeat(1, 2)
INPUTS = {"x": X, "cos": ANGLES.cos(), "sin": ANGLES.sin()}


def apply_rope(x, cos, sin, sign=1):
    a, b = x.chunk(2, -1)
    return x * cos + sign * torch.cat([-b, a], -1) * sin


class Doubled(torch.autograd.Function):
    """Like a flash attention kernel, this takes real tensors alone."""

    forward = staticmethod(lambda ctx, x: 2 * x)
    backward = staticmethod(lambda ctx, dy: 2 * dy)


class Attention(nn.Module):
    def __init__(self, norm=nn.RMSNorm):
        super().__init__()
        self.head_dim, self.path = HEAD_DIM, None
        self.qkv = nn.Linear(HEADS * HEAD_DIM, 3 * HEADS * HEAD_DIM)
        self.q_norm, self.k_norm = norm(HEAD_DIM), norm(HEAD_DIM)

    def forward(self, x, cos, sin):
        raw_q, raw_k, v = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        raw_q = raw_q.clone()
        q, k = self.q_norm(raw_q), self.k_norm(raw_k)
        match self.path:
            case "a view is written to":
                q[:, :, 1:].mul_(2)
            case "the base of a view is written to":
                base = q
                q = base.transpose(0, 1).transpose(0, 1)
                base *= 2
            case "the part of a copy is written to":
                first = q[:, :, :2]
                q = torch.cat([first, q[:, :, 2:]], 2)
                first.zero_()
            case "the norm's input is written to":
                raw_q[..., 0] = 5
            case "read without gradients":
                with torch.no_grad():
                    self.largest = q.abs().max()
            case "given to an autograd function":
                q = Doubled.apply(q)
            case "kept":
                self.kept = [q]
                q = self.kept[0] if torch.is_tensor(self.kept[0]) else None
            case "scaled by a tensor":
                q = q * self.q_norm.weight
            case "channels reordered":
                q = q[..., [1, 0, *range(2, HEAD_DIM)]]
            case "channels swapped with tokens":
                q = q.transpose(-1, -2).reshape(q.shape)
            case "turned the other way":
                return scaled_dot_product_attention(apply_rope(q, cos, sin, -1), k, v)
            case "scaled":
                q, k = q * 0.5, k * 3
            case "joined":
                q = torch.cat([k[:, :, :3], q[:, :, 3:]], dim=-2)
            case "no RoPE":
                return scaled_dot_product_attention(q, k, v)
        return scaled_dot_product_attention(apply_rope(q, cos, sin), apply_rope(k, cos, sin), v)


def twins(make=Attention):
    own = randomized(make, 0)
    model = copy.deepcopy(own)
    return own, model, qknorm.patch(model)


@pytest.fixture(scope="module")
def patched():
    own, model, report = twins()
    assert (report.fused, report.norm_only) == ([""], [])
    return own, model


class FixedEps(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(size))

    def forward(self, x):
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-5) * (1 + self.scale)


@pytest.mark.parametrize("norm", [nn.RMSNorm, nn.LayerNorm, FixedEps])
def test_a_module_of_ones_own_is_fused_with_its_rope(norm):
    own, model, report = twins(partial(Attention, norm))
    assert (report.fused, report.norm_only) == ([""], [])
    with all_fused(model, [""]), Rotations() as rotations:
        assert largest_error(outcome(model, **INPUTS), outcome(own, **INPUTS)) <= 1e-4
    assert rotations.count == 2


def test_a_norm_that_overflows_in_float16_keeps_doing_so():
    own, model, _ = twins(partial(Attention, FixedEps))
    x = torch.full((2, HEAD_DIM), 300.0, dtype=torch.float16)
    with pytest.warns(UnfusedWarning, match="squares the heads in float16"):
        assert torch.equal(model.half().q_norm(x), own.half().q_norm(x))


def test_a_norm_that_is_called_with_a_keyword_runs_on_the_kernel(patched):
    own, model = patched
    with all_fused(model, [""]):
        found = model.q_norm(x=ANGLES)
    torch.testing.assert_close(found, own.q_norm(x=ANGLES))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_the_default_eps_of_rms_norm_follows_the_dtype(patched, dtype):
    own, model = (copy.deepcopy(each).to(dtype) for each in patched)
    x = 1e-4 * X.unflatten(-1, (HEADS, -1)).to(dtype)
    torch.testing.assert_close(model.q_norm(x), own.q_norm(x))


@pytest.mark.parametrize(
    "path",
    [
        "a view is written to",
        "the base of a view is written to",
        "the part of a copy is written to",
        "the norm's input is written to",
        "read without gradients",
        "given to an autograd function",
        "kept",
        "scaled by a tensor",
        "channels reordered",
        "channels swapped with tokens",
    ],
)
def test_a_path_that_cannot_be_fused_warns_and_gives_the_models_own_result(patched, path):
    own, model = copy.deepcopy(patched)
    own.path = model.path = path
    with torch.set_grad_enabled("input" not in path), pytest.warns(UnfusedWarning):
        run = outcome if torch.is_grad_enabled() else lambda m, **inputs: {"output": m(**inputs)}
        assert largest_error(run(model, **INPUTS), run(own, **INPUTS)) <= 1e-4


@pytest.mark.parametrize(
    ("path", "calls"), [("turned the other way", 1), ("scaled", 2), ("joined", 3), ("no RoPE", 0)]
)
def test_another_path_that_can_be_fused_is(patched, path, calls):
    own, model = copy.deepcopy(patched)
    own.path = model.path = path
    with all_fused(model, [""]), Rotations() as rotations:
        assert largest_error(outcome(model, **INPUTS), outcome(own, **INPUTS)) <= 1e-4
    assert rotations.count == calls


def test_tables_whose_pairs_differ_are_read_whole(patched):
    own, model = patched
    inputs = INPUTS | {"sin": random_tensor(TOKENS, HEAD_DIM, seed=2)}
    with all_fused(model, [""]):
        assert largest_error(outcome(model, **inputs), outcome(own, **inputs)) <= 1e-5


def test_tables_that_are_trained_get_their_gradient(patched):
    def gradient(model):
        cos = INPUTS["cos"].clone().requires_grad_()
        return torch.autograd.grad(model(**INPUTS | {"cos": cos}).square().sum(), cos)

    with pytest.warns(UnfusedWarning, match="need a gradient"):
        torch.testing.assert_close(*map(gradient, patched))


def test_wider_tables_widen_the_result_as_they_do_in_the_models_own_code(patched):
    class Heads(Attention):
        def forward(self, x, cos, sin):
            q = self.q_norm(self.qkv(x).unflatten(-1, (-1, HEAD_DIM)).transpose(1, 2))
            return apply_rope(q, cos, sin)

    own, model, report = twins(Heads)
    assert report.norm_only == []
    for tables in (torch.float32, torch.bfloat16):
        inputs = {k: x.to(torch.bfloat16 if k == "x" else tables) for k, x in INPUTS.items()}
        with all_fused(model, [""]):
            assert model.bfloat16()(**inputs).dtype == own.bfloat16()(**inputs).dtype == tables


class Rotary(nn.Module):
    def forward(self, x, cos, sin):
        return apply_rope(x, cos, sin)


class Spellings(Attention):
    def __init__(self):
        super().__init__()
        self.rotary = Rotary()

    def project(self, x):
        return self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)

    def _apply_rope(self, x, cos, sin):
        return apply_rope(x, cos, sin)


class RopeAsMethod(Spellings):
    def forward(self, x, cos, sin):
        return self._apply_rope(self.q_norm(self.project(x)[0]), cos, sin)


class RopeAsModule(Spellings):
    def forward(self, x, cos, sin):
        return self.rotary(self.q_norm(self.project(x)[0]), cos, sin)


class RopeFirst(Spellings):
    def forward(self, x, cos, sin):
        q, k, v = self.project(x)
        q, k = apply_rope(q, cos, sin), apply_rope(k, cos, sin)
        return scaled_dot_product_attention(self.q_norm(q), self.k_norm(k), v)


@pytest.mark.parametrize(("make", "calls"), [(RopeAsMethod, 1), (RopeAsModule, 1), (RopeFirst, 2)])
def test_other_spellings_of_rope_are_fused_in_a_copy_too(make, calls):
    own, model, report = twins(make)
    assert report.norm_only == []
    for each in (model, copy.deepcopy(model)):
        with all_fused(each, [""]), Rotations() as rotations:
            assert largest_error(outcome(each, **INPUTS), outcome(own, **INPUTS)) <= 1e-4
        assert rotations.count == calls


@pytest.mark.parametrize("order", [(0, 2, 1, 3), (0, 1, 3, 2)])
def test_a_norm_that_runs_alone_keeps_the_layout_that_its_own_code_gives(order):
    own, model, _ = twins(partial(Attention, FixedEps))
    x = random_tensor(2, HEAD_DIM, HEAD_DIM, HEAD_DIM).permute(order)
    with all_fused(model, [""]):
        found = model.k_norm(x)
    torch.testing.assert_close(found, own.k_norm(x), check_stride=True)


class Inline(Attention):
    def forward(self, x, cos, sin):
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        q, k = (y * cos + y.flip(-1) * sin for y in (self.q_norm(q), self.k_norm(k)))
        return scaled_dot_product_attention(q, k, v)


def test_where_rope_cannot_be_fused_the_norms_are_and_the_report_says_so():
    own, model, report = twins(Inline)
    assert (report.fused, report.norm_only, report.skipped) == ([""], [""], {})
    assert "Norms alone, without RoPE, in the model: its RoPE is not one function" in str(report)
    with all_fused(model, [""]):
        assert largest_error(outcome(model, **INPUTS), outcome(own, **INPUTS)) <= 1e-4


SOURCE = """
class Layer(Attention):
    def forward(self, x, cos, sin):
        q = self.q_norm(self.qkv(x).unflatten(-1, (-1, 8)).transpose(1, 2))
        return apply_rope(q, cos, sin) * 2 if self.path else apply_rope(q, cos, sin)
"""


@pytest.mark.parametrize("on_disk", [SOURCE, SOURCE.replace("* 2", "+ 2"), None])
def test_only_the_source_of_the_running_code_is_used(tmp_path, on_disk):
    (path := tmp_path / "layer.py").write_text(SOURCE)
    spec = importlib.util.spec_from_file_location("layer", path)
    module = importlib.util.module_from_spec(spec)
    vars(module).update(Attention=Attention, apply_rope=apply_rope)
    spec.loader.exec_module(module)
    path.unlink() if on_disk is None else path.write_text(on_disk)
    own, model, report = twins(module.Layer)
    assert ("source code cannot be read" in str(report)) == (on_disk != SOURCE)
    own.path = model.path = "doubled"
    assert largest_error(outcome(model, **INPUTS), outcome(own, **INPUTS)) <= 1e-4


def test_a_thread_may_run_the_model_while_it_is_patched_and_unpatched(patched):
    own, model = copy.deepcopy(patched)
    expected = own(**INPUTS)

    def patch_again():
        for _ in range(3):
            assert qknorm.patch(model).norm_only == []
            qknorm.unpatch(model)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    try:
        with ThreadPoolExecutor(1) as pool:
            patching = pool.submit(patch_again)
            while not patching.done():
                assert (model(**INPUTS) - expected).abs().max() < 1e-5
            patching.result()
    finally:
        sys.setswitchinterval(interval)


@pytest.mark.parametrize("change", [qknorm.patch, qknorm.unpatch])
def test_a_call_that_is_under_way_when_the_patch_changes_ends_well(patched, change):
    own, model = copy.deepcopy(patched)

    def interrupt(*_):
        change(model)

    model.qkv.register_forward_hook(interrupt)
    with warnings.catch_warnings(action="error"):
        torch.testing.assert_close(model(**INPUTS), own(**INPUTS))


def test_qknorms_own_layers_are_said_to_need_no_patch():
    with torch.device("meta"):
        layer = qknorm.torch.Attention(qknorm.preset("gemma3-270m")[0])
    assert "already runs on qknorm" in qknorm.patch(layer).skipped[""]


def test_norm_of_sees_through_the_patch(patched):
    assert norm_of(patched[1].q_norm) == qknorm.Norm(eps=2**-23, weight_offset=0)
    assert norm_of(FixedEps(8)) == qknorm.Norm(eps=1e-5)

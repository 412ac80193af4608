"""A call like an earlier one skips validation, and must behave as if it had not."""

import weakref
from fractions import Fraction
from unittest import mock

import numpy as np
import pytest
import torch
from backends import NumPy, map_arrays
from cases import random_call
from oracle import check_forward
from torch.testing import assert_close
from torch_backends import Torch, to_torch

import qknorm
from qknorm._frontends.torch import direct, private

FRAMEWORKS = [NumPy("numpy"), Torch("torch")]


@pytest.mark.parametrize("framework", FRAMEWORKS, ids=repr)
def test_a_call_with_equal_settings_is_not_validated_again(framework):
    framework.forward(**random_call(rope=qknorm.Rope(base=77))[0])
    arguments, _ = random_call(rope=qknorm.Rope(base=77), seed=1)
    with mock.patch("qknorm._op.check_qk_norm", side_effect=AssertionError):
        check_forward(framework.forward(**arguments), arguments)
        with pytest.raises(AssertionError):  # a call that is new does reach the mock
            framework.forward(**arguments | {"rope": qknorm.Rope(base=77.125)})


@pytest.mark.parametrize("framework", FRAMEWORKS, ids=repr)
def test_calls_that_differ_in_one_setting_each_get_their_own_result(framework):
    arguments, _ = random_call()
    changes = [
        *({"query_scale": scale} for scale in (*range(40), 0.5, Fraction(1, 3))),
        *({"rope": qknorm.Rope(**field)} for field in ({"base": 9}, {"interleaved": True})),
        *({"norm": qknorm.Norm(**field)} for field in ({"eps": 1}, {"weight_offset": 0})),
    ]
    for change in changes * 2:
        check_forward(framework.forward(**arguments | change), arguments | change)


def test_tables_that_differ_in_their_pairing_each_get_their_own_result():
    for interleaved in (False, True, False):
        arguments, _ = random_call(rope=qknorm.Rope(interleaved=interleaved), table=True)
        check_forward(qknorm.qk_norm(**arguments), arguments)


@pytest.mark.parametrize("equal", [True, np.ones(1), 1 + 0j])
def test_a_wrong_type_is_refused_though_it_equals_a_valid_value(equal):
    x = np.ones((1, 1, 4))
    for valid in (1, 1.0):
        qknorm.qk_norm(x, x, query_scale=valid), qknorm.rms_norm(x, eps=valid)
    with pytest.raises(TypeError, match="query_scale must be a number"):
        qknorm.qk_norm(x, x, query_scale=equal)
    with pytest.raises(TypeError, match="eps must be a number"):
        qknorm.rms_norm(x, eps=equal)


def test_a_repeated_call_follows_the_grad_mode_and_its_arguments():
    x, weight, out = torch.randn(3, 8), torch.randn(8), torch.empty(3, 8)
    for _ in range(2):
        assert not qknorm.rms_norm(x, weight.requires_grad_(False)).requires_grad
        qknorm.rms_norm(x, weight, out=out)
        assert qknorm.rms_norm(x, weight.requires_grad_()).requires_grad
        with torch.no_grad():
            assert not qknorm.rms_norm(x, weight).requires_grad
            qknorm.rms_norm(x, weight, out=out)
        with torch.inference_mode():
            assert qknorm.rms_norm(x, weight).is_inference()
        with pytest.raises(ValueError, match="out= does not work with autograd"):
            qknorm.rms_norm(x, weight, out=out)
    assert out._version == 4


def test_a_repeated_backward_pass_gives_the_gradients_that_are_needed_now():
    given = torch.randn(2, 2, 8), torch.randn(2, 1, 8), torch.randn(8), torch.randn(8)

    def formula(*tensors):
        norm = torch.nn.functional.rms_norm
        return [norm(x, (8,), 1 + w, 1e-6) for x, w in zip(tensors[:2], tensors[2:], strict=True)]

    def gradients(stage, needs, used):
        leaves = [x.clone().requires_grad_(i in needs) for i, x in enumerate(given)]
        ys = stage(*leaves)
        sum((ys[side] * given[side].cos()).sum() for side in used).backward()
        return [x.grad for x in leaves]

    everything = (0, 1, 2, 3)
    passes = [(everything, (0, 1)), ((0, 3), (0, 1)), ((2,), (0, 1)), (everything, (1,))]
    for choice in passes * 2:
        assert_close(gradients(qknorm.qk_norm, *choice), gradients(formula, *choice))


@pytest.mark.parametrize("wrap", [np.array, lambda x: to_torch(x).clone()])
def test_no_array_is_kept_alive(wrap):
    arguments = map_arrays(wrap, random_call(tokens=(7, 3), table=True)[0])
    results = qknorm.qk_norm(**arguments)
    qknorm.qk_norm(**arguments, out=results)
    arrays = [weakref.ref(x) for x in (*results, arguments["q"], arguments["rope"].cos)]
    del arguments, results
    assert [array() for array in arrays] == [None] * 4


@pytest.mark.parametrize("allocate", [private.empty_strided_cpu, private._empty_strided])
@pytest.mark.parametrize("shape", [(5,), (2, 1, 3), (2, 0, 3)])
def test_results_are_ordinary_contiguous_tensors(monkeypatch, allocate, shape):
    monkeypatch.setattr(direct, "empty_strided_cpu", allocate)
    x = torch.ones(shape[::-1]).permute(*reversed(range(len(shape))))
    with torch.device("meta"):
        y = qknorm.rms_norm(x, eps=Fraction(3))  # a call with a Fraction is never remembered
    assert_close(y, torch.full(shape, 0.5), check_stride=True)
    assert y.resize_(100).numel() == 100


@pytest.mark.parametrize(
    ("swapped", "data", "error", "message"),
    [
        (1, torch.empty(0), ValueError, r"weight has shape \(0,\)"),
        (1, torch.ones(8).half(), TypeError, "weight has dtype float16"),
        (0, torch.ones(9000, 8), ValueError, r"the gradient of x has shape \(3, 8\)"),
    ],
)
def test_a_tensor_swapped_before_the_backward_pass_is_refused(swapped, data, error, message):
    leaves = torch.randn(3, 8, requires_grad=True), torch.randn(8, requires_grad=True)
    qknorm.rms_norm(*leaves).backward(torch.ones(3, 8))
    y = qknorm.rms_norm(*leaves)
    leaves[swapped].data = data
    with pytest.raises(error, match=message):
        y.backward(torch.ones(3, 8))

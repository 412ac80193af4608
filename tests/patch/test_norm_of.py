"""`norm_of` gives the settings under which the op computes what a module does."""

import pytest
import torch
from torch import nn

import qknorm
from qknorm.torch import norm_of


class OnePlus(nn.RMSNorm):
    def forward(self, x):
        return nn.functional.rms_norm(x, self.normalized_shape, 1 + self.weight, self.eps)


@pytest.mark.parametrize(
    ("module", "settings"),
    [
        (nn.RMSNorm(8), {"eps": 2**-23}),
        (nn.RMSNorm(8, dtype=torch.bfloat16, device="meta"), {"eps": 2**-23}),
        (nn.RMSNorm(8, dtype=torch.float64), {"eps": 2**-52}),
        (nn.RMSNorm((3, 8), 1e-3), {"eps": 1e-3, "extent": "projection"}),
        (nn.LayerNorm(8), {"kind": "layer", "eps": 1e-5}),
        (nn.LayerNorm(8, elementwise_affine=False), {"kind": "layer", "eps": 1e-5}),
        (OnePlus(8, 1e-3), {"eps": 1e-3, "weight_offset": 1}),
    ],
)
def test_it_gives_the_norm_that_a_module_computes(module, settings):
    assert norm_of(module) == qknorm.Norm(**{"weight_offset": 0} | settings)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_the_op_then_matches_the_module_where_eps_counts(dtype):
    torch.manual_seed(0)
    module, q = nn.RMSNorm(8, dtype=dtype), 1e-4 * torch.randn(5, 3, 8, dtype=dtype)
    nn.init.normal_(module.weight)
    found, _ = qknorm.qk_norm(q, None, module.weight, norm=norm_of(module))
    torch.testing.assert_close(found, module(q))
    assert module.eps is None


def test_what_is_no_norm_is_refused():
    for module in (nn.Linear(8, 8), nn.GroupNorm(2, 8), nn.Identity()):
        with pytest.raises(ValueError, match=f"{type(module).__name__} is no RMSNorm or LayerNorm"):
            norm_of(module)
    with pytest.raises(TypeError, match=r"module must be a torch\.nn\.Module, but got type"):
        norm_of(nn.RMSNorm)

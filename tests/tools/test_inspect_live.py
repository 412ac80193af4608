"""inspect on a PyTorch model in memory. test_check_families.py has each transformers family."""

from dataclasses import replace

import patch_models
import pytest
import safetensors.torch
import torch
from checkpoints import kinds
from torch import nn

import qknorm
from qknorm import Norm, Rope
from qknorm.torch import Block, QKNorm


def stack(*layers):
    return nn.ModuleDict({"blocks": nn.ModuleList(nn.ModuleDict({"qk": x}) for x in layers)})


def weighted(module, q, k):
    for norm, weight in ((module.q_norm, q), (module.k_norm, k)):
        norm.weight.data = torch.tensor(weight, dtype=torch.float32)
    return module


Q, K = [3, 1, 1, 1], [1, 1, 2, 1]
PLAIN = Norm(weight_offset=0)


@pytest.mark.parametrize(
    ("settings", "bound"),
    [
        ({"rope": Rope(), "norm": PLAIN}, 4 * 3 * 2),
        ({"rope": Rope(), "query_scale": -0.5}, 4 * 4 * 3 / 2),
        ({"rope": Rope(interleaved=True), "norm": PLAIN}, 4 * 3),
        ({"rope": Rope(magnitude=2), "norm": PLAIN}, 4 * 3 * 2 * 4),
        ({"rope": Rope(), "norm": replace(PLAIN, after_rope=True)}, 4 * 3),
        ({"norm": PLAIN}, 4 * 3 * 2),  # each call may bring a table, with any pairs
    ],
)
def test_a_model_on_our_module_has_a_bound(settings, bound):
    module = weighted(QKNorm(head_dim=4, **settings), Q, K)
    for model in (module, stack(module), torch.compile(stack(module, module))):
        report = qknorm.inspect(model)
        assert {layer.bound for layer in report.layers} == {bound}
        assert report.warnings == report.notes == ()


def test_layers_may_differ_in_their_norms():
    first, second = (QKNorm(head_dim=4, norm=norm, rope=Rope()) for norm in (PLAIN, Norm()))
    report = qknorm.inspect(stack(weighted(first, Q, K), nn.Identity(), weighted(second, Q, K)))
    assert [(x.index, x.bound) for x in report.layers] == [(0, 4 * 3 * 2), (2, 4 * 4 * 3)]


def test_our_blocks_are_compared_with_their_saved_weights_and_each_other(tmp_path):
    config = replace(qknorm.preset("gemma3-4b")[0], embed_dim=8, hidden_dim=8)
    model = nn.ModuleList([Block(config)]).bfloat16()
    safetensors.torch.save_file(model.state_dict(), tmp_path / "a.safetensors")
    report = qknorm.inspect(model, against=tmp_path / "a.safetensors")
    assert report.layers[0].bound == 16 and report.differences == ()
    other = nn.ModuleList([Block(replace(config, norm=Norm(eps=1e-5), query_scale=1))])
    assert kinds(qknorm.inspect(model, against=other).differences) == [
        ("eps", ()),
        ("query_scale", (0,)),
    ]


def test_a_norm_is_asked_what_it_adds_to_its_weight():
    model = patch_models.build("gemma3")
    before = qknorm.inspect(model)
    for layer in model.model.layers:
        for name in ("q_norm", "k_norm"):
            norm = nn.RMSNorm(16, 1e-6)
            norm.weight.data = 1 + getattr(layer.self_attn, name).weight.data
            setattr(layer.self_attn, name, norm)
    qknorm.patch(model)
    after = qknorm.inspect(model)
    assert (before.weight_offset, after.weight_offset) == (1, 0) and before.layers == after.layers


def test_an_unknown_model_has_multipliers_and_no_bound():
    attention = nn.ModuleDict({"norm_q": nn.LayerNorm(4), "norm_k": nn.LayerNorm(4)})
    report = qknorm.inspect(stack(attention))
    assert (report.weight_offset, report.layers[0].q_range) == (0, (1, 1))
    assert kinds(report.notes) == [("no_bound", (0,))]


def test_weights_without_values_are_refused():
    freed = stack(nn.ModuleDict({"q_norm": nn.RMSNorm(4)}))
    next(freed.parameters()).untyped_storage().resize_(0)
    for model in (freed, QKNorm(head_dim=4).to("meta")):
        with pytest.raises(ValueError, match=r"q_norm\.weight holds no values"):
            qknorm.inspect(model)


def test_our_module_without_weights_has_a_bound():
    settings = {"head_dim": 4, "num_heads": 4, "num_kv_heads": 1}
    for extent, bound in (("head", 4), ("projection", 8)):
        module = QKNorm(norm=Norm(extent=extent), weights=False, **settings)
        report = qknorm.inspect(stack(module))
        assert report.layers[0].bound == bound and report.warnings == ()

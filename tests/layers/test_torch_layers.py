"""What is particular to the PyTorch layers."""

import copy
from functools import partial

import pytest
import torch
from layer_cases import assert_close, block_by_the_book, small_config
from processes import linux_only, output_of
from torch.utils.flop_counter import FlopCounterMode
from transformers import Gemma3TextConfig, Gemma3TextModel

import qknorm
from qknorm._kernels.cpu import kernel


def by_the_book(block, x, **options):
    params = qknorm.flax.params_from_torch(block.state_dict(), block.config)
    return block_by_the_book(block.config, params, x, torch.arange(x.shape[1]), **options)


@pytest.mark.parametrize("kind", ["sliding_attention", "full_attention"])
def test_the_block_equals_transformers_at_270m_size_past_the_window(kind, tmp_path):
    sizes = {"hidden_size": 640, "intermediate_size": 2048, "sliding_window": 512, "vocab_size": 8}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 1}
    theirs = Gemma3TextConfig(**sizes, **heads, num_hidden_layers=1, layer_types=[kind])
    theirs.save_pretrained(tmp_path)
    (config,) = qknorm.load_config(tmp_path)
    assert config == qknorm.preset("gemma3-270m")[5 * (kind == "full_attention")]

    model, block = Gemma3TextModel(theirs), qknorm.torch.Block(config)
    layer, model.norm = model.layers[0], torch.nn.Identity()
    for name, weight in block.named_parameters():
        if "norm" in name:
            torch.nn.init.normal_(weight, std=0.3)
    layer.load_state_dict(block.state_dict(), strict=True)
    block = qknorm.torch.Block(config)
    block.load_state_dict(layer.state_dict(), strict=True)

    x, dy = torch.randn(1, 1100, 640, requires_grad=True), torch.randn(1, 1100, 640)
    results = []
    for module, y in (
        (block, block(x, torch.arange(1100))),
        (layer, model(inputs_embeds=x, use_cache=False).last_hidden_state),
    ):
        weights = [weight for _, weight in sorted(module.named_parameters())]
        results.append([y.detach(), *torch.autograd.grad(y, [x, *weights], dy)])
    for ours, expected in zip(*results, strict=True):
        assert_close(ours, expected, 1e-4)


def test_a_decode_step_writes_its_key_straight_into_the_cache(monkeypatch):
    layer, targets = qknorm.torch.Attention(small_config(window=3)), []

    def spy(run, operands, out, *rest):
        if (results := run(operands, out, *rest)) is not None:
            targets.append(out[1])
        return results

    for name in ("run", "lookup_and_run"):
        monkeypatch.setattr(kernel, name, partial(spy, getattr(kernel, name)))
    cache = layer.init_cache(1, 100)
    with torch.inference_mode():
        for t in range(5):
            layer(torch.randn(1, 1, 12), torch.tensor([t]), cache=cache)
    assert [x.data_ptr() for x in targets] == [cache.key[:, t % 3].data_ptr() for t in range(5)]


def test_a_cache_works_with_gradients_on_and_holds_no_graph():
    block, x = qknorm.torch.Block(small_config(window=4)), torch.randn(2, 7, 12)
    cache = block.init_cache(2, 7)
    y = torch.cat([block(x[:, p], p, cache=cache) for p in torch.arange(7).split([5, 1, 1])], 1)
    y.sum().backward()
    assert not cache.key.requires_grad
    assert_close(y.detach(), by_the_book(block, x))


def test_a_copy_of_a_cache_goes_its_own_way():
    block, x = qknorm.torch.Block(small_config()), torch.randn(1, 4, 12)
    cache = block.init_cache(1, 4)
    with torch.no_grad():
        block(x[:, :3], torch.arange(3), cache=cache)
        block(-x[:, 3:], torch.tensor([3]), cache=copy.deepcopy(cache))
        assert_close(block(x[:, 3:], torch.tensor([3]), cache=cache), by_the_book(block, x)[:, 3:])


@pytest.mark.parametrize("soft_cap", [None, 5.0])
def test_the_block_compiles_whole_and_runs_under_autocast(soft_cap):
    block = qknorm.torch.Block(small_config(window=4, soft_cap=soft_cap))
    x, positions, mask = torch.randn(2, 140, 12), torch.arange(140), torch.rand(2, 140) > 0.2
    expected = by_the_book(block, x, mask=mask.numpy())
    compiled = torch.compile(block, fullgraph=True, backend="aot_eager")
    assert_close(compiled(x, positions, mask=mask).detach(), expected)
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(block(x, positions, mask=mask).detach(), expected, 0.05)


def test_a_local_layers_work_grows_linearly():
    def operations(tokens):
        with torch.device("meta"), FlopCounterMode(display=False) as counter:
            layer = qknorm.torch.Attention(qknorm.preset("gemma3-270m")[0])
            layer(torch.empty(1, tokens, 640), torch.arange(tokens)).sum().backward()
        return counter.get_total_flops()

    assert operations(32_768) == 8 * operations(4096) > 0


@linux_only
@pytest.mark.xdist_group("large")
@pytest.mark.parametrize(
    "code",
    [
        """
        import torch
        with torch.no_grad():
            y = qknorm.torch.Block(config)(torch.randn(1, n, 640), torch.arange(n)).numpy()
        """,
        """
        import jax, jax.numpy as jnp
        block, x = qknorm.flax.Block(config), jax.random.normal(jax.random.key(0), (1, n, 640))
        variables = jax.jit(block.init)(jax.random.key(1), x[:, :1], jnp.arange(1))
        y = jax.jit(block.apply)(variables, x, jnp.arange(n))
        """,
    ],
    ids=["torch", "flax"],
)
def test_a_local_layer_runs_32768_tokens_in_under_2_gb(code):
    start = """
        import numpy, qknorm
        config, n = qknorm.preset("gemma3-270m")[0], 32_768
    """
    end = """
        assert numpy.isfinite(y).all()
        print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
    """
    assert 1024 * int(output_of(start + code + end)) < 2e9

"""What a measured step asks of a device: its waits, its memory and its work.

Meta tensors stand for a GPU's. They take the same code, and any read of a value raises.
"""

from collections import Counter
from contextlib import nullcontext
from weakref import finalize

import pytest
import torch
import transformers
from torch import nn
from torch.nn.attention.flex_attention import create_block_mask
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention
from torch.utils._python_dispatch import TorchDispatchMode
from watched_models import GPT

import qknorm
from qknorm._monitor import call, watch
from qknorm.torch._observe import announce

pytestmark = pytest.mark.filterwarnings("error:qknorm.monitor")


class Costs(TorchDispatchMode):
    """Of the measuring alone."""

    def __init__(self):
        super().__init__()
        self.logits = self.products = self.held = self.peak = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func is torch.ops.aten.bmm.default:
            self.logits, self.products = self.logits + result.numel(), self.products + 1
        is_new = not any(each.alias_info for each in func._schema.returns)
        if is_new and isinstance(result, torch.Tensor) and func.__name__ != "_unsafe_view.default":
            self._hold(result.untyped_storage().nbytes())
            finalize(result.untyped_storage(), self._hold, -result.untyped_storage().nbytes())
        return result

    def _hold(self, size):
        self.held += size
        self.peak = max(self.peak, self.held)


@pytest.fixture
def costs(monkeypatch):
    costs = Costs()
    monkeypatch.setattr(watch, "disable_current_modes", lambda: costs)
    return costs


@pytest.fixture
def waits(monkeypatch):
    """Counts the copies to the host, by dtype. Each gives ones."""
    counts = Counter()

    def to_host(x):
        counts[x.dtype] += 1
        return torch.ones(x.shape, dtype=x.dtype, device="cpu")

    monkeypatch.setattr(torch.Tensor, "is_meta", False)
    monkeypatch.setattr(torch.Tensor, "cpu", to_host)
    # Meta tensors lack these two, which read no values.
    monkeypatch.setattr(torch.Tensor, "is_set_to", lambda x, y: x is y)
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())
    return counts


class Layers(nn.Module):
    def __init__(self, attend, layers=1):
        super().__init__()
        self.attend, self.count = attend, layers

    def forward(self, *args):
        for _ in range(self.count):
            self.attend(*args)


def flex(mask, score_mod=None):
    """What a call of the fused kernel tells the monitor."""

    def attend(q, k):
        given = {"query": q, "key": k, "value": k, "scale": None, "fused": True}
        announce("FlexAttention", given | {"block_mask": mask, "score_mod": score_mod})

    return attend


def observed(**options):
    return lambda q, k: qknorm.torch.observe(q, k, scale=None, **options)


def llama(attention):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=2, vocab_size=32)
    return transformers.AutoModel.from_config(config, attn_implementation=attention)


def ids():
    return torch.ones(2, 2100, dtype=torch.long)


def matrix():
    return torch.zeros(2, 1, 2100, 2100)


def varlen(q, k):
    starts, x = q.new_zeros(5, dtype=torch.int32), q[0].transpose(0, 1)
    varlen_attn(x, x, x, starts, starts, 600, 600)


def with_heads(attend):
    return Layers(attend, 3), [torch.ones(1, 2, 2100, 8)] * 2, {}


RUNS = {
    "causal": lambda: with_heads(lambda q, k: scaled_dot_product_attention(q, k, k, None, 0, True)),
    "padded": lambda: (GPT(), [ids()], {}),
    "varlen": lambda: with_heads(varlen),
    "score mod": lambda: with_heads(flex(None, lambda score, b, h, i, j: score + i - j)),
    "multihead": lambda: (
        nn.TransformerEncoderLayer(16, 2, 16, batch_first=True),
        [torch.ones(2, 2100, 16)],
        {"src_key_padding_mask": ids() == 0},
    ),
    "ours": lambda: (
        qknorm.torch.Attention(qknorm.preset("gemma3-270m")[0]),
        [torch.ones(2, 2100, 640), torch.arange(2100)],
        {"mask": ids() != 0},
    ),
    "transformers": lambda: (llama("eager"), [ids(), matrix()], {}),
}


@pytest.mark.parametrize("run", RUNS)
def test_a_step_waits_for_the_device_once(run, waits):
    with torch.device("meta"):
        model, args, options = RUNS[run]()
    optimizer = torch.optim.SGD([torch.zeros(1)])
    with qknorm.monitor(model, optimizer=optimizer) as m:
        for _ in range(2):
            model(*args, **options)
        assert not waits
        optimizer.step()
    assert waits.total() == 1 and m.records[0].layers


def test_a_block_mask_is_read_once_for_all_layers_and_steps_until_it_changes(waits):
    mask = create_block_mask(lambda b, h, i, j: i >= j, None, None, 2100, 2100, "cpu").to("meta")
    model, q = Layers(flex(mask), 3), torch.ones(1, 2, 2100, 8, device="meta")
    with qknorm.monitor(model):
        for _ in range(2):
            model(q, q)
        assert waits == {torch.float32: 2, torch.bool: 1}
        mask.kv_num_blocks.zero_()
        model(q, q)
        assert waits == {torch.float32: 3, torch.bool: 2}


def measure(attend, q, k):
    with qknorm.monitor(model := Layers(attend)) as m:
        model(q, k)
    assert m.records[0].layers


MODS = {"causal": observed(is_causal=True), "alibi": flex(None, lambda s, b, h, i, j: s + i - j)}


@pytest.mark.parametrize("attend", MODS)
def test_on_a_device_16384_tokens_take_few_blocks_within_the_budget(attend, costs, waits):
    q, k = (torch.ones(1, h, 16_384, 128, dtype=torch.bfloat16, device="meta") for h in (8, 2))
    measure(MODS[attend], q, k)
    assert call.DEVICE_BUDGET / 4 < costs.peak - 4 * k.numel() <= call.DEVICE_BUDGET
    assert costs.products <= (40 if attend == "causal" else 130)


@pytest.mark.parametrize("attend", [*MODS, "additive"])
def test_on_the_cpu_memory_stays_within_the_budget(attend, costs, monkeypatch):
    monkeypatch.setattr(call, "CPU_BUDGET", 12 << 20)
    q, k = torch.randn(1, 4, 1500, 8), torch.randn(1, 2, 1500, 8)
    measure(MODS.get(attend) or observed(attn_mask=torch.randn(4, 1500, 1500)), q, k)
    assert call.CPU_BUDGET / 12 < costs.peak <= call.CPU_BUDGET / 3


def near(b, h, i, j):
    return (i >= j) & ((i - j < 64) | (j < 4))


@pytest.mark.parametrize("mask", ["causal", "matrix", "blocks"])
def test_blocks_that_the_mask_hides_whole_are_skipped(mask, costs):
    q, seen = torch.randn(1, 1, 2048, 8), torch.ones(2048, 2048, dtype=torch.bool)
    attend, share = {
        "causal": (observed(is_causal=True), 0.54),
        "matrix": (observed(attn_mask=seen.tril().triu(-63)), 0.1),
        "blocks": (flex(create_block_mask(near, None, None, 2048, 2048, "cpu")), 0.19),
    }[mask]
    measure(attend, q, q)
    assert 0 < costs.logits < share * seen.numel()


def test_on_a_device_packed_sequences_cost_no_more_than_the_longest_allows(costs, waits):
    with torch.device("meta"):
        measure(varlen, *[torch.ones(1, 1, 65_536, 8)] * 2)
    assert costs.logits < 65_536 * (1024 + 2 * 600)

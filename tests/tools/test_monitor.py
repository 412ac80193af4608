"""The monitor on our own layers, against the whole attention matrix in NumPy."""

import copy
import json
import pickle
import signal
import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from processes import linux_only, run_python
from torch import nn
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from watched_models import assert_figures, one_record, whole_matrix

import qknorm
from qknorm import LayerConfig, Rope
from qknorm._monitor import call
from qknorm.torch import Attention, Block, QKNorm

pytestmark = pytest.mark.filterwarnings("error:qknorm.monitor")

SAMPLE = Path(__file__).parents[1] / "formats" / "monitor-v1.jsonl"
CONFIG = LayerConfig(
    embed_dim=16,
    hidden_dim=16,
    num_heads=4,
    num_kv_heads=2,
    head_dim=8,
    query_scale=0.4,
    rope=Rope(),
)
T = 150  # more than one block of rows
POSITIONS = torch.arange(T)
BEHIND = np.subtract.outer(np.arange(T), np.arange(T))
CAUSAL = np.broadcast_to(BEHIND >= 0, (2, T, T))
REAL = torch.stack([POSITIONS >= 70, POSITIONS < 90])
BOTH_REAL = (REAL[:, :, None] & REAL[:, None]).numpy()


def randomised(module):
    for weight in module.parameters():
        nn.init.normal_(weight, std=0.5)
    return module


def expected(layer, x, seen, norms=None):
    """`seen` is `[B, T, T]`. `norms` is the module that holds the config and the norms."""
    norms = norms or layer
    config = norms.config
    q, k = (
        (x.double() @ p.weight.double().T).detach().unflatten(-1, (-1, 8)).numpy()
        for p in (layer.q_proj, layer.k_proj)
    )
    weights = [n and n.weight.detach().double().numpy() for n in (norms.q_norm, norms.k_norm)]
    q, k = qknorm.reference.qk_norm(
        q, k, *weights, rope=config.rope, positions=np.arange(T), norm=config.norm
    )
    k = k.repeat(2, axis=2)
    logits = np.einsum("bthd,bshd->hbts", q, k) * config.query_scale
    cap, queries, keys = config.soft_cap, seen.any(2), seen.any(1)
    scores = np.where(seen, logits if cap is None else cap * np.tanh(logits / cap), -np.inf)
    p = torch.from_numpy(scores[:, queries]).softmax(-1)
    return [
        logits[:, seen].max(-1),
        torch.special.entr(p).sum(-1).mean(-1).numpy(),
        np.sqrt((q[queries] ** 2).mean((0, 2))),
        np.sqrt((k[keys] ** 2).mean((0, 2))),
    ]


def measured(model, *args, **kwargs):
    with qknorm.monitor(model) as m:
        model(*args, **kwargs)
    (heads,) = m.records[0].layers.values()
    return heads


def close(heads, figures, rtol=2e-5):
    np.testing.assert_allclose(np.array(heads), np.array(figures), rtol=rtol)


class Stack(nn.Module):
    def __init__(self, config=CONFIG, wrap=lambda block, *args: block(*args)):
        super().__init__()
        self.blocks = nn.ModuleList(randomised(Block(config)) for _ in range(2))
        self.wrap = wrap

    def forward(self, x):
        for block in self.blocks:
            x = self.wrap(block, x, POSITIONS[: x.shape[1]])
        return x


def short():
    return torch.randn(1, 5, 16)


@pytest.mark.parametrize(
    "change", [{}, {"window": 9}, {"norm": None}, {"norm": None, "soft_cap": 3.0}], ids=str
)
@pytest.mark.parametrize("masks", ["none", "padding", "segments"])
def test_the_figures_are_those_of_the_whole_matrix(change, masks):
    layer, x = randomised(Attention(replace(CONFIG, **change))), torch.randn(2, T, 16)
    seen, options = CAUSAL & np.less(BEHIND, change.get("window", T)), {}
    if masks == "padding":
        seen, options = seen & BOTH_REAL, {"mask": REAL}
    elif masks == "segments":
        ids = torch.stack([POSITIONS // 40, POSITIONS // 100])
        seen = seen & (ids[:, :, None] == ids[:, None]).numpy()
        options = {"segment_ids": ids}
    close(measured(layer, x, POSITIONS, **options), expected(layer, x, seen))


def test_whatever_padding_holds_changes_no_figure():
    layer, x = randomised(Attention(CONFIG)), torch.randn(2, T, 16)
    dirty = x.masked_fill(~REAL[..., None], torch.nan)
    close(measured(layer, dirty, POSITIONS, mask=REAL), expected(layer, x, CAUSAL & BOTH_REAL))


@pytest.mark.parametrize("window", [None, 9])
@pytest.mark.parametrize("new", [1, 7])
@torch.no_grad()
def test_queries_are_measured_against_the_keys_in_the_cache(window, new):
    layer, x = randomised(Attention(replace(CONFIG, window=window))), torch.randn(2, T, 16)
    cache = layer.init_cache(2, 200)
    layer(x[:, :-new], POSITIONS[:-new], cache=cache)
    seen = CAUSAL & ((window or T) > BEHIND) & (np.arange(T)[:, None] >= T - new)
    close(measured(layer, x[:, -new:], POSITIONS[-new:], cache=cache), expected(layer, x, seen))


def test_equal_logits_have_the_entropy_of_a_uniform_choice():
    heads = measured(Attention(CONFIG), torch.zeros(1, T, 16), POSITIONS)
    np.testing.assert_allclose(heads.entropy, np.log(np.arange(1, T + 1)).mean(), rtol=1e-6)


def test_logits_past_the_range_of_float16_are_measured_under_autocast():
    layer = randomised(Attention(replace(CONFIG, norm=None)))
    x = 300 * torch.randn(2, T, 16)
    with torch.autocast("cpu", torch.float16), pytest.warns(RuntimeWarning, match="threshold"):
        heads = measured(layer, x, POSITIONS)
    assert heads.max_logit.min() > 65_504
    close(heads.max_logit, expected(layer, x, CAUSAL)[0], rtol=5e-3)


def test_a_layer_that_runs_twice_in_a_pass_gets_the_figures_of_both_calls():
    class Twice(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = randomised(Attention(CONFIG))

        def forward(self, x):
            return [self.layer(x[i : i + 1], POSITIONS, mask=REAL[i : i + 1]) for i in range(2)]

    model, x = Twice(), torch.randn(2, T, 16)
    close(measured(model, x), expected(model.layer, x, CAUSAL & BOTH_REAL))


class Own(nn.Module):
    def __init__(self, attend, config=CONFIG):
        super().__init__()
        self.q_proj, self.k_proj = nn.Linear(16, 32, bias=False), nn.Linear(16, 16, bias=False)
        self.norm, self.attend = QKNorm(config), attend

    def heads(self, x):
        q, k = (p(x).unflatten(-1, (-1, 8)) for p in (self.q_proj, self.k_proj))
        return [y.transpose(1, 2) for y in self.norm(q, k, POSITIONS)]

    def forward(self, x):
        q, k = self.heads(x)
        return self.attend(q, k, k)


PADDED = torch.from_numpy(CAUSAL.copy())[:, None] & REAL[:, None, None]


@pytest.mark.parametrize(
    ("options", "seen"),
    [
        ({"is_causal": True}, CAUSAL),
        ({}, np.ones((2, T, T), bool)),
        ({"attn_mask": PADDED}, CAUSAL & BOTH_REAL),
        ({"attn_mask": torch.where(REAL, 0, -torch.inf)[:, None, None]}, BOTH_REAL),
    ],
    ids=["causal", "both ways", "boolean", "additive"],
)
def test_qknorm_in_a_users_model_gets_the_mask_of_the_attention_call(options, seen):
    attend = partial(scaled_dot_product_attention, scale=1.0, enable_gqa=True, **options)
    model, x = randomised(Own(attend)), torch.randn(2, T, 16)
    close(measured(model, x), expected(model, x, seen, model.norm))
    with qknorm.monitor(model):
        watched = model(x)
    assert torch.equal(watched, model(x))


def by_hand(q, k, v, observed=False):
    if observed:
        qknorm.torch.observe(q, k, scale=0.5, attn_mask=PADDED)
    logits = (q @ k.repeat_interleave(2, 1).mT / 2).masked_fill(~PADDED, -1e9)
    return logits.softmax(-1) @ v.repeat_interleave(2, 1)


def test_qknorm_before_unknown_attention_has_no_figures_and_the_warning_names_observe():
    model, message = Own(by_hand), r"of norm is left out.*qknorm\.torch\.observe"
    with pytest.warns(RuntimeWarning, match=message) as said, qknorm.monitor(model) as m:
        model(torch.randn(2, T, 16))
    assert len(said) == 1 and not m.records


def test_observe_shows_the_monitor_attention_that_is_written_by_hand():
    model, x = randomised(Own(partial(by_hand, observed=True))), torch.randn(2, T, 16)
    q, k = model.heads(x)
    figures = whole_matrix(q / 0.4, k, torch.from_numpy(CAUSAL & BOTH_REAL)[:, None], scale=0.2)
    assert_figures(one_record(model, x), {"norm": figures})


def test_observe_breaks_no_graph_and_is_seen_in_a_compiled_models_measured_steps():
    graphs, model, x = [], randomised(Own(partial(by_hand, observed=True))), torch.randn(2, T, 16)
    compiled = torch.compile(model, fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    with qknorm.monitor(compiled, every=2) as m:
        for _ in range(4):
            compiled(x)
    assert len(graphs) == 1 and "observe" not in graphs[0].code
    assert_figures(m.records[1], one_record(model, x).layers)


HEADS = torch.ones(1, 4, 3, 8)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"q": HEADS.numpy()}, TypeError, "q must be a torch.Tensor, but got numpy.ndarray"),
        ({"k": HEADS[:, :3]}, ValueError, r"k \(1, 3, 3, 8\), but they must be"),
        ({"k": HEADS[..., :4]}, ValueError, "but they must be"),
        ({"attn_mask": torch.ones(3, 3).int()}, TypeError, "attn_mask must have a bool or float"),
        ({"attn_mask": torch.ones(3, 2)}, ValueError, r"must broadcast to \(1, 4, 3, 3\)"),
        ({"scale": "1"}, TypeError, "scale must be a number"),
        ({"is_causal": 1}, TypeError, "is_causal must be True or False"),
    ],
)
def test_bad_arguments_of_observe_are_named(options, error, message):
    with pytest.raises(error, match=message):
        qknorm.torch.observe(**{"q": HEADS, "k": HEADS, "scale": None} | options)


def test_a_norm_before_unseen_attention_does_not_lend_its_scale_to_the_next_layer():
    class Plain(nn.Module):
        def __init__(self):
            super().__init__()
            self.q = nn.Linear(8, 8)

        def forward(self, x):
            return scaled_dot_product_attention(self.q(x), x, x)

    model, x = nn.Sequential(Own(lambda q, k, v: q), Plain()), torch.randn(2, T, 16)
    with pytest.warns(RuntimeWarning, match="of 0.norm is left out"):
        record = one_record(model, x)
    assert_figures(record, {"1": whole_matrix(model[1].q(model[0](x)), model[0](x))})


def test_two_streams_with_a_norm_each_have_the_figures_of_their_joint_attention():
    class Joint(nn.Module):
        def __init__(self):
            super().__init__()
            self.norms = nn.ModuleList(QKNorm(CONFIG) for _ in range(2))

        def heads(self, *streams):
            pairs = zip(self.norms, streams, strict=True)
            normed = [norm(x, x[:, :, :2], POSITIONS[: x.shape[1]]) for norm, x in pairs]
            return [torch.cat(side, 1).transpose(1, 2) for side in zip(*normed, strict=True)]

        def forward(self, *streams):
            q, k = self.heads(*streams)
            return scaled_dot_product_attention(q, k, k, scale=1.0, enable_gqa=True)

    model, streams = randomised(Joint()), (torch.randn(2, 3, 4, 8), torch.randn(2, 5, 4, 8))
    q, k = model.heads(*streams)
    figures = whole_matrix(q / CONFIG.query_scale, k, scale=CONFIG.query_scale)
    assert_figures(one_record(model, *streams), {"Joint": figures})


def test_the_figures_do_not_depend_on_how_many_rows_fit(monkeypatch):
    monkeypatch.setattr(call, "CPU_BUDGET", 1)
    layer, x = randomised(Attention(CONFIG)), torch.randn(2, T, 16)
    close(measured(layer, x, POSITIONS, mask=REAL), expected(layer, x, CAUSAL & BOTH_REAL))


SAVING_PRODUCTS = partial(
    create_selective_checkpoint_contexts, [torch.ops.aten.bmm.default, torch.ops.aten.mm.default]
)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda block, *args: block(*args),
        partial(checkpoint, use_reentrant=True),
        partial(checkpoint, use_reentrant=False),
        partial(checkpoint, use_reentrant=False, context_fn=SAVING_PRODUCTS),
    ],
    ids=["plain", "reentrant", "checkpointed", "selective"],
)
def test_outputs_gradients_and_random_numbers_keep_their_bits(wrap):
    model = Stack(replace(CONFIG, soft_cap=5.0), wrap)
    x = torch.randn(2, 20, 16, requires_grad=True)

    def step():
        torch.manual_seed(1)
        model.zero_grad()
        (y := model(x)).square().sum().backward()
        return [y, torch.rand(1), *(weight.grad for weight in model.parameters())]

    plain = step()
    with qknorm.monitor(model) as m:
        assert all(map(torch.equal, step(), plain))
    assert m.step == 1
    assert list(m.records[0].layers) == ["blocks.0.self_attn", "blocks.1.self_attn"]


def test_recomputing_the_whole_model_is_no_new_step():
    model = Stack()
    with qknorm.monitor(model) as m:
        checkpoint(model, short().requires_grad_(), use_reentrant=True).sum().backward()
    assert m.step == 1


def test_a_compiled_model_is_measured_and_compiles_once():
    graphs, model, x = [], Stack(), short()
    compiled = torch.compile(model, fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    with qknorm.monitor(model) as plain:
        model(x)
    with qknorm.monitor(compiled, every=2) as m:
        for _ in range(4):
            compiled(x)
    assert len(graphs) == 1 and [record.step for record in m.records] == [0, 2]
    for name, heads in plain.records[0].layers.items():
        close(m.records[1].layers[name], heads)


def test_every_nth_step_is_measured_and_the_others_have_no_scalars():
    model, counts = Stack(), []
    with qknorm.monitor(model, every=3) as m:
        m.step = 5
        for _ in range(5):
            model(short())
            counts.append(len(m.scalars()))
    assert [record.step for record in m.records] == [6, 9]
    assert counts == [0, 12, 0, 0, 12]
    scalars, layers = m.scalars(per_head=True), m.records[-1].layers
    assert {type(value) for value in scalars.values()} == {float}
    assert scalars["qknorm/max_logit"] == max(h.max_logit.max() for h in layers.values())
    assert scalars["qknorm/entropy"] == min(h.entropy.min() for h in layers.values())
    assert scalars["qknorm/k_rms/blocks.1.self_attn/3"] == layers["blocks.1.self_attn"].k_rms[3]


def test_a_layer_is_reported_once_past_1000_and_once_more_when_not_finite():
    layer = Attention(replace(CONFIG, norm=None, rope=None, query_scale=1.0))
    for projection in (layer.q_proj, layer.k_proj):
        nn.init.constant_(projection.weight, 1 / 16)
    with warnings.catch_warnings(record=True, action="always") as said, qknorm.monitor(layer):
        for value in (11.0, 12.0, 13.0, torch.nan, torch.nan):  # the logit is 8 · value²
            layer(torch.full((1, 3, 16), value), None)
    first, second = (str(warning.message) for warning in said)
    assert "step 1, head 0 of Attention has an attention logit of 1,152" in first
    assert "step 3" in second and "nan" in second


def hooks(model):
    return sum(len(m._forward_hooks) + len(m._forward_pre_hooks) for m in model.modules())


@pytest.mark.parametrize("error", [MemoryError, KeyboardInterrupt])
def test_a_pass_that_fails_is_no_step_and_leaves_nothing_behind(error):
    def fail(*_):
        raise error

    model = Stack()
    with qknorm.monitor(model) as m:
        for fails in (True, False, True):
            if fails:
                with model.blocks[1].register_forward_pre_hook(fail), pytest.raises(error):
                    model(short())
            else:
                model(short())
    assert (m.step, len(m.records), hooks(model)) == (1, 1, 0)


def test_copies_of_a_monitored_model_are_not_monitored(tmp_path):
    model = Block(CONFIG)
    with qknorm.monitor(model, log=tmp_path / "log") as m:
        for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            each(short(), POSITIONS[:5])
    assert m.step == 1


def test_a_monitor_that_saw_nothing_says_why():
    model = Stack()
    with pytest.warns(RuntimeWarning, match="not model.forward"), qknorm.monitor(model):
        model.forward(short())
    with pytest.warns(RuntimeWarning, match="no attention"), qknorm.monitor(model) as m:
        model(torch.zeros(1, 0, 16))
    assert not m.records


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"model": "gpt2"}, TypeError, "model must be a torch.nn.Module, but got str"),
        ({"optimizer": "adam"}, TypeError, "optimizer must be a torch.optim.Optimizer, a list"),
        ({"optimizer": []}, ValueError, "optimizer is empty"),
        ({"group": 2}, TypeError, "group must be a torch.distributed.ProcessGroup"),
        ({"model": nn.ModuleList([Block(CONFIG)])}, TypeError, "the module that each step calls"),
        ({"every": 0}, ValueError, "every must be at least 1"),
        ({"threshold": float("nan")}, ValueError, "threshold must be finite"),
        ({"log": 3}, TypeError, "log must be a path"),
        ({"log": "no such folder/log"}, ValueError, "does not exist"),
    ],
)
def test_bad_arguments_are_named(options, error, message):
    with pytest.raises(error, match=message), qknorm.monitor(**{"model": Stack(), **options}):
        pass


def logged(path, x=None):
    model = Stack()
    with qknorm.monitor(model, log=path, threshold=None) as m:
        model(short() if x is None else x)
    lines = path.read_text("utf-8-sig").splitlines()
    return m, [json.loads(line, parse_constant=pytest.fail) for line in lines if line]


def test_the_log_holds_the_figures_with_null_for_nan(tmp_path):
    m, (line,) = logged(tmp_path / "é log.jsonl")
    close(
        list(line["layers"]["blocks.1.self_attn"].values()),
        m.records[0].layers["blocks.1.self_attn"],
        1e-6,
    )
    _, lines = logged(tmp_path / "é log.jsonl", short() * torch.nan)
    assert lines[0] == line and lines[1]["layers"]["blocks.0.self_attn"]["entropy"] == [None] * 4


@pytest.mark.parametrize(
    ("edit", "kept"),
    [
        (lambda data: data, 2),
        (lambda data: data.rstrip(), 2),
        (lambda data: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n\r\n"), 2),
        (lambda data: data.replace(b"\n", b"\r"), 2),
        (lambda data: data[:-40], 1),
        (lambda data: data[:9], 0),
        (lambda data: data[:-40] + bytes(5000), 1),
        (lambda data: data + bytes(5000), 2),
        (lambda data: bytes(5000), 0),
    ],
    ids=[
        "whole",
        "no last newline",
        "Windows",
        "CR",
        "torn",
        "first line torn",
        "torn, zeros",
        "zeros",
        "only zeros",
    ],
)
def test_a_version_1_log_is_continued_in_the_same_form(tmp_path, edit, kept):
    old = [json.loads(line) for line in SAMPLE.read_text().splitlines()]
    (tmp_path / "log").write_bytes(edit(SAMPLE.read_bytes()))
    *before, new = logged(tmp_path / "log")[1]
    assert before == old[:kept] and new.keys() == old[0].keys()
    assert (
        new["layers"]["blocks.0.self_attn"].keys() == old[0]["layers"]["blocks.0.self_attn"].keys()
    )


@pytest.mark.parametrize(
    "data", [b"notes", b'{"loss": 1}\n', "{}\n".encode("utf-16"), b"\xff\x80", bytes(9) + b"a"]
)
def test_another_file_is_not_appended_to(tmp_path, data):
    (tmp_path / "log").write_bytes(data)
    with pytest.raises(ValueError, match=r"is not a version 1 log|save it as UTF-8"):
        logged(tmp_path / "log")
    assert (tmp_path / "log").read_bytes() == data


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_a_log_that_was_saved_in_another_encoding_is_not_appended_to(tmp_path, encoding):
    (tmp_path / "log").write_bytes(data := SAMPLE.read_text().encode(encoding))
    with pytest.raises(ValueError, match=r"log of qknorm\.monitor in UTF-8"):
        logged(tmp_path / "log")
    assert (tmp_path / "log").read_bytes() == data


@linux_only
def test_a_full_disk_costs_the_log_its_lines_and_not_the_run(tmp_path):
    import resource

    model, before = Stack(), resource.getrlimit(resource.RLIMIT_FSIZE)
    (log := tmp_path / "log").write_bytes(SAMPLE.read_bytes())
    warned = pytest.warns(RuntimeWarning, match="losing lines")
    with warned as said, qknorm.monitor(model, log=log) as m:
        resource.setrlimit(resource.RLIMIT_FSIZE, (log.stat().st_size + 20, before[1]))
        try:
            for _ in range(2):
                model(short())
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)
        model(short())
    assert len(said) == 1 and len(m.records) == 3
    assert [json.loads(line)["step"] for line in log.read_text().splitlines()][2:] == [2]


@linux_only
def test_a_killed_run_leaves_every_finished_step_in_the_log(tmp_path):
    code = """
        import os, signal, torch, qknorm
        layer = qknorm.torch.Attention(qknorm.preset("gemma3-270m")[0])
        with qknorm.monitor(layer, log=os.environ["LOG"]):
            for _ in range(3):
                layer(torch.ones(1, 2, 640), torch.arange(2))
            os.kill(os.getpid(), signal.SIGKILL)
    """
    assert run_python(code, LOG=str(tmp_path / "log")).returncode == -signal.SIGKILL
    lines = (tmp_path / "log").read_text().splitlines()
    assert [json.loads(line)["step"] for line in lines] == [0, 1, 2]

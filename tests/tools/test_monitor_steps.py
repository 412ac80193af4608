"""What a step is: with an optimizer, in many threads, and compiled."""

import copy
import itertools
import json
import pkgutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from accelerate import Accelerator
from torch import nn
from torch.utils.checkpoint import checkpoint
from watched_models import GPT, TwoThreads, assert_figures, padded_ids

import qknorm

pytestmark = pytest.mark.filterwarnings("error:qknorm.monitor")

WRAPS = {
    "plain": lambda layer, *args: layer(*args),
    "reentrant": partial(checkpoint, use_reentrant=True),
    "checkpointed": partial(checkpoint, use_reentrant=False),
}


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1)


def train_step(model, optimizer, ids):
    for micro_batch in ids.split([1, 3]):
        model(micro_batch).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


@pytest.mark.parametrize("wrap", WRAPS)
def test_a_step_is_the_optimizers_and_has_the_figures_of_its_whole_batch(wrap):
    model, expected, scalars = GPT(WRAPS[wrap]), [], []
    optimizer = sgd(model)
    with qknorm.monitor(model, optimizer=optimizer, every=2) as m:
        for step in range(4):
            expected.append(model.figures(padded_ids(step)))
            model.eval()(padded_ids(9))
            train_step(model.train(), optimizer, padded_ids(step))
            model.eval()(padded_ids(9))
            scalars.append(bool(m.scalars()))
    assert (m.step, scalars) == (4, [True, False, True, False])
    assert [record.step for record in m.records] == [0, 2]
    for record in m.records:
        assert_figures(record, expected[record.step])
    assert not (optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)


def test_a_repeated_pass_of_the_whole_model_does_not_count_twice():
    model, ids = GPT(), padded_ids()
    expected, optimizer = model.figures(ids), sgd(model)
    with qknorm.monitor(model, optimizer=optimizer) as m:
        checkpoint(model, ids[:1], use_reentrant=False).sum().backward()
        model(ids[1:]).sum().backward()
        optimizer.step()
    assert_figures(m.records[0], expected)


class Derived(torch.optim.SGD):
    def step(self):
        super().step()


def derived(model):
    sgd(model)  # a class gets its hooks with its first instance
    return Derived(model.parameters())


def accelerated(model):
    return Accelerator(cpu=True).prepare(sgd(model))


@pytest.mark.parametrize("make", [derived, accelerated])
def test_an_optimizer_inside_another_takes_one_step(make, tmp_path):
    optimizer = make(model := GPT())
    with qknorm.monitor(model, optimizer=optimizer, log=tmp_path / "log") as m:
        m.step = np.int64(7)  # as a checkpoint may hold it
        for _ in range(2):
            train_step(model, optimizer, padded_ids())
    assert [record.step for record in m.records] == [7, 8]


def muon_and_adamw(model):
    matrices = [weight for weight in model.layers.parameters() if weight.ndim == 2]
    rest = [weight for weight in model.parameters() if all(weight is not m for m in matrices)]
    return [torch.optim.Muon(matrices), torch.optim.AdamW(rest)]


def test_with_several_optimizers_a_step_ends_when_all_have_stepped():
    optimizers = muon_and_adamw(model := GPT())
    with qknorm.monitor(model, optimizer=optimizers) as m:
        for step, order in enumerate((optimizers, optimizers[::-1])):
            expected = model.figures(padded_ids(step))
            model(padded_ids(step)).square().mean().backward()
            order[0].step()
            assert m.step == len(m.records) == step
            order[1].step()
            assert m.step == step + 1
            assert_figures(m.records[step], expected)


def scaled_step(model, optimizers, scaler, ids, factor=1.0):
    model.zero_grad()
    scaler.scale(model(ids).square().mean() * factor).backward()
    for optimizer in optimizers:
        scaler.step(optimizer)
    scaler.update()


def fused(model):
    return [torch.optim.AdamW(model.parameters(), fused=True)]  # which is called, and skips itself


@pytest.mark.parametrize("make", [lambda model: [sgd(model)], muon_and_adamw, fused])
def test_a_batch_that_the_scaler_skips_is_a_step_of_its_own(make):
    optimizers, scaler, expected = make(model := GPT()), torch.amp.GradScaler("cpu"), []
    step_of_scalers = torch.amp.GradScaler.step
    with qknorm.monitor(model, optimizer=optimizers) as m:
        for step, factor in enumerate([1.0, torch.inf, 1.0]):
            expected.append(model.figures(padded_ids(step)))
            scaled_step(model, optimizers, scaler, padded_ids(step), factor)
            assert m.step == step + 1
    assert scaler.get_scale() == 2**15 and torch.amp.GradScaler.step is step_of_scalers
    for record, figures in zip(m.records, expected, strict=True):
        assert_figures(record, figures)


def test_a_scaled_run_that_has_turned_nan_is_reported_at_its_first_measured_step():
    optimizer, scaler = sgd(model := GPT()), torch.amp.GradScaler("cpu")
    with qknorm.monitor(model, optimizer=optimizer, every=2) as m:
        scaled_step(model, [optimizer], scaler, padded_ids())
        assert m.scalars()["qknorm/max_logit"] < 10
        nn.init.constant_(model.embed.weight, torch.nan)
        scaled_step(model, [optimizer], scaler, padded_ids())
        assert not m.scalars()
        with pytest.warns(RuntimeWarning, match="at step 2, .* logit of nan"):
            scaled_step(model, [optimizer], scaler, padded_ids())
        assert np.isnan(m.scalars()["qknorm/max_logit"])


def test_a_scalers_step_of_another_optimizer_is_not_this_monitors():
    optimizer, other, scaler = sgd(model := GPT()), GPT(), torch.amp.GradScaler("cpu")
    with qknorm.monitor(model, optimizer=optimizer) as m:
        scaled_step(other, [sgd(other)], scaler, padded_ids())
        assert m.step == 0
        train_step(model, optimizer, padded_ids())


def test_a_loop_that_skips_a_batch_by_itself_moves_the_step_on():
    optimizer = sgd(model := GPT())
    expected = [model.figures(padded_ids(step)) for step in range(2)]
    with qknorm.monitor(model, optimizer=optimizer) as m:
        model(padded_ids(0))
        m.step += 1
        assert_figures(m.records[0], expected[0])
        train_step(model, optimizer, padded_ids(1))
    assert [record.step for record in m.records] == [0, 1]
    assert_figures(m.records[1], expected[1])


@pytest.mark.parametrize(
    ("monitored", "steps"), [("wrapper", "calls"), ("wrapper", "optimizer"), ("inner", "optimizer")]
)
def test_under_data_parallel_the_figures_are_those_of_the_whole_batch(monitored, steps):
    optimizer, wrapper = sgd(inner := GPT()), TwoThreads(inner)
    model, prefix = (wrapper, "module.") if monitored == "wrapper" else (inner, "")
    expected = []
    with qknorm.monitor(model, every=2, optimizer=None if steps == "calls" else optimizer) as m:
        for step in range(3):
            expected.append(inner.figures(padded_ids(step), prefix))
            wrapper(padded_ids(step)).square().mean().backward()
            optimizer.step()
    assert m.step == 3 and [record.step for record in m.records] == [0, 2]
    for record in m.records:
        assert_figures(record, expected[record.step])


@pytest.mark.parametrize("where", ["watch.measure", "watch.is_cross_attention"])
def test_a_fault_in_measuring_costs_that_layers_figures_and_gives_one_warning(where):
    """It strikes in one of a step's two micro-batches, so the other must not pass for the whole."""
    optimizer, expected = sgd(model := GPT()), []
    works = pkgutil.resolve_name(f"qknorm._monitor.{where}")
    fails = itertools.chain([0, 0, 1, 0] * 2, [0] * 4)

    def faulty(*args, **kwargs):
        if next(fails):
            raise torch.OutOfMemoryError("no room\nfor this")
        return works(*args, **kwargs)

    with (
        mock.patch(f"qknorm._monitor.{where}", faulty),
        pytest.warns(RuntimeWarning) as said,
        qknorm.monitor(model, optimizer=optimizer) as m,
    ):
        for _ in range(3):
            expected.append(model.figures(padded_ids()))
            train_step(model, optimizer, padded_ids())
    (message,) = (str(warning.message) for warning in said)
    assert message.endswith("0 is left out, since measuring it raised OutOfMemoryError: no room")
    assert_figures(m.records[1], {"layers.1": expected[1]["layers.1"]})
    assert_figures(m.records[2], expected[2])


def test_a_run_with_nothing_to_record_says_why():
    optimizer = sgd(model := GPT())
    in_eval, unstepped = (qknorm.monitor(model, optimizer=optimizer) for _ in range(2))
    with pytest.warns(RuntimeWarning, match="no forward pass in training mode"), in_eval:
        train_step(model.eval(), optimizer, padded_ids())
    with pytest.warns(RuntimeWarning, match="took no step"), unstepped:
        model.train()(padded_ids())
    assert not in_eval.records and not unstepped.records


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("wrap", WRAPS)
def test_a_training_run_keeps_its_bits(wrap, autocast):
    def run(watched):
        gpt = GPT(WRAPS[wrap], dropout=0.1)
        shared = nn.TransformerEncoderLayer(16, 4, 16, batch_first=True)
        optimizer = torch.optim.AdamW((model := nn.Sequential(gpt, shared, shared)).parameters())
        m = qknorm.monitor(model, optimizer=optimizer)
        with m if watched else nullcontext():
            for step in range(3):
                with torch.autocast("cpu", enabled=autocast):
                    loss = model(padded_ids(step))[..., 0].square().mean()
                loss.backward()
                optimizer.step()
        assert len(m.records) == 3 * watched
        return [torch.rand(1), *model.parameters()]

    assert all(map(torch.equal, run(True), run(False)))


@pytest.mark.parametrize("part", ["model", "checkpointed layers", "optimizer"])
def test_a_compiled_run_is_measured_and_compiles_no_more_for_it(part):
    torch.compiler.reset()
    graphs, expected = [], []
    compiled = partial(torch.compile, backend=lambda graph, _: graphs.append(graph) or graph)
    model = plain = GPT(WRAPS["checkpointed" if "layers" in part else "plain"])
    optimizer = sgd(model)
    step = compiled(optimizer.step) if part == "optimizer" else optimizer.step
    if part == "model":
        model = compiled(plain)
    elif "layers" in part:
        plain = copy.deepcopy(model)
        for layer in model.layers:
            layer.compile(backend=compiled.keywords["backend"])
    with qknorm.monitor(model, optimizer=optimizer, every=2) as m:
        for number in range(5):
            plain.load_state_dict(getattr(model, "_orig_mod", model).state_dict())
            expected.append(plain.figures(padded_ids()))
            model(padded_ids()).square().mean().backward()
            step()
            if number == 1:
                first_graphs = len(graphs)
    assert len(graphs) == first_graphs > 0
    assert [record.step for record in m.records] == [0, 2, 4]
    assert_figures(m.records[2], expected[4])


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    settings = {"vocab_size": 32, "num_hidden_layers": 2, "initializer_range": 0.3}
    return transformers.LlamaModel(transformers.LlamaConfig(**sizes, **settings))


@pytest.mark.parametrize("make", [GPT, llama])
@pytest.mark.parametrize("every", [1, 3])
def test_calls_from_four_threads_are_each_a_whole_step(make, every, tmp_path):
    model = make()
    with torch.no_grad(), qknorm.monitor(model) as m:
        for thread in range(4):
            model(padded_ids(thread))
    alone = [np.array(list(record.layers.values())) for record in m.records]
    look_up, together = transformers.AttentionInterface.get_interface, threading.Barrier(4)

    @model.layers[1].register_forward_pre_hook
    def keep_four_passes_under_way(*_):
        together.wait(60)

    @torch.no_grad()
    def calls(thread):
        for _ in range(6):
            model(padded_ids(thread))

    with (
        qknorm.monitor(model, every=every, log=tmp_path / "log") as m,
        ThreadPoolExecutor(4) as pool,
    ):
        list(pool.map(calls, range(4)))
    steps = list(range(0, 24, every))
    assert m.step == 24 and [record.step for record in m.records] == steps
    logged = [json.loads(line)["step"] for line in (tmp_path / "log").read_text().splitlines()]
    assert sorted(logged) == steps
    for record in m.records:
        assert any(np.allclose(list(record.layers.values()), x, rtol=1e-5) for x in alone)
    assert transformers.AttentionInterface.get_interface is look_up

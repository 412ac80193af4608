"""The monitor in transformers' Trainer."""

import json

import pytest
import torch
import transformers
from watched_models import TwoThreads, padded_ids

import qknorm

pytestmark = pytest.mark.filterwarnings("error:qknorm.monitor")


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    settings = {"vocab_size": 32, "num_hidden_layers": 2, "initializer_range": 0.3}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, **settings))


class Reporter(transformers.TrainerCallback):
    """Stands where TensorBoard's callback does: before the monitor's."""

    def __init__(self):
        self.logs = {}

    def on_log(self, args, state, control, logs, **_):
        if "qknorm/max_logit" in logs:
            self.logs[state.global_step] = dict(logs)


ROWS = [
    {"input_ids": row, "attention_mask": row != 0, "labels": row} for row in padded_ids().unbind()
]


def trainer(folder, callback, **options):
    settings = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "max_steps": 6}
    settings |= {"learning_rate": 0.05, "use_cpu": True, "report_to": [], "disable_tqdm": True}
    args = transformers.TrainingArguments(folder, **settings | options)
    model, reporter = llama(), Reporter()
    made = transformers.Trainer(
        model, args, train_dataset=ROWS, eval_dataset=ROWS[:1], callbacks=[reporter, callback]
    )
    return made, reporter.logs


def test_the_callback_logs_at_the_trainers_steps_also_after_a_resume(tmp_path):
    log, options = tmp_path / "log", {"logging_steps": 2, "save_steps": 3}
    options |= {"eval_strategy": "steps", "eval_steps": 1}
    whole, logs = trainer(tmp_path, qknorm.torch.MonitorCallback(log=log), **options)
    whole.train()
    assert list(logs) == [2, 4, 6] and all("loss" in each for each in logs.values())

    # Step 4 reads all four rows with the weights that were saved after step 3.
    saved = transformers.LlamaForCausalLM.from_pretrained(tmp_path / "checkpoint-3")
    with qknorm.monitor(saved) as m:
        saved(padded_ids(), padded_ids() != 0)
    assert {key: logs[4][key] for key in m.scalars()} == pytest.approx(m.scalars(), rel=1e-5)

    resumed, later = trainer(tmp_path, qknorm.torch.MonitorCallback(log=log), **options)
    resumed.train(resume_from_checkpoint=tmp_path / "checkpoint-3")
    assert list(later) == [4, 6] and later[6] == pytest.approx(logs[6], rel=1e-5)
    assert [x["step"] for x in resumed.state.log_history if "qknorm/entropy" in x] == [2, 4, 6]
    assert [json.loads(line)["step"] for line in log.read_text().splitlines()] == [2, 4, 6, 4, 6]
    assert not resumed.model._forward_hooks


def test_the_callback_has_the_trainer_log_each_measured_step(tmp_path):
    callback = qknorm.torch.MonitorCallback(every=3)
    made, logs = trainer(tmp_path, callback, logging_steps=5, save_strategy="no")
    made.train()
    assert list(logs) == [3, 6]


def test_under_data_parallel_the_figures_are_those_of_the_whole_batch(tmp_path, monkeypatch):
    """Plain `python` on a machine with two GPUs leads the trainer there."""
    options = {"logging_steps": 1, "max_steps": 1, "save_strategy": "no"}
    options["gradient_accumulation_steps"] = 1
    made, logs = trainer(tmp_path, qknorm.torch.MonitorCallback(), **options)
    monkeypatch.setattr(torch.nn, "DataParallel", TwoThreads)
    made.args._n_gpu = 2
    made._train_batch_size = made.args.train_batch_size
    made.train()
    assert isinstance(made.model_wrapped, TwoThreads)
    with qknorm.monitor(fresh := llama()) as m:
        fresh(padded_ids(), padded_ids() != 0)
    assert {key: logs[1][key] for key in m.scalars()} == pytest.approx(m.scalars(), rel=1e-5)


def test_the_callbacks_arguments_are_checked_at_once():
    with pytest.raises(ValueError, match="every must be at least 1"):
        qknorm.torch.MonitorCallback(every=0)

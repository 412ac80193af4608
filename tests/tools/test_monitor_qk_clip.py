"""The example that clips each head's logits by the monitor's figures."""

import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from watched_models import one_record

pytestmark = pytest.mark.filterwarnings("error:qknorm.monitor")

EXAMPLE = runpy.run_path(Path(__file__).parents[2] / "examples" / "qk_clip.py")
ATTENTION = ["GroupedAttention", "LatentAttention"]


@pytest.mark.parametrize("name", ATTENTION)
def test_a_clip_brings_each_head_to_the_threshold_and_leaves_the_others(name):
    model, x = torch.nn.Sequential(EXAMPLE[name]()), 5 * torch.randn(2, 20, 64)
    before = (record := one_record(model, x)).layers["0"].max_logit
    EXAMPLE["qk_clip"](model, record, threshold := np.median(before))
    after = one_record(model, x).layers["0"].max_logit
    np.testing.assert_allclose(after, np.minimum(before, threshold), rtol=1e-5)


@pytest.mark.parametrize("name", ATTENTION)
def test_training_holds_the_largest_logit_near_the_threshold_only_with_the_clip(name, set_threads):
    set_threads(1)
    (free, _), (clipped, losses) = (EXAMPLE["train"](EXAMPLE[name], x, 90, 0.1) for x in (None, 20))
    # A logit is measured after one more step of growth, which at this rate adds up to a half.
    assert 20 < clipped[-10:].mean() < 40 and free[-10:].mean() > 100
    assert losses[-10:].mean() < 3.2


def test_the_example_reports_all_four_runs(capsys):
    EXAMPLE["main"](["--steps=1"])
    assert capsys.readouterr().out.count("largest logit") == 4

"""Real processes on gloo. The checks themselves are in on_ranks.py."""

import functools
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import on_ranks
import pytest
import torch
import torch.distributed.checkpoint as checkpoint
from processes import linux_only

import qknorm

pytestmark = [linux_only, pytest.mark.xdist_group("ranks")]
ENVIRONMENT = os.environ | {
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "CUDA_VISIBLE_DEVICES": "",
}


@pytest.fixture(scope="module")
def group(tmp_path_factory):
    @functools.cache
    def run(ranks):
        folder = tmp_path_factory.mktemp("ranks")
        commands = [
            [sys.executable, on_ranks.__file__, folder, str(r), str(ranks)] for r in range(ranks)
        ]
        for process in [subprocess.Popen(command, env=ENVIRONMENT) for command in commands]:
            process.wait()
        return folder

    return run


@pytest.mark.parametrize(
    ("ranks", "name"),
    [
        pytest.param(ranks, name, marks=pytest.mark.exhaustive if ranks > 2 else ())
        for ranks, names in on_ranks.CHECKS.items()
        for name in names
    ],
)
def test_on_every_rank(group, ranks, name):
    for rank in range(ranks):
        if failure := json.loads((group(ranks) / f"{rank}.json").read_text())[name]:
            pytest.fail(f"rank {rank}: {failure}", pytrace=False)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("spread", ["tensor_parallel", "fully_shard"])
def test_a_checkpoint_from_two_ranks_loads_on_one(group, spread):
    state = qknorm.torch.Block(on_ranks.CONFIG).state_dict()
    checkpoint.load(state, checkpoint_id=group(2) / spread)
    saved = on_ranks.randomised(qknorm.torch.Block(on_ranks.CONFIG)).state_dict()
    torch.testing.assert_close(state, saved, rtol=0, atol=0)


@pytest.mark.exhaustive
def test_the_example_trains_on_a_two_by_two_mesh():
    script = Path(__file__).parents[2] / "examples" / "train_sharded.py"
    options = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [sys.executable, "-m", "torch.distributed.run", *options, "--nproc-per-node=4"]
    result = subprocess.run(
        [*command, script, "--steps=8"], env=ENVIRONMENT, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", result.stdout)]
    assert len(losses) == 8 and losses[-1] < losses[0] - 1

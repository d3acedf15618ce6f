"""The benchmarks' random checkpoints, and the GPU benchmark's dry run."""

import re

import library_layers
import pytest
import random_files
import step_time
import torch
from torch import nn

import trtquant


def two_layers():
    with torch.device("meta"):
        return nn.Sequential(nn.Linear(256, 128), nn.Linear(128, 64)).bfloat16()


@pytest.mark.parametrize("format", random_files.FORMATS)
def test_a_random_checkpoint_runs_alike_in_its_library(format, tmp_path):
    path, x = tmp_path / "model.safetensors", torch.randn(16, 256).bfloat16()
    random_files.write(two_layers(), format, path)
    first = trtquant.load(path, into=two_layers())(x).float()
    random_files.write(two_layers(), format, path, seed=1, keeps_codes=True)
    model = trtquant.load(path, into=two_layers())
    assert [row.format for row in trtquant.inspect(model, target="sm120").layers] == [format] * 2
    ours = model(x).float()
    theirs = library_layers.restore(model, torch.device("cpu"))(x).float()
    assert 0.5 < ours.std() < 2
    # The library rounds the weights again. That moves the result less than another checkpoint's scales do.
    assert (ours - theirs).norm() < (ours - first).norm() < ours.norm()


@pytest.mark.slow
def test_the_dry_run_of_step_time(capsys):
    assert step_time.main(["--dry-run", "--format", "nf4"], lambda function, *args: function(*args)) == 0
    rows = re.findall(r"(?m)^\| (.*) \| ran \| ran \| ran \| (.*)% \|$", capsys.readouterr().out)
    assert [name for name, _ in rows] == ["trtquant blocks", "PyTorch", "torch.compile"]
    assert all(float(distance) < 2 for _, distance in rows)

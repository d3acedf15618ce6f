"""Runs ``offload_on_a_device.py`` in a child process, since registering a device cannot be undone."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]
GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="streaming needs a GPU")]


@pytest.mark.slow
@pytest.mark.parametrize("device", ["second", pytest.param("cuda", marks=GPU)])
def test_offloading(device, record_property):
    if device == "cuda":
        record_property("machine", f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    options = ["-q", "--tb=short", "--noconftest", "--disable-warnings", "-p", "no:cacheprovider"]
    command = [sys.executable, "-m", "pytest", *options, "tests/support/offload_on_a_device.py"]
    environment = os.environ | {"OFFLOAD_DEVICE": device}
    child = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, check=False)
    if child.returncode:
        pytest.fail(child.stdout + child.stderr, pytrace=False)


@pytest.mark.slow
def test_the_interpreter_exits_with_a_copy_under_way_and_a_call_in_an_exit_handler():
    script = (
        "import atexit\n"
        "atexit.register(lambda: (model.check(), print('checked')))\n"
        "from offloaded import Offloaded, budget\n"
        "model = Offloaded(5, budget(5, 0))\n"
        "model.run([0, 1])\n"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests/support")])}
    child = subprocess.run(
        [sys.executable, "-c", script],
        env=environment,
        capture_output=True,
        text=True,
        timeout=120,
        check=False,
    )
    assert (child.returncode, child.stdout) == (0, "checked\n"), child.stderr

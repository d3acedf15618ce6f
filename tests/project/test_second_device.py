"""Runs the tests on a second PyTorch device in a child process, since registering it cannot be undone."""

import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
def test_nothing_is_left_on_the_wrong_device():
    options = ["-q", "--tb=short", "--show-capture=no", "--disable-warnings", "-p", "no:cacheprovider"]
    command = [sys.executable, "-m", "pytest", *options, "tests/support/on_second_device.py"]
    child = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    if child.returncode:
        pytest.fail(child.stdout + child.stderr, pytrace=False)

"""The wheel, built from what Docker is sent. ``make test-install`` tries it in new environments."""

import os
import runpy
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

from trtquant import Engine

pytestmark = pytest.mark.slow

CHECKOUT = Path(__file__).parents[2]


def files_in(folder, package):
    paths = (path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {f"{package}/{path.relative_to(folder)}" for path in paths}


@pytest.mark.usefixtures("workplace")
def test_the_wheel_holds_the_whole_package_and_builds_an_engine(tmp_path):
    runpy.run_path(str(CHECKOUT / "docker/replay.py"))["copy_context"](tmp_path / "context")
    backend = "from setuptools import build_meta; build_meta.build_wheel('../dist')"
    subprocess.run([sys.executable, "-c", backend], cwd="context", check=True)
    (path,) = Path("dist").glob("*.whl")
    with zipfile.ZipFile(path) as wheel:
        names = {name for name in wheel.namelist() if ".dist-info/" not in name}
        wheel.extractall("unpacked")

    package = files_in(CHECKOUT / "trtquant", "trtquant")
    assert names == package | files_in(CHECKOUT / "converters", "trtquant/converters")
    assert {"trtquant/py.typed", "trtquant/recipes/calibration.txt"} <= names

    # An environment whose libraries come by PYTHONPATH reads no .pth file, and so cannot find the checkout.
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "bare"], check=True)
    search = os.pathsep.join([str(tmp_path / "unpacked"), sysconfig.get_path("purelib")])
    line = "bare/bin/python -m trtquant build sources.py:dense --quantize fp8 --target sm120 -o engine"
    subprocess.run(line.split(), env=os.environ | {"PYTHONPATH": search}, check=True)
    assert [layer.format for layer in Engine.load("engine").report.layers] == ["fp8", "fp8"]

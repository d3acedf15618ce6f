"""``trtquant cache``."""

import errno
import json
import os
import subprocess
import sys

import pytest
from cached_plans import SAVED, TRT, A, B, engine, names

from trtquant.blocks.cache import PlanCache
from trtquant.cli import child
from trtquant.cli.main import main
from trtquant.manifest import storage
from trtquant.runtime import kernel_cache

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def test_the_command_lists_and_clears(tmp_path, monkeypatch, capsys):
    def run(*words):
        assert main(["cache", *map(str, words)]) == 0
        return capsys.readouterr().out

    monkeypatch.setattr(child, "run", lambda _: pytest.fail("a child process started"))
    monkeypatch.setenv("TRTQUANT_CACHE", str(tmp_path / "own"))
    assert ("holds 0 plans" in run(), "Removed 0 plans" in run("--clear")) == (True, True)
    own, named = PlanCache(), PlanCache(tmp_path / "named")
    old = own.directory / own.store(A, "1", engine(bytes(2 * 10**6)), "OldBlock").name
    os.utime(old, (1e9, 1e9))
    (own.directory / own.store(B, "1", engine(), "Block").name / "entry.json").unlink()
    named.store(A, "1", engine(), "Block")
    (kernels := kernel_cache.default_directory()).mkdir()
    (kernels / "a.kernels").write_bytes(bytes(7))
    (kernels / "notes.txt").touch()

    _, damaged, listed, _, total = run().splitlines()
    assert listed.split()[:6] == ["OldBlock", SAVED.report.target, TRT.__version__, "(rtx)", "2.0", "MB"]
    assert ("(damaged)" in damaged, "2 plans, 2.0 MB in all. The limit is 4.0 GB" in total) == (True, True)
    data = json.loads(run("--json"))
    assert data["bytes"] == sum(file.stat().st_size for file in own.directory.glob("*.trtquant/*"))
    assert [(plan["label"], plan["last_used"][:7] == "2001-09") for plan in data["plans"]] == [
        (None, False),
        ("OldBlock", True),
    ]
    assert "Removed 1 plan (" in run(named.directory, "--clear")
    assert (names(named), len(own.listing()), len(list(kernels.iterdir()))) == ([], 2, 2)
    data = json.loads(run("--clear", "--json"))
    assert (data["removed_plans"], data["removed_kernel_bytes"]) == (2, 7)
    assert sorted(path.name for path in own.directory.rglob("*")) == ["kernels", "notes.txt"]
    assert main(["cache", str(tmp_path / "missing")]) == 2


def test_an_entry_that_cannot_be_removed_is_named(tmp_path, monkeypatch, capsys):
    def refuse(path):
        raise PermissionError(errno.EACCES, "Access is denied")

    entry = PlanCache(tmp_path).store(A, "1", engine(), "Block")
    monkeypatch.setattr(storage, "remove", refuse)
    assert main(["cache", str(tmp_path), "--clear"]) == 1
    assert f"{entry.name} (Access is denied). Close any program" in capsys.readouterr().err


@pytest.mark.slow
def test_the_command_imports_neither_torch_nor_tensorrt(tmp_path):
    PlanCache(tmp_path).store(A, "1", engine(), "Block")
    lines = (
        "import sys; from trtquant.cli.main import main; main(['cache', sys.argv[1]])\n"
        "print([name for name in sys.modules if name.startswith(('torch', 'tensorrt'))])"
    )
    *_, total, imported = subprocess.check_output(
        [sys.executable, "-c", lines, tmp_path], text=True
    ).splitlines()
    assert ("holds 1 plan," in total, imported) == (True, "[]")

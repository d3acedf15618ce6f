"""What a save may replace, and what it leaves when it is stopped."""

import dataclasses
import errno
import hashlib
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from models import mlp, quantize

import trtquant
from trtquant.cli import child
from trtquant.core.mapped_files import MappedFile
from trtquant.manifest import storage
from trtquant.network import onnx

SAMPLE = Path(__file__).parents[1] / "samples" / "format-1"
BUNDLE = b'{"tokenizer.json":{"model":{}},"tokenizer_config.json":{}}'
ENGINE = trtquant.Engine.load(SAMPLE)
WITH_TOKENIZER = trtquant.Engine(
    dataclasses.replace(ENGINE._manifest, tokenizer_sha256=hashlib.sha256(BUNDLE).hexdigest()),
    {**ENGINE._files, "model.tokenizer": MappedFile.holding(BUNDLE)},
)
OUT = Path("out")
pytestmark = pytest.mark.usefixtures("workplace")


def files():
    return {str(path): path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def replace_in(name, old, new):
    (OUT / name).write_bytes((OUT / name).read_bytes().replace(old, new, 1))


@pytest.mark.parametrize("beside_an_engine", [False, True])
@pytest.mark.parametrize("name", ["model.plan", "engine.json", "model.tokenizer"])
def test_a_file_that_is_not_ours_stops_a_save_and_a_build(name, beside_an_engine, run, monkeypatch):
    WITH_TOKENIZER.save(OUT) if beside_an_engine else OUT.mkdir()
    (OUT / name).write_text('{"format_version": 1, "cylinders": 8}')
    before = files()
    with pytest.raises(trtquant.TrtQuantError, match=f"{name} is no.* will not replace it"):
        WITH_TOKENIZER.save(OUT)
    monkeypatch.setattr(child, "run", lambda _: pytest.fail("the build started"))
    status, _, err = run("build sources.py:dense --kv-cache --target sm120 -o out")
    assert (status, f"out/{name} is no" in err, files()) == (2, True, before)


@pytest.mark.parametrize("first", [None, ENGINE, WITH_TOKENIZER])
def test_an_engine_with_no_tokenizer_keeps_the_users(first):
    first.save(OUT) if first else OUT.mkdir()
    (OUT / "model.tokenizer").write_text("mine")
    ENGINE.save(OUT)
    storage.tidy(OUT, os.getpid())
    assert (OUT / "model.tokenizer").read_text() == "mine"
    assert trtquant.Engine.load(OUT).plan == ENGINE.plan


@pytest.mark.parametrize(
    "damage",
    [
        lambda: None,
        lambda: os.truncate(OUT / "model.plan", 100),
        lambda: os.truncate(OUT / "model.plan", 0),
        lambda: replace_in("model.plan", b"vtrt", b"xxxx"),
        lambda: (OUT / "model.plan").unlink(),
        lambda: os.truncate(OUT / "model.tokenizer", 25),
        lambda: os.truncate(OUT / "engine.json", 500),
        lambda: replace_in("engine.json", b'"format_version": 2', b'"format_version": 99'),
        lambda: (OUT / "engine.json").write_text((OUT / "engine.json").read_text(), "utf-16"),
    ],
)
def test_our_own_engine_is_replaced_however_damaged(damage):
    WITH_TOKENIZER.save(OUT)
    damage()
    ENGINE.save(OUT)
    assert sorted(path.name for path in OUT.iterdir()) == ["engine.json", "model.plan"]
    assert trtquant.Engine.load(OUT).plan == ENGINE.plan


def test_a_failed_save_puts_the_old_tokenizer_back(monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    WITH_TOKENIZER.save(OUT)
    before = files()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(trtquant.TrtQuantError, match="No space left"):
        ENGINE.save(OUT)
    assert files() == before


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="os.kill cannot send a signal there")
@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP", "SIGKILL"])
def test_a_signal_during_a_first_save_leaves_no_hidden_plan(name):
    sent = signal.Signals[name]
    script = (
        "import os, signal, sys, trtquant\n"
        "signal.signal(signal.SIGHUP, signal.SIG_DFL)\n"
        f"os.fsync = lambda _: os.kill(os.getpid(), {int(sent)})\n"
        "trtquant.Engine.load(sys.argv[1]).save('out')"
    )
    assert subprocess.run([sys.executable, "-c", script, SAMPLE]).returncode == -sent
    if sent == signal.SIGKILL:  # Nothing can catch that one, so the next save clears up.
        ENGINE.save(OUT)
        shutil.rmtree(OUT)
    assert [path.name for path in Path().iterdir()] == ["sources.py"]


def test_a_load_writes_nothing():
    ENGINE.save(OUT)
    os.utime(OUT, ns=(0, 0))
    trtquant.Engine.load(OUT)
    assert OUT.stat().st_mtime_ns == 0


def test_a_load_that_a_save_overtakes_starts_again(monkeypatch):
    WITH_TOKENIZER.save(OUT)
    mapped = storage._mapped

    def after_a_save(*args):
        monkeypatch.setattr(storage, "_mapped", mapped)
        ENGINE.save(OUT)
        return mapped(*args)

    monkeypatch.setattr(storage, "_mapped", after_a_save)
    assert list(trtquant.Engine.load(OUT)._files) == ["model.plan"]


def test_a_first_save_leaves_another_that_is_running(monkeypatch):
    fsync = os.fsync

    def save_beside(descriptor):
        monkeypatch.setattr(os, "fsync", fsync)
        with ThreadPoolExecutor() as pool:
            pool.submit(ENGINE.save, "other").result()

    monkeypatch.setattr(os, "fsync", save_beside)
    ENGINE.save(OUT)
    assert sorted(path.name for path in Path().iterdir()) == ["other", "out", "sources.py"]


def test_a_file_system_without_locks(monkeypatch):
    def refuse(*args, **kwargs):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(storage.FileLock, "acquire", refuse)
    WITH_TOKENIZER.save(OUT)
    ENGINE.save(OUT)
    assert sorted(path.name for path in OUT.iterdir()) == ["engine.json", "model.plan"]


def test_the_side_file_of_onnx(monkeypatch):
    lowered = trtquant.lower(quantize(mlp(), "nf4"), (torch.ones(4, 64).half(),), target="sm120")
    path, side = Path("model.onnx"), Path("model.onnx.data")

    def write(limit):
        monkeypatch.setattr(onnx, "INLINE_LIMIT", limit)
        lowered._write_onnx(path)

    side.write_text("mine")
    write(10**9)
    with pytest.raises(trtquant.TrtQuantError, match=r"model\.onnx\.data, which trtquant did not write"):
        write(0)
    assert side.read_text() == "mine"
    side.unlink()
    write(0)
    write(0)
    assert side.stat().st_size >= 64 * 64
    write(10**9)
    assert not side.exists()


@pytest.mark.parametrize(
    "line",
    [
        "onnx sources.py:dense -o sources.py",
        "onnx llama -o llama/model.safetensors",
        "check llama --html llama/config.json",
        "check llama --quantize fp8 --calibration sources.py --html sources.py",
    ],
)
def test_an_output_is_never_one_of_the_inputs(line, run, llama):
    status, _, err = run(f"{line} --target sm120")
    assert (status, "is named for two purposes" in err) == (2, True)

"""What Windows does differently, imitated on any system. The child process has tests/cli/test_child.py."""

import dataclasses
import errno
import hashlib
import io
import json
import ntpath
import os
import shutil
import subprocess
import sys
from pathlib import Path, PureWindowsPath
from types import SimpleNamespace

import psutil
import pytest
import torch
from models import tiny_llama

import trtquant
from trtquant.backend import torch_trt
from trtquant.cli import child, huggingface, streams
from trtquant.cli.job import Job
from trtquant.cli.source_kind import kind_of
from trtquant.compiler import resources
from trtquant.core import atomic_write, json_metadata, shell_commands
from trtquant.core.mapped_files import MappedFile
from trtquant.manifest import engine_json

TESTS = Path(__file__).parents[1]
OLD = trtquant.Engine.load(TESTS / "samples" / "format-1")
NEW = trtquant.Engine(
    dataclasses.replace(OLD._manifest, plan_sha256=hashlib.sha256(b"new").hexdigest()),
    {"model.plan": MappedFile.holding(b"new")},
)
OUT = Path("out")
pytestmark = pytest.mark.usefixtures("workplace")


def refuse(*args, **kwargs):
    raise PermissionError(errno.EACCES, "Access is denied")


def files():
    return {path.name: path.read_bytes() for path in OUT.iterdir()}


@pytest.mark.slow
def test_every_module_imports_without_posix():
    planted = [
        "import fcntl",
        "from pwd import getpwuid",
        "from os import getuid",
        "import signal; signal.SIGHUP",
        "import ctypes; ctypes.CDLL(None)",
    ]
    output = subprocess.check_output([sys.executable, TESTS / "support" / "without_posix.py", *planted])
    errors = json.loads(output.splitlines()[-1])
    assert {"trtquant.manifest.storage", "trtquant.converters.passes.rewrite"} <= errors.keys()
    assert [line for line in planted if not errors.pop(line)] == []
    assert {name: error for name, error in errors.items() if error} == {}


@pytest.fixture
def sharing(monkeypatch):
    """No file that is open can be renamed or replaced, and no directory that holds one."""
    replace = os.replace

    def unless_open(source, target):
        for file in psutil.Process().open_files():
            if any(Path(file.path).is_relative_to(Path(name).resolve()) for name in (source, target)):
                raise PermissionError(errno.EACCES, "Access is denied", str(source), None, str(target))
        replace(source, target)

    monkeypatch.setattr(os, "replace", unless_open)
    monkeypatch.setattr(os, "rename", unless_open)
    monkeypatch.setattr(atomic_write, "_RETRY_SECONDS", (0,))


def test_a_loaded_engine_stops_a_save_and_a_build_until_it_is_deleted(sharing, run, monkeypatch):
    OLD.save(OUT)
    loaded, before = trtquant.Engine.load(OUT), files()
    with pytest.raises(trtquant.TrtQuantError, match=r"model\.plan is in use.*delete the Engine object"):
        NEW.save(OUT)
    monkeypatch.setattr(child, "run", lambda _: pytest.fail("the build started"))
    status, _, err = run("build sources.py:dense --target sm120 -o out")
    assert (status, "model.plan is in use" in err, files()) == (2, True, before)
    del loaded
    NEW.save(OUT)
    assert (files().keys(), files()["model.plan"]) == (before.keys(), b"new")


def test_an_engine_is_saved_where_it_was_loaded_from(sharing):
    OLD.save(OUT)
    before = files()
    trtquant.Engine.load(OUT).save(OUT)
    assert files() == before


def test_a_plan_that_is_opened_during_a_save_is_not_left_stale_in_silence(sharing, monkeypatch):
    OLD.save(OUT)
    held = []
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", lambda _: held.append(trtquant.Engine.load(OUT)))
        with pytest.raises(trtquant.TrtQuantError, match=r"is saved .*model\.plan is still an old file"):
            NEW.save(OUT)
    assert trtquant.Engine.load(OUT).plan == b"new"
    held.clear()
    NEW.save(OUT)
    assert (sorted(files()), files()["model.plan"]) == (["engine.json", "model.plan"], b"new")


def test_a_file_that_is_open_for_a_moment_is_waited_for(sharing, monkeypatch):
    atomic_write.text("page.html", "old")
    with Path("page.html").open("rb") as reader:
        with pytest.raises(trtquant.TrtQuantError, match=r"page\.html is in use"):
            atomic_write.destination("page.html")
        monkeypatch.setattr(atomic_write, "time", SimpleNamespace(sleep=lambda _: reader.close()))
        atomic_write.text("page.html", "new")
    assert Path("page.html").read_text() == "new"


def test_a_load_waits_for_a_file_that_is_being_renamed(monkeypatch):
    def refuse_once(path):
        monkeypatch.setattr(Path, "read_bytes", read_bytes)
        raise PermissionError(errno.EACCES, "Permission denied", str(path))

    NEW.save(OUT)
    read_bytes = Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", refuse_once)
    assert trtquant.Engine.load(OUT).plan == b"new"


def test_a_directory_that_only_claims_to_be_writable(run, monkeypatch):
    monkeypatch.setattr(os, "open", refuse)
    status, _, err = run("build sources.py:dense --target sm120 -o out")
    assert (status, "is not writable" in err) == (2, True)


@pytest.fixture
def windows_paths(monkeypatch):
    paths = SimpleNamespace(realpath=str, relpath=ntpath.relpath, normpath=ntpath.normpath)
    monkeypatch.setattr(engine_json, "os", SimpleNamespace(path=paths))
    monkeypatch.setattr(engine_json, "expanded", lambda _: r"C:\Users\alice")
    for module in (engine_json, shell_commands):
        monkeypatch.setattr(module, "PurePath", PureWindowsPath)


@pytest.mark.parametrize(
    ("directory", "path", "stored"),
    [
        (r"D:\work\out", r"D:\work\m.py:make", "../m.py:make"),
        (r"C:\Users\alice\out", r"C:\Users\alice\models\a", "../models/a"),
        (r"D:\out", r"C:\Users\alice\models\a", "~/models/a"),
        (r"C:\out", r"D:\models\a", "D:/models/a"),
        (r"C:\out", r"\\server\share\a", "//server/share/a"),
        (r"C:\out", "org/model", "org/model"),
    ],
)
def test_recorded_paths_have_forward_slashes(windows_paths, directory, path, stored):
    manifest = dataclasses.replace(OLD._manifest, arguments=[path, f"--weights={path}", r"--exclude=C:\a"])
    saved = manifest.stored_in(directory)
    assert saved.arguments == [stored, f"--weights={stored}", r"--exclude=C:\a"]
    assert saved.relative_arguments == ([0, 1] if stored.startswith(("..", "~")) else [])
    assert PureWindowsPath(saved.found_in(directory).arguments[0]) == PureWindowsPath(path)


def test_a_configuration_loses_its_windows_paths():
    paths = {"vocab_file": r"C:\a\b", "cache_dir": r"\\server\share\a", "base_path": r"~\a"}
    assert json_metadata.without_paths(paths | {"token": r"\\a\b"}) == {"token": r"\\a\b"}


@pytest.mark.skipif(sys.platform == "win32", reason="the file would really be on that drive")
def test_a_drive_letter_is_not_the_colon_before_a_function():
    Path(r"C:\work\m.py").touch()
    assert kind_of(r"C:\work\m.py:make", takes_engine=False) == "function"
    with pytest.raises(trtquant.TrtQuantError, match="needs the name of a function"):
        kind_of(r"C:\work\m.py", takes_engine=False)
    with pytest.raises(trtquant.TrtQuantError, match="does not exist"):
        kind_of(r"C:\absent", takes_engine=False)


@pytest.mark.parametrize("lacking", [["symlink"], ["symlink", "link"]])
def test_files_reach_transformers_without_links(lacking, monkeypatch):
    Path("model/templates").mkdir(parents=True)
    Path("model/config.json").write_text("{}", "utf-16")
    Path("model/templates/chat.jinja").write_text("a")
    for name in lacking:
        monkeypatch.setattr(os, name, refuse)
    with json_metadata.for_transformers(Path("model")) as place:
        assert [(place / name).read_bytes() for name in ("config.json", "templates/chat.jinja")] == [
            b"{}",
            b"a",
        ]
    assert (place.exists(), Path("model/templates/chat.jinja").read_text()) == (False, "a")


def test_ordinary_shards_are_neither_linked_nor_copied(monkeypatch):
    source = tiny_llama()
    source.save_pretrained("llama", max_shard_size="100KB")
    monkeypatch.setattr(json_metadata, "_link", refuse)
    model = huggingface.load_model(Job("llama"), None)
    torch.testing.assert_close(model.state_dict(), source.state_dict(), rtol=0, atol=0)


WORDS = {
    r"--weights=C:\a\b.safetensors": r"--weights=C:\a\b.safetensors",
    r"C:\My models\it's & (1);": '"C:\\My models\\it\'s & (1);"',
    "a,b": '"a,b"',
    "@a": '"@a"',
    "-a.b": '"-a.b"',
    "$(a)`%b%": '"$([char]36)(a)$([char]96)$([char]37)b$([char]37)"',
    '"\u201d\n': '"$([char]34)$([char]8221)$([char]10)"',
    "\U000e0001": '"$([char]::ConvertFromUtf32(917505))"',
}


@pytest.fixture
def powershell(monkeypatch):
    monkeypatch.setattr(shell_commands, "SHELL", shell_commands.POWERSHELL)


def test_commands_are_written_for_powershell(powershell):
    assert {word: shell_commands.command([word]) for word in WORDS} == WORDS
    first, install, build = shell_commands.in_new_environment("rtx", ["a b"], "sm89").split("; if ($?) ")
    assert first == "python -m venv .venv-rtx"
    assert install.startswith(r'{ .venv-rtx\Scripts\pip install "trtquant[rtx')
    assert build == r'{ .venv-rtx\Scripts\trtquant build "a b" --target sm89 -o engine-sm89 }'


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pwsh"), reason="PowerShell is not installed")
def test_powershell_reads_the_same_words_and_stops_at_a_failure(powershell):
    def python(code, *words):
        return "& " + shell_commands.command([sys.executable, "-c", code, *words])

    show = python("import json, sys; print(json.dumps(sys.argv[1:]))", *WORDS)
    line = shell_commands.in_turn(python("pass"), show, python("exit(1)"), show, show)
    result = subprocess.run(["pwsh", "-NoProfile", "-Command", line], capture_output=True)
    assert list(map(json.loads, result.stdout.splitlines())) == [list(WORDS)]


def test_a_closed_pipe_is_no_error(monkeypatch):
    class Closed(io.TextIOWrapper):
        def write(self, text):
            raise OSError(errno.EINVAL, "Invalid argument")

    with Closed(Path("pipe").open("wb")) as stream, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", stream)
        with pytest.raises(BrokenPipeError):
            streams.write("a")


def test_swap_that_cannot_be_measured(monkeypatch):
    def disabled():
        raise RuntimeError("PdhAddEnglishCounterW failed. Performance counters may be disabled.")

    monkeypatch.setattr(psutil, "swap_memory", disabled)
    assert 0 < resources.free_memory() <= psutil.virtual_memory().total


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (OSError("Could not load this library: torchtrt.dll"), "needs a CUDA build of PyTorch"),
        (KeyError("getpwuid(): uid not found: 1234"), r"needs an account .*1234"),
    ],
)
def test_why_torch_tensorrt_does_not_import(error, message, monkeypatch):
    def require(*args):
        raise error

    monkeypatch.setattr(torch_trt, "require", require)
    monkeypatch.setattr(torch.version, "cuda", None)
    with pytest.raises(trtquant.TrtQuantError, match=message):
        torch_trt._imported()

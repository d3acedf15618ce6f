"""The pipes between the command and its child process. The child's work is replaced, to spare its imports."""

import io
import sys

import pytest

from trtquant.cli import child
from trtquant.cli.job import Job
from trtquant.core.errors import BuildError

JOB = Job("", "doctor")


def working(monkeypatch, body, before=""):
    lines = ["import os, sys", before, "from trtquant.cli import worker", f"def work(job, send): {body}"]
    script = "\n".join([*lines, "worker._work = work", "worker.main()", "os._exit(0)"])
    monkeypatch.setattr(child, "_COMMAND", [sys.executable, "-c", script])


@pytest.mark.slow
def test_nothing_that_the_child_reads_or_prints_meets_the_events(monkeypatch):
    body = r"print('{}\u4e00'); os.write(1, b'{'); send('a\r\nb'); "
    body += "return {'read': sys.stdin.read(), 'size': len(job.source), 'torch': 'torch' in sys.modules}"
    working(monkeypatch, body, before=r"os.write(1, b'from a .pth file\nand more')")
    for size in (0, 2 << 20):
        texts = []
        result = child.run(Job("x" * size, "doctor"), texts.append)
        assert (result, texts) == ({"read": "", "size": size, "torch": False}, ["a\r\nb"])


@pytest.mark.slow
def test_a_child_that_exits_is_quoted(monkeypatch):
    working(monkeypatch, "print('last words'); os._exit(7)")
    with pytest.raises(BuildError, match=r"exited with status 7 .* last words$"):
        child.run(JOB)


def test_a_child_that_never_reads_its_job(monkeypatch):
    working(monkeypatch, "pass", before="sys.exit('no start')")
    with pytest.raises(BuildError, match=r'status 1 during the step "Starting".* no start$'):
        child.run(Job("x" * (2 << 20), "doctor"))


@pytest.mark.parametrize(
    ("status", "log", "cause"),
    [
        (3221225477, b"", "Access violation"),
        (3221225620, b"", "0xC0000094"),
        (3, b'Fatal Python error: Aborted\r\n\r\n  File "m.py", line 4 in make\r\n', "Aborted"),
    ],
)
def test_a_crash_on_windows_is_named(status, log, cause):
    message = child._exit_message(status, "Building", io.BytesIO(log), builds=True)
    assert f"crashed ({cause}) during" in message

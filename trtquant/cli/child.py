"""Runs a job in a child process, because TensorRT's builder can crash the process that calls it.

The parent pickles the job to the child's standard input, and the child (``worker.py``) answers with events on
its standard output, one on each line. Those are JSON and not pickles, so reading one never imports torch. The
child exits when its input closes, so it never outlives the parent.
"""

import json
import pickle
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from queue import Empty, SimpleQueue
from subprocess import PIPE, Popen
from typing import IO, Any

import psutil

from trtquant.cli.job import Job
from trtquant.cli.progress import Progress
from trtquant.cli.worker import GREETING
from trtquant.core import atomic_write
from trtquant.core.crashes import exit_message
from trtquant.core.errors import BuildError, InputError
from trtquant.core.paths import expanded
from trtquant.manifest import storage

_TICK_SECONDS, _EXIT_SECONDS = 0.5, 5
# With -P, a torch.py in the current directory is not imported in place of torch.
_COMMAND = [sys.executable, "-P", "-X", "faulthandler", "-m", "trtquant.cli.worker"]


def run(job: Job, on_text: Callable[[str], object] = print) -> dict[str, Any]:
    """Returns the job's result as JSON data, or raises its error. ``on_text`` receives generated text."""
    progress, step, outcome = Progress(verbose=job.verbose), "Starting", {}
    with atomic_write.unwinding_on_signals(), tempfile.TemporaryFile() as log:
        output = sys.stderr if job.verbose and sys.stderr else log
        process = Popen(_COMMAND, stdin=PIPE, stdout=PIPE, stderr=output)
        pid = process.pid
        try:
            for event in _events(job, process, progress):
                if "pid" in event:  # On Windows, a virtual environment's Python starts the real one.
                    pid = event["pid"]
                elif "step" in event:
                    progress.start(step := event["step"])
                elif "warning" in event:
                    progress.warn(event["warning"])
                elif "text" in event:
                    progress.finish()
                    on_text(event["text"])
                else:
                    outcome = event
            status = process.wait()
        finally:
            progress.finish()
            _stop(process, pid)
            if job.output is not None:
                tidy = atomic_write.tidy if job.command == "onnx" else storage.tidy
                tidy(expanded(job.output), pid)
        if "result" in outcome:
            return dict(outcome["result"])
        if "error" in outcome:
            raise (InputError if outcome["bad_input"] else BuildError)(outcome["error"])
        raise BuildError(_exit_message(status, step, log, builds=job.command == "build"))


def _stop(child: Popen[bytes], pid: int) -> None:
    assert child.stdin
    child.kill()
    child.wait()
    with suppress(OSError):
        child.stdin.close()
    if pid != child.pid:  # The real Python ends a moment later, and holds its files until then.
        with suppress(psutil.Error):
            psutil.Process(pid).wait(_EXIT_SECONDS)


def _events(job: Job, child: Popen[bytes], progress: Progress) -> Iterator[Any]:
    """Sends the job, and yields the child's events until it ends. The progress line is updated meanwhile."""
    assert child.stdin
    lines: SimpleQueue[bytes] = SimpleQueue()
    # Only a thread can wait for a pipe with a timeout on every system.
    threading.Thread(target=_read, args=(child.stdout, lines), daemon=True).start()
    with suppress(OSError):  # The child has ended already.
        pickle.dump(job, child.stdin)
        child.stdin.flush()
    deadline = time.monotonic() + job.seconds
    while True:
        if time.monotonic() > deadline:
            raise BuildError(f"it was stopped after {job.seconds:.0f} seconds. Add -v to see where it hangs.")
        has_ended = child.poll() is not None
        try:
            line = lines.get(timeout=_TICK_SECONDS)
        except Empty:
            if has_ended:  # The pipe is open only because the model's code forked another process.
                return
            progress.tick()
            continue
        if not line.endswith(b"\n"):  # The child has ended, perhaps in the middle of an event.
            return
        yield json.loads(line)


def _read(pipe: IO[bytes], lines: SimpleQueue[bytes]) -> None:
    """Queues the lines that follow the greeting, and then an empty one."""
    with suppress(OSError), pipe:
        if any(line.endswith(GREETING) for line in pipe):  # A .pth file may print as Python starts.
            for line in pipe:
                lines.put(line)
    lines.put(b"")


def _exit_message(status: int, step: str, log: IO[bytes], *, builds: bool) -> str:
    """Explains why the child ended without sending a result or an error."""
    during = f'during the step "{step}". {"No engine" if builds else "Nothing"} was written'
    return exit_message(status, log, during, "Add -v to see its log.")

"""Runs a job in a child process, because TensorRT's builder can crash the process that calls it.

The two processes share a socket. The parent sends the job, and the child (``worker.py``) answers with events.
Those are JSON and not pickles, so reading one never imports torch. The child exits when the socket closes, so
it never outlives the parent.
"""

import json
import signal
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from subprocess import DEVNULL, Popen
from typing import IO, Any

from trtquant.cli.job import Job
from trtquant.cli.progress import Progress
from trtquant.core import atomic_write
from trtquant.core.errors import BuildError, InputError
from trtquant.core.paths import expanded
from trtquant.manifest import storage

_TICK_SECONDS = 0.5


def run(job: Job, on_text: Callable[[str], object] = print) -> dict[str, Any]:
    """Returns the job's result as JSON data, or raises its error. ``on_text`` receives generated text."""
    parent_end, child_end = Pipe()
    progress, step, outcome = Progress(verbose=job.verbose), "Starting", {}
    with atomic_write.unwinding_on_signals(), parent_end, tempfile.TemporaryFile() as log:
        with child_end:
            descriptor = child_end.fileno()
            # With -P, a torch.py in the current directory is not imported in place of torch.
            python = [sys.executable, "-P", "-X", "faulthandler"]
            command = [*python, "-m", "trtquant.cli.worker", str(descriptor)]
            output = sys.stderr if job.verbose else log
            process = Popen(command, stdin=DEVNULL, stdout=output, stderr=output, pass_fds=[descriptor])
        try:
            for event in _events(parent_end, job, process, progress):
                if "step" in event:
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
            process.kill()
            process.wait()
            if job.output is not None:
                tidy = atomic_write.tidy if job.command == "onnx" else storage.tidy
                tidy(expanded(job.output), process.pid)
        if "result" in outcome:
            return dict(outcome["result"])
        if "error" in outcome:
            raise (InputError if outcome["bad_input"] else BuildError)(outcome["error"])
        raise BuildError(_exit_message(status, step, log, builds=job.command == "build"))


def _events(channel: Connection, job: Job, child: Popen[bytes], progress: Progress) -> Iterator[Any]:
    """Sends the job, and yields the child's events until it ends. The progress line is updated meanwhile."""
    with suppress(EOFError, OSError):  # The child has ended, perhaps in the middle of a message.
        channel.send(job)
        while True:
            has_ended = child.poll() is not None
            if channel.poll(_TICK_SECONDS):
                yield json.loads(channel.recv_bytes())
            elif has_ended:  # The socket is open only because the model's code forked another process.
                return
            else:
                progress.tick()


def _exit_message(status: int, step: str, log: IO[bytes], *, builds: bool) -> str:
    """Explains why the child ended without sending a result or an error."""
    during = f'during the step "{step}". {"No engine" if builds else "Nothing"} was written'
    if status == -signal.SIGKILL:
        return f"the builder's process was killed {during}. The usual cause is a lack of memory."
    if status < 0:
        return f"the builder's process crashed ({signal.strsignal(-status)}) {during}. Add -v to see its log."
    log.seek(max(0, log.seek(0, 2) - 400))
    last = log.read().decode(errors="replace").strip().rpartition("\n")[2]
    return f"the builder's process exited with status {status} {during}. {last or 'Add -v to see its log.'}"

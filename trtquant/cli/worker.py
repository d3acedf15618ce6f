"""The child process: runs one job, and reports progress and the result to the parent. See ``child.py``."""

import gc
import io
import json
import logging
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from trtquant.cli.job import Job
from trtquant.core.errors import InputError, TrtQuantError, blaming_paths, summary
from trtquant.core.logs import progress

GREETING = b"trtquant events\n"
_GRACE_SECONDS = 10


class _Parent(logging.Handler):
    """The connection to the parent process. As a logging handler, it forwards progress and warnings."""

    def __init__(self) -> None:
        super().__init__()
        # The pipes move to descriptors of their own, so that nothing that the job reads or prints meets them.
        self._input, self._output = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
        with Path(os.devnull).open("rb") as nothing:
            os.dup2(nothing.fileno(), 0)
        os.dup2(2, 1)
        assert isinstance(sys.stdout, io.TextIOWrapper)
        sys.stdout.reconfigure(line_buffering=True, errors="backslashreplace")
        self._output.write(GREETING)
        self.send(pid=os.getpid())
        self.job: Job = pickle.load(self._input)
        threading.Thread(target=self._exit_with_parent, daemon=True).start()

    def emit(self, record: logging.LogRecord) -> None:
        self.send(**{"warning" if record.levelno > logging.INFO else "step": record.getMessage()})

    def send(self, **event: Any) -> None:
        self._output.write(f"{json.dumps(event)}\n".encode())
        self._output.flush()

    def _exit_with_parent(self) -> None:
        os.read(self._input.fileno(), 1)  # The parent sends nothing more, so this returns when it has ended.
        # During a save, SIGTERM first removes the partial files. At any other time it just ends the process.
        signal.raise_signal(signal.SIGTERM)
        time.sleep(_GRACE_SECONDS)
        os._exit(1)


def main() -> None:
    parent = _Parent()
    progress.addHandler(parent)
    progress.setLevel(logging.INFO)
    progress.propagate = False
    if parent.job.verbose:
        tensorrt = logging.getLogger("trtquant.tensorrt")
        tensorrt.addHandler(logging.StreamHandler())
        tensorrt.setLevel(logging.DEBUG)
        tensorrt.propagate = False
    try:
        parent.send(result=_work(parent.job, lambda text: parent.send(text=text)))
    except TrtQuantError as error:
        traceback.print_exc()
        parent.send(error=str(error), bad_input=isinstance(error, InputError))
    except Exception as error:
        traceback.print_exc()
        parent.send(error=f"unexpected {summary(error)} Add -v to see where.", bad_input=False)


def _work(job: Job, send_text: Callable[[str], object]) -> dict[str, Any]:
    progress.info("Loading PyTorch and TensorRT")
    if job.command == "doctor":
        from trtquant.cli import doctor

        return doctor.examine(self_test=job.self_check)
    from trtquant.cli import tasks

    with blaming_paths():
        return tasks.do(job, send_text)


if __name__ == "__main__":
    main()
    if "trtquant.runtime.loading" in sys.modules:
        gc.collect()  # An engine saves its runtime cache when it is freed.
    sys.stdout.flush()
    os._exit(0)  # Unloading PyTorch and TensorRT takes seconds, and there is nothing left to save.

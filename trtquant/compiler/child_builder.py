"""Runs TensorRT's builder in a child process, so that its crash does not end the user's application.

Importing PyTorch and Torch-TensorRT takes longer than building a block. So the child (``builder_process.py``)
gets the finished network as data, and imports only TensorRT's bindings and NumPy. Its standard input carries
that request and then stays open, and it exits if that closes. Its standard output is the plan's file. Its
standard error is a temporary file, which ends with its reply.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import torch

from trtquant.backend.builder_log import LOGGER, BuilderLog, capture_log
from trtquant.backend.definition import Definition
from trtquant.backend.torch_trt import FLAVOUR, VERSION, trt
from trtquant.compiler import builder_process
from trtquant.core.crashes import exit_message
from trtquant.core.errors import BuildError
from trtquant.network.description import Describer

_TICK_SECONDS = 0.2
_AFTER_A_CRASH = "Try again. If it recurs, write the model's ops another way, or make their sizes static."


class ChildBuilder:
    """A ``backend.builder.Build`` that starts a process for each build."""

    def __init__(self, meanwhile: Callable[[], object], on_wait: Callable[[], object] | None) -> None:
        """``meanwhile`` runs once, beside the first build. An exception from either call ends the child."""
        self._pending, self._on_wait = [meanwhile], on_wait
        self.callers_error: BaseException | None = None

    def __call__(
        self, definition: Definition, config: Any, file: IO[bytes] | None
    ) -> tuple[BuilderLog, bool]:
        describer, profiles = Describer(trt), definition.interpreter.optimization_profiles or ()
        with capture_log(quiet=True):  # TensorRT warns of each attribute that an input overrides.
            description = describer.describe(definition.network, config, profiles)
        with tempfile.TemporaryFile() as messages, ExitStack() as stack:
            with _started(file or stack.enter_context(tempfile.TemporaryFile()), messages) as process:
                _send(process, description, describer.buffers)
                status = self._wait(process)
            reply = _reply(status, messages)
        with capture_log() as log:
            for level, text in reply["log"]:
                LOGGER.log(level, text)
        return log, reply["is_built"]

    def _wait(self, process: subprocess.Popen[bytes]) -> int:
        try:
            while self._pending:
                self._pending.pop()()
            while True:
                with suppress(subprocess.TimeoutExpired):
                    return process.wait(_TICK_SECONDS)
                if self._on_wait is not None:
                    self._on_wait()
        except BaseException as error:
            self.callers_error = error
            raise


@contextmanager
def _started(plan: IO[bytes], messages: IO[bytes]) -> Iterator[subprocess.Popen[bytes]]:
    way_out = "Build the plans ahead of time, with trtquant build --blocks."
    if getattr(sys, "frozen", False) or not sys.executable:  # It would start the application itself again.
        raise BuildError(f"this application has no Python interpreter to run the builder in. {way_out}")
    # With -P and -s, nothing is imported from the script's directory or from the user's own packages.
    command = [sys.executable, "-P", "-s", "-X", "faulthandler", builder_process.__file__]
    try:
        process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=plan,
            stderr=messages,
            env=_environment(),
            # These keep Ctrl-C from the child, since the application decides what it means.
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
        )
    except OSError as error:
        raise BuildError(f"{sys.executable} could not be started ({error.strerror}). {way_out}") from error
    assert process.stdin
    try:
        yield process
    finally:
        process.kill()
        with suppress(OSError):
            process.stdin.close()
        process.wait()


def _environment() -> dict[str, str]:
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    if torch.cuda.is_available():  # Standard TensorRT builds for the current GPU, which there is the first.
        index, visible = torch.cuda.current_device(), environment.get("CUDA_VISIBLE_DEVICES")
        environment["CUDA_VISIBLE_DEVICES"] = visible.split(",")[index] if visible else str(index)
    return environment


def _send(process: subprocess.Popen[bytes], description: object, buffers: Sequence[memoryview]) -> None:
    assert process.stdin
    request = {
        "homes": _homes(),
        "path": [entry for entry in sys.path if isinstance(entry, str) and Path(entry).is_absolute()],
        "tensorrt": [FLAVOUR, VERSION],
        "description": description,
        "sizes": [buffer.nbytes for buffer in buffers],
    }
    with suppress(OSError):  # The child has ended already, and its status says why.
        process.stdin.writelines([f"{json.dumps(request)}\n".encode(), *buffers])
        process.stdin.flush()


def _homes() -> dict[str, str]:
    """The directory from which this process imported each package that the child needs."""
    names = [
        name for name in list(sys.modules) if name in ("trtquant", "numpy") or name.startswith("tensorrt")
    ]
    files = {name: getattr(sys.modules[name], "__file__", None) for name in names if "." not in name}
    return {name: str(Path(file).absolute().parents[1]) for name, file in files.items() if file}


def _reply(status: int, messages: IO[bytes]) -> Any:
    messages.seek(0)
    _, found, rest = messages.read().rpartition(builder_process.REPLY)
    if status == builder_process.CANNOT_REPLY:
        raise BuildError(
            f"the builder's log could not be written in {tempfile.gettempdir()}. Free some space, or set "
            "TMPDIR to a larger disk."
        )
    if not (found and b"\n" in rest):
        raise BuildError(exit_message(status, messages, "while it built the plan", _AFTER_A_CRASH))
    reply = json.loads(rest.partition(b"\n")[0])
    if "errno" in reply:
        raise OSError(reply["errno"], reply["strerror"])
    if "error" in reply:
        raise BuildError(reply["error"])
    return reply

"""The child process: does the job, and tells the parent how it goes. See trtquant.cli.child."""

import json
import logging
import os
import socket
import sys
import threading
import traceback
from contextlib import suppress
from typing import Any

import trtquant
from trtquant.cli.job import Job
from trtquant.errors import InputError, TrtQuantError, summary
from trtquant.report import Report
from trtquant.target import Target

progress = logging.getLogger("trtquant.progress")


class _Parent(logging.Handler):
    def __init__(self, descriptor: int) -> None:
        super().__init__()
        self._channel = socket.socket(fileno=descriptor)
        self._channel.set_inheritable(False)
        self.job = Job(**json.loads(self._channel.makefile("rb").readline()))
        threading.Thread(target=self._exit_with_parent, daemon=True).start()

    def emit(self, record: logging.LogRecord) -> None:
        self.send(step=record.getMessage())

    def send(self, **event: Any) -> None:
        self._channel.sendall(json.dumps(event).encode() + b"\n")

    def _exit_with_parent(self) -> None:
        with suppress(OSError):
            self._channel.recv(1)
        os._exit(1)


def main() -> None:
    parent = _Parent(int(sys.argv[1]))
    progress.addHandler(parent)
    progress.setLevel(logging.INFO)
    progress.propagate = False
    if parent.job.verbose:
        tensorrt = logging.getLogger("trtquant.tensorrt")
        tensorrt.addHandler(logging.StreamHandler())
        tensorrt.setLevel(logging.DEBUG)
        tensorrt.propagate = False
    try:
        parent.send(report=_work(parent.job).to_dict())
    except TrtQuantError as error:
        traceback.print_exc()
        parent.send(error=str(error), bad_input=isinstance(error, InputError))
    except Exception as error:
        traceback.print_exc()
        parent.send(error=f"unexpected {summary(error)} Add -v to see where.", bad_input=False)


def _work(job: Job) -> Report:
    progress.info("Loading PyTorch and TensorRT")
    target = Target.resolve(job.target)

    from trtquant.backend.builder import check_can_build
    from trtquant.checkpoints import listing
    from trtquant.cli import examples, recipes, sources

    if job.output is not None:
        check_can_build(target)
    if job.quantize is not None:
        recipes.library_of(job.quantize)
    progress.info("Loading the model")
    if job.kind == "weights":
        return listing.report_of(job.path, target, sources.dtype_of(job))
    source = sources.load(job)
    call = examples.call_for(source, job.specs) if job.output is not None else None
    if job.quantize is not None:
        progress.info("Quantizing to %s", job.quantize)
        source.model = recipes.quantize(source, job)
    if call is None or job.output is None:
        return trtquant.inspect(source.model, target=str(target))
    lowered = trtquant.lower(
        source.model, call.args, kwargs=call.kwargs, dynamic_shapes=call.dynamic_shapes, target=str(target)
    )
    examples.check_ranges(call, lowered._signature)
    engine = lowered.build()
    progress.info("Saving")
    engine.save(job.output)
    return engine.report


if __name__ == "__main__":
    main()
    sys.stdout.flush()
    os._exit(0)  # Unloading PyTorch and TensorRT takes seconds, and there is nothing left to save.

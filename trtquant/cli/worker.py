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
from trtquant import writing
from trtquant.cli.job import Job
from trtquant.engine import storage
from trtquant.errors import InputError, TrtQuantError, summary
from trtquant.paths import expanded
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
        parent.send(result=_work(parent.job))
    except TrtQuantError as error:
        traceback.print_exc()
        parent.send(error=str(error), bad_input=isinstance(error, InputError))
    except Exception as error:
        traceback.print_exc()
        parent.send(error=f"unexpected {summary(error)} Add -v to see where.", bad_input=False)


def _work(job: Job) -> dict[str, Any]:
    progress.info("Loading PyTorch and TensorRT")
    engine = None if job.engine is None else trtquant.Engine.load(job.engine)
    target = Target.resolve(job.target or (engine.report.target if engine else None))

    from trtquant import api
    from trtquant.accuracy.check import check, target_of
    from trtquant.backend.builder import check_can_build
    from trtquant.checkpoints import listing
    from trtquant.cli import examples, recipes, samples, sources

    if job.command == "build":
        check_can_build(target)
    if engine is not None:
        target_of(engine, job.target)
    if job.quantize is not None:
        recipes.library_of(job.quantize)
    given = samples.read(job)
    progress.info("Loading the model")
    if job.kind == "weights":
        return listing.report_of(
            job.path, target, sources.dtype_of(job), job.options.get("prefer", "size")
        ).to_dict()
    source = sources.load(job)
    specs = job.specs or samples.implied_specs(source, engine, given)
    fill = samples.filler(job, source) if job.command == "check" and given is None else None
    call = None if job.command == "inspect" else examples.call_for(source, specs, fill)
    if job.quantize is not None:
        progress.info("Quantizing to %s", job.quantize)
        source.model = recipes.quantize(source, job)
    if call is None:
        return trtquant.inspect(source.model, target=str(target), **job.options).to_dict()
    if job.command == "check":
        options: dict[str, Any] = {
            "kwargs": call.kwargs,
            "dynamic_shapes": call.dynamic_shapes,
            "target": str(target),
        }
        options |= {"limits": job.limits, "reference": job.reference, "logits": job.logits, **job.options}
        return check(source.model, call.args, samples=given, engine=engine, **options).to_dict()
    assert job.output is not None
    # The plan is streamed to the disk that it is meant for. A temporary directory may be held in memory.
    disk = storage.nearest_existing(expanded(job.output))
    lowered, _ = api.lower_and_keep(
        source.model,
        call.args,
        call.kwargs,
        call.dynamic_shapes,
        str(target),
        job.options,
        lambda needs: needs.require(disk, saves=True) if job.command == "build" else None,
    )
    examples.check_ranges(call, lowered._signature)
    if job.command == "onnx":
        lowered._write_onnx(writing.destination(job.output))
        return lowered.report.to_dict() | {"inputs": list(map(vars, lowered._signature.inputs))}
    built = lowered._build(disk)
    progress.info("Saving")
    built.save(job.output)
    return built.report.to_dict()


if __name__ == "__main__":
    main()
    sys.stdout.flush()
    os._exit(0)  # Unloading PyTorch and TensorRT takes seconds, and there is nothing left to save.

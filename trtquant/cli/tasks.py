"""The child process's side of each command. A saved engine's commands work without the compiler installed."""

import importlib
from collections.abc import Callable
from typing import Any

from trtquant.cli import bench
from trtquant.cli.generate import generate
from trtquant.cli.job import Job
from trtquant.core.errors import InputError
from trtquant.core.logs import progress
from trtquant.core.target import Target
from trtquant.runtime.engine import Engine


def do(job: Job, send_text: Callable[[str], object]) -> dict[str, Any]:
    """Returns the job's result as JSON data. ``send_text`` receives generated text as it is produced."""
    if job.command == "generate" and not job.simulate and Target.present() is None:
        raise InputError("an engine needs a GPU. Without one, give the model as SOURCE, and add --simulate.")
    if job.command == "bench" and job.blocks and Target.present() is None:
        raise InputError(
            "timing blocks needs a GPU. Without one, trtquant inspect --blocks shows their plans."
        )
    if job.command == "bench" and not job.blocks:
        return _bench(job)
    if job.command == "trial":
        _require_compiler()
        from trtquant.cli import gpu_trial

        return gpu_trial.run(job.source)
    if job.kind != "engine":
        _require_compiler()
        from trtquant.cli import model_tasks

        return model_tasks.do(job, send_text)
    engine = Engine.load(job.path)
    engine._check_can_run()
    if job.command == "generate":
        return generate(engine, job, send_text)
    progress.info("Running the sample")
    return engine.verify().to_dict()


def _require_compiler() -> None:
    """Where only the runtime is installed, this import raises the error that names the extra to install."""
    importlib.import_module("trtquant.backend.torch_trt")


def _bench(job: Job) -> dict[str, Any]:
    assert job.engine is not None
    engine = Engine.load(job.engine)
    bench.shapes_for(engine._signature, job)  # Refuses wrong shapes before the slow steps.
    if Target.present() is None:
        raise InputError("timing an engine needs its GPU. Without one, trtquant inspect shows its sizes.")
    engine._check_can_run()
    if job.kind == "engine":
        return bench.bench(engine, job, None)
    _require_compiler()
    from trtquant.cli import model_tasks

    return bench.bench(engine, job, model_tasks.to_time(job, engine))

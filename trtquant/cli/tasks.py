"""What the child does for each command."""

import dataclasses
from collections.abc import Callable
from typing import Any

from trtquant import api, families, resources, stages, writing
from trtquant.accuracy.check import check, target_of
from trtquant.backend.builder import check_can_build
from trtquant.checkpoints import listing
from trtquant.cli import benching, examples, recipes, samples, sources
from trtquant.cli.generating import generate
from trtquant.cli.job import Job
from trtquant.engine import storage
from trtquant.engine.engine import Engine
from trtquant.errors import InputError
from trtquant.logs import progress
from trtquant.lowered import Lowered
from trtquant.options import Options
from trtquant.paths import expanded
from trtquant.target import Target

_SIMULATED = "sm120"


def do(job: Job, send_text: Callable[[str], object]) -> dict[str, Any]:
    if job.command == "generate" and not job.simulate and Target.present() is None:
        raise InputError("an engine needs a GPU. Without one, give the model as SOURCE, and add --simulate.")
    if job.command == "bench":
        return _bench(job)
    if job.kind == "engine":
        saved = Engine.load(job.path)
        target_of(saved, None)
        return generate(saved, job, send_text)
    engine = None if job.engine is None else Engine.load(job.engine)
    target = _target(job, engine)
    if job.quantize is not None:
        recipes.library_of(job.quantize)
    if job.command == "inspect":
        return _inspect(job, target)
    if job.command == "check":
        return _check(job, target, engine)
    # The plan is streamed to the disk that it is meant for. A temporary directory may be held in memory.
    disk = storage.nearest_existing(expanded(job.output)) if job.output else resources.temporary_directory()
    lowered = _lower(
        job, target, lambda needs: needs.require(disk, saves=job.command == "build") if _builds(job) else None
    )
    if job.command == "generate":
        return generate(
            lowered if job.simulate else lowered._build(disk, self_check=job.self_check), job, send_text
        )
    assert job.output is not None
    if job.command == "onnx":
        lowered._write_onnx(writing.destination(job.output))
        return lowered.report.to_dict() | {"inputs": list(map(vars, lowered._signature.inputs))}
    built = lowered._build(disk, job.arguments, self_check=job.self_check)
    progress.info("Saving")
    built.save(job.output)
    return built.report.to_dict()


def _bench(job: Job) -> dict[str, Any]:
    assert job.engine is not None
    engine = Engine.load(job.engine)
    benching.shapes_for(engine._signature, job)
    if Target.present() is None:
        raise InputError("timing an engine needs its GPU. Without one, trtquant inspect shows its sizes.")
    target_of(engine, None)
    if job.kind == "engine":
        return benching.bench(engine, job, None)
    # The shapes are the engine's, so they must not change how the model is loaded.
    origin, is_inferred = engine._signature.origin, bool(engine._signature.sizes)
    plain = dataclasses.replace(job, inputs=(), dtype=job.dtype or (origin.dtype if origin else None))
    model: Any = _quantized(_loaded(plain), plain).model
    family = families.of(model) if is_inferred else None
    return benching.bench(engine, job, model if family is None else family.part(model))


def _builds(job: Job) -> bool:
    return job.command in ("build", "generate") and not job.simulate


def _target(job: Job, engine: Engine | None) -> Target:
    """Checked before the model is loaded."""
    if engine is not None:
        return Target.parse(target_of(engine, job.target))
    target = Target.resolve(job.target or (_SIMULATED if job.simulate and not Target.present() else None))
    if _builds(job):
        check_can_build(target, job.arguments)
    return target


def _inspect(job: Job, target: Target) -> dict[str, Any]:
    changes = job.quantize or job.prefix or job.inputs or Options(**job.options).changes_weights
    if job.kind == "weights" and not changes:
        progress.info("Loading the model")
        prefer = job.options.get("prefer", "size")
        return listing.report_of(job.path, target, sources.dtype_of(job), prefer, job.ignore or ()).to_dict()
    source = _quantized(_loaded(job), job)
    return api.inspect(source.model, target=str(target), **job.options).to_dict()


def _check(job: Job, target: Target, engine: Engine | None) -> dict[str, Any]:
    given, source = samples.read(job), _loaded(job)
    specs = job.specs or samples.implied_specs(job, source, engine, given)
    call = examples.call_for(source, specs, samples.filler(job, source) if given is None else None)
    options: dict[str, Any] = {"kwargs": call.kwargs, "dynamic_shapes": call.dynamic_shapes, **job.options}
    options |= {"limits": job.limits, "reference": job.reference, "logits": job.logits, "target": str(target)}
    text = None if given or call.args or call.kwargs else samples.text(job, source)
    model = _quantized(source, job).model
    return check(model, call.args, samples=given, engine=engine, _text=text, **options).to_dict()


def _lower(job: Job, target: Target, before_export: Callable[[resources.Needs], object]) -> Lowered:
    source, options = _loaded(job), stages.setup(str(target), job.options)[1]
    call = examples.call_for(source, job.specs)

    def example() -> stages.Example:
        return stages.Example.of(source.model, call.args, call.kwargs, call.dynamic_shapes, options)

    example()  # Wrong sizes are refused before the model is quantized, which may replace it.
    _quantized(source, job)
    lowered, _ = stages.lower(example(), target, options, before_export)
    examples.check_ranges(call, lowered._signature)
    return lowered


def _loaded(job: Job) -> sources.Source:
    progress.info("Loading the model")
    return sources.load(job)


def _quantized(source: sources.Source, job: Job) -> sources.Source:
    if job.quantize is not None:
        progress.info("Quantizing to %s", job.quantize)
        source.model = recipes.quantize(source, job)
    return source

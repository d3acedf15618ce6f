"""The child process's side of ``--blocks``: builds a model's block plans into the cache, or times them."""

import dataclasses
import functools
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from trtquant import families
from trtquant.backend import builder
from trtquant.backend.export import positional_names
from trtquant.blocks import examples
from trtquant.blocks import model as block_model
from trtquant.blocks.cache import LIMIT_VARIABLE
from trtquant.blocks.model import BlockModel
from trtquant.blocks.plans import Plan
from trtquant.blocks.report import report as report_of
from trtquant.cli import example_call, quantizing
from trtquant.cli.job import Job
from trtquant.cli.sources import Source
from trtquant.compiler.pipeline import Example
from trtquant.core.errors import BuildError, InputError, TrtQuantError, blaming_input
from trtquant.core.logs import progress
from trtquant.core.options import Options
from trtquant.core.sizes import SizeRange
from trtquant.core.wording import dims
from trtquant.manifest.report import Report
from trtquant.manifest.signature import flatten_arguments
from trtquant.runtime import timing
from trtquant.runtime.engine import Engine

_FLAGS = {
    "pass fallback=True": "add --fallback",
    "blocks=": "--block",
    "offload=False": "--offload none",
    'offload="auto"': "--offload auto",
    "offload=": "--offload ",
    "name another directory with cache=": "name another directory with -o, --cache",
    "with trtquant.build": "without --blocks",
}
"""The words of ``compile_blocks``' messages that the command line has other words for."""
_ENDS = {"min": "low", "opt": "usual", "max": "high"}


def compiled(model: nn.Module, calls: Iterable[Example], job: Job, options: Options) -> nn.Module:
    """``compile_blocks`` with the job's settings, and with the plans for these calls."""
    settings = block_model.Settings(
        blocks=job.block_names,
        cache=job.cache,
        offload=job.offload,
        simulate=(job.command == "inspect" and not builder.can_build(options.gpu))
        or (job.command == "check" and not options.gpu.is_present),
        fallback=job.fallback,
        self_check=job.self_check,
        verify=True,
    )
    return block_model.compile_blocks(model, (), None, options, settings, calls)


def engines_of(state: BlockModel) -> list[Engine]:
    return [plan.entry.engine for plan in _plans_of(state) if plan.entry]


@contextmanager
def in_the_commands_words() -> Iterator[None]:
    """Shows the warnings about blocks, which would otherwise need ``-v``, and names flags for keywords."""
    home, show = Path(block_model.__file__).parent, warnings.showwarning

    def forward(message: Any, category: Any, filename: str, *rest: Any) -> None:
        if Path(filename).parent == home:
            progress.warning(_reworded(str(message)))
        else:
            show(message, category, filename, *rest)

    with warnings.catch_warnings():
        warnings.showwarning = forward  # type: ignore[assignment]
        try:
            yield
        except TrtQuantError as error:
            error.args = (_reworded(str(error)),)
            raise


def build(source: Source, job: Job) -> Report:
    """For ``build`` and ``inspect``."""
    example = _example(source, job)  # Wrong sizes are refused before the model is quantized.
    quantized = quantizing.quantize(source, job)
    if quantized.failures:
        raise BuildError(" ".join(quantized.failures))
    notes: list[str] = []
    if example.inferred is None:
        calls: Iterable[Example] = (_example(source, job, point) for point in examples.points(_ranges(job)))
    else:
        calls = examples.covering(_example(source, job), job.options)
        sizes = examples.ranges_to_build(example.inferred.sizes, job.options)
        notes.append(f"The plans are for {', '.join(f'{name} {size}' for name, size in sizes.items())}.")
    state = _compiled_state(source, calls, job, quantized.options)[1]
    if job.command == "build":
        _require_saved(state)
    report = report_of(state)
    return dataclasses.replace(report, against_float=quantized.comparison, notes=(*report.notes, *notes))


def bench(source: Source, job: Job) -> dict[str, Any]:
    """Times the blocks and then the model in PyTorch. Each has the GPU's memory to itself."""
    _example(source, job)
    options, device = quantizing.quantize(source, job).options, timing.gpu()
    example, counts = _example_at(job.bench["shape"], source, job), (job.bench["warmup"], job.bench["runs"])
    args, kwargs = pytree.tree_map_only(Tensor, lambda x: x.to(device), (example.args, example.kwargs))
    model = source.model
    assert isinstance(model, nn.Module)
    leaves = flatten_arguments(positional_names(model, len(args)), args, kwargs)
    shapes = {path: list(x.shape) for path, x in leaves.items() if isinstance(x, Tensor)}

    def on_gpu(model: nn.Module) -> Callable[[], object]:
        family = families.of(model) if example.inferred else None
        return functools.partial((family.part(model) if family else model).to(device), *args, **kwargs)

    def timed(name: str, call: Callable[[], object], free: int, first_ms: float) -> dict[str, Any]:
        progress.info("Timing %s", name)
        timing.free_gpu_memory()  # The first call may have needed more, to compare the plans with PyTorch.
        figures = dataclasses.asdict(timing.measure(call, *counts, free))
        return {"name": name, "profile": "", "shapes": shapes, "first_call_ms": first_ms, **figures}

    def time_blocks() -> dict[str, Any]:
        free, start = timing.free_gpu_memory(), time.perf_counter()
        fast, state = _compiled_state(source, [example], job, options)
        seconds = time.perf_counter() - start
        try:
            progress.info("Making the first call")
            first_ms = timing.milliseconds(call := on_gpu(fast))
            for engine in engines_of(state):
                engine.configure(eager_kernels=True)
            rows = [timed("blocks", call, free, first_ms)]
            plans, weights = report_of(state).to_dict()["plans"], " ".join(state.placement.notes())
            return {"results": rows, "plans": plans, "plans_seconds": seconds, "weights": weights}
        finally:
            release(state)

    with torch.no_grad():
        found, failure = time_blocks(), None
        if job.bench["eager"]:
            free, fix = timing.free_gpu_memory(), "To leave it out, add --no-eager."
            try:
                with blaming_input("the PyTorch model does not run on this GPU", fix):
                    call = on_gpu(model)
                    found["results"].append(timed("eager", call, free, timing.milliseconds(call)))
            except InputError as error:  # Blocks are for models that may not fit, so this is no failure.
                failure = str(error)
    setup = {"gpu": torch.cuda.get_device_name(), "warmup": counts[0], "runs": counts[1]}
    return setup | found | {"eager_error": failure}


def release(state: BlockModel) -> None:
    """Takes the blocks' weights and plans off the GPU."""
    state.placement.reset()
    for engine in engines_of(state):
        engine.unload()


def _compiled_state(
    source: Source, calls: Iterable[Example], job: Job, options: Options
) -> tuple[nn.Module, BlockModel]:
    assert isinstance(source.model, nn.Module)
    state = BlockModel.of(fast := compiled(source.model, map(_announced, calls), job, options))
    assert state is not None
    return fast, state


def _announced(example: Example) -> Example:
    tensors = (x for x in pytree.tree_leaves((example.args, example.kwargs)) if isinstance(x, Tensor))
    progress.info("Tracing the blocks for an input of %s", dims(next((x.shape for x in tensors), ())))
    return example


def _plans_of(state: BlockModel) -> list[Plan]:
    return list(dict.fromkeys(plan for plans in state.router.backend.used.values() for plan in plans))


def _require_saved(state: BlockModel) -> None:
    """A call can go on if the cache fails, but filling the cache is all that this command is for."""
    cache = state.router.backend.plans.cache
    wanted = {plan.entry.name: plan.entry for plan in _plans_of(state) if plan.entry}
    if not wanted:
        raise BuildError(
            f"no block could be built. {' '.join(set(state.router.backend.in_pytorch.values()))}"
        )
    if missing := [entry for entry in wanted.values() if not cache.holds(entry)]:
        raise BuildError(
            f"{len(missing)} of the {len(wanted)} plans could not be kept in {cache.directory}. Check that "
            f"it has room and that {LIMIT_VARIABLE} is large enough, or give -o another directory."
        )


def _ranges(job: Job) -> dict[tuple[int, int], SizeRange]:
    """The dynamic axes of ``--input``. Those with the same ends are taken to be equal, and vary together."""
    return {(axis.low, axis.high): axis for spec in job.specs for axis in spec.axes if axis.is_dynamic}


def _example(source: Source, job: Job, point: dict[tuple[int, int], int] | None = None) -> Example:
    """``point`` has a size for each of ``_ranges``. The default is the usual one."""
    sizes = point or {ends: axis.usual for ends, axis in _ranges(job).items()}

    def fixed(axis: SizeRange) -> SizeRange:
        return SizeRange(*[sizes.get((axis.low, axis.high), axis.low)] * 3)

    specs = [dataclasses.replace(spec, axes=tuple(map(fixed, spec.axes))) for spec in job.specs]
    call = example_call.call_for(source, specs)
    return Example.of(source.model, call.args, call.kwargs, None, job.options)


def _example_at(shape: str, source: Source, job: Job) -> Example:
    def point(ranges: dict[Any, SizeRange]) -> dict[Any, int]:
        return {name: getattr(sizes, _ENDS[shape]) for name, sizes in ranges.items()}

    example = _example(source, job, point(_ranges(job)))
    return examples.at(example, point(example.inferred.sizes), job.options) if example.inferred else example


def _reworded(message: str) -> str:
    for keyword, flag in _FLAGS.items():
        message = message.replace(keyword, flag)
    return message

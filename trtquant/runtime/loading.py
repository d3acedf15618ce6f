"""Puts a plan on the GPU, with its budget for weights, its runtime cache and its CUDA graphs."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch

from trtquant.backend import installed
from trtquant.backend.plan_context import PlanContext
from trtquant.core.errors import InputError, RunError, summary
from trtquant.core.logs import progress
from trtquant.core.mapped_files import Buffer
from trtquant.core.wording import size, spelled
from trtquant.manifest.engine_json import Manifest
from trtquant.runtime.executor import Capture, Executor
from trtquant.runtime.kernel_cache import KernelCache

_LEAST_RESERVE = 512 << 20


def load(
    manifest: Manifest,
    plan: Buffer,
    *,
    cuda_graphs: bool,
    runtime_cache: str | bool,
    weight_budget: int | None,
    eager_kernels: bool,
) -> tuple[Executor, Callable[[], None]]:
    """Returns the executor, and the function that saves the runtime cache and frees the GPU."""
    (device, gpu_name, free), cache = _current_gpu(), None
    is_rtx = manifest.tensorrt.flavour == "rtx"
    with _explaining(manifest, free), ExitStack() as on_failure:
        context = PlanContext(installed.tensorrt(manifest.tensorrt.flavour), plan)
        on_failure.callback(context.close)  # A traceback would otherwise keep the weights on the GPU.
        if streamable := context.streamable_bytes():
            budget = budget_for(streamable, context.set_weight_budget(0), free, weight_budget)
            if budget < streamable:
                _announce_streaming(
                    streamable - budget, cuda_graphs=cuda_graphs, is_asked=weight_budget is not None
                )
            context.set_weight_budget(budget)
        elif weight_budget is not None:
            raise InputError("TensorRT can stream none of this plan's weights. Leave out weight_budget.")
        if is_rtx and runtime_cache:
            name = f"{manifest.plan_sha256} {gpu_name}"
            cache = KernelCache(context, None if runtime_cache is True else runtime_cache, name)
        if is_rtx and cuda_graphs:
            context.capture_cuda_graphs()
        if is_rtx and eager_kernels:
            context.specialize_eagerly()
        context.start()
        capture: Capture = (lambda enqueue: enqueue) if is_rtx else _captured
        executor = Executor(context, manifest.signature, device, capture if cuda_graphs else None)
        on_failure.pop_all()
    if cache is None:
        return executor, executor.close
    cache.save()  # Most kernels have been compiled by now, and the process may later be killed.
    return executor, functools.partial(executor.close, cache.save)


def _current_gpu() -> tuple[torch.device, str, int]:
    """The device, its name and its free memory."""
    device = torch.device("cuda", torch.cuda.current_device())
    torch.cuda.empty_cache()  # TensorRT allocates the weights itself, and cannot use what PyTorch has cached.
    return device, torch.cuda.get_device_name(device), torch.cuda.mem_get_info(device)[0]


def budget_for(streamable: int, scratch: int, free: int, asked: int | None) -> int:
    """The bytes of weights to keep on the GPU. By default, some memory is left for other uses."""
    fitting = free - scratch - max(_LEAST_RESERVE, free // 10)
    return max(0, min(streamable, fitting if asked is None else asked))


def _announce_streaming(nbytes: int, *, cuda_graphs: bool, is_asked: bool) -> None:
    if cuda_graphs:
        raise InputError(
            f"{size(nbytes)} of the weights would be streamed, which a CUDA graph cannot do. Leave out "
            "cuda_graphs, or make room for all the weights."
        )
    if not is_asked:
        progress.warning(f"{size(nbytes)} of the weights do not fit on the GPU, and are copied at each call.")


@contextmanager
def _explaining(manifest: Manifest, free: int) -> Iterator[None]:
    """Adds the way out to TensorRT's own message."""
    plan_bytes = manifest.report.plan_bytes or 0
    try:
        yield
    except RunError as error:
        advice = "To test the installation, run trtquant doctor --gpu."
        if not manifest.report.weight_streaming and plan_bytes + _LEAST_RESERVE > free:
            advice = f"Free some memory, or build the engine with {spelled('weight_streaming')}."
        sizes = f"The plan takes {size(plan_bytes)}, and the GPU had {size(free)} free."
        raise RunError(f"{error} {sizes} {advice}") from None


def _captured(enqueue: Callable[[], object]) -> Callable[[], object]:
    """Captures the work on the current stream. Other threads may go on using the GPU meanwhile."""
    graph = torch.cuda.CUDAGraph()
    try:
        with torch.cuda.graph(graph, stream=torch.cuda.current_stream(), capture_error_mode="thread_local"):
            enqueue()
    except (RuntimeError, RunError) as error:
        # Ending a capture that TensorRT has broken raises too, and would hide TensorRT's own message.
        cause = error.__context__ if isinstance(error.__context__, RunError) else error
        raise RunError(
            f"this engine cannot be captured as a CUDA graph ({summary(cause)}). Leave out cuda_graphs."
        ) from error
    return graph.replay

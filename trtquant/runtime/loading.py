"""Puts a plan on the GPU, with its budget for weights, its runtime cache and its CUDA graphs."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from trtquant.backend import installed
from trtquant.backend.plan_context import PlanContext
from trtquant.core.errors import InputError, RunError
from trtquant.core.logs import progress
from trtquant.core.mapped_files import Buffer
from trtquant.core.wording import size, spelled
from trtquant.manifest.engine_json import Manifest
from trtquant.runtime.executor import Capture, Executor
from trtquant.runtime.kernel_cache import KernelCache

_LEAST_RESERVE = 512 << 20


@dataclass(frozen=True)
class Loaded:
    executor: Executor
    cache: KernelCache | None = None

    def close(self) -> None:
        try:
            if self.cache is not None:
                self.cache.save()
        finally:
            self.executor.close()


def load(
    manifest: Manifest, plan: Buffer, cuda_graphs: bool, runtime_cache: str | bool, weight_budget: int | None
) -> Loaded:
    (device, gpu_name, free), cache = _current_gpu(), None
    is_rtx = manifest.tensorrt.flavour == "rtx"
    try:
        context = PlanContext(installed.tensorrt(manifest.tensorrt.flavour), plan)
        if streamable := context.streamable_bytes():
            budget = budget_for(streamable, context.set_weight_budget(0), free, weight_budget)
            if budget < streamable:
                _announce_streaming(
                    streamable - budget, cuda_graphs=cuda_graphs, is_asked=weight_budget is not None
                )
            context.set_weight_budget(budget)
        if is_rtx and runtime_cache:
            name = f"{manifest.plan_sha256} {gpu_name}"
            cache = KernelCache(context, None if runtime_cache is True else runtime_cache, name)
        if is_rtx and cuda_graphs:
            context.capture_cuda_graphs()
        context.start()
    except RunError as error:
        raise RunError(f"{error} {way_out(manifest, free)}") from None
    capture: Capture = (lambda enqueue: enqueue) if is_rtx else _captured
    executor = Executor(context, manifest.signature, device, capture if cuda_graphs else None)
    if cache is not None:
        cache.save()  # Most kernels have been compiled by now, and the process may later be killed.
    return Loaded(executor, cache)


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


def way_out(manifest: Manifest, free: int) -> str:
    report = manifest.report
    if report.weight_streaming or (report.plan_bytes or 0) + _LEAST_RESERVE < free:
        return f"The GPU had {size(free)} free. To test the installation, run trtquant doctor --gpu."
    return (
        f"The plan takes {size(report.plan_bytes or 0)}, and the GPU had {size(free)} free. Free some "
        f"memory, or build the engine with {spelled('weight_streaming')}."
    )


def _captured(enqueue: Callable[[], object]) -> Callable[[], object]:
    """Captures the work on the current stream. Other threads may go on using the GPU meanwhile."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream(), capture_error_mode="thread_local"):
        enqueue()
    return graph.replay

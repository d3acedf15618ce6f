"""Times calls on the GPU with CUDA events, for ``trtquant bench`` and ``trtquant doctor --gpu``."""

import gc
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Timing:
    p50_ms: float
    p90_ms: float
    p99_ms: float
    mean_ms: float
    calls_per_second: float
    memory_bytes: int

    @classmethod
    def of(cls, milliseconds: Sequence[float], memory_bytes: int) -> "Timing":
        cuts = statistics.quantiles(milliseconds, n=100, method="inclusive")
        mean = statistics.fmean(milliseconds)
        return cls(cuts[49], cuts[89], cuts[98], mean, 1000 / mean, memory_bytes)


def gpu() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device())


def free_gpu_memory() -> int:
    """Free bytes as the driver reports them, because PyTorch's counters leave out TensorRT's memory."""
    gc.collect()
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info()[0]


def milliseconds(call: Callable[[], object]) -> float:
    """Times one call from an idle GPU, so the time includes the work on the host."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda.synchronize()
    start.record()
    call()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end))


def measure(call: Callable[[], object], warmup: int, runs: int, free_before: int) -> Timing:
    """``free_before`` is the GPU memory that was free before the model was loaded.

    PyTorch keeps the memory that a call has freed, so what is in use afterwards is the peak.
    """
    for _ in range(warmup):
        call()
    times = [milliseconds(call) for _ in range(runs)]
    return Timing.of(times, free_before - torch.cuda.mem_get_info()[0])


def host_milliseconds(call: Callable[[], object], runs: int) -> float:
    """The mean processor time that the calling thread spends in a call. Time spent asleep does not count."""
    total = 0.0
    for _ in range(runs):
        torch.cuda.synchronize()
        start = time.thread_time()
        call()
        total += time.thread_time() - start
    return 1000 * total / runs

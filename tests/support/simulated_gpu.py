"""A fixture under which an ``Engine`` loads and runs, with the simulator in the place of its plan.

Engines are really built. Only ``PlanContext``, which needs a GPU to load a plan, is replaced, and the
CPU and its clock stand in for the GPU. It runs only plans that were built under it, so block engines get a
cache of their own.
"""

import hashlib
import time
from types import SimpleNamespace

import pytest
import torch

from trtquant.backend import builder
from trtquant.compiler.lowered import Lowered
from trtquant.core.target import Target
from trtquant.network.context import SimulatedContext
from trtquant.runtime import kernel_cache, loading, timing


class Recording(SimulatedContext):
    """Adds the steps of loading to the simulator, and lists every step in ``gpu.log``."""

    def __init__(self, gpu, lowered):
        super().__init__(lowered._layers, builder.profiles(lowered._definition))
        self.gpu, self.kernels = gpu, b""

    def streamable_bytes(self):
        return self.gpu.streamable

    def set_weight_budget(self, nbytes):
        self.gpu.log.append(("budget", nbytes))
        return self.gpu.scratch

    def use_kernel_cache(self, saved):
        self.gpu.log.append(("cache", saved))
        self.kernels = saved if saved.startswith(b"compiled") else b""
        return self.kernels == saved

    def compiled_kernels(self):
        return self.kernels

    def capture_cuda_graphs(self):
        self.gpu.log.append(("graphs",))

    def specialize_eagerly(self):
        self.gpu.log.append(("eager",))

    def start(self):
        self.gpu.log.append(("start",))
        self.kernels = self.kernels or b"compiled"

    def enqueue(self, stream, allocate):
        self.kernels += b"+"
        return super().enqueue(stream, allocate)

    def close(self):
        self.gpu.log.append(("close",))
        super().close()


def milliseconds(call):
    start = time.perf_counter()
    call()
    return 1000 * (time.perf_counter() - start)


def install(monkeypatch, cache_directory, device="cpu"):
    gpu = SimpleNamespace(networks={}, log=[], free=8 << 30, streamable=0, scratch=0, context=Recording)
    build = Lowered._build

    def remembering(lowered, *args, **kwargs):
        engine = build(lowered, *args, **kwargs)
        gpu.networks[engine._manifest.plan_sha256] = lowered
        return engine

    def context(trt, plan):
        return gpu.context(gpu, gpu.networks[hashlib.sha256(plan).hexdigest()])

    monkeypatch.setattr(Lowered, "_build", remembering)
    monkeypatch.setattr(loading, "PlanContext", context)
    monkeypatch.setattr(
        loading, "_current_gpu", lambda: (torch.empty(0, device=device).device, "A GPU", gpu.free)
    )
    monkeypatch.setattr(timing, "gpu", lambda: loading._current_gpu()[0])
    monkeypatch.setattr(timing, "milliseconds", milliseconds)
    monkeypatch.setattr(kernel_cache, "default_directory", lambda: cache_directory)
    monkeypatch.setattr(Target, "present", lambda device=None: Target(120))
    if not torch.cuda.is_available():
        answers = {
            "get_device_capability": (12, 0),
            "get_device_name": "A GPU",
            "current_device": 0,
            "synchronize": None,
            "mem_get_info": (gpu.free, gpu.free),
        }
        for name, answer in answers.items():
            monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
    return gpu


@pytest.fixture
def simulated_gpu(monkeypatch, tmp_path, tmp_path_factory):
    monkeypatch.setenv("TRTQUANT_CACHE", str(tmp_path_factory.mktemp("plans")))
    return install(monkeypatch, tmp_path / "kernels")

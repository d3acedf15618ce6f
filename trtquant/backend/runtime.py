"""Runs a plan on Torch-TensorRT's runtime, which synchronizes with the caller's current CUDA stream."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from trtquant.backend.torch_trt import FLAVOUR, IS_RTX, SETTINGS, VERSION, torch_tensorrt
from trtquant.core import shell_commands
from trtquant.core.errors import BuildError, InputError, summary
from trtquant.core.target import Target
from trtquant.manifest.signature import Signature


def check_can_run(target: str, flavour: str, version: str, arguments: Sequence[str] | None) -> None:
    present = Target.present()
    again = shell_commands.build(arguments, str(present or target))
    if IS_RTX and present is not None and present.is_datacenter_only:
        again = shell_commands.in_new_environment("standard", arguments, str(present))
    if (flavour, version) != (FLAVOUR, VERSION):
        raise InputError(
            f"this engine was built by TensorRT {version} ({flavour}), but {VERSION} ({FLAVOUR}) is "
            f"installed, and a plan runs only on the version that built it. Build it again here: {again}"
        )
    if present is None:
        raise InputError("running an engine needs a GPU. Without one, use trtquant.lower(...).simulate.")
    if str(present) != target:
        raise InputError(f"this engine is for {target}, but the GPU is {present}. Build it again: {again}")


def unloaded_module(
    plan: bytes, signature: Signature, *, cuda_graphs: bool, runtime_cache: str | bool
) -> Any:
    """``runtime_cache`` is a path, or a bool that says whether to use Torch-TensorRT's default cache."""
    module = torch_tensorrt.runtime.TorchTensorRTModule(
        plan,
        [binding.name for binding in signature.inputs],
        [binding.name for binding in signature.outputs],
        name="trtquant",
        settings=torch_tensorrt.dynamo.CompilationSettings(**SETTINGS, lazy_engine_init=True),
        requires_output_allocator=signature.data_dependent,
        aliased_io={output: (cache, "kv_cache_update") for output, cache in signature.caches.items()},
    )
    if IS_RTX:
        if runtime_cache is True:
            _claim_directory(Path(torch_tensorrt.dynamo._defaults.RUNTIME_CACHE_PATH).parent)
        cache = {} if runtime_cache is True else {"runtime_cache": runtime_cache or None}
        strategy = "whole_graph_capture" if cuda_graphs else "disabled"
        module.runtime_settings = torch_tensorrt.runtime.RuntimeSettings(
            cuda_graph_strategy=strategy, **cache
        )
    return module


def _claim_directory(directory: Path) -> None:
    """Makes sure that the cache directory belongs to this user.

    The cache holds compiled kernels, and its path is one that any user of the machine could create first.
    """
    with suppress(OSError):  # A directory that cannot be created holds no cache, and is harmless.
        directory.mkdir(mode=0o700, exist_ok=True)
        if directory.lstat().st_uid != os.getuid():
            raise InputError(
                f"{directory} belongs to another user, who could put code into its runtime cache. Set TMPDIR "
                "to a directory of your own, or pass a runtime_cache to Engine.configure."
            )


class Runtime:
    def __init__(
        self, plan: bytes, signature: Signature, *, cuda_graphs: bool, runtime_cache: str | bool
    ) -> None:
        self._signature, self.device = signature, torch.device("cuda", torch.cuda.current_device())
        self._results = [b.name for b in signature.outputs if b.name not in signature.caches]
        self._mode = _capturing if cuda_graphs and not IS_RTX else nullcontext
        self._module = unloaded_module(plan, signature, cuda_graphs=cuda_graphs, runtime_cache=runtime_cache)
        try:
            self._module.setup_engine()
        except RuntimeError as error:
            raise BuildError(
                f"TensorRT could not load the plan ({summary(error)}). Free the GPU's memory, or see "
                "trtquant doctor."
            ) from error
        # The caller keeps the results, so the runtime must not reuse them. torch_tensorrt.compile sets this
        # too, on its last engine.
        self._module.set_output_tensors_as_unowned(True)

    def __call__(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        if strays := [name for name, x in inputs.items() if x.is_cuda and x.device != self.device]:
            raise InputError(
                f"input {strays[0]} is on another GPU than the engine. Move it to {self.device}."
            )
        # The runtime would otherwise update a copy of the KV cache.
        for name in self._signature.caches.values():
            if inputs[name].device != self.device or not inputs[name].is_contiguous():
                raise InputError(
                    f"input {name} is written in place, so make it contiguous, on {self.device}."
                )
        if self._signature.profiles:
            self._module.set_optimization_profile(self._signature.profile_for(inputs))
        with self._mode():
            results = self._module(*(inputs[binding.name] for binding in self._signature.inputs))
        return dict(zip(self._results, [results] if isinstance(results, Tensor) else results, strict=True))


@contextmanager
def _capturing() -> Iterator[None]:
    """Turns on CUDA graphs for one call. With standard TensorRT, they are a mode of the whole process."""
    modes = torch_tensorrt.runtime
    if modes.get_cudagraphs_mode() or modes.get_whole_cudagraphs_mode():
        yield
        return
    modes.set_cudagraphs_mode(True)
    try:
        yield
    finally:
        modes.set_cudagraphs_mode(False)

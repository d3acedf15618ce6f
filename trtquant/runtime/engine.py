"""``Engine``, the public class that saves, loads and runs a TensorRT plan."""

import os
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trtquant.core import atomic_write
from trtquant.core.errors import InputError
from trtquant.core.mapped_files import MappedFile
from trtquant.core.paths import expanded
from trtquant.manifest import storage
from trtquant.manifest.engine_json import Manifest
from trtquant.manifest.ownership import PLAN, TOKENIZER
from trtquant.manifest.report import Report
from trtquant.runtime.base import Runnable

if TYPE_CHECKING:
    import torch

    from trtquant.backend.runtime import Runtime


class Engine(Runnable):
    """A TensorRT plan, with the report of its build and a description of its inputs and outputs.

    Get one from ``trtquant.build``, ``Lowered.build`` or ``Engine.load``, and call it as you would the model.
    Only running it needs a GPU. An engine is for one thread at a time. See docs/deployment.md.
    """

    def __init__(self, _manifest: Manifest, _files: Mapping[str, MappedFile]) -> None:
        super().__init__(
            _manifest.signature, bytes(_files[TOKENIZER].view()) if TOKENIZER in _files else None
        )
        self._manifest, self._files = _manifest, _files
        self._cuda_graphs = False
        self._runtime_cache: str | bool = True

    @property
    def plan(self) -> memoryview:
        """TensorRT's serialized engine, as a read-only view of a memory-mapped file.

        Use ``bytes(engine.plan)`` where only ``bytes`` will do.
        """
        return self._files[PLAN].view()

    @property
    def report(self) -> Report:
        """How each layer was lowered and whether it was fused, with the plan's sizes. Print it to read it."""
        return self._manifest.report

    def save(self, directory: str | os.PathLike[str]) -> None:
        """Writes ``model.plan``, ``engine.json`` and any ``model.tokenizer`` into a directory.

        The directory is created if needed. An engine that is already there is replaced, and stays intact if
        saving fails. A file of one of those names that trtquant did not write is never replaced: that raises
        ``TrtQuantError``. LoRA adapters and the settings of ``configure`` are not saved.
        """
        storage.save(_path(directory), self._manifest, {name: f.view() for name, f in self._files.items()})

    @classmethod
    def load(cls, directory: str | os.PathLike[str]) -> "Engine":
        """Reads an engine that ``save`` or ``trtquant build`` wrote, and verifies the plan's checksum.

        It needs neither a GPU nor TensorRT, and unpickles nothing. The GPU and TensorRT's version are checked
        at the first call. A plan is code for your GPU, so load only engines that you trust.
        """
        return cls(*storage.load(_path(directory)))

    def configure(
        self, *, cuda_graphs: bool = False, runtime_cache: str | os.PathLike[str] | bool = True
    ) -> None:
        """Sets how the engine runs, and unloads the plan from the GPU until the next call.

        Each call sets both options, so an option that is left out returns to its default.

        Args:
            cuda_graphs: Whether to replay the kernels as one CUDA graph while the shapes stay the same.
                It is refused for an engine with a KV cache or data-dependent sizes.
            runtime_cache: The file in which TensorRT-RTX keeps the kernels that it compiles at run time.
                True is Torch-TensorRT's default file, and False is no cache. Standard TensorRT has none.
        """
        if cuda_graphs and (self._signature.caches or self._signature.data_dependent):
            raise InputError(
                "a CUDA graph needs the same shapes from call to call, but this engine has a KV cache or "
                "data-dependent sizes. Leave out cuda_graphs."
            )
        if not isinstance(runtime_cache, bool):
            if self._manifest.tensorrt.flavour != "rtx":
                raise InputError("only TensorRT-RTX has a runtime cache. Leave out runtime_cache.")
            runtime_cache = str(atomic_write.destination(runtime_cache).absolute())
        self._cuda_graphs, self._runtime_cache = bool(cuda_graphs), runtime_cache
        vars(self).pop("_runtime", None)

    def __call__(self, /, *inputs: Any, **kwargs: Any) -> Any:
        """Runs on the GPU. It takes the model's arguments, and returns a result of the same structure.

        The first call loads the plan onto the current CUDA device. The work is ordered with the current CUDA
        stream. It raises ``TrtQuantError`` if the GPU or TensorRT differs from the build's, or if an argument
        has a shape, dtype or constant value that the engine was not built for.
        """
        return self._run(*inputs, **kwargs)

    @property
    def _device(self) -> "torch.device":
        return self._runtime.device

    def _execute(self, tensors: "Mapping[str, torch.Tensor]") -> "Mapping[str, torch.Tensor]":
        return self._runtime(tensors)

    @cached_property
    def _runtime(self) -> "Runtime":
        from trtquant.backend.runtime import Runtime

        self._check_can_run()
        plan, signature = bytes(self.plan), self._signature
        return Runtime(plan, signature, cuda_graphs=self._cuda_graphs, runtime_cache=self._runtime_cache)

    def _check_can_run(self) -> None:
        from trtquant.backend.runtime import check_can_run

        built = self._manifest
        check_can_run(built.target, built.tensorrt.flavour, built.tensorrt.version, built.arguments)


def _path(directory: object) -> Path:
    if not isinstance(directory, str | os.PathLike) or "\0" in str(directory):
        raise InputError(f"{directory!r:.200} is not a valid path. Give the engine's directory.")
    return expanded(directory)

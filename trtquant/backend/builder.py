"""Runs TensorRT's builder."""

from typing import IO

import torch
from torch.fx import GraphModule

from trtquant.backend.builder_log import BuilderLog, capture_log
from trtquant.backend.definition import Definition
from trtquant.backend.torch_trt import IS_RTX, trt
from trtquant.errors import BuildError, InputError
from trtquant.target import Target


def check_can_define() -> None:
    if not IS_RTX and Target.present() is None:
        raise InputError(
            "standard TensorRT needs a GPU even to define a network. Work on the target machine, or in an "
            'environment with TensorRT-RTX: pip install ".[rtx]" in the trtquant checkout.'
        )


def check_can_build(target: Target) -> None:
    check_can_define()
    if IS_RTX and not hasattr(trt.ComputeCapability, str(target).upper()):
        raise InputError(
            f"TensorRT-RTX cannot build for {target}. Build on that GPU, in a new environment with standard "
            'TensorRT: pip install ".[datacenter]" in the trtquant checkout.'
        )
    if not IS_RTX and Target.present() != target:
        raise InputError(
            f"standard TensorRT builds only for the GPU that is present, which is {Target.present()} "
            f"and not {target}. Build on the target machine."
        )


def check_types(module: GraphModule, target: Target) -> None:
    types = (getattr(node.meta.get("val"), "dtype", None) for node in module.graph.nodes)
    if target.sm < 80 and torch.bfloat16 in types:
        raise InputError(f"{target} has no bfloat16. Use model.half(), or --dtype float16.")


def build_plan(definition: Definition, target: Target, file: IO[bytes]) -> BuilderLog:
    """Streams the plan into the file, which saves the builder a whole copy of it."""
    check_can_build(target)
    config = definition.interpreter._populate_trt_builder_config()
    config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED  # Lists each kernel in the log.
    if IS_RTX:
        config.num_compute_capabilities = 1
        config.set_compute_capability(getattr(trt.ComputeCapability, str(target).upper()), 0)
    writer = _Writer(file)
    with capture_log() as log:
        done = definition.interpreter.builder.build_serialized_network_to_stream(
            definition.network, config, writer
        )
    if writer.failure is not None:
        raise writer.failure
    if not done:
        reason = log.errors[0] if log.errors else "it gave no reason"
        raise BuildError(f"TensorRT could not build the network for {target}: {reason}")
    file.flush()
    return log


class _Writer(trt.IStreamWriter):  # type: ignore[misc]
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__()
        self._file = file
        self.failure: BaseException | None = None

    def write(self, data: bytes) -> int:
        try:
            return self._file.write(data)
        except BaseException as error:  # It must not unwind through TensorRT.
            self.failure = error
            return -1

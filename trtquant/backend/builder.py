"""Runs TensorRT's builder."""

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


def build_plan(definition: Definition, target: Target) -> tuple[bytes, BuilderLog]:
    check_can_build(target)
    config = definition.interpreter._populate_trt_builder_config()
    config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED  # Lists each kernel in the log.
    if IS_RTX:
        config.num_compute_capabilities = 1
        config.set_compute_capability(getattr(trt.ComputeCapability, str(target).upper()), 0)
    with capture_log() as log:
        plan = definition.interpreter.builder.build_serialized_network(definition.network, config)
    if plan is None:
        reason = log.errors[0] if log.errors else "it gave no reason"
        raise BuildError(f"TensorRT could not build the network for {target}: {reason}")
    return bytes(plan), log

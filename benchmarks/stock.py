"""The peer: the steps of ``torch_tensorrt.compile`` up to the plan, without trtquant's passes and converters.

That function itself goes on to load the plan, which needs a GPU. Its partitioner is left out, in its favour.
"""

import functools
import sys
from dataclasses import dataclass

import modelopt.torch.quantization as mtq
import smollm
import torch
from modelopt.torch.quantization.utils import export_torch_mode

from trtquant.backend.builder_log import capture_log
from trtquant.backend.driverless import answering_device_queries
from trtquant.backend.torch_trt import SETTINGS, torch_tensorrt, trt
from trtquant.core.target import Target

dynamo = torch_tensorrt.dynamo


@dataclass(frozen=True)
class Figures:
    """Named as in trtquant's report."""

    plan_bytes: int
    weight_bytes: int
    scratch_bytes: int
    kernels: int


def build(model, inputs=(), kwargs=None, dynamic_shapes=None):
    assert "trtquant.converters" not in sys.modules
    with answering_device_queries(Target(120)):
        settings = dynamo.CompilationSettings(**SETTINGS)
        with torch.no_grad(), export_torch_mode():
            program = torch.export.export(model, inputs, kwargs, dynamic_shapes=dynamic_shapes, strict=False)
        program = dynamo.lowering.pre_export_lowering(program, settings)
        module = program.run_decompositions(dynamo.lowering.get_decompositions()).module()
        module = dynamo.lowering.post_lowering(module, settings)
        specs = dynamo.partitioning.construct_submodule_inputs(module)
        dtypes = dynamo.conversion._conversion.infer_module_output_dtypes(module, settings.truncate_double)
        interpreter = dynamo.conversion.TRTInterpreter(module, specs, dtypes, settings)
        interpreter._construct_trt_network_def()
        config = interpreter._populate_trt_builder_config()
    config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
    config.num_compute_capabilities = 1
    config.set_compute_capability(trt.ComputeCapability.SM120, 0)
    with capture_log() as log:
        plan = interpreter.builder.build_serialized_network(interpreter.ctx.net, config)
    if plan is None:
        raise RuntimeError(log.errors[0])
    return Figures(plan.nbytes, log.totals["Weights"], log.totals["Activation"], len(log.kernels))


def smollm_build(*, fp8, layers=None):
    """A call that builds SmolLM2, in fp16 or as ModelOpt FP8."""
    model, call = smollm.dense(layers=layers)
    if fp8:
        with torch.no_grad():
            mtq.quantize(model, mtq.FP8_DEFAULT_CFG, lambda m: m(*call["inputs"]))
    return functools.partial(build, model, **call)

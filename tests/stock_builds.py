"""Lets ``torch_tensorrt.compile`` run its own interpreter and the real builder, short of loading the plan."""

from contextlib import contextmanager

import pytest
import torch
from torch import nn

from trtquant.backend.driverless import answering_device_queries
from trtquant.backend.torch_trt import torch_tensorrt, trt
from trtquant.target import Target

dynamo = torch_tensorrt.dynamo


class Built(nn.Module):
    """Takes the steps of ``TRTInterpreter.run`` that need no GPU."""

    def __init__(self, module, inputs, settings, **_):
        super().__init__()
        interpreter = dynamo.conversion.TRTInterpreter(module, inputs, compilation_settings=settings)
        interpreter._construct_trt_network_def()
        config = interpreter._populate_trt_builder_config()
        config.num_compute_capabilities = 1
        config.set_compute_capability(getattr(trt.ComputeCapability, str(Target.present()).upper()), 0)
        if interpreter.builder.build_serialized_network(interpreter.ctx.net, config) is None:
            raise RuntimeError("engine build failed")

    def set_output_tensors_as_unowned(self, enabled):
        """The stock entry point calls this on the last engine."""


@contextmanager
def building_for(sm, monkeypatch):
    if Target.present() is not None:
        pytest.skip("stands in for a GPU, and here is one")
    monkeypatch.setattr(dynamo._compiler, "convert_module", Built)
    for module in (dynamo._tracer, dynamo._compiler):
        monkeypatch.setattr(module, "to_torch_device", lambda device: torch.device("cpu"))
    with answering_device_queries(Target(sm)):
        yield

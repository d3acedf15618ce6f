"""TensorRT's ONNX parser, and two runtimes that no one here wrote."""

import json

import numpy as np
import onnx
import onnxruntime
import torch
from onnx.reference import ReferenceEvaluator

from trtquant.backend.builder_log import capture_log
from trtquant.backend.torch_trt import torch_tensorrt, trt
from trtquant.network.from_tensorrt import read_network
from trtquant.network.simulator import simulate

TRT_LOGGER = torch_tensorrt.logging.TRT_LOGGER


def parser():
    builder = trt.Builder(TRT_LOGGER)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    return builder, network, trt.OnnxParser(network, TRT_LOGGER)


def built_by_parser(path, target):
    """The plan's size and the builder's log, for the ranges that the file records."""
    builder, network, reader = parser()
    with capture_log(quiet=True) as log:
        assert reader.parse_from_file(str(path)), reader.get_error(0)
        config, profile = builder.create_builder_config(), builder.create_optimization_profile()
        properties = {p.key: p.value for p in onnx.load(path, load_external_data=False).metadata_props}
        for name, shapes in json.loads(properties["input_shapes"]).items():
            profile.set_shape(name, shapes["min"], shapes["opt"], shapes["max"])
        config.add_optimization_profile(profile)
        config.max_aux_streams, config.num_compute_capabilities = 0, 1
        config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
        config.set_compute_capability(getattr(trt.ComputeCapability, target.upper()), 0)
        plan = builder.build_serialized_network(network, config)
    assert plan is not None, log.errors
    return plan.nbytes, log


def parsed_and_simulated(path, *inputs):
    """What the network computes that TensorRT's parser makes of the file."""
    builder, network, reader = parser()
    with capture_log(quiet=True):
        assert reader.parse_from_file(str(path)), reader.get_error(0)
        layers = read_network(trt, network, (builder, reader))
    return list(simulate(layers, {v.name: x for v, x in zip(layers.inputs, inputs, strict=True)}).values())


def to_numpy(tensor):
    if tensor.dtype == torch.bfloat16:
        return tensor.float().numpy().astype(onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.BFLOAT16))
    return tensor.numpy()


def to_torch(array):
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.astype(np.float32)).bfloat16()
    return torch.from_numpy(np.array(array))


def run_by_onnx_runtime(path, *inputs):
    options = onnxruntime.SessionOptions()
    # Its optimizer would swap in matmuls that quantize their inputs.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    session = onnxruntime.InferenceSession(str(path), options, ["CPUExecutionProvider"])
    feeds = {value.name: to_numpy(x) for value, x in zip(session.get_inputs(), inputs, strict=True)}
    return [to_torch(y) for y in session.run(None, feeds)]


def run_by_reference_evaluator(path, *inputs):
    model = onnx.load(path)
    feeds = {value.name: to_numpy(x) for value, x in zip(model.graph.input, inputs, strict=True)}
    return [to_torch(y) for y in ReferenceEvaluator(model).run(None, feeds)]

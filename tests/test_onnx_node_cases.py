"""The simulator against the node test cases of the installed onnx package.

Each case goes through TensorRT's own parser, so the simulator meets the layers that TensorRT makes of it,
and ONNX's expected values judge the result. ``pytest -s`` prints how many ran.
"""

import warnings
from collections import Counter

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx.backend.test.case.node import collect_testcases
from onnx_tools import parser, to_numpy, to_torch

from trtquant.backend.builder_log import capture_log
from trtquant.backend.torch_trt import trt
from trtquant.errors import SimulationError
from trtquant.network import simulator
from trtquant.network.reading import read_network

NARROW = (TensorProto.FLOAT8E4M3FN, TensorProto.INT4, TensorProto.FLOAT4E2M1)
PLAIN = ("float32", "float16", "bfloat16", "int64", "int32", "int8", "uint8", "bool")
# Where the network that the parser makes is not what ONNX specifies, whoever runs it.
THE_PARSER_DIFFERS = {}


def as_array(value):
    return numpy_helper.to_array(value) if isinstance(value, TensorProto) else np.asarray(value)


def prepared(case):
    """The model, its inputs and the expected outputs. None if a type is one that TensorRT lacks.

    The first input stays one, and the others become constants, which the parser needs many to be.
    Narrow outputs are dequantized under a scale of 1.
    """
    model, (inputs, outputs) = onnx.ModelProto(), case.data_sets[0]
    model.CopyFrom(case.model)
    if not all(isinstance(value, np.ndarray | np.generic | TensorProto) for value in (*inputs, *outputs)):
        return None
    graph, inputs, outputs = model.graph, list(map(as_array, inputs)), list(map(as_array, outputs))
    types = [value.type.tensor_type.elem_type for value in (*graph.input, *graph.output)]
    if not all(x.size and (x.dtype.name in PLAIN or kind in NARROW) for x, kind in zip(inputs + outputs, types, strict=True)):
        return None
    fed = int(bool(inputs) and inputs[0].dtype.name in PLAIN)
    graph.initializer.extend(numpy_helper.from_array(x, v.name) for x, v in zip(inputs[fed:], graph.input[fed:], strict=True))
    del graph.input[fed:]
    for i, value in enumerate(graph.output):
        if value.type.tensor_type.elem_type in NARROW:
            graph.initializer.append(numpy_helper.from_array(np.float32(1), f"one{i}"))
            graph.node.append(helper.make_node("DequantizeLinear", [value.name, f"one{i}"], [f"wide{i}"]))
            value.name, value.type.tensor_type.elem_type = f"wide{i}", TensorProto.FLOAT
            outputs[i] = outputs[i].astype(np.float32)
    return model, {value.name: to_torch(x) for value, x in zip(graph.input, inputs, strict=False)}, outputs


def outcome(case, kinds):
    if (parts := prepared(case)) is None:
        return "has a type that TensorRT lacks"
    model, inputs, expected = parts
    builder, network, reader = parser()
    with capture_log(quiet=True):
        if not reader.parse(model.SerializeToString()):
            return "is refused by the parser"
        try:
            layers = read_network(trt, network, (builder, reader))
            actual = simulator.simulate(layers, inputs).values()
        except SimulationError as error:
            return "has a layer or attribute that the simulator refuses" if "does not know" in str(error) else f"FAILS: {error}"
    for ours, theirs in zip(actual, expected, strict=True):
        # Its 16-bit cases round after each of NumPy's own steps.
        rtol = max(case.rtol, {"float16": 2**-8, "bfloat16": 2**-5}.get(theirs.dtype.name, 0))
        ours, theirs = (np.asarray(x, np.float64) for x in (to_numpy(ours), theirs))
        if ours.shape != theirs.shape or not np.allclose(ours, theirs, rtol, max(case.atol, 1e-6), equal_nan=True):
            return "FAILS: other values"
    kinds.update({layer.kind for layer in layers.layers})
    return "agrees"


@pytest.mark.slow
def test_the_simulator_agrees_with_onnx():
    with warnings.catch_warnings(action="ignore"):
        cases = collect_testcases(None)
    kinds = Counter()
    outcomes = {}
    for case in cases:
        open("/tmp/last","w").write(case.name)
        outcomes[case.name] = outcome(case, kinds)
    failed = {name: text for name, text in outcomes.items() if text.startswith("FAILS")}
    counts = Counter(text.partition(":")[0] for text in outcomes.values())
    print(f"\nOf {len(cases)} cases:", *(f"{n:5} {text}" for text, n in counts.most_common()), sep="\n")
    print("Cases that agree, by layer:", dict(kinds.most_common()))
    print(*(f"{k}: {v[:230]}" for k,v in failed.items()),sep="\n"); print({k:v[:9] for k,v in outcomes.items() if "uantizel" in k}); print([k for k,v in outcomes.items() if "simulator refuses" in v])
    assert failed.keys() == THE_PARSER_DIFFERS.keys()
    assert simulator._KERNELS.keys() - kinds.keys() == {"DYNAMIC_QUANTIZE"}

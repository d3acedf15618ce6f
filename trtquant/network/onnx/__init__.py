"""Writes the plain layer list as an ONNX file. Each layer becomes nodes that TensorRT parses back."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path

import onnx
from onnx import helper

from trtquant.errors import BuildError, about
from trtquant.network.layers import Network, Value
from trtquant.network.onnx import arithmetic, attention, movement, quantization, spatial
from trtquant.network.onnx.graph import ONNX_TYPES, OPSET, Graph
from trtquant.version import __version__
from trtquant.writing import replacing

INLINE_LIMIT = 2_000_000_000
"""With more bytes of weights, they go into a file of their own. Protocol buffers end at 2 GiB."""
_SMALL, _ALIGNMENT = 1024, 4096

# A writer takes the graph and the layer, then the layer's inputs by position and its attributes by name.
_WRITERS: dict[str, Callable[..., str | tuple[str, ...]]] = {
    **arithmetic.WRITERS,
    **attention.WRITERS,
    **movement.WRITERS,
    **quantization.WRITERS,
    **spatial.WRITERS,
}


def write(network: Network, path: Path, properties: Mapping[str, str]) -> None:
    """A failure leaves what was at ``path`` whole."""
    graph = Graph(network)
    for layer in network.layers:
        with about(f"{layer.kind} layer {layer.name}"):
            if layer.kind not in _WRITERS:
                raise BuildError("trtquant cannot write this kind of layer as ONNX. Use trtquant build.")
            graph.record(layer, _WRITERS[layer.kind](graph, layer, *layer.inputs, **layer.attributes))
    graph.name_outputs(network.outputs)
    graph.prune(network.outputs)
    inputs, outputs = ([_declared(value) for value in values] for values in (network.inputs, network.outputs))
    domains = {"": OPSET} | {function.domain: 1 for function in graph.functions.values()}
    model = helper.make_model(
        helper.make_graph(graph.nodes, "trtquant", inputs, outputs),
        opset_imports=[helper.make_opsetid(*domain) for domain in domains.items()],
        functions=list(graph.functions.values()),
        ir_version=12,
        producer_name="trtquant",
        producer_version=__version__,
    )
    helper.set_model_props(model, dict(properties))
    _save(model, graph, path)


def _declared(value: Value) -> onnx.ValueInfoProto:
    shape = [size if size >= 0 else f"{value.name}_{axis}" for axis, size in enumerate(value.shape)]
    return helper.make_tensor_value_info(value.name, ONNX_TYPES[value.dtype], shape)


def _save(model: onnx.ModelProto, graph: Graph, path: Path) -> None:
    used = {name for node in graph.nodes for name in node.input}
    tensors = [(tensor, data) for tensor, data in graph.initializers if tensor.name in used]
    is_large = sum(data.nbytes for _, data in tensors) > INLINE_LIMIT
    data_path = path.with_name(f"{path.name}.data")
    with ExitStack() as files:
        main = files.enter_context(replacing(path))
        side = files.enter_context(replacing(data_path)) if is_large else None
        for header, data in tensors:
            tensor = model.graph.initializer.add()
            tensor.CopyFrom(header)
            if side is None or data.nbytes < _SMALL:
                tensor.raw_data = bytes(data)
                continue
            side.write(bytes(-side.tell() % _ALIGNMENT))
            tensor.data_location = onnx.TensorProto.EXTERNAL
            for key, value in (
                ("location", data_path.name),
                ("offset", side.tell()),
                ("length", data.nbytes),
            ):
                tensor.external_data.add(key=key, value=str(value))
            side.write(data)
        main.write(model.SerializeToString())
        main.flush()  # So that a full disk shows before the data file is replaced.

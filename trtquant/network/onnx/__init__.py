"""Writes the plain list of layers as an ONNX file. Each layer becomes nodes that TensorRT can parse back."""

import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from onnx import helper

from trtquant.core.atomic_write import writing
from trtquant.core.errors import InputError, about
from trtquant.core.version import __version__
from trtquant.network.layers import Network, Value
from trtquant.network.onnx import arithmetic, attention, movement, quantization, spatial
from trtquant.network.onnx.graph import ONNX_TYPES, OPSET, Graph, expressible

INLINE_LIMIT = 2_000_000_000
"""With more bytes of weights than this, they go into a separate file. A protobuf is limited to 2 GiB."""
_SMALL, _ALIGNMENT = 1024, 4096

# A writer takes the graph, then the layer's inputs by position and its attributes by name. It returns the
# names of the layer's outputs.
_WRITERS: dict[str, Callable[..., str | tuple[str, ...]]] = {
    **arithmetic.WRITERS,
    **attention.WRITERS,
    **movement.WRITERS,
    **quantization.WRITERS,
    **spatial.WRITERS,
}


def write(network: Network, path: Path, properties: Mapping[str, str]) -> None:
    """If writing fails, the file that was at ``path`` is left intact."""
    graph = Graph(network)
    for layer in network.layers:
        with about(f"{layer.kind} layer {layer.name}"):
            expressible(layer.kind in _WRITERS, "this kind of layer")
            graph.write(layer, _WRITERS[layer.kind])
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
    had_data = os.path.lexists(data_path) and _is_our_data(data_path, path)
    if is_large and os.path.lexists(data_path) and not had_data:
        raise InputError(
            f"the weights would go into {data_path}, which trtquant did not write. Move or delete that "
            "file, or give the ONNX file another name."
        )
    with ExitStack() as files:
        main = files.enter_context(writing(path))
        side = files.enter_context(writing(data_path)) if is_large else None
        for header, data in tensors:
            tensor = model.graph.initializer.add()
            tensor.CopyFrom(header)
            if side is None or data.nbytes < _SMALL:
                tensor.raw_data = bytes(data)
                continue
            side.write(bytes(-side.tell() % _ALIGNMENT))
            tensor.data_location = onnx.TensorProto.EXTERNAL
            location = {"location": data_path.name, "offset": side.tell(), "length": data.nbytes}
            for key, value in location.items():
                tensor.external_data.add(key=key, value=str(value))
            side.write(data)
        main.write(model.SerializeToString())
        main.flush()  # A full disk must raise its error before the data file is replaced.
    if had_data and not is_large:
        data_path.unlink(missing_ok=True)


def _is_our_data(data_path: Path, path: Path) -> bool:
    """Whether trtquant wrote the ONNX file that is being replaced, and that file refers to ``data_path``."""
    try:
        old = onnx.load(path, "protobuf", load_external_data=False)
    except (OSError, DecodeError):
        return False
    places = {entry.value for tensor in old.graph.initializer for entry in tensor.external_data}
    return old.producer_name == "trtquant" and data_path.name in places

"""An INT8 embedding that is also a head's weight, so that the plan holds it once.

TensorRT-RTX stores the weight of ``int8_weight_matmul`` transposed, and merges only equal bytes. So this
embedding picks columns of the transpose.
"""

from collections.abc import Sequence
from typing import Any

from trtquant import ops
from trtquant.backend.context import current_node
from trtquant.backend.torch_trt import IS_RTX, claim, trt
from trtquant.converters.graph import Editor, aten
from trtquant.converters.int8 import Int8WeightMatmul
from trtquant.converters.net import ITensor, Net
from trtquant.formats import QuantizedLayer
from trtquant.formats.zero_scales import with_positive_scales
from trtquant.planning import layer_tag

_MARK = "trtquant_tied_layer"


def register() -> None:
    claim(aten.embedding.default, _columns, only=lambda node: _MARK in node.meta)


def mark(editor: Editor) -> None:
    for node in editor.nodes(aten.embedding.default) if IS_RTX else ():
        planned = editor.planned(node.args[0])
        if planned is None or not _is_plain(planned.layer):
            continue
        codes = planned.layer.weight.codes.data_ptr()
        heads = filter(None, map(editor.planned, editor.nodes(ops.LINEAR)))
        if any(
            h.lowering == Int8WeightMatmul.name and h.layer.weight.codes.data_ptr() == codes for h in heads
        ):
            node.meta[_MARK] = planned.layer


def _is_plain(layer: QuantizedLayer) -> bool:
    has_row_scales = layer.weight.is_symmetric and layer.weight.blocks == layer.weight.shape[0]
    return has_row_scales and not (layer.transforms_input or layer.weight_rounding)


def _columns(ctx: Any, args: Sequence[Any], name: str) -> ITensor:
    net, layer = Net(ctx, name), current_node(ctx).meta[_MARK]
    net.metadata, ids = layer_tag(layer.name), net.tensor(args[1])
    weight = with_positive_scales(layer.weight)
    codes, scales = weight.codes.view(weight.shape).t(), net.floats(weight.decoded_scales(), weight.blocks)
    values = net.dequantize(net.constant(codes, trt.int8, codes.shape), scales, args[0].dtype, axis=1)
    picked = net.add("gather", values, ids, 1)
    return net.add("shuffle", picked, first_transpose=(*range(1, len(ids.shape) + 1), 0))

"""Replacements for bitsandbytes' 4-bit and blockwise ops, which ``bitsandbytes_graph`` applies.

Each function in ``REWRITES`` takes the op's arguments, by their names in the op's schema, and returns the
node that replaces the op.
"""

import functools
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from trtquant.backend.context import module_path
from trtquant.converters.graph import COPIES, RESHAPES, Editor, aten, skipping
from trtquant.core.errors import InputError
from trtquant.formats import Element, QuantizedLayer, QuantizedWeight
from trtquant.formats.packing import swap_nibbles
from trtquant.ops import library as ops
from trtquant.readers import bitsandbytes_layout as layout

_NESTED_BLOCK = 256
_SAME_BYTES = (*COPIES, *RESHAPES, aten.permute.default, aten.view.dtype)


def _gemm(
    editor: Editor, node: Node, a: Node, b: Node, shapeb: Any, absmax: Node, blocksize: int, **rest: Any
) -> Node:
    _require_constant(editor, b, absmax, *(rest[k] for k in rest if k.startswith("absmax")))
    scales = _scales(editor, absmax)
    if rest["absmax_8bit"] is not None:
        codes, table, offset = (editor.value(rest[f"absmax_{part}"]) for part in ("8bit", "code", "offset"))
        scales = layout.blockwise(codes, editor.value(absmax), table, _NESTED_BLOCK, offset)
    layer = _layer(editor, node, b, rest["quant_type"], shapeb, blocksize, scales, _table(rest["quant_type"]))
    bias = rest["bias"] and editor.cast(node, rest["bias"], a.meta["val"].dtype)
    return editor.linear(node, a, layer, bias)


def _gemv(
    editor: Editor, node: Node, a: Node, b: Node, shapeb: Any, absmax: Node, code: Node, blocksize: int
) -> Node:
    _require_constant(editor, b, absmax, code)
    table = editor.value(code)
    format = "fp4" if table[1] > 0 else "nf4"
    layer = _layer(editor, node, b, format, shapeb, blocksize, _scales(editor, absmax), table)
    return editor.linear(node, a, layer, None)


def _dequantize_4bit(
    editor: Editor, node: Node, a: Node, absmax: Node, blocksize: int, quant_type: str, shape: Any, dtype: Any
) -> Node:
    table = _table(quant_type)
    if editor.is_constant(a) and editor.is_constant(absmax):
        layer = _layer(editor, node, a, quant_type, shape, blocksize, _scales(editor, absmax), table)
        return editor.dequantize(node, layer, dtype)
    if a.meta["val"].dtype != torch.uint8:
        raise InputError("TensorRT can unpack run-time codes only from uint8. Use quant_storage=torch.uint8.")
    pairs = torch.cartesian_prod(table, table)
    return _at_run_time(editor, node, a, editor.constant(node, pairs), absmax, blocksize)


def _dequantize_blockwise(
    editor: Editor, node: Node, a: Node, absmax: Node, code: Node, blocksize: int, dtype: Any
) -> Node:
    if not editor.is_constant(node):
        table = editor.call(node, aten.reshape.default, code, [-1, 1])
        return _at_run_time(editor, node, a, table, absmax, blocksize)
    weight = layout.blockwise(editor.value(a), editor.value(absmax), editor.value(code), blocksize).checked()
    return editor.dequantize(node, QuantizedLayer(layer_name(node, a), layout.SOURCE, weight), dtype)


REWRITES: dict[str, Callable[..., Node]] = {
    "gemm_4bit": _gemm,
    "gemv_4bit": _gemv,
    "dequantize_4bit": _dequantize_4bit,
    "dequantize_blockwise": _dequantize_blockwise,
}


def layer_name(node: Node, weight: Node) -> str:
    """The path of the weight's attribute, or the node's module path if export has renamed the attribute."""
    while weight.op != "get_attr" and weight.all_input_nodes:
        weight = weight.all_input_nodes[0]
    is_renamed = any(mark in str(weight.target) for mark in ("L__", "lifted_", "_trtquant"))
    if weight.op == "get_attr" and not is_renamed:
        return f".{weight.target}".partition(".packed_weight.")[0].removesuffix(".weight")[1:] or "model"
    return module_path(node) or "model"


def _require_constant(editor: Editor, *arguments: Node | None) -> None:
    if not all(argument is None or editor.is_constant(argument) for argument in arguments):
        raise InputError(
            "its packed weight or its scales are inputs of the graph, and TensorRT keeps only constants "
            "packed. Make them parameters or buffers of the model."
        )


def _table(format: str) -> Tensor:
    if format not in ("nf4", "fp4"):
        raise InputError(f"its quant_type is {format!r}. Use nf4 or fp4.")
    table: Tensor = sys.modules["bitsandbytes.functional"].get_4bit_type(format, device="cpu")
    return table


def _scales(editor: Editor, absmax: Any) -> Tensor | QuantizedWeight:
    """Nested scales appear in the graph as ``dequantize_blockwise(...) + offset``. They stay quantized."""
    total = skipping(absmax, COPIES)
    if total.target is aten.add.Tensor and not total.kwargs and total.meta["val"].dtype == torch.float32:
        inner, offset = skipping(total.args[0], COPIES), torch.as_tensor(editor.value(total.args[1]))
        if str(inner.target) == "bitsandbytes.dequantize_blockwise.default" and offset.numel() == 1:
            codes, scales, table, block = map(editor.value, inner.args[:4])
            if codes.ndim == 1:
                return layout.blockwise(codes, scales, table, block, offset)
    value: Tensor = editor.value(absmax)
    return value


def _layer(
    editor: Editor,
    node: Node,
    data: Node,
    format: str,
    shape: Sequence[int],
    block: int,
    scales: Any,
    table: Tensor,
) -> QuantizedLayer:
    name, origin = layer_name(node, data), skipping(data, _SAME_BYTES)
    # In a prepared model the parameter is our tensor subclass, so the graph has a dequantize node for it.
    prepared = editor.planned(origin) if origin.target is ops.DEQUANTIZE else None
    if prepared is not None and prepared.layer.weight.element is Element.TABLE4:
        weight = prepared.layer.weight
        name, codes = prepared.layer.name, weight.codes if weight.high_first else swap_nibbles(weight.codes)
    else:
        codes = editor.value(data)
    parts = format, tuple(shape), codes, block, scales, table.to(codes.device)
    if isinstance(scales, Tensor) and scales.ndim == 2 and scales.dtype == torch.bfloat16:
        weight = layout.undo_cpu_packing(*parts).checked()
        return QuantizedLayer(name, layout.SOURCE, weight, note=layout.REPACKED)
    return QuantizedLayer(name, layout.SOURCE, layout.four_bit(*parts).checked())


def _at_run_time(editor: Editor, node: Node, codes: Node, table: Node, absmax: Node, block: int) -> Node:
    """Dequantizes codes that are not a constant, with ordinary ops. ``table`` has a row for each byte."""
    result = node.meta["val"]
    if not all(isinstance(size, int) for size in (*result.shape, *codes.meta["val"].shape)):
        raise InputError("trtquant cannot dequantize run-time codes of a dynamic shape. Use a fixed shape.")
    if editor.is_constant(codes):
        raise InputError("its codes are a constant but its scales are not. Make both parameters or buffers.")
    call = functools.partial(editor.call, node)
    count = math.prod(result.shape)
    index = editor.cast(node, editor.cast(node, codes, torch.float32), torch.int32)
    values = call(aten.reshape.default, call(aten.embedding.default, table, index), [-1])
    if missing := count + -count % block - len(values.meta["val"]):
        values = call(aten.constant_pad_nd.default, values, [0, missing])
    blocks = call(aten.reshape.default, values, [-1, block])
    values = call(aten.mul.Tensor, blocks, call(aten.reshape.default, absmax, [-1, 1]))
    values = call(aten.slice.Tensor, call(aten.reshape.default, values, [-1]), 0, 0, count)
    return editor.cast(node, call(aten.reshape.default, values, list(result.shape)), result.dtype)

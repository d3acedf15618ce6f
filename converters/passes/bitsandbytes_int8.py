"""Replacements for bitsandbytes' LLM.int8 ops, which ``bitsandbytes_graph`` applies.

Each function in ``REWRITES`` takes the op's arguments, by their names in the op's schema, and returns the
node that replaces the op. For an op with several results, it returns a list of the leading ones.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from trtquant.converters.graph import COPIES, Editor, arguments, aten, skipping
from trtquant.converters.passes.bitsandbytes_4bit import layer_name
from trtquant.core.errors import InputError
from trtquant.formats import ActivationQuant, QuantizedLayer, constructors
from trtquant.formats.activation import LEAST_SCALE
from trtquant.readers import bitsandbytes_layout as layout

_ALREADY_CODES = ActivationQuant("int8", 1.0)
"""The quantizer for an input that holds INT8 codes already. A scale of 1 changes no value."""
_WIDE_SUMS = "The engine's sums pass through float32, so those above 2**24 lose their last bits."


def _vectorwise_quant(editor: Editor, node: Node, a: Node, threshold: float) -> list[Node]:
    """Computes the codes and each row's largest magnitude with ordinary ops."""
    call = functools.partial(editor.call, node)

    def zeroed(values: Node, magnitudes: Node) -> Node:
        is_ordinary = call(aten.lt.Scalar, magnitudes, threshold)
        return call(aten.mul.Tensor, values, editor.cast(node, is_ordinary, torch.float32))

    x = editor.cast(node, a, torch.float32)
    magnitudes = call(aten.abs.default, x)
    if threshold > 0:  # A column with an outlier gets codes of 0, and outliers do not count for the scale.
        x = zeroed(x, call(aten.amax.default, magnitudes, list(range(a.meta["val"].ndim - 1)), True))
        magnitudes = zeroed(magnitudes, magnitudes)
    largest = call(aten.amax.default, magnitudes, [-1], True)
    inverse = call(aten.reciprocal.default, call(aten.clamp.default, largest, LEAST_SCALE))
    codes = call(aten.round.default, call(aten.mul.Tensor, x, call(aten.mul.Tensor, inverse, 127.0)))
    return [editor.cast(node, codes, torch.int8), call(aten.reshape.default, largest, [-1])]


def _vectorwise_dequant(editor: Editor, node: Node, a: Node, stats: Node) -> Node:
    if editor.is_constant(node):
        weight = layout.int8(editor.value(a), editor.value(stats))
        layer = QuantizedLayer(layer_name(node, a), layout.SOURCE, weight)
        return editor.dequantize(node, layer, torch.float32)
    return _dequantized_rows(editor, node, a, stats)


def _linear_matmul(editor: Editor, node: Node, a: Node, b: Node) -> Node:
    return editor.cast(node, _sums(editor, node, a, b, _WIDE_SUMS), torch.int32)


def _mm_dequant(
    editor: Editor, node: Node, a: Node, row_stats: Node, col_stats: Node, dtype: Any, bias: Any
) -> Node:
    call = functools.partial(editor.call, node)
    y = _dequantized_rows(editor, node, a, row_stats)
    y = call(aten.mul.Tensor, y, call(aten.div.Tensor, call(aten.reshape.default, col_stats, [-1]), 127.0))
    y = y if bias is None else call(aten.add.Tensor, y, editor.cast(node, bias, torch.float32))
    return editor.cast(node, y, dtype or torch.float16)


def _scaled_mm(
    editor: Editor, node: Node, a: Node, b: Node, row_stats: Node, col_stats: Node, **rest: Any
) -> Node:
    quantizer = _quantizer(a, row_stats)
    has_constant_weight = editor.is_constant(b) and editor.is_constant(col_stats)
    if has_constant_weight and quantizer is not None and arguments(quantizer)["threshold"] <= 0:
        x = editor.cast(node, quantizer.all_input_nodes[0], rest["dtype"] or torch.float16)
        return _llm_int8(editor, node, x, b, col_stats, rest["bias"], 0.0)
    return _mm_dequant(editor, node, _sums(editor, node, a, b), row_stats, col_stats, **rest)


def _mixed_scaled_mm(
    editor: Editor,
    node: Node,
    a: Node,
    ca: Node,
    cb: Node,
    sca: Node,
    scb: Node,
    outlier_cols: Any,
    bias: Any,
) -> list[Node]:
    """``ca`` and ``cb`` are the codes of the input and the weight. ``sca`` and ``scb`` are row maxima."""
    quantizer, dtype = _quantizer(ca, sca, outlier_cols), a.meta["val"].dtype
    casts = (*COPIES, aten._to_copy.default)
    is_llm_int8 = quantizer is not None and skipping(quantizer.args[0], casts) is skipping(a, casts)
    if outlier_cols is not None and is_llm_int8 and editor.is_constant(cb) and editor.is_constant(scb):
        return [_llm_int8(editor, node, a, cb, scb, bias, float(arguments(quantizer)["threshold"]))]
    y = _scaled_mm(editor, node, ca, cb, sca, scb, bias=bias, dtype=dtype)
    if outlier_cols is None:
        return [y]
    if not editor.is_constant(outlier_cols):
        raise InputError(
            "its outlier columns are found at run time, but not by int8_vectorwise_quant on the same input "
            "with a constant weight, so their number is unknown. Use Linear8bitLt's own sequence of ops."
        )
    if not editor.value(outlier_cols).numel():
        return [y]
    picked = [editor.call(node, aten.index_select.default, t, 1, outlier_cols) for t in (a, cb)]
    weight = _dequantized_rows(editor, node, picked[1], scb)
    outliers = editor.call(node, aten.linear.default, picked[0], editor.cast(node, weight, dtype))
    return [editor.call(node, aten.add.Tensor, y, outliers)]


REWRITES: dict[str, Callable[..., Any]] = {
    "int8_vectorwise_quant": _vectorwise_quant,
    "int8_vectorwise_dequant": _vectorwise_dequant,
    "int8_linear_matmul": _linear_matmul,
    "int8_mm_dequant": _mm_dequant,
    "int8_scaled_mm": _scaled_mm,
    "int8_mixed_scaled_mm": _mixed_scaled_mm,
}


def _llm_int8(
    editor: Editor, node: Node, x: Node, codes: Node, maxima: Node, bias: Any, threshold: float
) -> Node:
    weight = layout.int8(editor.value(codes), editor.value(maxima))
    layer = layout.llm_int8(layer_name(node, codes), weight, threshold)
    return editor.linear(node, x, layer, bias and editor.cast(node, bias, x.meta["val"].dtype))


def _sums(editor: Editor, node: Node, a: Node, b: Node, note: str = "") -> Node:
    """The matmul of two tensors of INT8 codes, as float32."""
    x = editor.cast(node, a, torch.float32)
    if not editor.is_constant(b):
        return editor.call(node, aten.linear.default, x, editor.cast(node, b, torch.float32))
    codes = editor.value(b)
    weight = constructors.eight_bit(codes, torch.ones(1, dtype=torch.float32, device=codes.device))
    layer = QuantizedLayer(layer_name(node, b), layout.SOURCE, weight, _ALREADY_CODES, note=note)
    return editor.linear(node, x, layer, None)


def _dequantized_rows(editor: Editor, node: Node, codes: Node, maxima: Node) -> Node:
    """Multiplies each row by its scale, which is its largest magnitude over 127, in float32."""
    values = editor.cast(node, codes, torch.float32)
    shape = [*editor.sizes(node, values, values)[:-1], 1]
    scales = editor.call(node, aten.div.Tensor, editor.cast(node, maxima, torch.float32), 127.0)
    return editor.call(node, aten.mul.Tensor, values, editor.call(node, aten.reshape.default, scales, shape))


def _quantizer(*results: Any) -> Any:
    """The ``int8_vectorwise_quant`` node that returned these values, in this order, or None."""
    parts = [skipping(result, COPIES) for result in results if result is not None]
    if any(part.target is not operator.getitem or part.args[1] != index for index, part in enumerate(parts)):
        return None
    source, *others = {part.args[0] for part in parts}
    is_quantizer = str(source.target) == "bitsandbytes.int8_vectorwise_quant.default"
    return source if is_quantizer and not others else None

"""bitsandbytes' LLM.int8 ops. Each function takes the op's arguments and gives its replacement."""

import dataclasses
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from trtquant.converters.bitsandbytes_4bit import layer_name
from trtquant.converters.graph import COPIES, Editor, aten, skipping
from trtquant.errors import InputError
from trtquant.formats import ActivationQuant, QuantizedLayer, assembly
from trtquant.formats.activation import LEAST_SCALE
from trtquant.readers import bitsandbytes_layout as layout

_CODES_AS_THEY_ARE = ActivationQuant("int8", 1.0)
_WIDE_SUMS = "The engine's sums pass through float32, so those above 2**24 lose their last bits."


def quantized(editor: Editor, node: Node, *, a: Node, threshold: float) -> list[Node | None]:
    """``int8_vectorwise_quant`` by plain ops: the codes and each row's largest magnitude."""

    def call(op: Any, *args: Any) -> Node:
        return editor.call(node, op, *args)

    x = editor.cast(node, a, torch.float32)
    sizes = call(aten.abs.default, x)
    if threshold > 0:
        columns = call(aten.amax.default, sizes, list(range(a.meta["val"].ndim - 1)), True)
        x = call(
            aten.mul.Tensor, x, editor.cast(node, call(aten.lt.Scalar, columns, threshold), torch.float32)
        )
        sizes = call(
            aten.mul.Tensor, sizes, editor.cast(node, call(aten.lt.Scalar, sizes, threshold), torch.float32)
        )
    largest = call(aten.amax.default, sizes, [-1], True)
    factor = call(
        aten.mul.Tensor, call(aten.reciprocal.default, call(aten.clamp.default, largest, LEAST_SCALE)), 127.0
    )
    codes = editor.cast(node, call(aten.round.default, call(aten.mul.Tensor, x, factor)), torch.int8)
    return [codes, call(aten.reshape.default, largest, [-1])]


def _vectorwise_dequant(editor: Editor, node: Node, *, a: Node, stats: Node) -> Node:
    if editor.is_constant(node):
        weight = layout.int8(editor.value(a), editor.value(stats))
        return editor.dequantize(
            node, QuantizedLayer(layer_name(node, a), layout.SOURCE, weight), torch.float32
        )
    return _per_row(editor, node, editor.cast(node, a, torch.float32), stats)


def _linear_matmul(editor: Editor, node: Node, *, a: Node, b: Node) -> Node:
    return editor.cast(node, _sums(editor, node, a, b, _WIDE_SUMS), torch.int32)


def _mm_dequant(
    editor: Editor, node: Node, *, a: Node, row_stats: Node, col_stats: Node, dtype: Any, bias: Any
) -> Node:
    y = _per_row(editor, node, editor.cast(node, a, torch.float32), row_stats)
    y = editor.call(
        node, aten.mul.Tensor, y, editor.call(node, aten.div.Tensor, _flat(editor, node, col_stats), 127.0)
    )
    y = y if bias is None else editor.call(node, aten.add.Tensor, y, editor.cast(node, bias, torch.float32))
    return editor.cast(node, y, dtype or torch.float16)


def _scaled_mm(
    editor: Editor, node: Node, *, a: Node, b: Node, row_stats: Node, col_stats: Node, **rest: Any
) -> Node:
    quantizer = _quantizer(a, row_stats)
    if (
        quantizer is not None
        and _threshold(quantizer) <= 0
        and editor.is_constant(b)
        and editor.is_constant(col_stats)
    ):
        x = editor.cast(node, quantizer.all_input_nodes[0], rest["dtype"] or torch.float16)
        return _llm_int8(editor, node, x, b, col_stats, rest["bias"], 0.0)
    return _mm_dequant(
        editor, node, a=_sums(editor, node, a, b), row_stats=row_stats, col_stats=col_stats, **rest
    )


def _mixed_scaled_mm(
    editor: Editor,
    node: Node,
    *,
    a: Node,
    ca: Node,
    cb: Node,
    sca: Node,
    scb: Node,
    outlier_cols: Any,
    bias: Any,
) -> Node:
    quantizer, dtype = _quantizer(ca, sca, outlier_cols), a.meta["val"].dtype
    casts = (*COPIES, aten._to_copy.default)
    is_llm_int8 = quantizer is not None and skipping(quantizer.args[0], casts) is skipping(a, casts)
    if outlier_cols is not None and is_llm_int8 and editor.is_constant(cb) and editor.is_constant(scb):
        return _llm_int8(editor, node, a, cb, scb, bias, _threshold(quantizer))
    y = _scaled_mm(editor, node, a=ca, b=cb, row_stats=sca, col_stats=scb, bias=bias, dtype=dtype)
    if outlier_cols is None:
        return y
    if not editor.is_constant(outlier_cols):
        raise InputError(
            "its outlier columns are found at run time, but not by int8_vectorwise_quant on the same input "
            "with a constant weight, so their number is unknown. Use Linear8bitLt's own sequence of ops."
        )
    columns = editor.value(outlier_cols)
    if not columns.numel():
        return y
    picked = [editor.call(node, aten.index_select.default, t, 1, outlier_cols) for t in (a, cb)]
    weight = _per_row(editor, node, editor.cast(node, picked[1], torch.float32), scb)
    rest = editor.call(node, aten.linear.default, picked[0], editor.cast(node, weight, dtype))
    return editor.call(node, aten.add.Tensor, y, rest)


REWRITES: dict[str, Callable[..., Node]] = {
    "int8_vectorwise_dequant": _vectorwise_dequant,
    "int8_linear_matmul": _linear_matmul,
    "int8_mm_dequant": _mm_dequant,
    "int8_scaled_mm": _scaled_mm,
    "int8_mixed_scaled_mm": _mixed_scaled_mm,
}


def _llm_int8(
    editor: Editor, node: Node, x: Node, codes: Node, maxima: Node, bias: Any, threshold: float
) -> Node:
    layer = layout.llm_int8(
        layer_name(node, codes), layout.int8(editor.value(codes), editor.value(maxima)), threshold
    )
    return editor.linear(node, x, layer, bias and editor.cast(node, bias, x.meta["val"].dtype))


def _sums(editor: Editor, node: Node, a: Node, b: Node, note: str = "") -> Node:
    """The product of two tensors of codes, in float32."""
    x = editor.cast(node, a, torch.float32)
    if not editor.is_constant(b):
        return editor.call(node, aten.linear.default, x, editor.cast(node, b, torch.float32))
    codes = editor.value(b)
    weight = assembly.eight_bit(codes, torch.ones(1, dtype=torch.float32, device=codes.device))
    layer = QuantizedLayer(layer_name(node, b), layout.SOURCE, weight, _CODES_AS_THEY_ARE)
    return editor.linear(node, x, dataclasses.replace(layer, note=note), None)


def _per_row(editor: Editor, node: Node, values: Node, maxima: Node) -> Node:
    """Times each row's scale."""
    shape = [*editor.sizes(node, values, values)[:-1], 1]
    scales = editor.call(node, aten.div.Tensor, editor.cast(node, maxima, torch.float32), 127.0)
    return editor.call(node, aten.mul.Tensor, values, editor.call(node, aten.reshape.default, scales, shape))


def _flat(editor: Editor, node: Node, x: Node) -> Node:
    return editor.call(node, aten.reshape.default, x, [-1])


def _quantizer(*results: Any) -> Any:
    """The ``int8_vectorwise_quant`` node of which these are the results, in order, or None."""
    parts = [skipping(result, COPIES) for result in results if result is not None]
    if any(part.target is not operator.getitem or part.args[1] != index for index, part in enumerate(parts)):
        return None
    source, *others = {part.args[0] for part in parts}
    return (
        source if not others and str(source.target) == "bitsandbytes.int8_vectorwise_quant.default" else None
    )


def _threshold(quantizer: Any) -> float:
    return float(quantizer.args[1] if len(quantizer.args) > 1 else quantizer.kwargs.get("threshold", 0.0))

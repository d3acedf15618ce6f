"""Writes the quantize and dequantize layers as ONNX nodes.

Standard ONNX has no node for block scales that are computed at run time, or for 2-D blocks. TensorRT's parser
has its own nodes for these. The file defines each as a function in standard ONNX, which other runtimes
execute.
"""

import dataclasses
from typing import Any

from trtquant.network.layers import Dims, Value
from trtquant.network.onnx.graph import ONNX_TYPES, Graph, expressible, function


def _in_blocks(block: int, largest: float) -> str:
    """ONNX text that defines ``blocks``, which is ``x`` in float32 with a last axis for each block's values.

    It also defines ``peaks``, the largest magnitude in each block.
    """
    return f"""
        shape = Shape(x)
        leading = Shape<end = -1>(x)
        trailing = Constant<value_ints = [-1, {block}]>()
        split = Concat<axis = 0>(leading, trailing)
        wide = Cast<to = 1>(x)
        blocks = Reshape(wide, split)
        last = Constant<value_ints = [-1]>()
        sizes = Abs(blocks)
        peaks = ReduceMax<keepdims = 0>(sizes, last)
        largest = Constant<value_float = {largest}>()
        one = Constant<value_float = 1.0>()
    """


def _to_codes(element: str) -> str:
    """ONNX text that quantizes ``blocks`` with the scales ``steps``. A scale of 0 gives arbitrary codes."""
    return f"""
        zero = Constant<value_float = 0.0>()
        is_empty = Equal(steps, zero)
        safe = Where(is_empty, one, steps)
        divisors = Unsqueeze(safe, last)
        scaled = Div(blocks, divisors)
        whole = Reshape(scaled, shape)
        codes = QuantizeLinear<output_dtype = {ONNX_TYPES[element]}>(whole, one)
    """


_NVFP4 = function(f"""
    TRT_FP4DynamicQuantize<axis, block_size, scale_type>(x, global_scale) => (codes, scales) {{
        {_in_blocks(16, 6.0)}
        unit = Mul(largest, global_scale)
        scales = QuantizeLinear<output_dtype = {ONNX_TYPES["FP8"]}>(peaks, unit)
        steps = DequantizeLinear(scales, global_scale)
        {_to_codes("FP4")}
    }}""")


_MXFP8 = function(f"""
    TRT_MXFP8DynamicQuantize<axis, block_size>(x) => (codes, scales) {{
        {_in_blocks(32, 448.0)}
        needed = Div(peaks, largest)
        scales = Cast<to = {ONNX_TYPES["E8M0"]}, round_mode = "up">(needed)
        steps = Cast<to = 1>(scales)
        {_to_codes("FP8")}
    }}""")

# The parser has no node for MXFP4, so it inlines this function, which returns values that are already
# dequantized. The logarithm need not be exact: it picks the nearest power of two from a table, and a
# comparison then rounds that up if necessary.
_MXFP4 = function(
    f"""
    RoundToMXFP4(x, powers) => (y, scales) {{
        {_in_blocks(32, 6.0)}
        least = Constant<value_float = 1e-30>()
        two = Constant<value_float = 2.0>()
        four = Constant<value_float = 4.0>()
        half = Constant<value_float = 0.5>()
        bias = Constant<value_float = 127.0>()
        log2 = Constant<value_float = 0.69314718>()
        ratios = Div(peaks, largest)
        needed = Max(ratios, least)
        natural = Log(needed)
        binary = Div(natural, log2)
        exponents = Round(binary)
        biased = Add(exponents, bias)
        indices = Cast<to = {ONNX_TYPES["INT32"]}>(biased)
        nearest = Gather(powers, indices)
        above = Mul(nearest, two)
        is_short = Less(nearest, needed)
        scales = Where(is_short, above, nearest)
        divisors = Unsqueeze(scales, last)
        magnitudes = Div(sizes, divisors)
        is_small = Less(magnitudes, two)
        is_middling = Less(magnitudes, four)
        coarse = Where(is_middling, one, two)
        spacing = Where(is_small, half, coarse)
        steps = Mul(spacing, divisors)
        counts = Div(blocks, steps)
        rounded = Round(counts)
        values = Mul(rounded, steps)
        y = Reshape(values, shape)
    }}""",
    "trtquant",
)
_BLOCK_DEQUANTIZE = function("""
    TRT_BlockDequantize<block_shape, output_dtype>(codes, scales) => (y) {
        one = Constant<value_float = 1.0>()
        numbers = DequantizeLinear(codes, one)
        factors = Cast<to = 1>(scales)
        last = Constant<value_ints = [-1]>()
        block = Constant<value_ints: ints = @block_shape>()
        grid = Shape(factors)
        counts = Unsqueeze(grid, last)
        sizes = Unsqueeze(block, last)
        ones = Div(sizes, sizes)
        pairs = Concat<axis = 1>(counts, sizes)
        singles = Concat<axis = 1>(counts, ones)
        split = Reshape(pairs, last)
        spread = Reshape(singles, last)
        blocks = Reshape(numbers, split)
        per_block = Reshape(factors, spread)
        values = Mul(blocks, per_block)
        shape = Shape(numbers)
        whole = Reshape(values, shape)
        y = Cast<to: int = @output_dtype>(whole)
    }""")

_MX_DEQUANTIZE = function("""
    TRT_MXFP8DequantizeLinear<axis, block_size, output_dtype>(codes, exponents) => (y) {
        biased = Cast<to = 1>(exponents)
        bias = Constant<value_float = 127.0>()
        two = Constant<value_float = 2.0>()
        powers = Sub(biased, bias)
        scales = Pow(two, powers)
        values = DequantizeLinear<axis: int = @axis, block_size: int = @block_size>(codes, scales)
        y = Cast<to: int = @output_dtype>(values)
    }""")


def _placement(x: Value, scale: Value, axis: int) -> dict[str, int]:
    if scale.shape in ((), (1,)):
        return {}
    if len(scale.shape) == 1:
        return {"axis": axis}
    return {"axis": axis, "block_size": x.shape[axis] // scale.shape[axis]}


def quantize(
    graph: Graph, x: Value, scale: Value, *, axis: int, block_shape: Dims | None, to_type: str
) -> str:
    expressible(not block_shape, "a quantize layer with 2-D blocks")
    placement = _placement(x, scale, axis)
    return graph.add("QuantizeLinear", x, scale, output_dtype=ONNX_TYPES[to_type], **placement)


def dequantize(
    graph: Graph, codes: Value, scale: Value, *, axis: int, block_shape: Dims | None, to_type: str
) -> str:
    source, output_dtype = graph.producers.get(scale), ONNX_TYPES[to_type]
    if (codes.dtype, scale.dtype) == ("FP4", "E8M0") and source is not None and source.kind != "CONSTANT":
        return graph.add("Cast", codes, to=output_dtype)  # _MXFP4 has already dequantized the values.
    if scale.dtype == "E8M0" and source is not None and source.kind == "CONSTANT":
        # The parser reads E8M0 constants only as bytes, and only for this node, which also takes FP4 codes.
        expressible(codes.shape[:-1] == scale.shape[:-1], "E8M0 blocks along an axis other than the last")
        as_bytes = dataclasses.replace(source.attributes["weights"], dtype="UINT8")
        exponents = graph.weights(as_bytes, scale.shape)
        placement = _placement(codes, scale, len(codes.shape) - 1)
        (y,) = graph.call(_MX_DEQUANTIZE, codes, exponents, **placement, output_dtype=output_dtype)
        # This is a no-op layer. Without it, the builder fails on a matmul of this weight and an FP8 input.
        return graph.add("LeakyRelu", y, alpha=1.0)
    if scale.dtype == "E8M0" and not block_shape:  # The parser takes E8M0 scales only in its own block node.
        block_shape = tuple(n // scale.shape[i] if i == axis else 1 for i, n in enumerate(codes.shape))
    if block_shape:
        return graph.call(
            _BLOCK_DEQUANTIZE, codes, scale, block_shape=block_shape, output_dtype=output_dtype
        )[0]
    other_type = {} if to_type == scale.dtype else {"output_dtype": output_dtype}
    return graph.add("DequantizeLinear", codes, scale, **_placement(codes, scale, axis), **other_type)


def dynamic_quantize(
    graph: Graph,
    x: Value,
    global_scale: Value | None = None,
    *,
    axis: int,
    block_size: int,
    block_shape: Dims | None,
    to_type: str,
    scale_type: str,
) -> tuple[str, ...]:
    kind, rank = (to_type, scale_type, block_size), len(x.shape)
    is_known = kind in (("FP4", "FP8", 16), ("FP8", "E8M0", 32), ("FP4", "E8M0", 32))
    expressible(is_known and axis % rank == rank - 1 and not block_shape, "this form of dynamic quantization")
    if scale_type == "FP8":
        return graph.call(
            _NVFP4, x, global_scale, axis=axis, block_size=block_size, scale_type=ONNX_TYPES["FP8"]
        )
    if to_type == "FP4":
        return graph.call(_MXFP4, x, graph.numbers([2.0**power for power in range(-127, 128)], "FLOAT"))
    return graph.call(_MXFP8, x, axis=axis, block_size=block_size)


WRITERS: dict[str, Any] = {
    "DEQUANTIZE": dequantize,
    "DYNAMIC_QUANTIZE": dynamic_quantize,
    "QUANTIZE": quantize,
}

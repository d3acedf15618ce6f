"""The quantize and dequantize layers.

Standard ONNX has no node for scales that are found at run time, or for 2-D blocks. TensorRT's parser has
nodes of its own for those. Each comes with a function in standard ONNX, which any other runtime executes.
"""

import dataclasses
from typing import Any

from trtquant.network.layers import Layer, Value
from trtquant.network.onnx.graph import ONNX_TYPES, Graph, expressible, function

Dims = tuple[int, ...] | None


def _in_blocks(block: int, largest: float) -> str:
    """Gives ``blocks``, float32 with an axis for each block's values, and their ``peaks``."""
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
    """From ``steps``, one for each block. A block whose step is 0 gets any codes."""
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

# The parser has no node for this, and so takes the body. It gives the values, already dequantized.
# The logarithm need not be exact: the nearest power of two comes from a table, and is then compared.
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
    return {"axis": axis} | (
        {"block_size": x.shape[axis] // scale.shape[axis]} if len(scale.shape) > 1 else {}
    )


def quantize(
    graph: Graph, layer: Layer, x: Value, scale: Value, *, axis: int, block_shape: Dims, to_type: str
) -> str:
    expressible(not block_shape, "a quantize layer with 2-D blocks")
    return graph.add(
        "QuantizeLinear", x, scale, output_dtype=ONNX_TYPES[to_type], **_placement(x, scale, axis)
    )


def dequantize(
    graph: Graph, layer: Layer, codes: Value, scale: Value, *, axis: int, block_shape: Dims, to_type: str
) -> str:
    source = graph.producers.get(scale)
    if (codes.dtype, scale.dtype) == ("FP4", "E8M0") and source is not None and source.kind != "CONSTANT":
        return graph.add("Cast", codes, to=ONNX_TYPES[to_type])  # See _MXFP4.
    if scale.dtype == "E8M0" and source is not None and source.kind == "CONSTANT":
        # The parser reads E8M0 constants only as bytes, and only for this node, which also takes FP4 codes.
        expressible(codes.shape[:-1] == scale.shape[:-1], "E8M0 blocks along another axis than the last")
        exponents = graph.weights(
            dataclasses.replace(source.attributes["weights"], dtype="UINT8"), scale.shape
        )
        placement = _placement(codes, scale, len(codes.shape) - 1)
        (y,) = graph.call(_MX_DEQUANTIZE, codes, exponents, **placement, output_dtype=ONNX_TYPES[to_type])
        # This changes no value. Without it, the builder fails on such a weight beside an FP8 input.
        return graph.add("LeakyRelu", y, alpha=1.0)
    if scale.dtype == "E8M0" and not block_shape:  # The parser takes these only in its own node.
        block_shape = tuple(
            codes.shape[i] // scale.shape[i] if i == axis else 1 for i in range(len(codes.shape))
        )
    if block_shape:
        return graph.call(
            _BLOCK_DEQUANTIZE, codes, scale, block_shape=block_shape, output_dtype=ONNX_TYPES[to_type]
        )[0]
    other_type = {} if to_type == scale.dtype else {"output_dtype": ONNX_TYPES[to_type]}
    return graph.add("DequantizeLinear", codes, scale, **_placement(codes, scale, axis), **other_type)


def dynamic_quantize(
    graph: Graph,
    layer: Layer,
    x: Value,
    global_scale: Value | None = None,
    *,
    axis: int,
    block_size: int,
    block_shape: Dims,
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

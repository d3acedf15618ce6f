"""Writes the attention layer as ONNX nodes.

From the standard ``Attention`` node, TensorRT's parser makes a layer that builds only where a fused kernel
exists. TensorRT's own ``TRT_Attention`` node has no such limit, so the file uses that, and defines it as a
function in standard ONNX for other runtimes.
"""

from typing import Any

from trtquant.network.layers import Value
from trtquant.network.onnx.graph import ONNX_TYPES, Graph, expressible, function

_TRIANGLE = """
    zero = Constant<value_int = 0>()
    one = Constant<value_int = 1>()
    two = Constant<value_int = 2>()
    query_shape = Shape(query)
    key_shape = Shape(key)
    rows = Gather(query_shape, two)
    columns = Gather(key_shape, two)
    first = {first}
    end = Add(first, rows)
    last_seen = Range(first, end, one)
    places = Range(zero, columns, one)
    last = Constant<value_ints = [-1]>()
    limits = Unsqueeze(last_seen, last)
    mask = LessOrEqual(places, limits)
"""
# The parser recognizes a node by its name alone, so the variants share a name and differ in their domains.
_FORMS = {
    form: function(
        f"""TRT_Attention<TRT_decomposable, causal_kind, scale>(query, key, value{given}) => (y) {{
            {steps}
            y = Attention<scale = 1.0>(query, key, value{", mask" if given or steps else ""})
        }}""",
        f"trt.{form.lower()}",
    )
    for form, given, steps in (
        ("NONE", "", ""),
        ("MASKED", ", mask", ""),
        ("UPPER_LEFT", "", _TRIANGLE.format(first="Identity(zero)")),
        ("LOWER_RIGHT", "", _TRIANGLE.format(first="Sub(columns, rows)")),
    )
}


def attention(
    graph: Graph,
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None,
    softmax_scale: Value | None,
    *,
    causal_kind: str,
    normalization_quantize_to_type: str,
    **rest: Any,
) -> str:
    """The network has already scaled the query."""
    forms = [
        rest[key] for key in ("norm_op", "query_form", "key_value_form", "query_lengths", "key_value_lengths")
    ]
    expressible(forms == ["SOFTMAX", "PADDED_BHND", "PADDED_BHND", None, None], "this form of attention")
    if softmax_scale is None:
        masks = [] if mask is None else [_full_mask(graph, mask, query, key)]
        options = {
            "TRT_decomposable": int(rest["decomposable"]),
            "causal_kind": causal_kind.lower(),
            "scale": 1.0,
        }
        return graph.call(_FORMS["MASKED" if masks else causal_kind], query, key, value, *masks, **options)[0]
    # ONNX's Attention cannot quantize its softmax, so this writes out the steps. TensorRT fuses them again.
    expressible(query.shape[1] == key.shape[1], "FP8 attention with grouped heads")
    scores = graph.add("MatMul", query, graph.add("Transpose", key, perm=[0, 1, 3, 2]))
    allowed = mask if causal_kind == "NONE" else _triangle(graph, query, key, causal_kind)
    if mask is not None and mask.dtype != "BOOL":
        scores = graph.add("Add", scores, mask)
    elif allowed is not None:
        scores = graph.add("Where", allowed, scores, graph.numbers(float("-inf"), query.dtype))
    step = graph.add("Reshape", softmax_scale, graph.numbers([]))
    narrow = ONNX_TYPES[normalization_quantize_to_type]
    codes = graph.add("QuantizeLinear", graph.add("Softmax", scores, axis=3), step, output_dtype=narrow)
    weights = graph.add("DequantizeLinear", codes, step, output_dtype=ONNX_TYPES[query.dtype])
    return graph.add("MatMul", weights, value)


def _triangle(graph: Graph, query: Value, key: Value, causal_kind: str) -> str:
    rows, columns = (graph.add("Gather", graph.add("Shape", x), graph.numbers(2)) for x in (query, key))
    first = graph.add("Sub", columns, rows) if causal_kind == "LOWER_RIGHT" else graph.numbers(0)
    last_seen = graph.add("Range", first, graph.add("Add", first, rows), graph.numbers(1))
    places = graph.add("Range", graph.numbers(0), columns, graph.numbers(1))
    return graph.add(
        "LessOrEqual",
        graph.add("Reshape", places, graph.numbers([1, 1, 1, -1])),
        graph.add("Reshape", last_seen, graph.numbers([1, 1, -1, 1])),
    )


def _full_mask(graph: Graph, mask: Value, query: Value, key: Value) -> str:
    """Expands a mask to its full size. ONNX would pad an axis of length 1, where TensorRT broadcasts it."""
    if 1 not in mask.shape[2:]:
        return graph.name(mask)
    lengths = graph.add("Concat", *(graph.add("Shape", x, start=2, end=3) for x in (query, key)), axis=0)
    return graph.add("Expand", mask, lengths)


WRITERS: dict[str, Any] = {"ATTENTION_OUTPUT": attention}

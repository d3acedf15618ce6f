"""The layers that compute."""

from typing import Any

from trtquant.network.layers import Layer, Value, Weights
from trtquant.network.onnx.graph import FLOATS, Graph, expressible
from trtquant.network.values import axes_of

_UNARY = {"RECIP": "Reciprocal", "ISINF": "IsInf", "ISNAN": "IsNaN"}
_BINARY = {"SUM": "Add", "PROD": "Mul"}
_REDUCTIONS = {
    "SUM": "ReduceSum",
    "AVG": "ReduceMean",
    "PROD": "ReduceProd",
    "MAX": "ReduceMax",
    "MIN": "ReduceMin",
}


def activation(graph: Graph, layer: Layer, x: Value, *, type: str, alpha: float, beta: float) -> str:
    if type == "CLIP":
        return graph.add("Clip", x, graph.numbers(alpha, x.dtype), graph.numbers(beta, x.dtype))
    if type in ("SOFTPLUS", "SCALED_TANH"):
        y = graph.add(
            "Softplus" if type == "SOFTPLUS" else "Tanh", graph.add("Mul", x, graph.numbers(beta, x.dtype))
        )
        return graph.add("Mul", y, graph.numbers(alpha, x.dtype))
    nodes: dict[str, tuple[str, dict[str, Any]]] = {
        "LEAKY_RELU": ("LeakyRelu", {"alpha": alpha}),
        "ELU": ("Elu", {"alpha": alpha}),
        "SELU": ("Selu", {"alpha": alpha, "gamma": beta}),
        "HARD_SIGMOID": ("HardSigmoid", {"alpha": alpha, "beta": beta}),
        "THRESHOLDED_RELU": ("ThresholdedRelu", {"alpha": alpha}),
        "GELU_ERF": ("Gelu", {}),
        "GELU_TANH": ("Gelu", {"approximate": "tanh"}),
    }
    op, attributes = nodes.get(type, (type.capitalize(), {}))
    return graph.add(op, x, **attributes)


def elementwise(graph: Graph, layer: Layer, a: Value, b: Value, *, op: str) -> str:
    if op != "FLOOR_DIV":
        return graph.add(_BINARY.get(op, op.capitalize()), a, b)
    if a.dtype in FLOATS:
        return graph.add("Floor", graph.add("Div", a, b))
    return graph.add("Div", graph.add("Sub", a, graph.add("Mod", a, b)), b)


def matrix_multiply(graph: Graph, layer: Layer, a: Value, b: Value, *, op0: str, op1: str) -> str:
    if len(a.shape) == len(b.shape) == 2 and "VECTOR" not in (op0, op1) and a.dtype in FLOATS:
        return graph.add("Gemm", a, b, transA=int(op0 == "TRANSPOSE"), transB=int(op1 == "TRANSPOSE"))

    def operand(x: Value, op: str) -> str:
        rank = len(x.shape)
        expressible(op != "VECTOR" or rank == 1, "a product with a batch of vectors")
        return (
            graph.add("Transpose", x, perm=[*range(rank - 2), rank - 1, rank - 2])
            if op == "TRANSPOSE"
            else graph.name(x)
        )

    return graph.add("MatMul", operand(a, op0), operand(b, op1))


def normalization(
    graph: Graph,
    layer: Layer,
    x: Value,
    scale: Value,
    bias: Value,
    *,
    axes: int,
    epsilon: float,
    num_groups: int,
    is_v2: bool,
) -> str:
    dims, rank = axes_of(axes), len(x.shape)
    flat = [graph.add("Reshape", t, graph.numbers([-1])) for t in (scale, bias)]
    if num_groups > 1:
        if not is_v2:  # ONNX has a scale for each channel, and this form one for each group.
            expressible(x.shape[1] > 0, "a group normalization over a dynamic number of channels")
            groups = graph.numbers([channel * num_groups // x.shape[1] for channel in range(x.shape[1])])
            flat = [graph.add("Gather", t, groups) for t in flat]
        return graph.add("GroupNormalization", x, *flat, epsilon=epsilon, num_groups=num_groups)
    expressible(dims == list(range(dims[0], rank)), "a normalization over axes other than the last")
    if dims[0] == 2 and scale.shape[1] > 1 and set(scale.shape[2:]) == {1}:
        return graph.add("InstanceNormalization", x, *flat, epsilon=epsilon)
    return graph.add("LayerNormalization", x, scale, bias, axis=dims[0], epsilon=epsilon)


def scale(
    graph: Graph,
    layer: Layer,
    x: Value,
    *,
    mode: str,
    channel_axis: int,
    scale: Weights,
    shift: Weights,
    power: Weights,
) -> str:
    rest = x.shape[channel_axis:]
    y = graph.name(x)
    for op, weights in (("Mul", scale), ("Add", shift), ("Pow", power)):
        if weights.count:
            shape = {"UNIFORM": (), "CHANNEL": (weights.count, *[1] * (len(rest) - 1)), "ELEMENTWISE": rest}[
                mode
            ]
            values = graph.weights(weights, shape)
            y = graph.add(op, y, values if weights.dtype == x.dtype else graph.cast(values, x.dtype))
    return y


def top_k(
    graph: Graph,
    layer: Layer,
    x: Value,
    k_input: Value | None = None,
    *,
    op: str,
    k: int,
    axes: int,
    indices_type: str,
) -> tuple[str, str]:
    count = (
        graph.numbers([k])
        if k_input is None
        else graph.add("Reshape", graph.cast(k_input, "INT64"), graph.numbers([1]))
    )
    values, indices = graph.add_many("TopK", 2, x, count, axis=axes_of(axes)[0], largest=int(op == "MAX"))
    return values, graph.cast(indices, indices_type)


WRITERS: dict[str, Any] = {
    "ACTIVATION": activation,
    "CUMULATIVE": lambda graph, layer, x, axis, *, op, exclusive, reverse: graph.add(
        "CumSum", x, axis, exclusive=int(exclusive), reverse=int(reverse)
    ),
    "EINSUM": lambda graph, layer, *operands, equation: graph.add("Einsum", *operands, equation=equation),
    "ELEMENTWISE": elementwise,
    "MATRIX_MULTIPLY": matrix_multiply,
    "NORMALIZATION": normalization,
    "PARAMETRIC_RELU": lambda graph, layer, x, slopes: graph.add("PRelu", x, slopes),
    "REDUCE": lambda graph, layer, x, *, op, axes, keep_dims: graph.add(
        _REDUCTIONS[op],
        x,
        graph.numbers(axes_of(axes)),
        keepdims=int(keep_dims),
        noop_with_empty_axes=int(not axes),
    ),
    "SCALE": scale,
    "SOFTMAX": lambda graph, layer, x, *, axes: graph.add("Softmax", x, axis=axes_of(axes)[0]),
    "TOPK": top_k,
    "UNARY": lambda graph, layer, x, *, op: graph.add(_UNARY.get(op, op.capitalize()), x),
}

"""Simulates the arithmetic layers. Each computes in float32 and rounds once, to its output's dtype."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from trtquant.network.layers import Weights
from trtquant.network.quantization import dequantize, quantize
from trtquant.network.values import TORCH_TYPES, as_tensor, axes_of, only, require, same_rank, same_type, wide

_SAME_NAME_IN_TORCH = (
    *("ABS", "CEIL", "FLOOR", "ROUND", "SIGN", "NEG", "ISINF", "ISNAN", "ERF", "EXP", "LOG", "SQRT"),
    *("SIN", "COS", "TAN", "ASIN", "ACOS", "ATAN", "SINH", "COSH", "ASINH", "ACOSH", "ATANH"),
)
_UNARY: dict[str, Callable[[Tensor], Tensor]] = {
    **{name: getattr(torch, name.lower()) for name in _SAME_NAME_IN_TORCH},
    "NOT": torch.logical_not,
    "RECIP": torch.reciprocal,
}
_BINARY: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "SUM": torch.add,
    "SUB": torch.sub,
    "PROD": torch.mul,
    "DIV": lambda a, b: torch.div(a, b, rounding_mode=None if a.is_floating_point() else "trunc"),
    "FLOOR_DIV": torch.floor_divide,
    "POW": torch.pow,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
    "AND": torch.logical_and,
    "OR": torch.logical_or,
    "XOR": torch.logical_xor,
    "EQUAL": torch.eq,
    "GREATER": torch.gt,
    "LESS": torch.lt,
}
_ACTIVATIONS: dict[str, Callable[[Tensor, float, float], Tensor]] = {
    "RELU": lambda x, alpha, beta: x.relu(),
    "SIGMOID": lambda x, alpha, beta: x.sigmoid(),
    "TANH": lambda x, alpha, beta: x.tanh(),
    "LEAKY_RELU": lambda x, alpha, beta: functional.leaky_relu(x, alpha),
    "ELU": lambda x, alpha, beta: functional.elu(x, alpha),
    "CLIP": lambda x, alpha, beta: x.clamp(alpha, beta),
    "HARD_SIGMOID": lambda x, alpha, beta: (alpha * x + beta).clamp(0, 1),
    "SOFTPLUS": lambda x, alpha, beta: alpha * functional.softplus(beta * x),
    "SELU": lambda x, alpha, beta: beta * functional.elu(x, alpha),
    "SOFTSIGN": lambda x, alpha, beta: functional.softsign(x),
    "SCALED_TANH": lambda x, alpha, beta: alpha * (beta * x).tanh(),
    "THRESHOLDED_RELU": lambda x, alpha, beta: torch.where(x > alpha, x, 0),
    "GELU_ERF": lambda x, alpha, beta: functional.gelu(x),
    "GELU_TANH": lambda x, alpha, beta: functional.gelu(x, approximate="tanh"),
}
_REDUCTIONS: dict[str, Callable[..., Tensor]] = {
    "SUM": torch.sum,
    "AVG": torch.mean,
    "PROD": torch.prod,
    "MAX": torch.amax,
    "MIN": torch.amin,
}


def _rounded(y: Tensor, dtype: torch.dtype) -> Tensor:
    return y if y.dtype == torch.bool else y.to(dtype)


def _only_axis(axes: int) -> int:
    require(axes.bit_count() == 1, "it takes exactly one axis")
    return axes_of(axes)[0]


def unary(x: Tensor, *, op: str) -> Tensor:
    only("op", op, *_UNARY)
    return _rounded(_UNARY[op](wide(x)), x.dtype)


def elementwise(a: Tensor, b: Tensor, *, op: str) -> Tensor:
    only("op", op, *_BINARY)
    same_rank(a, b)
    return _rounded(_BINARY[op](wide(a), wide(b)), same_type(a, b))


def activation(x: Tensor, *, type: str, alpha: float, beta: float) -> Tensor:
    only("type", type, *_ACTIVATIONS)
    return _ACTIVATIONS[type](wide(x), alpha, beta).to(x.dtype)


def reduce(x: Tensor, *, op: str, axes: int, keep_dims: bool) -> Tensor:
    only("op", op, *_REDUCTIONS)
    step = functools.partial(_REDUCTIONS[op], keepdim=keep_dims)
    return functools.reduce(step, reversed(axes_of(axes)), wide(x)).to(x.dtype)


def cumulative(x: Tensor, axis: Tensor, *, op: str, exclusive: bool, reverse: bool) -> Tensor:
    only("op", op, "SUM")
    dim = int(axis)
    y = (wide(x).flip(dim) if reverse else wide(x)).cumsum(dim)
    if exclusive:
        y = torch.cat([torch.zeros_like(y.narrow(dim, 0, 1)), y.narrow(dim, 0, y.shape[dim] - 1)], dim)
    return (y.flip(dim) if reverse else y).to(x.dtype)


def softmax(x: Tensor, *, axes: int) -> Tensor:
    return x.float().softmax(_only_axis(axes)).to(x.dtype)


def normalization(
    x: Tensor, scale: Tensor, bias: Tensor, *, axes: int, epsilon: float, num_groups: int, is_v2: bool
) -> Tensor:
    """With ``num_groups``, the channels of each group are normalized together.

    The first version of the layer then has one scale and bias per group, and version 2 has them per channel.
    """
    same_rank(x, scale, bias)
    dtype, values, dims = same_type(x, scale, bias), x.float(), axes_of(axes)
    if num_groups > 1:
        values, dims = values.unflatten(1, (num_groups, -1)), list(range(2, x.ndim + 1))
        if not is_v2:
            scale, bias = (t.repeat_interleave(x.shape[1] // num_groups, 1) for t in (scale, bias))
    variance, mean = torch.var_mean(values, dims, correction=0, keepdim=True)
    y = ((values - mean) / (variance + epsilon).sqrt()).reshape(x.shape)
    return (y * scale.float() + bias.float()).to(dtype)


def matrix_multiply(a: Tensor, b: Tensor, *, op0: str, op1: str) -> Tensor:
    left = {"NONE": lambda: a, "TRANSPOSE": lambda: a.mT, "VECTOR": lambda: a.unsqueeze(-2)}[op0]()
    right = {"NONE": lambda: b, "TRANSPOSE": lambda: b.mT, "VECTOR": lambda: b.unsqueeze(-1)}[op1]()
    same_rank(left, right)
    y = left.float() @ right.float()
    y = y.squeeze(-2) if op0 == "VECTOR" else y
    return (y.squeeze(-1) if op1 == "VECTOR" else y).to(same_type(a, b))


def einsum(*operands: Tensor, equation: str) -> Tensor:
    return torch.einsum(equation, *map(wide, operands)).to(same_type(*operands))


def parametric_relu(x: Tensor, slopes: Tensor) -> Tensor:
    same_rank(x, slopes)
    return torch.where(x < 0, x.float() * slopes.float(), x.float()).to(same_type(x, slopes))


def scale(
    x: Tensor, *, mode: str, channel_axis: int, scale: Weights, shift: Weights, power: Weights
) -> Tensor:
    """``(x * scale + shift) ** power``. A step whose weights are empty is skipped."""
    rest = x.shape[channel_axis:]
    shape = {"UNIFORM": (), "CHANNEL": (*rest[:1], *[1] * (len(rest) - 1)), "ELEMENTWISE": tuple(rest)}[mode]
    y = x.float()
    for step, weights in ((torch.mul, scale), (torch.add, shift), (torch.pow, power)):
        if weights.count:
            y = step(y, as_tensor(weights, shape).float())
    return y.to(x.dtype)


def top_k(
    x: Tensor, k_input: Tensor | None = None, *, op: str, k: int, axes: int, indices_type: str
) -> tuple[Tensor, Tensor]:
    """In a tie, the value with the lower index comes first."""
    axis, count = _only_axis(axes), k if k_input is None else int(k_input)
    values, indices = x.sort(dim=axis, descending=op == "MAX", stable=True)
    return values.narrow(axis, 0, count), indices.narrow(axis, 0, count).to(TORCH_TYPES[indices_type])


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    softmax_scale: Tensor | None = None,
    *,
    norm_op: str,
    causal: bool,
    causal_kind: str,
    decomposable: bool,
    normalization_quantize_to_type: str,
    query_form: str,
    key_value_form: str,
    query_lengths: object,
    key_value_lengths: object,
    num_ranks: int,
) -> Tensor:
    """The layer does not scale the scores, so the network scales the query beforehand.

    ``causal`` is ignored, because it only repeats ``causal_kind``.
    """
    only("norm_op", norm_op, "SOFTMAX")
    only("num_ranks", num_ranks, 1)
    only("form", (query_form, key_value_form), ("PADDED_BHND", "PADDED_BHND"))
    only("lengths", (query_lengths, key_value_lengths), (None, None))
    only("causal_kind", causal_kind, "NONE", "UPPER_LEFT", "LOWER_RIGHT")
    require(query.ndim == 4 and query.shape[1] % key.shape[1] == 0, "it takes [batch, heads, length, size]")
    keys, values = (t.float().repeat_interleave(query.shape[1] // t.shape[1], dim=1) for t in (key, value))
    scores = query.float() @ keys.mT
    if causal_kind != "NONE":
        require(mask is None, "it cannot be causal and have a mask")
        rows, columns = scores.shape[-2:]
        diagonal = columns - rows if causal_kind == "LOWER_RIGHT" else 0
        mask = torch.ones(1, 1, rows, columns, dtype=torch.bool).tril(diagonal)
    if mask is not None:
        same_rank(mask, scores)
        scores = scores.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask.float()
    # This is NaN in a row that masks every key. TensorRT does not document its result for such a row.
    weights = scores.softmax(-1)
    if softmax_scale is not None:
        to_type = normalization_quantize_to_type
        codes = quantize(weights, softmax_scale, axis=-1, block_shape=None, to_type=to_type)
        weights = dequantize(codes, softmax_scale, axis=-1, block_shape=None, to_type="FLOAT")
    return (weights @ values).to(same_type(query, key, value))

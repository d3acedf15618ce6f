"""The layers that compute. Each works in float32 and rounds once, to its output's type."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from trtquant.network.layers import Weights
from trtquant.network.quantization import dequantize, quantize
from trtquant.network.values import axes_of, from_weights, only, require, same_rank, same_type

_UNARY: dict[str, Callable[[Tensor], Tensor]] = {
    **{
        name.upper(): getattr(torch, name)
        for name in "abs ceil cos erf exp floor isinf isnan log neg round sign sin sqrt tan".split()  # noqa: SIM905
    },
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


def _wide(x: Tensor) -> Tensor:
    return x.float() if x.is_floating_point() else x


def _rounded(y: Tensor, dtype: torch.dtype) -> Tensor:
    return y if y.dtype == torch.bool else y.to(dtype)


def unary(x: Tensor, *, op: str) -> Tensor:
    only("op", op, *_UNARY)
    return _rounded(_UNARY[op](_wide(x)), x.dtype)


def elementwise(a: Tensor, b: Tensor, *, op: str) -> Tensor:
    only("op", op, *_BINARY)
    same_rank(a, b)
    return _rounded(_BINARY[op](_wide(a), _wide(b)), same_type(a, b))


def activation(x: Tensor, *, type: str, alpha: float, beta: float) -> Tensor:
    only("type", type, *_ACTIVATIONS)
    return _ACTIVATIONS[type](_wide(x), alpha, beta).to(x.dtype)


def reduce(x: Tensor, *, op: str, axes: int, keep_dims: bool) -> Tensor:
    only("op", op, *_REDUCTIONS)
    step = functools.partial(_REDUCTIONS[op], keepdim=keep_dims)
    return functools.reduce(step, reversed(axes_of(axes)), _wide(x)).to(x.dtype)


def cumulative(x: Tensor, axis: Tensor, *, op: str, exclusive: bool, reverse: bool) -> Tensor:
    only("op, exclusive, reverse", (op, exclusive, reverse), ("SUM", False, False))
    return _wide(x).cumsum(int(axis)).to(x.dtype)


def softmax(x: Tensor, *, axes: int) -> Tensor:
    require(len(axes_of(axes)) == 1, "it takes one axis")
    return x.float().softmax(axes_of(axes)[0]).to(x.dtype)


def normalization(
    x: Tensor, scale: Tensor, bias: Tensor, *, axes: int, epsilon: float, num_groups: int, is_v2: bool
) -> Tensor:
    only("num_groups", num_groups, 1)
    same_rank(x, scale, bias)
    variance, mean = torch.var_mean(x.float(), axes_of(axes), correction=0, keepdim=True)
    y = (x.float() - mean) / (variance + epsilon).sqrt() * scale.float() + bias.float()
    return y.to(same_type(x, scale, bias))


def matrix_multiply(a: Tensor, b: Tensor, *, op0: str, op1: str) -> Tensor:
    left = {"NONE": lambda: a, "TRANSPOSE": lambda: a.mT, "VECTOR": lambda: a.unsqueeze(-2)}[op0]()
    right = {"NONE": lambda: b, "TRANSPOSE": lambda: b.mT, "VECTOR": lambda: b.unsqueeze(-1)}[op1]()
    same_rank(left, right)
    y = left.float() @ right.float()
    y = y.squeeze(-2) if op0 == "VECTOR" else y
    return (y.squeeze(-1) if op1 == "VECTOR" else y).to(same_type(a, b))


def convolution(
    x: Tensor,
    kernel_input: Tensor | None = None,
    bias_input: Tensor | None = None,
    *,
    kernel: Weights,
    bias: Weights,
    kernel_size_nd: tuple[int, ...],
    num_output_maps: int,
    num_groups: int,
    stride_nd: tuple[int, ...],
    dilation_nd: tuple[int, ...],
    padding_nd: tuple[int, ...],
    pre_padding: tuple[int, ...],
    post_padding: tuple[int, ...],
    padding_mode: str,
) -> Tensor:
    """``padding_nd`` only repeats ``pre_padding``."""
    only("padding_mode", padding_mode, "EXPLICIT_ROUND_DOWN")
    shape = (num_output_maps, x.shape[1] // num_groups, *kernel_size_nd)
    weight = from_weights(kernel, shape) if kernel_input is None else kernel_input
    offset = from_weights(bias, (num_output_maps,)) if bias.count else bias_input
    assert isinstance(weight, Tensor)
    assert isinstance(offset, Tensor | None)
    require(weight.shape == shape, f"its kernel must be {list(shape)}, but is {list(weight.shape)}")
    sides = [side for pair in zip(pre_padding[::-1], post_padding[::-1], strict=True) for side in pair]
    convolve = {2: functional.conv2d, 3: functional.conv3d}[len(kernel_size_nd)]
    y = convolve(
        functional.pad(x.float(), sides),
        weight.float(),
        None if offset is None else offset.float(),
        stride=stride_nd,
        dilation=dilation_nd,
        groups=num_groups,
    )
    return y.to(same_type(x, weight))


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
    """The scores are not scaled; the network does that beforehand. ``causal`` repeats ``causal_kind``."""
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
    # A row that is masked throughout gives zeros, as in PyTorch; TensorRT does not say what it gives.
    weights = torch.where(scores.amax(-1, keepdim=True) == -torch.inf, 0.0, scores.softmax(-1))
    if softmax_scale is not None:
        codes = quantize(
            weights, softmax_scale, axis=-1, block_shape=None, to_type=normalization_quantize_to_type
        )
        weights = dequantize(codes, softmax_scale, axis=-1, block_shape=None, to_type="FLOAT")
    return (weights @ values).to(same_type(query, key, value))

"""For the self-check: decides whether the network's result for an op equals PyTorch's, up to rounding."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from trtquant.compiler.op_pieces import Piece, aten
from trtquant.converters.graph import arguments

Inputs = Mapping[Node, Tensor]
_FLOAT32_STEP, _STEPS = 1e-5, 4
_MASK = 1e4
_QUANTIZED_LIMIT = 0.05
"""The relative L2 error allowed for an op that quantizes. A value between two codes may take either."""
_RANKINGS = (aten.topk, aten.sort, aten.kthvalue, aten.median)


class Mismatch(Exception):
    """The network and PyTorch disagree, and the message says how."""


def require(
    piece: Piece, actual: Tensor, expected: Tensor, inputs: Inputs, again: Callable[[Inputs], Tensor]
) -> None:
    """Raises Mismatch unless the two agree. ``again`` runs the piece in PyTorch on other inputs."""
    if actual.shape != expected.shape:
        raise Mismatch(
            f"the network gives the shape {list(actual.shape)}, and PyTorch {list(expected.shape)}"
        )
    if actual.is_floating_point() != expected.is_floating_point() or (
        expected.element_size() == 2 and expected.is_floating_point() and actual.dtype != expected.dtype
    ):
        raise Mismatch(f"the network gives {actual.dtype}, and PyTorch {expected.dtype}")
    if (
        getattr(piece.op.target, "overloadpacket", None) in _RANKINGS
        and not expected.is_floating_point()
        and piece.nodes[-1].args[1:] == (1,)
    ):
        given = arguments(piece.op)
        if given["self"] in inputs and expected.ndim:  # Between ties, either index is right.
            x, axis = inputs[given["self"]], given["dim"]
            actual, expected = (
                x.gather(axis, at if at.ndim == x.ndim else at.unsqueeze(axis)) for at in (actual, expected)
            )
            inputs = {}
    if torch.equal(actual.to(expected.dtype), expected):
        return
    types = {x.dtype for x in (expected, *inputs.values()) if x.is_floating_point()}
    step = (
        max([_FLOAT32_STEP, *(torch.finfo(dtype).eps for dtype in types)])
        if expected.is_floating_point()
        else 0
    )
    wide = torch.float32 if expected.is_floating_point() else torch.float64
    actual, expected = actual.to(wide), expected.to(wide)
    sizes = expected.nan_to_num(0, 0, 0).abs()
    # A value near zero may be a sum of typical ones, so it gets their error. Huge mask values are left out.
    typical = sizes[sizes < _MASK].mean().nan_to_num(0) + torch.finfo(torch.float16).tiny
    allowed = _STEPS * step * (sizes + typical)
    wrong = _differs(actual, expected, allowed)
    if wrong.any() and _rounds_to_codes(piece) and _relative(actual, expected) <= _QUANTIZED_LIMIT:
        return
    # Near a jump or a pole, an input's last bit changes PyTorch's own result. The network may differ as much.
    for other in _other_results(inputs, again) if wrong.any() else ():
        spread = (other.to(wide) - expected).abs()
        wrong &= _differs(actual, expected, allowed + _STEPS * spread) & _differs(
            actual, other.to(wide), allowed
        )
    if wrong.any():
        raise Mismatch(
            f"{int(wrong.sum())} of {wrong.numel()} values differ, such as {actual[wrong][0]:.6g} where "
            f"PyTorch gives {expected[wrong][0]:.6g}"
        )


def _differs(actual: Tensor, expected: Tensor, allowed: Tensor) -> Tensor:
    return ~(
        ((actual - expected).abs() <= allowed) | (actual == expected) | (actual.isnan() & expected.isnan())
    )


def _relative(actual: Tensor, expected: Tensor) -> float:
    is_same = (actual == expected) | (actual.isnan() & expected.isnan())
    return float(torch.where(is_same, 0, actual - expected).norm() / expected.nan_to_num(0, 0, 0).norm())


def _rounds_to_codes(piece: Piece) -> bool:
    """True for trtquant's and ModelOpt's ops, and for FP8 attention, which rounds its softmax to FP8."""
    nodes: list[Any] = list(piece.nodes)
    if piece.op.target is aten.scaled_dot_product_attention.default:
        nodes += piece.inputs
    return any(getattr(node.target, "namespace", "") in ("trtquant", "tensorrt") for node in nodes)


def _other_results(inputs: Inputs, again: Callable[[Inputs], Tensor]) -> Iterator[Tensor]:
    """PyTorch's results for inputs that differ only by rounding.

    The first is computed in float32, since some of PyTorch's 16-bit kernels round more often than the network
    does.
    """
    widened = {
        node: x.float() if x.dtype in (torch.float16, torch.bfloat16) else x for node, x in inputs.items()
    }
    for changed in itertools.chain([widened], _nudged(inputs)) if inputs else ():
        with suppress(RuntimeError, IndexError):  # An op may take only the values or the types that it had.
            yield again(changed)


def _nudged(inputs: Inputs) -> Iterator[Inputs]:
    """The inputs with every float one step larger, then one step smaller, and then moved at random."""
    generator = torch.Generator().manual_seed(0)

    def moved(x: Tensor, direction: int) -> Tensor:
        if not x.is_floating_point():
            return x
        signs = direction or torch.randint(2, x.shape, generator=generator) * 2 - 1
        step = max(torch.finfo(x.dtype).eps, 4 * torch.finfo(torch.float32).eps)
        return (x.double() * (1 + signs * torch.tensor(step, dtype=torch.float64))).to(x.dtype)

    if any(x.is_floating_point() for x in inputs.values()):
        for direction in (1, -1, 0, 0, 0, 0):
            yield {node: moved(x, direction) for node, x in inputs.items()}

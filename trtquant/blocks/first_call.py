"""Compares a plan's first call on a GPU with the same graph in PyTorch.

A GPU engine rounds in other places than PyTorch, and a quantized input can then take the next code. To learn
how far that may move a result, the graph runs a second time with about one rounding step of noise on every
value that it computes.
"""

import enum
import warnings
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter, Node
from torch.utils import _pytree as pytree

from trtquant.blocks.graph import is_alias
from trtquant.core.errors import RunError
from trtquant.core.wording import dims
from trtquant.formats.packing import chunks

_TF32_STEP = 2.0**-10
"""TensorRT multiplies float32 as TF32."""
_MARGIN = 4
_MEAN_FLOOR, _WORST_FLOOR = 0.002, 0.25
_INTEGER_FLOOR = 0.125
"""A value that is rounded or ranked may take the next place, although the noise moved none."""


class Verdict(enum.Enum):
    EQUAL = enum.auto()
    TRY_AGAIN = enum.auto()
    """This call's values show nothing, because they are all zero or not finite."""
    NO_MEMORY = enum.auto()


def gpu_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


def with_copies(args: Sequence[Any], written: Collection[int]) -> list[Any]:
    return [x.clone() if place in written else x for place, x in enumerate(args)]


def compare(
    block: str,
    module: GraphModule,
    args: Sequence[Any],
    written: Collection[int],
    engine: Callable[[Sequence[Any]], Sequence[Any]],
) -> Verdict:
    """Raises RunError if they differ. ``written`` has the positions of the inputs that the block changes."""

    def tensors(run: Callable[[Sequence[Any]], Sequence[Any]]) -> list[Tensor]:
        inputs = with_copies(args, written)
        return [y for y in (*run(inputs), *(inputs[place] for place in written)) if isinstance(y, Tensor)]

    actual = tensors(engine)
    try:
        expected = tensors(lambda inputs: module.forward(*inputs))
        noisy = tensors(lambda inputs: _Noisy(module).run(*inputs))
        for number, (y, reference, moved) in enumerate(zip(actual, expected, noisy, strict=True)):
            if problem := _problem(y, reference, moved):
                raise RunError(
                    f"on this GPU, its engine's result {number} differs from PyTorch's ({problem}). "
                    "Run trtquant doctor --gpu, and report both messages as a bug in trtquant. To use the "
                    "engine anyway, pass verify=False."
                )
    except torch.OutOfMemoryError:
        warnings.warn(
            f"{block}: its engine was not compared with PyTorch, which ran out of GPU memory. To compare "
            "them, run the model once at a smaller size.",
            stacklevel=1,
        )
        return Verdict.NO_MEMORY
    is_telling = any(y.any() for y in expected) and not any(y.isnan().any() for y in (*expected, *noisy))
    return Verdict.EQUAL if is_telling else Verdict.TRY_AGAIN


def _problem(actual: Tensor, expected: Tensor, noisy: Tensor) -> str:
    if actual.shape != expected.shape:
        return f"its shape is {dims(actual.shape)}, not {dims(expected.shape)}"
    if not expected.numel() or noisy.shape != expected.shape:
        return ""
    errors, noise = _row_errors(actual, expected), _row_errors(noisy, expected)
    if not (counts := noise.isfinite()).any():  # In the other rows, the noise has caused an overflow.
        return ""
    errors, noise = errors[counts], noise[counts]
    means, worsts = (errors.mean(), noise.mean()), (errors.max(), noise.max())
    for what, (error, explained), floor in (("mean", means, _MEAN_FLOOR), ("worst", worsts, _WORST_FLOOR)):
        limit = _MARGIN * float(explained) + floor
        limit += 0 if expected.is_floating_point() or expected.is_complex() else _INTEGER_FLOOR
        if error > limit:
            return f"the {what} relative error of a row is {error:.2g}, and rounding explains {limit:.2g}"
    return ""


def _row_errors(actual: Tensor, expected: Tensor) -> Tensor:
    """The relative L2 error along the last axis. By rows, a few very large values cannot hide the others."""
    width, wide = (
        expected.shape[-1] if expected.ndim else 1,
        torch.promote_types(expected.dtype, torch.float32),
    )
    distances, norms = [], []
    for y, reference in zip(*(chunks(x.reshape(-1, width)) for x in (actual, expected)), strict=True):
        counts = reference.isfinite()
        y, reference = (x.to(reference.device, wide).where(counts, 0) for x in (y, reference))
        distances.append((y - reference).norm(dim=1).nan_to_num(torch.inf, torch.inf))
        norms.append(reference.norm(dim=1))
    norm = torch.cat(norms)
    # A row that is nearly zero is judged against a small share of the typical one.
    return torch.cat(distances) / norm.clamp(min=max(0.1 * float(norm.median()), 1e-6))


class _Noisy(Interpreter):
    def __init__(self, module: GraphModule) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self._generators: dict[torch.device, torch.Generator] = {}

    def run_node(self, node: Node) -> Any:
        y = super().run_node(node)
        if node.op.startswith("call_") and isinstance(y, Tensor) and y.is_floating_point():
            inputs = pytree.tree_leaves([self.env[source] for source in node.all_input_nodes])
            is_view = any(is_alias(x, y) for x in inputs)
            # Whole numbers, as in masks and positions, were not rounded.
            if not is_view and y.element_size() > 1 and not torch.equal(y, y.round()):
                return torch.addcmul(y, y.nan_to_num(0, 0, 0), self._noise(y, _step(node, y)))
        return y

    def _noise(self, like: Tensor, step: float) -> Tensor:
        if like.device not in self._generators:  # The user's seeded generator must not move.
            self._generators[like.device] = torch.Generator(like.device).manual_seed(0)
        return torch.empty_like(like).uniform_(-step, step, generator=self._generators[like.device])


def _step(node: Node, y: Tensor) -> float:
    name = str(getattr(node.target, "__name__", node.target))
    is_product = any(word in name for word in ("linear", "matmul", "mm", "einsum", "conv", "attention"))
    return max(torch.finfo(y.dtype).eps, _TF32_STEP if is_product else torch.finfo(torch.float32).eps)

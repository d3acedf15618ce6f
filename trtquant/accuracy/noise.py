"""Runs the reference again with random rounding noise, to learn how far from it a correct network can be.

One such run is a *draw*. Hooks change each module's result by about one unit in its last place.
``output_limits.py`` turns the draws into limits.
"""

import functools
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from trtquant.accuracy import libraries, limits
from trtquant.accuracy.layers import LayerChecks
from trtquant.accuracy.reference import Reference
from trtquant.accuracy.samples import Sample

_PERIOD = 65521
"""Random numbers are slow to generate, so this many are repeated. A prime does not line up with any rows."""
_BEFORE_QUANTIZER, _AFTER_KERNEL, _ELSEWHERE = 1.25, 1.0, 0.6
"""The size of the noise in rounding steps: before a quantizer, after a quantized layer, and elsewhere.

One rounding is worth about 0.4 steps, and a library's quantized kernel rounds several times.
"""
_MOVED_CODES, _LARGEST_STEP = 4, 0.05


@dataclass(frozen=True)
class Noise:
    """Makes the draws for one reference.

    The model's own inputs get no noise, since both sides receive exactly the same mask or timestep.
    """

    reference: Reference
    step: float
    layers: LayerChecks

    def draw(self, sample: Sample, seed: int) -> Any:
        with self.added(self.reference.module, "", seed):
            return self.reference(sample)

    @contextmanager
    def added(self, part: nn.Module, name: str, seed: int) -> Iterator["Draw"]:
        """Adds noise while the reference runs, or the block of it that has this name.

        Inside a block, a module that holds others may return the residual stream. In float32 that is no
        product and keeps its precision, so such a result gets only the noise of its own type.
        """
        draw, gaps, compared = Draw(self.step, seed), dict[str, float](), self.layers.rows_by_module
        for row in self.layers.rows_in.get(name, ()):
            owner = self.layers.owners[row.name]
            gaps[owner] = max(gaps.get(owner, 0.0), limits.code_gap(row))
        with ExitStack() as hooks:
            for path, module in part.named_modules(prefix=name):
                if "weight_quantizer" in path.split("."):
                    continue
                rows = self.layers.input_costs.unmeasured(compared.get(path, ()))
                loss = limits.extra_loss(rows, is_dequantized=self.layers.is_float32)
                if (gap := gaps.get(path, 0.0)) or loss:
                    rounding = functools.partial(self._round_input, path)
                    hooks.enter_context(module.register_forward_pre_hook(rounding))
                    before = functools.partial(draw.before, gap, loss)
                    hooks.enter_context(module.register_forward_pre_hook(before, prepend=True))
                is_exact = bool(name and module._modules) and path not in gaps
                after = functools.partial(
                    draw.after, _AFTER_KERNEL if path in gaps else _ELSEWHERE, loss, is_exact
                )
                hooks.enter_context(module.register_forward_hook(after, prepend=True))
            yield draw

    def _round_input(self, path: str, module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        return self.layers.input_costs.as_in_the_engine(path, args)


class Draw:
    """The hooks of one draw. ``gap`` and ``loss`` are a module's ``code_gap`` and ``extra_loss``."""

    def __init__(self, step: float, seed: int) -> None:
        self.step, self.generator = step, torch.Generator().manual_seed(seed)
        self.last: Tensor | None = None

    def before(self, gap: float, loss: float, module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """Adds noise to the input of a quantized layer.

        In a small input, rounding noise seldom moves any value to the next code, yet that can happen in the
        network. The noise is therefore made large enough to move a few values.
        """
        if not args or not _is_float(args[0]):
            return args
        step = max(_BEFORE_QUANTIZER * self.step, min(_LARGEST_STEP, _MOVED_CODES * gap / args[0].numel()))
        return self._perturbed(args[0], step, loss), *args[1:]

    def after(
        self, bits: float, loss: float, is_exact: bool, module: nn.Module, args: Any, result: Any
    ) -> Any:
        """Adds noise to a module's result, which with ``is_exact`` is rounded only to its own type.

        A tensor that is only passed through, or that holds whole numbers as a mask does, was not rounded and
        gets no noise.
        """

        def perturbed(x: Tensor) -> Tensor:
            if not loss and (any(x is other for other in (self.last, *args)) or _is_whole(x)):
                return x
            self.last = self._perturbed(x, bits * (torch.finfo(x.dtype).eps if is_exact else self.step), loss)
            return self.last

        is_changed = any(map(_is_float, pytree.tree_leaves(result)))
        return pytree.tree_map_only(_is_float, perturbed, result) if is_changed else result

    def rounded(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        """Adds the noise of the additions to a residual stream of this type."""
        is_rounded = _is_float(x) and dtype.is_floating_point and not _is_whole(x)
        return self._perturbed(x, _AFTER_KERNEL * torch.finfo(dtype).eps, 0.0) if is_rounded else x

    def _perturbed(self, x: Tensor, step: float, loss: float) -> Tensor:
        """Changes each value at random by about ``step`` of itself, and ``loss`` of its row's RMS."""
        with libraries.paused():
            wide = x.to(torch.promote_types(x.dtype, torch.float32))
            y = self._random(x, step).to(wide.dtype).add_(1).mul_(wide)
            if loss:
                y += self._random(x, loss * math.sqrt(2)) * wide.square().mean(-1, keepdim=True).sqrt()
            most = torch.finfo(x.dtype).max
            y = torch.where(x.isinf(), x, y.clamp_(-most, most).to(x.dtype))
            return torch.empty_like(x).copy_(y)  # The model's code may depend on the strides.

    def _random(self, x: Tensor, size: float) -> Tensor:
        """The sum of independent noise for each value, for each channel and for the whole tensor.

        A rounded weight shifts a channel equally in every row, and a rounded scale shifts the whole tensor.
        """
        own, channels, common = (
            torch.empty(shape).uniform_(-bound, bound, generator=self.generator).to(x.device)
            for shape, bound in ((min(_PERIOD, x.numel()), size), (x.shape[-1:], size / 2), ((), size / 2))
        )
        return own.repeat(-(-x.numel() // _PERIOD))[: x.numel()].view(x.shape).add_(channels + common)


def _is_whole(x: Tensor) -> bool:
    """Whether all values are whole numbers. The first value is tried alone, which usually settles it."""
    with libraries.paused():
        return all(torch.equal(part, part.round()) for part in (x[(0,) * x.ndim], x))


def _is_float(x: Any) -> bool:
    """Whether ``x`` is an ordinary float tensor, and not FP8 or a library's quantized tensor subclass."""
    return type(x) is Tensor and x.is_floating_point() and x.element_size() > 1 and x.numel() > 0

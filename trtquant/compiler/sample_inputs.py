"""Makes up small calls of a network from its signature alone, so that they hold none of the user's data."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress

import torch

from trtquant.core.errors import InputError
from trtquant.manifest.sample import Pattern
from trtquant.manifest.signature import Binding, Rule, Signature

Shapes = dict[str, tuple[int, ...]]
_PERIOD = 1021
"""A prime, so that the pattern does not line up with any rows."""
_FEWEST_TERMS = 16
"""This keeps an adapter's gains and biases as small as the result of its matrices."""
_LENGTHS = (8, 16, 12, 32, 64, 1)
"""The lengths to try for a dynamic axis. One token or pixel would leave attention nothing to do."""
_INTEGERS = ((300, None), (0, None), (0, 2), (0, 1))
"""For each style, where counting starts and after how many values it starts again.

A tokenizer's first tokens are special ones, on which a language model magnifies rounding errors far more.
"""
STYLES = range(len(_INTEGERS))
"""Each style is tamer than the last: it has smaller integers, and after the first only positive floats."""


def small_shapes(signature: Signature, profile: Sequence[Binding]) -> Iterator[Shapes]:
    """Yields shapes that the engine accepts in this optimization profile, from small to the example's."""
    seen = []
    for length in (*_LENGTHS, math.inf):
        shapes = {b.name: _shape(b, length, signature.rules.get(b.name, ())) for b in profile}
        with suppress(InputError):
            signature.check_sizes(shapes)
            if shapes not in seen:
                seen.append(shapes)
                yield shapes


def _shape(binding: Binding, length: float, rules: Sequence[Rule]) -> tuple[int, ...]:
    steps = [rule.step for rule in rules] + [1] * len(binding.min_shape)
    axes = zip(binding.min_shape, binding.opt_shape, steps, strict=False)
    return tuple(
        min(usual, math.ceil(max(low, min(length, usual)) / step) * step) for low, usual, step in axes
    )


def patterns(signature: Signature, shapes: Shapes, style: int) -> dict[str, Pattern]:
    generator, made = torch.Generator().manual_seed(style), {}
    adapters = signature.lora.names if signature.lora else ()
    for binding in signature.inputs:
        shape, dtype = shapes[binding.name], getattr(torch, binding.dtype)
        count = max(1, min(_PERIOD, math.prod(shape)))
        if dtype.is_floating_point:
            values = torch.randn(count, generator=generator, dtype=torch.float32)
            if binding.name in adapters:  # An adapter then changes its layer's result by about a tenth.
                values *= 0.3 / math.sqrt(max(_FEWEST_TERMS, math.prod(shape[1:])))
            elif style:
                values = values.sigmoid()
        elif "mask" in binding.name or dtype == torch.bool:
            values = torch.ones(1)
        else:
            # Counting along the last axis gives valid tokens and positions, and no index twice. In the
            # first style the count goes on through the batch, so that its rows differ.
            first, period = _INTEGERS[style]
            values = first + torch.arange(max((count if first else 1, *shape[-1:])))[:period]
        made[binding.name] = Pattern(shape, values.to(dtype))
    return made

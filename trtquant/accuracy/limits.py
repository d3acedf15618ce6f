"""What a check allows. docs/accuracy.md gives the reasons for the defaults."""

import math
import numbers
from collections.abc import Mapping, Sequence

from trtquant.accuracy.result import Figures
from trtquant.errors import InputError
from trtquant.report import LayerReport

NAMES = ("relative_l2", "max_error", "cosine", "top1", "kl", "equal", "layer")
FLOORS = ("cosine", "top1", "equal")
"""The figures for which more is better."""
SHARES = ("top1", "equal")
"""A small made-up shape has too few positions for these to be judged."""
EQUAL, FEW = 0.5, 16

# By the bits of the quantized activations.
_TWO_LAYERS = {16: 0.012, 8: 0.045, 4: 0.11}
_ONE_LAYER = {16: 0.006, 8: 0.015, 4: 0.05}
_ONE_LAYER_BFLOAT16 = {16: 0.015, 8: 0.022, 4: 0.05}
_IN_FLOAT32 = (("modelopt", "nvfp4"), ("modelopt", "mxfp8"))
_MOST_GROWTH = 4.0
# What rounding normal values to each format loses, and how much more a layer's output may show of a loss.
_INPUT_LOSS, _MARGIN = {"fp8": 0.027, "nvfp4": 0.095}, 1.25


def checked(limits: object) -> dict[str, float]:
    if limits is None:
        return {}
    if not isinstance(limits, Mapping):
        raise InputError('limits must be a dict, such as {"relative_l2": 0.05}.')
    for name, value in limits.items():
        if name not in NAMES:
            raise InputError(f"there is no limit {name!r}. Use one of {', '.join(NAMES)}.")
        is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
        if not (is_number and 0 <= float(value) < math.inf and (name not in FLOORS or value <= 1)):
            allowed = "from 0 to 1" if name in FLOORS else "of 0 or more"
            raise InputError(f"the limit {name} is {value!r}. Give a number {allowed}.")
    return {name: float(value) for name, value in limits.items()}


def for_outputs(rows: Sequence[LayerReport]) -> float:
    """Rounding piles up, but slower than the depth grows."""
    layers = sum(bool(row.weights) for row in rows)
    return loose(rows) * min(_MOST_GROWTH, max(1.0, layers / 2) ** 0.3)


def loose(rows: Sequence[LayerReport]) -> float:
    """Where the two sides quantize activations that may already differ in their last bits."""
    return _TWO_LAYERS[_activation_bits(rows)] + math.sqrt(2) * _asked_for(rows)


def tight(rows: Sequence[LayerReport], dtype: str) -> float:
    """Where both quantize the very same input, and differ only if a library rounds on the way to a code."""
    coarse = [
        row
        for row in rows
        if row.input_format != "int8" and (row.source, row.input_format) not in _IN_FLOAT32
    ]
    return (_ONE_LAYER_BFLOAT16 if dtype == "bfloat16" else _ONE_LAYER)[
        _activation_bits(coarse)
    ] + _asked_for(rows)


def breaches(figures: Figures, limits: Mapping[str, float]) -> list[str]:
    if figures.problem:
        return [figures.problem]
    return [
        f"{name} is {value:.6g}, {'under' if name in FLOORS else 'over'} the limit of {limit:.6g}"
        for name, limit in limits.items()
        if (value := getattr(figures, name, None)) is not None
        and (value < limit if name in FLOORS else value > limit)
    ]


def _asked_for(rows: Sequence[LayerReport]) -> float:
    """What the worst layer may lose by a new format that the user chose, which the reference lacks."""
    changed = [row for row in rows if row.requantized_from]
    losses = (
        math.hypot(row.weight_error or 0, _INPUT_LOSS.get(row.input_format or "", 0)) for row in changed
    )
    return _MARGIN * max(losses, default=0.0)


def _activation_bits(rows: Sequence[LayerReport]) -> int:
    return min((4 if "4" in row.input_format else 8 for row in rows if row.input_format), default=16)

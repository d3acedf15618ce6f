"""The names of a check's limits, the validation of the user's limits, and the default limits for layers.

The default limits for outputs are measured, in ``output_limits.py``. docs/accuracy.md explains both kinds.
"""

import math
import numbers
from collections.abc import Mapping, Sequence

from trtquant.accuracy.result_rows import Figures
from trtquant.core.errors import InputError
from trtquant.core.libraries import LIBRARIES
from trtquant.manifest.report import LayerReport

SCALED_ERRORS = ("sample_error", "row_error", "channel_error", "drift")
"""The figures that are computed from scaled errors. Outputs have them, and layers do not."""
PARTS = ("layer", "block")
"""The limits on the ``relative_l2`` of each part of a model. The others are on its outputs."""
NAMES = ("relative_l2", *SCALED_ERRORS, "max_error", "cosine", "top1", "kl", "equal", *PARTS)
MINIMUMS = ("cosine", "top1", "equal")
"""The figures for which a higher value is better, so that the limit is a minimum."""
AGREEMENTS = ("top1", "equal")
"""The figures that count equal positions. A made-up shape can have too few positions to judge them."""
FEW_VALUES = 16
"""An output with fewer values than this may be near zero by chance."""

# Limits on relative_l2, by the bits of the narrowest quantized input. 16 means that none is quantized.
_TWO_LAYERS = {16: 0.012, 8: 0.045, 4: 0.11}
_ONE_LAYER = {16: 0.006, 8: 0.015, 4: 0.05}
_ONE_LAYER_BFLOAT16 = {16: 0.015, 8: 0.022, 4: 0.05}
_CODED_IN_FLOAT32 = (("modelopt", "nvfp4"), ("modelopt", "mxfp8"))
"""These input quantizers compute their codes in float32, so both sides get the same codes."""
_QUANTIZING_IN_KERNELS = [lib.name for lib in LIBRARIES.values() if lib.quantizes_inputs_in_kernels]
_MOST_GROWTH = 4.0
# The relative error of rounding normally distributed values to each format, and the factor by which the
# error of a layer's output may exceed that of its operands.
_INPUT_LOSS, _MARGIN = {"fp8": 0.027, "nvfp4": 0.095}, 1.25
_LOSS_BY_BITS = {16: 0.0, 8: _INPUT_LOSS["fp8"], 4: _INPUT_LOSS["nvfp4"]}


def checked(limits: object) -> dict[str, float]:
    """Validates the ``limits`` argument of ``check``."""
    if limits is None:
        return {}
    if not isinstance(limits, Mapping):
        raise InputError('limits must be a dict, such as {"relative_l2": 0.05}.')
    for name, value in limits.items():
        if name not in NAMES:
            raise InputError(f"there is no limit {name!r}. Use one of {', '.join(NAMES)}.")
        is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
        if not (is_number and 0 <= float(value) < math.inf and (name not in MINIMUMS or value <= 1)):
            allowed = "from 0 to 1" if name in MINIMUMS else "of 0 or more"
            raise InputError(f"the limit {name} is {value!r}. Give a number {allowed}.")
    return {name: float(value) for name, value in limits.items()}


def with_given(measured: Mapping[str, float], given: Mapping[str, float]) -> dict[str, float]:
    """The measured limits that still apply, once the user's limits have replaced those of the same name.

    A user who accepts an error in the whole output accepts it in each part too, so ``relative_l2`` also
    raises every measured maximum that is below it.
    """
    least = given.get("relative_l2", 0.0)
    return {k: v if k in MINIMUMS else max(v, least) for k, v in measured.items() if k not in given}


def for_module(rows: Sequence[LayerReport]) -> float:
    """The limit for layers that can only be compared together.

    Rounding errors add up more slowly than the number of layers, so the limit grows with a power of 0.3.
    """
    layers = sum(bool(row.weights) for row in rows)
    return for_two_layers(rows) * min(_MOST_GROWTH, max(1.0, layers / 2) ** 0.3)


def for_two_layers(rows: Sequence[LayerReport]) -> float:
    """The limit where the two sides quantize activations that may already differ by rounding."""
    return _TWO_LAYERS[_activation_bits(rows)] + math.sqrt(2) * (_MARGIN * extra_loss(rows))


def for_one_layer(rows: Sequence[LayerReport], dtype: str, *, has_same_codes: bool = True) -> float:
    """The limit where both sides quantize exactly the same input.

    Their codes can then differ only if the library rounds to 16 bits while it computes them, or at a tie. A
    block's plan divides by NVFP4's global scale first, so at a tie it may round the other way.
    """
    exact = [pair for pair in _CODED_IN_FLOAT32 if has_same_codes or pair[1] != "nvfp4"]
    coarse = [r for r in rows if r.input_format != "int8" and (r.source, r.input_format) not in exact]
    by_bits = _ONE_LAYER_BFLOAT16 if dtype == "bfloat16" else _ONE_LAYER
    return by_bits[_activation_bits(coarse)] + _MARGIN * extra_loss(rows)


def for_cost(cost: float) -> float:
    """What a limit grows by for an error that was measured in the reference."""
    return _MARGIN * cost


def breaches(figures: Figures, limits: Mapping[str, float]) -> list[str]:
    """The reasons why these figures fail, which is the ``problem`` if nothing could be measured."""
    return [figures.problem] if figures.problem else exceeded(vars(figures), limits)


def exceeded(values: Mapping[str, float | None], limits: Mapping[str, float]) -> list[str]:
    return [
        f"{name} is {value:.6g}, {'under' if name in MINIMUMS else 'over'} the limit of {limit:.6g}"
        for name, limit in limits.items()
        if (value := values.get(name)) is not None and (value < limit if name in MINIMUMS else value > limit)
    ]


def code_gap(row: LayerReport) -> float:
    """The typical distance between neighbouring codes of a layer's quantized input, relative to the value."""
    return math.sqrt(12) * _LOSS_BY_BITS[_activation_bits([row])]


def extra_loss(rows: Sequence[LayerReport], *, is_dequantized: bool = False) -> float:
    """The largest relative error that any of these layers gets from a quantization that the reference lacks.

    That is a new format from ``requantize``, ``quantize_inputs`` or ``quantize_embeddings``. Against the
    dequantized reference, it is also an input quantizer that was inside a library's kernel.
    """
    losses = [
        math.hypot(row.weight_error or 0, _INPUT_LOSS.get(row.input_format or "", 0))
        for row in rows
        if row.requantized_from
    ]
    lacking = [r for r in rows if r.input_added or (is_dequantized and r.source in _QUANTIZING_IN_KERNELS)]
    return max([*losses, _LOSS_BY_BITS[_activation_bits(lacking)]])


def _activation_bits(rows: Sequence[LayerReport]) -> int:
    return min((4 if "4" in row.input_format else 8 for row in rows if row.input_format), default=16)

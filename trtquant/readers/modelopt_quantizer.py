"""``Quantizer``: the settings of one ModelOpt quantizer, read from a live module or from a graph node.

It can pack a weight, or describe how an activation is quantized.
"""

import dataclasses
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from trtquant.core.errors import InputError
from trtquant.core.libraries import LIBRARIES
from trtquant.formats import ActivationQuant, Element, QuantizedLayer, QuantizedWeight, constructors
from trtquant.formats.activation import INT8_RANGE, MX_BLOCK, Span
from trtquant.formats.elements import FP4_MAX, FP8_MAX
from trtquant.formats.packing import as_bytes

SOURCE = LIBRARIES["modelopt"].name

Bits = int | tuple[int, int]
"""ModelOpt's notation: the width of an integer, or a float's exponent and mantissa bits."""

_FORMATS = {
    ("E4M3", None): "fp8",
    ("E2M1", "E4M3"): "nvfp4",
    ("E4M3", "E8M0"): "mxfp8",
    ("E2M1", "E8M0"): "mxfp4",
}
_FORMATS |= {(f"INT{bits}", None): f"int{bits}" for bits in range(2, 9)}
# ModelOpt treats an amax this small as zero.
_ZERO_AMAX, _ZERO_INTEGER_AMAX = FP8_MAX / torch.finfo(torch.float32).max, 2.0**-24


class NotCalibrated(InputError):
    """A quantizer needs a calibrated scale, and has none."""


def format_of(bits: Bits, scale_bits: Bits | None, block: int | None) -> str:
    if format := _FORMATS.get((_name(bits), _name(scale_bits) if scale_bits else None)):
        return format
    blocks = f" in blocks of {block}" if block else ""
    scales = f" with {_name(scale_bits)} scales" if scale_bits else ""
    raise unsupported(f"{_name(bits)}{blocks}{scales}")


def bounds_of(bits: Bits, *, unsigned: bool, narrow_range: bool) -> tuple[int, int]:
    if not isinstance(bits, int):
        return INT8_RANGE
    high = 2 ** (bits - 1 + unsigned) - 1
    return 0 if unsigned else -high if narrow_range else -high - 1, high


def _name(bits: Bits) -> str:
    return f"INT{bits}" if isinstance(bits, int) else f"E{bits[0]}M{bits[1]}"


def unsupported(what: str) -> InputError:
    return InputError(
        f"trtquant cannot lower ModelOpt's {what}. Quantize with one of its INT8, INT4, FP8, NVFP4, MXFP8 or "
        "MXFP4 configurations, or disable this quantizer."
    )


@dataclass(frozen=True, eq=False)
class Quantizer:
    format: str
    amax: Tensor | None
    """None for the MX formats, which have no amax, and if it is computed at run time."""
    block: int | None = None
    """The block size of NVFP4 and MX. Other blocks follow from the shapes of the operand and amax."""
    bounds: tuple[int, int] = INT8_RANGE
    span: Span = "tensor"
    first_rank: int | None = None

    def __post_init__(self) -> None:
        if self.amax is not None and not (self.amax.isfinite() & (self.amax >= 0)).all():
            raise InputError(
                "its scale (amax) is NaN, infinite or negative. Calibrate again, on data for which the "
                "model's values stay finite."
            )
        if self.format == "nvfp4" and self.amax is not None and self.amax.numel() != 1:
            raise unsupported("NVFP4 with more than one global scale")
        odd = self.block is None or self.block < 2 or self.block % 2
        if (self.format in ("nvfp4", "mxfp4") and odd) or (self.format == "mxfp8" and self.block != MX_BLOCK):
            raise unsupported(f"{self.format.upper()} in blocks of {self.block}")

    @property
    def has_many_scales(self) -> bool:
        return self.amax is not None and self.amax.numel() != 1

    def activation(self) -> ActivationQuant:
        """With several scales, the result has none, and the caller must pass ``scale()`` to the op."""
        activation = ActivationQuant(
            self.format, span=self.span, bounds=self.bounds, first_rank=self.first_rank
        )
        if activation.block not in (None, self.block):
            raise unsupported(
                f"{self.format.upper()} activations in blocks of {self.block} (TensorRT has only "
                f"{activation.block})"
            )
        if self.amax is None or self.has_many_scales:
            return activation
        return dataclasses.replace(activation, scale=self.scale().item())

    def scale(self) -> Tensor:
        """Computes the scale in ModelOpt's order of operations, so that even the last bit matches."""
        amax = self._safe_amax()
        if self.format == "fp8":
            return 1 / (FP8_MAX / amax)
        return amax / (FP4_MAX * FP8_MAX if self.format == "nvfp4" else self.bounds[1])

    def pack(self, weight: Tensor, block_scales: Tensor | None = None) -> QuantizedWeight:
        """Returns the codes and scales that reproduce ModelOpt's fake quantization of the weight."""
        if weight.is_meta:
            raise InputError("its weight is on the meta device. Load the whole model into memory first.")
        if not weight.isfinite().all():
            raise InputError("its weight holds NaN or infinity. Load an undamaged checkpoint.")
        weight = torch.atleast_1d(weight.detach()).float().contiguous()
        if self.block is not None:
            return self._pack_blocks(weight, block_scales)
        assert self.amax is not None
        leading = [1] * (weight.ndim - self.amax.ndim)
        amax, scales = (
            t.to(weight.device).reshape((*leading, *t.shape)) for t in (self._safe_amax(), self.scale())
        )
        if self.format == "fp8":
            codes = (weight * (FP8_MAX / amax)).clamp_(-FP8_MAX, FP8_MAX)
            return constructors.eight_bit(codes.to(torch.float8_e4m3fn), scales)
        if self.bounds[0] == 0:
            raise unsupported("unsigned weights")
        is_zero = self.amax.to(weight.device).reshape(amax.shape) <= _ZERO_INTEGER_AMAX
        # Dividing a Python number by a tensor rounds twice, which would move ties. So divide two tensors.
        factors = amax.new_tensor(self.bounds[1]) / amax
        codes = (weight * torch.where(is_zero, 0, factors)).round_().clamp_(*self.bounds)
        element, data = constructors.integers(codes, int(self.format[3:]))
        return constructors.broadcast(self.format, element, tuple(weight.shape), data, scales)

    def _safe_amax(self) -> Tensor:
        assert self.amax is not None
        amax = self.amax.float()
        return torch.where(amax <= (_ZERO_INTEGER_AMAX if "int" in self.format else _ZERO_AMAX), 1.0, amax)

    def _pack_blocks(self, weight: Tensor, block_scales: Tensor | None) -> QuantizedWeight:
        from modelopt.torch.quantization.qtensor import MXFP4QTensor, MXFP8QTensor, NVFP4QTensor

        assert self.block is not None
        # If a row is shorter than a block, as in a convolution, a smaller block gives the same values with
        # less padding.
        width = weight.shape[-1]
        block = min(self.block, width + width % 2)
        padded = pad(weight, (0, -width % block))
        if self.format == "nvfp4":
            global_scale = self.scale().reshape(()).to(weight.device)
            packed, scales, _ = NVFP4QTensor.quantize(padded, block, block_scales, global_scale)
            nested = constructors.fp8_scales(scales, global_scale)
        else:
            is_fp4 = self.format == "mxfp4"
            packed, scales = MXFP4QTensor.quantize(padded, block) if is_fp4 else MXFP8QTensor.quantize(padded)
            nested = constructors.e8m0_scales(scales)
        element = Element.FP8 if self.format == "mxfp8" else Element.FP4
        codes, shape = as_bytes(packed._quantized_data), tuple(weight.shape)
        return QuantizedWeight(self.format, element, shape, codes, block, nested, padding=-width % block)


def with_input(layer: QuantizedLayer, for_input: Quantizer | None) -> QuantizedLayer:
    if for_input is None:
        return layer
    zero = _ZERO_INTEGER_AMAX if "int" in for_input.format else _ZERO_AMAX
    if for_input.amax is None or for_input.amax > zero:
        return dataclasses.replace(layer, activation=for_input.activation())
    if for_input.format == "fp8":
        note = "Calibration saw only zeros at the input, so its range is taken as 1, as ModelOpt takes it."
        return dataclasses.replace(layer, activation=for_input.activation(), note=note)
    # With an amax of zero, no fixed scale reproduces what ModelOpt computes in these formats.
    span: Span = "tensor" if for_input.block else "row"
    activation = dataclasses.replace(for_input, amax=None, span=span).activation()
    note = "Calibration saw only zeros at the input, so its scales are found on each run."
    return dataclasses.replace(layer, activation=activation, note=note, exact=False)

"""``register_reader``: the public way to teach trtquant a tensor subclass."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn.functional import pad

from trtquant.errors import InputError, blaming_input
from trtquant.formats import ActivationQuant, Element, QuantizedLayer, QuantizedWeight, assembly
from trtquant.formats.layer import multiplier
from trtquant.formats.packing import as_bytes, pack
from trtquant.readers.found import Packed


@dataclass(frozen=True, kw_only=True, eq=False)
class WeightParts:
    """A quantized tensor taken apart: ``value = (code - zero_point) * scale + offset``."""

    codes: Tensor
    """One for each value, in the tensor's shape: integers or float8. trtquant packs narrow ones."""
    scales: Tensor
    """One in all, or of the codes' rank, with a count along each axis that divides that axis."""
    zero_points: Tensor | None = None
    """Integers, one in all or shaped like the scales."""
    offsets: Tensor | None = None
    """Floats, one in all or shaped like the scales."""
    bits: int = 8
    """The width of integer codes, which are unsigned if their type is."""
    table: Tensor | None = None
    """If given, a code is an index into these values, of which there are at most 256."""
    input_format: Literal["int8", "fp8"] | None = None
    """How a product with this tensor quantizes its other operand."""
    input_scale: float | None = None
    """If None, it is the largest magnitude in ``input_span`` over ``input_peak``, at run time."""
    input_span: Literal["row", "tensor"] | int = "row"
    """What shares a run-time scale. A number is a block along the last axis."""
    input_peak: float | None = None
    """By default 127 for int8 and 448 for fp8."""
    input_multiplier: Tensor | None = None
    """One float for each input column, applied before the input is quantized."""


_READERS: dict[type | str, Callable[[Any], WeightParts]] = {}


def register_reader(tensor_class: type | str, read: Callable[[Any], WeightParts]) -> None:
    """Makes ``read(tensor)`` the reader of this tensor subclass and those derived from it.

    The class may be given as ``"module.Name"``, which needs no import. A later call replaces an earlier one.
    """
    is_subclass = isinstance(tensor_class, type) and issubclass(tensor_class, Tensor)
    if not (is_subclass or isinstance(tensor_class, str)) or not callable(read):
        raise InputError("register_reader takes a subclass of torch.Tensor or its name, and a function.")
    if _key(tensor_class) in map(_key, (Tensor, torch.nn.Parameter)):
        raise InputError("register_reader cannot take every plain tensor. Give it a subclass.")
    _READERS.pop(next((known for known in _READERS if _key(known) == _key(tensor_class)), ""), None)
    _READERS[tensor_class] = read


def knows(tensor: Tensor) -> bool:
    return _reader(tensor) is not None


def read_tensor(name: str, tensor: Tensor) -> Packed | None:
    read, kind = _reader(tensor), type(tensor)
    if read is None:
        return None
    with blaming_input(f"the reader of {kind.__name__} failed", "Mend what was given to register_reader."):
        parts = read(tensor)
        if not isinstance(parts, WeightParts) or parts.codes.shape != tensor.shape:
            raise InputError(
                f"the reader of {kind.__name__} must return trtquant.WeightParts with codes of the tensor's "
                f"own shape, {assembly.dims(tensor.shape)}."
            )
        source = kind.__module__.partition(".")[0]
        scale = multiplier(parts.input_multiplier)
        layer = QuantizedLayer(name, source, _weight(parts).checked(), _activation(parts), multiplier=scale)
    return Packed(layer, tensor.dtype, original=tensor)


def _key(cls: type | str) -> str:
    return cls if isinstance(cls, str) else f"{cls.__module__}.{cls.__qualname__}"


def _reader(tensor: Tensor) -> Callable[[Any], WeightParts] | None:
    readers = (_READERS.get(cls) or _READERS.get(_key(cls)) for cls in type(tensor).__mro__)
    return next(filter(None, readers), None)


def _weight(parts: WeightParts) -> QuantizedWeight:
    codes, zeros, bits = parts.codes.detach(), parts.zero_points, parts.bits
    if zeros is not None and zeros.is_floating_point():
        raise InputError("its zero points are floats. Give them as offsets.")
    rest: dict[str, Any] = {"offset": parts.offsets, "zero_points": assembly.zero_points(zeros)}
    if codes.is_floating_point():
        return assembly.eight_bit(codes, parts.scales, **rest)
    if not 1 <= bits <= 8 or (parts.table is not None and parts.table.numel() > 256):
        raise InputError("its codes are wider than 8 bits, which TensorRT cannot keep packed.")
    half = 2 ** (bits - 1)
    low, high = (-half, half - 1) if codes.dtype.is_signed else (0, 2 * half - 1)
    low, high = (low, high) if parts.table is None else (0, parts.table.numel() - 1)
    if int(codes.min()) < low or int(codes.max()) > high:
        raise InputError(f"its codes leave the range {low} to {high}. Check bits and table in its reader.")
    if parts.table is not None:
        element = Element.TABLE4 if high < 16 else Element.TABLE8
        rest["table"] = pad(parts.table.detach().float().flatten(), (0, 2**element.bits - high - 1))
        format, data = f"table{element.bits}", pack(as_bytes(codes.to(torch.uint8)), element.bits)
    else:
        if low == 0:  # Unsigned codes are signed ones under another zero point.
            zeros = torch.zeros(1, device=codes.device) if zeros is None else zeros
            codes, rest["zero_points"] = codes.short() - half, assembly.zero_points(zeros.int() - half)
        format, (element, data) = f"int{bits}", assembly.integers(codes, bits)
    return assembly.broadcast(format, element, tuple(codes.shape), data, parts.scales, **rest)


def _activation(parts: WeightParts) -> ActivationQuant | None:
    span, peak = parts.input_span, parts.input_peak
    if parts.input_format is None:
        return None
    if parts.input_format not in ("int8", "fp8"):
        raise InputError(f'its input_format is {parts.input_format!r}. Use "int8", "fp8" or None.')
    if parts.input_scale is not None:
        return ActivationQuant.calibrated(parts.input_format, parts.input_scale)
    if not (span in ("row", "tensor") or (isinstance(span, int) and span > 0)) or not (
        peak is None or peak > 0
    ):
        raise InputError('its input_span must be "row", "tensor" or a block size, and input_peak positive.')
    return dataclasses.replace(ActivationQuant(parts.input_format), span=span, peak=peak and float(peak))

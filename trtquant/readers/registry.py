"""``register_reader`` and ``WeightParts``: the public way to make trtquant read another tensor subclass."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn.functional import pad

from trtquant.core.errors import InputError, blaming_input
from trtquant.core.wording import dims
from trtquant.formats import ActivationQuant, Element, QuantizedLayer, QuantizedWeight, constructors
from trtquant.formats.layer import multiplier
from trtquant.formats.packing import as_bytes, pack
from trtquant.readers.results import Packed


@dataclass(frozen=True, kw_only=True, eq=False)
class WeightParts:
    """The parts of a quantized tensor, where ``value = (code - zero_point) * scale + offset``."""

    codes: Tensor
    """Unpacked integer or float8 codes, in the tensor's shape. trtquant packs narrow integers itself."""
    scales: Tensor
    """A single scale, or a tensor of the codes' rank whose size along each axis divides the codes' size."""
    zero_points: Tensor | None = None
    """Integers: either a single value or a tensor shaped like the scales."""
    offsets: Tensor | None = None
    """Floats: either a single value or a tensor shaped like the scales."""
    bits: int = 8
    """The width of integer codes. The codes are unsigned if their dtype is unsigned."""
    table: Tensor | None = None
    """A lookup table of at most 256 values. If it is given, each code is an index into it."""
    input_format: Literal["int8", "fp8"] | None = None
    """The format that a matmul with this tensor quantizes its input to, if any."""
    input_scale: float | None = None
    """The input's calibrated scale. If None, it is the span's largest magnitude / ``input_peak``, per run."""
    input_span: Literal["row", "tensor"] | int = "row"
    """The input values that share a run-time scale. A number is a block size along the last axis."""
    input_peak: float | None = None
    """The code that a span's largest magnitude maps to. The default is 127 for int8 and 448 for fp8."""
    input_multiplier: Tensor | None = None
    """One float for each input column, by which the input is multiplied before it is quantized."""


_READERS: dict[type | str, Callable[[Any], WeightParts]] = {}


def register_reader(tensor_class: type | str, read: Callable[[Any], WeightParts]) -> None:
    """Makes ``read(tensor)`` the reader of this tensor subclass and of its subclasses.

    The class may be given as ``"module.Name"``, which needs no import. A later call replaces an earlier one.
    """
    is_subclass = isinstance(tensor_class, type) and issubclass(tensor_class, Tensor)
    if not (is_subclass or isinstance(tensor_class, str)) or not callable(read):
        raise InputError("register_reader takes a subclass of torch.Tensor or its name, and a function.")
    if _key(tensor_class) in map(_key, (Tensor, torch.nn.Parameter)):
        raise InputError("register_reader cannot take a plain Tensor or Parameter. Give it a subclass.")
    _READERS.pop(next((known for known in _READERS if _key(known) == _key(tensor_class)), ""), None)
    _READERS[tensor_class] = read


def knows(tensor: Tensor) -> bool:
    return _reader(tensor) is not None


def read_tensor(name: str, tensor: Tensor) -> Packed | None:
    read, kind = _reader(tensor), type(tensor)
    if read is None:
        return None
    with blaming_input(f"the reader of {kind.__name__} failed", "Fix the registered function."):
        parts = read(tensor)
        if not isinstance(parts, WeightParts) or parts.codes.shape != tensor.shape:
            raise InputError(
                f"the reader of {kind.__name__} must return trtquant.WeightParts with codes of the tensor's "
                f"own shape, {dims(tensor.shape)}."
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
    rest: dict[str, Any] = {"offset": parts.offsets, "zero_points": constructors.zero_points(zeros)}
    if codes.is_floating_point():
        return constructors.eight_bit(codes, parts.scales, **rest)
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
        if low == 0:  # Store unsigned codes as signed ones, and shift the zero point to match.
            zeros = torch.zeros(1, device=codes.device) if zeros is None else zeros
            codes, rest["zero_points"] = codes.short() - half, constructors.zero_points(zeros.int() - half)
        format, (element, data) = f"int{bits}", constructors.integers(codes, bits)
    return constructors.broadcast(format, element, tuple(codes.shape), data, parts.scales, **rest)


def _activation(parts: WeightParts) -> ActivationQuant | None:
    span, peak = parts.input_span, parts.input_peak
    if parts.input_format is None:
        return None
    if parts.input_format not in ("int8", "fp8"):
        raise InputError(f'its input_format is {parts.input_format!r}. Use "int8", "fp8" or None.')
    if parts.input_scale is not None:
        return ActivationQuant.calibrated(parts.input_format, parts.input_scale)
    is_span = span in ("row", "tensor") or (isinstance(span, int) and span > 0)
    if not (is_span and (peak is None or peak > 0)):
        raise InputError('its input_span must be "row", "tensor" or a block size, and input_peak positive.')
    return ActivationQuant(parts.input_format, span=span, peak=peak and float(peak))

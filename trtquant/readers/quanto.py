"""The reader for optimum-quanto's modules and tensors. Its checkpoint loader shares the layout functions."""

import dataclasses
import math
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from trtquant.core.errors import InputError, about
from trtquant.core.libraries import LIBRARIES, is_from
from trtquant.core.quanto_kernels import without_compiling
from trtquant.core.wording import dims
from trtquant.formats import ActivationQuant, Element, QuantizedLayer, QuantizedWeight, constructors
from trtquant.formats.constructors import Shape
from trtquant.formats.packing import pack
from trtquant.formats.weight import SAME_CHECKPOINT
from trtquant.readers.results import Around, Linear, Packed, Tensors, forward_comes_from
from trtquant.readers.tensors import read_packed

SOURCE = LIBRARIES["quanto"].name
KEYS = ("weight._data", "weight._data._data", "weight._scale")
"""The state dict keys that a frozen layer can have."""
_PLAIN_CLASSES = {"QLinear": nn.Linear, "QConv2d": nn.Conv2d, "QLayerNorm": nn.LayerNorm}


def read(name: str, module: Any) -> Linear | Tensors | None:
    if not _is(module, "QModuleMixin"):
        return None
    # Calibration removes the hooks that it finds unnecessary, but leaves their handles.
    hooks = {
        side: handle.id
        for side, handle in module._quantize_hooks.items()
        if handle.id in (module._forward_pre_hooks if side == "input" else module._forward_hooks)
    }
    quantizers = {side: activation(module.activation_qtype.dtype, module, side) for side in hooks}
    around = Around(SOURCE, quantizers.get("input"), quantizers.get("output"), tuple(hooks.values()))
    own = next((cls for cls in type(module).__mro__ if "forward" in vars(cls)), nn.Module)
    plain = _PLAIN_CLASSES.get(own.__name__) if own.__module__.startswith("optimum.quanto.") else None
    if plain is not None and not forward_comes_from(module, [own, plain]):
        plain = None
    if module.weight_qtype is None:
        return Tensors({}, plain, around) if hooks else None
    if module.weight.is_meta:
        raise InputError("its weight is on the meta device. Load the whole model into memory first.")
    with nullcontext() if module.frozen else without_compiling():
        weight = module.qweight  # Before freeze(), this quantizes the weight as the forward does.
    packed = read_packed(name, weight)
    if plain is not nn.Linear:
        return Tensors({"weight": packed}, plain, around)
    packed = dataclasses.replace(packed, layer=dataclasses.replace(packed.layer, activation=around.input))
    packed = packed.for_own_forward(keeps_float_weight=not module.frozen)
    return Linear(packed, module.bias, around=dataclasses.replace(around, input=None))


def activation(dtype: torch.dtype, holder: Any, side: str) -> ActivationQuant:
    with about(f"{side}_scale"):
        return ActivationQuant.calibrated(activation_format(dtype), getattr(holder, f"{side}_scale"))


def activation_format(dtype: torch.dtype) -> str:
    return constructors.FLOAT8_FORMATS.get(dtype, "int8")


def read_tensor(name: str, tensor: Any) -> Packed | None:
    original, transposed = tensor, False
    if _is(tensor, "PackedTensor"):
        codes = unpack_strips(tensor._data, tensor.bits, len(tensor))
        one = torch.ones(1, dtype=torch.float32, device=tensor.device)
        weight = _unsigned(codes, tensor.bits, tuple(tensor.shape), one, one.new_zeros(1).byte())
    elif _is(tensor, "TinyGemmWeightQBitsTensor"):
        # Read the kernel's own scales and shifts. quanto's conversion to its plain layout would round the
        # shifts again.
        scales, offsets = tensor._scale_shift.transpose(0, 1).unbind(-1)
        codes, block = pack(tensor._data.unpack().to(torch.uint8).flatten(), 4), (1, tensor._group_size)
        weight = constructors.in_blocks(
            "int4", Element.INT4, tuple(tensor.shape), codes, scales, block, offset=offsets
        )
    elif _is(tensor, "QBitsTensor"):
        tensor = tensor if _is_plain(tensor) else tensor.weight_qbits_tensor()
        weight, transposed = _read_qbits(tensor)
    elif _is(tensor, "QBytesTensor"):
        tensor = tensor if _is_plain(tensor) else tensor.weight_qbytes_tensor()
        codes, scales = tensor._data, tensor._scale
        if transposed := codes.ndim == 2 and tensor.axis == -1:
            codes, scales = codes.t(), scales.t()
        weight = constructors.eight_bit(codes, scales)
    else:
        return None
    return Packed(QuantizedLayer(name, SOURCE, weight.checked()), original.dtype, transposed, original)


def unpack_strips(data: Tensor, bits: int, rows: int) -> Tensor:
    """Unpacks quanto's ``PackedTensor``, since quanto's own function compiles C++ on first use.

    With P rows of bytes, row r of the codes is in byte row ``r % P``, shifted left by ``bits * (r // P)``.
    """
    needed = -(-rows * bits // 8)
    if data.dtype != torch.uint8 or data.ndim == 0 or len(data) != needed:
        raise InputError(
            f"{rows} groups of {bits}-bit codes need {needed} rows of bytes, "
            f"found {dims(data.shape)} {data.dtype}. {SAME_CHECKPOINT}"
        )
    return torch.cat([(data >> shift) & (2**bits - 1) for shift in range(0, 8, bits)])[:rows]


def grouped(codes: Tensor, bits: int, shape: Shape, scales: Tensor, shifts: Tensor) -> QuantizedWeight:
    """Builds a weight from unpacked codes that have one row for each group, in row-major order."""
    if shape[0] == 1 and scales.shape == shifts.shape == (1, *codes.shape[1:]):
        # For a weight with one row, quanto computes the ranges across the groups instead of within them.
        scales, shifts, codes = (part.expand(codes.shape).flatten() for part in (scales, shifts, codes))
    count, groups = math.prod(shape), scales.numel()
    if codes.numel() != count or groups not in (1, len(codes)) or shifts.numel() != groups:
        raise InputError(
            f"a {dims(shape)} weight does not fit {dims(codes.shape)} codes with "
            f"{groups} scales and {shifts.numel()} shifts. {SAME_CHECKPOINT}"
        )
    return _unsigned(codes, bits, shape, scales, shifts)


def _unsigned(codes: Tensor, bits: int, shape: Shape, scales: Tensor, shifts: Tensor) -> QuantizedWeight:
    """A value is ``scale * code - shift``, or ``scale * (code - shift)`` if the shifts are integers."""
    half, shifts = 2 ** (bits - 1), shifts.detach().reshape(-1)
    zeros = torch.zeros(1, device=shifts.device) if shifts.is_floating_point() else shifts.to(torch.int8)
    return QuantizedWeight(
        format=f"int{bits}",
        element=Element(f"int{bits}"),
        shape=shape,
        codes=pack(codes.reshape(-1), bits),
        block=codes.numel() // scales.numel(),
        scales=constructors.floats(scales),
        zero_points=constructors.zero_points(zeros.int() - half),
        offset=constructors.floats(-shifts) if shifts.is_floating_point() else None,
    )


def _read_qbits(tensor: Any) -> tuple[QuantizedWeight, bool]:
    """Reads an int2 or int4 tensor. The flag is True if the result is its transpose, as for ``axis=-1``."""
    bits, codes, shape = tensor.qtype.bits, tensor._data, tuple(tensor.shape)
    if _is(codes, "PackedTensor"):
        codes = unpack_strips(codes._data, bits, len(codes))
    if tensor.axis != -1:
        return grouped(codes, bits, shape, tensor._scale, tensor._shift), False
    if len(shape) != 2:
        raise InputError("trtquant reads quanto's axis=-1 only for matrices. Quantize it along axis 0.")
    return grouped(codes.t(), bits, shape[::-1], tensor._scale, tensor._shift), True


def _is(value: object, name: str) -> bool:
    return is_from(value, "optimum.quanto", name)


def _is_plain(tensor: Tensor) -> bool:
    """False for the Marlin and AWQ subclasses, which store their codes in a kernel-specific order."""
    return not any(
        f".{kernel}." in cls.__module__ for cls in type(tensor).__mro__ for kernel in ("marlin", "awq")
    )

"""Reads compressed-tensors checkpoints, which llm-compressor writes."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Annotated, Any, Literal

import torch
from pydantic import BeforeValidator, Field

from trtquant.checkpoints.layer_tensors import Loaded, Reader, SavedLayer
from trtquant.checkpoints.methods import integers
from trtquant.checkpoints.quantization_config import Config
from trtquant.core import json_metadata
from trtquant.core.errors import InputError
from trtquant.core.json_metadata import matches
from trtquant.core.libraries import LIBRARIES
from trtquant.formats import ActivationQuant, QuantizedLayer, constructors
from trtquant.formats.activation import MX_BLOCK, NVFP4_BLOCK, Span
from trtquant.formats.weight import SAME_CHECKPOINT
from trtquant.readers.modelopt_compressed import block_float

SOURCE = LIBRARIES["compressed_tensors"].name
_OTHER_MX_RULE = (
    "The engine rounds each MX input scale up, as TensorRT does. compressed-tensors rounds it down and clips."
)
_NO_SUCH_INPUTS = "TensorRT cannot quantize the input as this scheme does, so it stays unquantized."

_Size = Annotated[int, Field(ge=1, le=1 << 20)]
_lower = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
_Format = Literal[
    "dense",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "pack-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "mxfp8-quantized",
    "mixed-precision",
]


class _Arguments(json_metadata.Lenient):
    num_bits: Annotated[int, Field(ge=1, le=8)] = 8
    type: Annotated[Literal["int", "float"], _lower] = "int"
    symmetric: bool = True
    strategy: (
        Annotated[Literal["tensor", "channel", "group", "block", "token", "tensor_group"], _lower] | None
    ) = None
    group_size: _Size | Literal[-1] | None = None
    block_structure: Annotated[
        Annotated[list[_Size], Field(min_length=2, max_length=2)] | None,
        BeforeValidator(lambda v: [int(n) for n in v.split("x")] if isinstance(v, str) else v),
    ] = None
    dynamic: bool | Literal["local"] = False
    actorder: str | bool | None = None
    scale_dtype: str | None = None

    @property
    def kind(self) -> str:
        by_size = "tensor" if self.group_size is None else "channel" if self.group_size == -1 else "group"
        return self.strategy or by_size

    @property
    def group(self) -> int | None:
        return self.group_size if self.group_size != -1 else None


class _Scheme(json_metadata.Lenient):
    targets: list[str]
    weights: _Arguments | None = None
    input_activations: _Arguments | None = None
    output_activations: _Arguments | None = None
    format: _Format | None = None


class _Sparsity(json_metadata.Lenient):
    format: Literal["dense"] = "dense"


class _Config(json_metadata.Lenient):
    config_groups: dict[str, _Scheme] = Field(default_factory=dict)
    ignore: list[str] | None = None
    format: _Format | None = None
    sparsity_config: _Sparsity | None = None
    transform_config: Annotated[dict[str, Any], Field(max_length=0)] | None = None


def reader(config: Config) -> Reader:
    return functools.partial(_read, config=config.validated(_Config), place=config.place)


def targets(config: Config) -> Callable[[SavedLayer], bool]:
    """Returns a test for layers that are saved as floats, but that the library would quantize at run time.

    Such a layer must reach the reader, which refuses it, and must not be loaded as an ordinary dense layer.
    """
    settings = config.validated(_Config)

    def is_targeted(saved: SavedLayer) -> bool:
        if saved.has_codes or not saved.has("weight") or saved.tensors["weight"].ndim != 2:
            return False
        has_scales = bool(saved.tensors.keys() - {"weight", "bias"})
        return not _is_among(settings.ignore or [], saved) and any(
            _is_among(scheme.targets, saved) and (has_scales or scheme.weights is None)
            for scheme in settings.config_groups.values()
        )

    return is_targeted


def _is_among(targets: list[str], saved: SavedLayer) -> bool:
    return any(
        matches(target[3:], saved.name)
        if target.startswith("re:")
        else target in (saved.name, *saved.classes)
        for target in targets
    )


def _read(saved: SavedLayer, *, config: _Config, place: str) -> Loaded:
    scheme = _scheme(saved, list(config.config_groups.values()))
    if scheme is not None and scheme.weights is None and not saved.has_codes:
        raise InputError(
            f"{place} quantizes its activations and not its weight, which trtquant cannot read. Quantize the "
            "weight too, or leave the layer out of that group."
        )
    if scheme is None or scheme.weights is None:
        raise InputError(f"no group in {place} says how its weight is quantized. {SAME_CHECKPOINT}")
    if saved.has("weight") and not saved.has_byte_weight:
        raise InputError("it was saved with float weights. Save the model with save_compressed=True.")
    read_weight = _floats if scheme.weights.type == "float" else _integers
    layer = read_weight(saved, scheme.weights)
    inputs, input_note = _activation(saved, scheme.input_activations, "input")
    output, output_note = _activation(saved, scheme.output_activations, "output")
    note = " ".join(filter(None, (layer.note, input_note, output_note.replace("input", "output"))))
    is_exact = not (input_note or output_note)
    return Loaded(dataclasses.replace(layer, activation=inputs, note=note, exact=is_exact), output)


def _scheme(saved: SavedLayer, schemes: list[_Scheme]) -> _Scheme | None:
    """Finds the layer's scheme in the library's order: by its name, then by a pattern, then by its class."""
    if len(schemes) == 1:
        return schemes[0]
    by_target = {target: scheme for scheme in schemes for target in scheme.targets}
    patterns = (t for t in sorted(by_target) if t.startswith("re:") and matches(t[3:], saved.name))
    candidates = saved.name, *patterns, *sorted(saved.classes)
    return next((by_target[target] for target in candidates if target in by_target), None)


def _block(arguments: _Arguments, shape: tuple[int, ...]) -> tuple[int, int]:
    kind, structure = arguments.kind, arguments.block_structure
    if kind in ("tensor", "channel"):
        return shape[0] if kind == "tensor" else 1, shape[1]
    if kind == "block" and structure is not None:
        return structure[0], structure[1]
    if kind == "group" and arguments.group is not None:
        return 1, arguments.group
    raise InputError(f"trtquant cannot read the weight strategy {kind} with these sizes. Use another scheme.")


def _floats(saved: SavedLayer, arguments: _Arguments) -> QuantizedLayer:
    if arguments.num_bits not in (4, 8):
        raise InputError(f"TensorRT has no {arguments.num_bits}-bit float. Quantize to 4 or 8 bits.")
    if (zeros := saved.optional("weight_zero_point")) is not None and zeros.float().any():
        raise InputError("it has float codes with zero points, which TensorRT lacks. Quantize symmetrically.")
    is_fp4 = arguments.num_bits == 4
    data = saved.take("weight_packed" if is_fp4 else "weight", ndim=2)
    shape = saved.matrix_shape(data, 2 if is_fp4 else 1)
    saved.optional("weight_shape")
    if is_fp4 and (arguments.kind == "tensor_group" or saved.has("weight_global_scale")):
        global_scale = 1 / saved.scalar("weight_global_scale")
        block = arguments.group or NVFP4_BLOCK
        weight = block_float("nvfp4", shape, data, saved.take("weight_scale"), block, global_scale)
    elif is_fp4 or (saved.has("weight_scale") and saved.tensors["weight_scale"].dtype == torch.uint8):
        format, block = f"mxfp{arguments.num_bits}", arguments.group or MX_BLOCK
        weight = block_float(format, shape, data, saved.take("weight_scale"), block)
    elif data.dtype == torch.float8_e4m3fn:
        weight = constructors.eight_bit(data, saved.scales("weight_scale"), _block(arguments, data.shape))
    else:
        raise InputError(f"its FP8 weight is {data.dtype}. {SAME_CHECKPOINT}")
    return QuantizedLayer(saved.name, SOURCE, weight)


def _integers(saved: SavedLayer, arguments: _Arguments) -> QuantizedLayer:
    bits, scales = arguments.num_bits, saved.scales("weight_scale")
    zeros = saved.optional("weight_zero_point") if arguments.symmetric else saved.take("weight_zero_point")
    if saved.has("weight"):
        codes = saved.take("weight", ndim=2)
        half = 2 ** (bits - 1)
        top = half - 1
        if codes.dtype != torch.int8 or not (codes.is_meta or -half <= codes.min() <= codes.max() <= top):
            raise InputError(f"its weight is not {bits}-bit integers in int8. {SAME_CHECKPOINT}")
    else:
        words, sizes = saved.take("weight_packed", ndim=2), saved.take("weight_shape", ndim=1)
        if sizes.is_floating_point() or len(sizes) != 2 or sizes[0] != len(words):
            raise InputError(f"its weight_shape does not fit its weight_packed. {SAME_CHECKPOINT}")
        codes = integers.signed(integers.unpack_words("weight_packed", words, bits, int(sizes[1])), bits)
    if zeros is not None and zeros.dtype == torch.int32 and zeros.ndim == 2:  # Packed along the row axis.
        unsigned = integers.unpack_words("weight_zero_point", zeros.t(), bits, len(codes))
        zeros = integers.signed(unsigned, bits).t()
    needs_groups = arguments.actorder in (True, "group")
    groups = saved.take("weight_g_idx") if needs_groups else saved.optional("weight_g_idx")
    if groups is not None and (groups.float() == -1).all():  # The library's placeholder for no order.
        groups = None
    block = _block(arguments, codes.shape)
    return integers.grouped(saved.name, SOURCE, bits, codes, scales, zeros, block, groups)


def _activation(
    saved: SavedLayer, arguments: _Arguments | None, side: str
) -> tuple[ActivationQuant | None, str]:
    """The quantizer for the layer's input or output, and a note if it differs from the library's."""
    if arguments is None:
        return None, ""
    bits, kind, is_float = arguments.num_bits, arguments.kind, arguments.type == "float"
    zero = saved.optional(f"{side}_zero_point")
    if is_float and zero is not None and zero.float().any():
        raise InputError(f"its {side}_zero_point must be 0 for TensorRT's floats. Quantize symmetrically.")
    if arguments.dynamic is True:
        saved.unused.add(f"{side}_scale")
    if is_float and (bits, kind, arguments.group) == (4, "tensor_group", NVFP4_BLOCK):
        return ActivationQuant.calibrated("nvfp4", 1 / saved.scalar(f"{side}_global_scale")), ""
    if is_float and bits in (4, 8) and arguments.group == MX_BLOCK and "uint8" in str(arguments.scale_dtype):
        return ActivationQuant(f"mxfp{bits}"), _OTHER_MX_RULE
    format, half = "fp8" if is_float else f"int{bits}", 2 ** (bits - 1)
    spans: dict[str, Span | None] = {"tensor": "tensor", "token": "row", "group": arguments.group}
    is_static, span = not arguments.dynamic, spans.get(kind)
    has_supported_scale = kind == "tensor" if is_static else arguments.symmetric
    if (is_float and bits != 8) or span is None or not has_supported_scale:
        saved.unused |= {f"{side}_scale", f"{side}_global_scale"}
        return None, _NO_SUCH_INPUTS
    if not is_static:  # For integers, the library maps the largest magnitude to half - 0.5.
        return ActivationQuant(format, None, span, None if is_float else half - 0.5, (-half, half - 1)), ""
    point = 0.0 if zero is None else zero.float().sum().item()
    if (zero is None and not arguments.symmetric) or not abs(point) <= half:
        raise InputError(f"its {side}_zero_point is missing or out of range. {SAME_CHECKPOINT}")
    bounds = -half - int(point), half - 1 - int(point)
    return dataclasses.replace(saved.activation(format, f"{side}_scale"), bounds=bounds), ""

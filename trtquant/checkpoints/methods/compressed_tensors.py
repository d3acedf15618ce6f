"""compressed-tensors checkpoints, which llm-compressor writes."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Annotated, Any, Literal

import torch
from pydantic import BeforeValidator, Field

from trtquant import metadata
from trtquant.checkpoints.description import Config
from trtquant.checkpoints.entry import Entry, Reader, Stored
from trtquant.checkpoints.methods import integers
from trtquant.errors import InputError
from trtquant.formats import ActivationQuant, QuantizedLayer, assembly
from trtquant.formats.activation import MX_BLOCK, NVFP4_BLOCK, Span
from trtquant.formats.weight import SAME_CHECKPOINT
from trtquant.metadata import matches
from trtquant.readers.modelopt_compressed import block_float

SOURCE = "compressed-tensors"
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


class _Arguments(metadata.Lenient):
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


class _Scheme(metadata.Lenient):
    targets: list[str]
    weights: _Arguments | None = None
    input_activations: _Arguments | None = None
    output_activations: _Arguments | None = None
    format: _Format | None = None


class _Sparsity(metadata.Lenient):
    format: Literal["dense"] = "dense"


class _Config(metadata.Lenient):
    config_groups: dict[str, _Scheme] = Field(default_factory=dict)
    ignore: list[str] | None = None
    format: _Format | None = None
    sparsity_config: _Sparsity | None = None
    transform_config: Annotated[dict[str, Any], Field(max_length=0)] | None = None


def reader(config: Config) -> Reader:
    return functools.partial(
        _read, config=metadata.validated(_Config, dict(config.data), config.place), place=config.place
    )


def claims(config: Config) -> Callable[[Entry], bool]:
    """Tells the layers with float weights in the file that the library would quantize as it runs."""
    settings = metadata.validated(_Config, dict(config.data), config.place)

    def is_claimed(entry: Entry) -> bool:
        if entry.has_codes or not entry.has("weight") or entry.tensors["weight"].ndim != 2:
            return False
        has_scales = bool(entry.tensors.keys() - {"weight", "bias"})
        return not _is_among(settings.ignore or [], entry) and any(
            _is_among(scheme.targets, entry) and (has_scales or scheme.weights is None)
            for scheme in settings.config_groups.values()
        )

    return is_claimed


def _is_among(targets: list[str], entry: Entry) -> bool:
    return any(
        matches(target[3:], entry.name)
        if target.startswith("re:")
        else target in (entry.name, *entry.classes)
        for target in targets
    )


def _read(entry: Entry, *, config: _Config, place: str) -> Stored:
    scheme = _scheme(entry, list(config.config_groups.values()))
    if scheme is not None and scheme.weights is None and not entry.has_codes:
        raise InputError(
            f"{place} quantizes its activations and not its weight, which trtquant cannot read. Quantize the "
            "weight too, or leave the layer out of that group."
        )
    if scheme is None or scheme.weights is None:
        raise InputError(f"no group in {place} says how its weight is quantized. {SAME_CHECKPOINT}")
    if entry.has("weight") and not entry.has_narrow_weight:
        raise InputError("it was saved with float weights. Save the model with save_compressed=True.")
    layer = (
        _floats(entry, scheme.weights) if scheme.weights.type == "float" else _integers(entry, scheme.weights)
    )
    inputs, input_note = _activation(entry, scheme.input_activations, "input")
    output, output_note = _activation(entry, scheme.output_activations, "output")
    notes = layer.note, input_note, output_note.replace("input", "output")
    changes: dict[str, Any] = {
        "note": " ".join(filter(None, notes)),
        "exact": not (input_note or output_note),
    }
    return Stored(dataclasses.replace(layer, activation=inputs, **changes), output)


def _scheme(entry: Entry, schemes: list[_Scheme]) -> _Scheme | None:
    """The library's order: a layer's own name, then a pattern, then a class."""
    if len(schemes) == 1:
        return schemes[0]
    by_target = {target: scheme for scheme in schemes for target in scheme.targets}
    patterns = (t for t in sorted(by_target) if t.startswith("re:") and matches(t[3:], entry.name))
    return next(
        (by_target[t] for t in (entry.name, *patterns, *sorted(entry.classes)) if t in by_target), None
    )


def _block(arguments: _Arguments, shape: tuple[int, ...]) -> tuple[int, int]:
    kind, structure = arguments.kind, arguments.block_structure
    if kind in ("tensor", "channel"):
        return shape[0] if kind == "tensor" else 1, shape[1]
    if kind == "block" and structure is not None:
        return structure[0], structure[1]
    if kind == "group" and arguments.group is not None:
        return 1, arguments.group
    raise InputError(f"trtquant cannot read weights of the strategy {kind} as it is set. Use another scheme.")


def _floats(entry: Entry, arguments: _Arguments) -> QuantizedLayer:
    if arguments.num_bits not in (4, 8):
        raise InputError(f"TensorRT has no {arguments.num_bits}-bit float. Quantize to 4 or 8 bits.")
    if (zeros := entry.optional("weight_zero_point")) is not None and zeros.float().any():
        raise InputError(
            "it has float codes with zero points, which TensorRT lacks. Quantize it symmetrically."
        )
    is_fp4 = arguments.num_bits == 4
    data = entry.take("weight_packed" if is_fp4 else "weight", ndim=2)
    shape = entry.matrix_shape(data, 2 if is_fp4 else 1)
    entry.optional("weight_shape")
    if is_fp4 and (arguments.kind == "tensor_group" or entry.has("weight_global_scale")):
        global_scale = 1 / entry.scalar("weight_global_scale")
        block = arguments.group or NVFP4_BLOCK
        weight = block_float("nvfp4", shape, data, entry.take("weight_scale"), block, global_scale)
    elif is_fp4 or (entry.has("weight_scale") and entry.tensors["weight_scale"].dtype == torch.uint8):
        format, block = f"mxfp{arguments.num_bits}", arguments.group or MX_BLOCK
        weight = block_float(format, shape, data, entry.take("weight_scale"), block)
    elif data.dtype == torch.float8_e4m3fn:
        weight = assembly.eight_bit(data, entry.scales("weight_scale"), _block(arguments, tuple(data.shape)))
    else:
        raise InputError(f"its FP8 weight is {data.dtype}. {SAME_CHECKPOINT}")
    return QuantizedLayer(entry.name, SOURCE, weight)


def _integers(entry: Entry, arguments: _Arguments) -> QuantizedLayer:
    bits, scales = arguments.num_bits, entry.scales("weight_scale")
    zeros = entry.optional("weight_zero_point") if arguments.symmetric else entry.take("weight_zero_point")
    if entry.has("weight"):
        codes = entry.take("weight", ndim=2)
        half = 2 ** (bits - 1)
        if codes.dtype != torch.int8 or not (
            codes.is_meta or -half <= codes.min() <= codes.max() <= half - 1
        ):
            raise InputError(f"its weight is not {bits}-bit integers in int8. {SAME_CHECKPOINT}")
    else:
        words, sizes = entry.take("weight_packed", ndim=2), entry.take("weight_shape", ndim=1)
        if sizes.is_floating_point() or len(sizes) != 2 or sizes[0] != len(words):
            raise InputError(f"its weight_shape does not fit its weight_packed. {SAME_CHECKPOINT}")
        codes = integers.signed(integers.unpack_words("weight_packed", words, bits, int(sizes[1])), bits)
    if zeros is not None and zeros.dtype == torch.int32 and zeros.ndim == 2:  # Packed down the rows.
        zeros = integers.signed(
            integers.unpack_words("weight_zero_point", zeros.t(), bits, len(codes)), bits
        ).t()
    groups = (
        entry.take("weight_g_idx")
        if arguments.actorder in (True, "group")
        else entry.optional("weight_g_idx")
    )
    if groups is not None and (groups.float() == -1).all():  # Never set.
        groups = None
    return integers.grouped(
        entry.name, SOURCE, bits, codes, scales, zeros, _block(arguments, codes.shape), groups
    )


def _activation(entry: Entry, arguments: _Arguments | None, side: str) -> tuple[ActivationQuant | None, str]:
    """Also how it differs from the library's, if it does."""
    if arguments is None:
        return None, ""
    bits, kind, is_float = arguments.num_bits, arguments.kind, arguments.type == "float"
    zero = entry.optional(f"{side}_zero_point")
    if is_float and zero is not None and zero.float().any():
        raise InputError(
            f"its {side}_zero_point is not 0, and TensorRT's floats have none. Quantize symmetrically."
        )
    if arguments.dynamic is True:
        entry.unused.add(f"{side}_scale")
    if is_float and (bits, kind, arguments.group) == (4, "tensor_group", NVFP4_BLOCK):
        return ActivationQuant.calibrated("nvfp4", 1 / entry.scalar(f"{side}_global_scale")), ""
    if is_float and bits in (4, 8) and arguments.group == MX_BLOCK and "uint8" in str(arguments.scale_dtype):
        return ActivationQuant(f"mxfp{bits}"), _OTHER_MX_RULE
    format, half = "fp8" if is_float else f"int{bits}", 2 ** (bits - 1)
    spans: dict[str, Span | None] = {"tensor": "tensor", "token": "row", "group": arguments.group}
    is_static, span = not arguments.dynamic, spans.get(kind)
    if (
        (is_float and bits != 8)
        or span is None
        or (kind != "tensor" if is_static else not arguments.symmetric)
    ):
        entry.unused |= {f"{side}_scale", f"{side}_global_scale"}
        return None, _NO_SUCH_INPUTS
    if not is_static:  # Integers spread the range over all their steps.
        return ActivationQuant(format, None, span, None if is_float else half - 0.5, (-half, half - 1)), ""
    if (zero is None and not arguments.symmetric) or (
        zero is not None and not abs(zero.float().sum()) <= half
    ):
        raise InputError(f"its {side}_zero_point is missing or out of range. {SAME_CHECKPOINT}")
    shift = 0 if zero is None or is_float else int(zero.float().sum())
    return dataclasses.replace(
        entry.inputs(format, f"{side}_scale"), bounds=(-half - shift, half - 1 - shift)
    ), ""

"""Interprets bitsandbytes' packed layouts. Shared by its layers, graph ops and checkpoints, and by Wan2GP."""

from typing import Annotated, Literal

import torch
from pydantic import Field
from torch import Tensor

from trtquant.core import json_metadata
from trtquant.core.errors import InputError
from trtquant.core.libraries import LIBRARIES
from trtquant.formats import ActivationQuant, Element, QuantizedLayer, QuantizedWeight, constructors
from trtquant.formats.constructors import Shape, floats
from trtquant.formats.packing import as_bytes, pack
from trtquant.formats.weight import SAME_CHECKPOINT

SOURCE = LIBRARIES["bitsandbytes"].name
REPACKED = "A CPU forward has repacked this layer and rounded its scales to bfloat16."

_Block = Annotated[int, Field(ge=1, le=1 << 16)]


class State(json_metadata.Closed):
    """The JSON in ``weight.quant_state.bitsandbytes__nf4``."""

    quant_type: Literal["nf4", "fp4"]
    blocksize: _Block
    dtype: Literal["float16", "bfloat16", "float32"]
    shape: Annotated[list[Annotated[int, Field(ge=1, lt=1 << 31)]], Field(min_length=1, max_length=8)]
    nested_blocksize: _Block | None = None
    nested_dtype: str | None = None
    nested_offset: float | None = None

    @classmethod
    def of(cls, tensor: Tensor) -> "State":
        what = "its quantization state"
        return json_metadata.validated(cls, json_metadata.from_tensor(tensor, what), what)


def four_bit(
    format: str, shape: Shape, data: Tensor, block: int, scales: Tensor | QuantizedWeight, table: Tensor
) -> QuantizedWeight:
    """Reads an NF4 or FP4 weight. ``data`` may have any dtype: ``quant_storage`` only relabels it."""
    if isinstance(scales, Tensor):
        if scales.ndim != 1:
            raise InputError(
                "its scales are transposed, as bitsandbytes leaves them when state_dict() follows a CPU "
                "forward. Quantize again, and set support_avx512bf16_for_cpu = False on the layer before "
                "running it."
            )
        if not scales.is_floating_point():
            raise InputError(
                f"its scales are {scales.dtype} codes, but the second-level scales that dequantize them are "
                f"missing. {SAME_CHECKPOINT}"
            )
        scales = floats(scales)
    codes, table = as_bytes(data), floats(table).float()
    return QuantizedWeight(format, Element.TABLE4, shape, codes, block, scales, table, high_first=True)


def blockwise(
    codes: Tensor, scales: Tensor, table: Tensor, block: int, offset: Tensor | float | None = None
) -> QuantizedWeight:
    """Reads bytes that index a table of 256 values, which is how nested scales are stored."""
    if codes.dtype != torch.uint8 or not scales.is_floating_point():
        raise InputError(
            f"its nested scales are {codes.dtype} with second-level scales of {scales.dtype}, but must be "
            f"uint8 with floats. {SAME_CHECKPOINT}"
        )
    if offset is not None:
        offset = floats(torch.as_tensor(offset, dtype=torch.float32, device=codes.device))
    table = floats(table).float()
    shape, scales = tuple(codes.shape), floats(scales)
    return QuantizedWeight(
        "blockwise8", Element.TABLE8, shape, as_bytes(codes), block, scales, table, offset=offset
    )


def undo_cpu_packing(
    format: str, shape: Shape, data: Tensor, block: int, scales: Tensor, table: Tensor
) -> QuantizedWeight:
    """Reads a layer that an eval-mode forward has repacked in place, as happens on CPUs with AVX512-BF16.

    Each run of 32 bytes then holds 32 rows by 2 columns in row-major order, first in its low nibbles and then
    in its high nibbles. The scales become bfloat16 ``[K / block, N]``.
    """
    rows, columns = shape
    runs = as_bytes(data).view(rows // 32, columns // 2, 32)
    tiles = torch.cat([runs & 0xF, runs >> 4], dim=-1).view(rows // 32, columns // 2, 32, 2)
    codes = pack(tiles.transpose(1, 2).reshape(-1), 4)
    scales, table = floats(scales.t()), floats(table).float()
    return QuantizedWeight(format, Element.TABLE4, shape, codes, block, scales, table)


def int8(codes: Tensor, row_maxima: Tensor) -> QuantizedWeight:
    if codes.dtype != torch.int8:
        raise InputError(f"its LLM.int8 weight is {codes.dtype}, not int8. {SAME_CHECKPOINT}")
    scales = row_maxima.float() / 127
    if not codes.is_meta:  # Moving a model that is already quantized leaves its maxima behind.
        scales = scales.to(codes.device)
    return constructors.eight_bit(codes, constructors.per_row(scales, codes)).checked()


def llm_int8(name: str, weight: QuantizedWeight, threshold: float) -> QuantizedLayer:
    note = (
        f"As in LLM.int8, an input column that reaches {threshold:g} in any row stays unquantized. The "
        "engine picks such columns by a mask on each run, so its matmul has INT8 weights and a float input."
        if threshold > 0
        else "The outlier threshold is 0, so every input column is quantized."
    )
    activation = ActivationQuant("int8", span="row", outliers=max(float(threshold), 0.0))
    return QuantizedLayer(name, SOURCE, weight, activation, note)

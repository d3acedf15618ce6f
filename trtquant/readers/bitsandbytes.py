"""bitsandbytes' ``Linear4bit``."""

import sys
from typing import Any

import torch
from torch import Tensor, nn

from trtquant.errors import InputError
from trtquant.formats import Element, QuantizedLayer, QuantizedWeight
from trtquant.formats.packing import pack_nibbles
from trtquant.readers.found import Linear, forward_comes_from


def read(name: str, module: nn.Module) -> Linear | None:
    # A model can hold the library's layers only if the library is already imported.
    layers = sys.modules.get("bitsandbytes.nn")
    if layers is None or not isinstance(module, layers.Linear4bit):
        return None
    if not forward_comes_from(module, [layers.Linear4bit]):
        raise InputError(
            f"{type(module).__name__} changes the forward of Linear4bit, and that change would be lost. "
            "Move the extra steps into a module around the layer."
        )
    state = getattr(module.weight, "quant_state", None) or module.quant_state
    if state is None or module.weight.is_meta:
        raise InputError(
            "this bitsandbytes layer is not quantized yet. "
            'Load its weights and call model.to("cpu") or model.cuda(), which packs them.'
        )
    if tuple(state.shape) != (module.out_features, module.in_features):
        raise InputError(
            f"the layer is {module.out_features}x{module.in_features}, but its quantization state is for "
            f"{'x'.join(map(str, state.shape))}. Quantize the weight as [out_features, in_features]."
        )
    # Another quant_storage only relabels the bytes.
    codes = module.weight.data.reshape(-1).view(torch.uint8)
    repacked = getattr(state, "packing_format_for_cpu", False)
    weight = _undo_cpu_packing(codes, state) if repacked else _weight(codes, state)
    weight.check_values()
    note = "A CPU forward has repacked this layer and rounded its scales to bfloat16." if repacked else ""
    # Unless it was set, the layer takes its compute type from its first input.
    compute_dtype = module.compute_dtype if module.compute_type_is_set else None
    dtype = state.original_dtype if repacked else state.dtype
    return Linear(QuantizedLayer(name, "bitsandbytes", weight, note=note), module.bias, dtype, compute_dtype)


def _weight(codes: Tensor, state: Any) -> QuantizedWeight:
    if state.absmax.ndim != 1:
        raise InputError(
            "its scales are transposed, as bitsandbytes leaves them when state_dict() follows a CPU forward. "
            "Quantize again, and set support_avx512bf16_for_cpu = False on the layer before running it."
        )
    if state.nested != (state.absmax.dtype == torch.uint8):
        raise InputError(
            f"its scales are {state.absmax.dtype}, but its state says nested={state.nested}. "
            "Load the weight and its quantization state from the same checkpoint."
        )
    if not state.nested:
        return _four_bit(codes, state, _floats(state.absmax), high_first=True)
    scales = QuantizedWeight(
        format=f"{state.quant_type} scale",
        element=Element.TABLE8,
        shape=(state.absmax.numel(),),
        codes=state.absmax,
        block=state.state2.blocksize,
        scales=_floats(state.state2.absmax),
        table=_floats(state.state2.code),
        offset=_floats(torch.as_tensor(state.offset, device=codes.device)),
    )
    return _four_bit(codes, state, scales, high_first=True)


def _undo_cpu_packing(packed: Tensor, state: Any) -> QuantizedWeight:
    """On a CPU with AVX512-BF16, an eval forward rearranges the layer in place.

    Each run of 32 bytes then holds 32 rows by 2 columns, row-major, first in its low nibbles and then
    in its high ones. The scales become bfloat16 ``[K / block, N]``.
    """
    rows, columns = state.shape
    runs = packed.view(rows // 32, columns // 2, 32)
    tiles = torch.cat([runs & 0xF, runs >> 4], dim=-1).view(rows // 32, columns // 2, 32, 2)
    codes = pack_nibbles(tiles.transpose(1, 2).reshape(-1))
    return _four_bit(codes, state, _floats(state.absmax.t()), high_first=False)


def _four_bit(
    codes: Tensor, state: Any, scales: Tensor | QuantizedWeight, *, high_first: bool
) -> QuantizedWeight:
    return QuantizedWeight(
        format=state.quant_type,
        element=Element.TABLE4,
        shape=tuple(state.shape),
        codes=codes,
        block=state.blocksize,
        scales=scales,
        table=_floats(state.code),
        high_first=high_first,
    )


def _floats(tensor: Tensor) -> Tensor:
    return tensor.detach().float().reshape(-1).contiguous()

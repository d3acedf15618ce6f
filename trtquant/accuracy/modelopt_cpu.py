"""Runs a ModelOpt NVFP4 or MX model eagerly with no GPU."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from modelopt.torch.quantization.qtensor import MXFP4QTensor, MXFP8QTensor, NVFP4QTensor
from torch import Tensor, nn
from torch.nn.functional import pad
from torch.overrides import TorchFunctionMode

_CLASSES = {(4, 2, 8, 4): NVFP4QTensor, (4, 2, 9, 8): MXFP4QTensor, (8, 4, 9, 8): MXFP8QTensor}


class BlocksOnCpu(TorchFunctionMode):
    """In this context, ModelOpt's CUDA-only block op is answered by ModelOpt's own ``QTensor`` classes.

    In an NVFP4 block too small for any FP8 scale, the kernel gives zeros and they give the least scale.
    ``MXFP4QTensor`` rounds a tie toward zero, where the kernel rounds it to even.
    """

    def __init__(self) -> None:
        super().__init__()
        self._weights: dict[Tensor, tuple[Any, ...]] | None = None
        self._last: tuple[Any, ...] = (None,)

    @classmethod
    def for_frozen_model(cls) -> "BlocksOnCpu":
        """Packs each weight once, however often it is entered, and an input once for layers in a row."""
        mode = cls()
        mode._weights = {}
        return mode

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        op = torch.ops.tensorrt.dynamic_block_quantize_op
        if func not in (op, op.default) or tuple(args[3:7]) not in _CLASSES or args[0].is_cuda:
            return func(*args, **(kwargs or {}))
        x, block, amax = args[:3]
        kept = self._weights if self._weights is not None and isinstance(x, nn.Parameter) else {}
        # Two layers can share a weight and quantize it each in its own way.
        way = tuple(args[3:7]), block, None if amax is None else amax.float().amax().item()
        # Queries, keys and values come from one input.
        state = None if self._weights is None or x.is_inference() else (x._version, way)
        if state is not None and self._last[0] is x and self._last[1] == state:
            return self._last[2].clone()
        if x not in kept or kept[x][0] != way:
            kept[x] = way, *_packed(_CLASSES[way[0]], x, block, amax)
        _, packed, scales, global_scale = kept[x]
        values = packed.dequantize(scale=scales, double_scale=global_scale, block_sizes={-1: block})
        values = values[:, : x.shape[-1]].reshape(x.shape).to(x.dtype)
        if state is not None and kept is not self._weights:
            self._last = x, state, values.clone()
        return values


def _packed(kind: Any, x: Tensor, block: int, amax: Tensor) -> tuple[Any, Tensor, Tensor | None]:
    rows = pad(x.float().reshape(-1, x.shape[-1]), (0, -x.shape[-1] % block))
    if kind is not NVFP4QTensor:
        packed, scales = kind.quantize(rows, block) if kind is MXFP4QTensor else kind.quantize(rows)
        return packed, scales, None
    global_scale = amax.float().amax() / (6 * 448)
    global_scale = torch.where(global_scale > 0, global_scale, 1.0)
    packed, scales, _ = kind.quantize(rows, block, weights_scaling_factor_2=global_scale)
    return packed, scales, global_scale


def static_nvfp4(quantizer: Any, weight: Tensor) -> Tensor:
    """This quantizer's forward needs Triton. These are the values that ModelOpt's export gives."""
    block = quantizer.block_sizes[-1]
    padded = pad(weight, (0, -weight.shape[-1] % block))
    global_scale = NVFP4QTensor.get_weights_scaling_factor_2_from_quantizer(quantizer)
    scales, _ = NVFP4QTensor.get_weights_scaling_factor_from_quantizer(quantizer, padded, global_scale)
    packed, *_ = NVFP4QTensor.quantize(padded.float(), block, scales, global_scale)
    values: Tensor = packed.dequantize(scale=scales, double_scale=global_scale, block_sizes={-1: block})
    return values[..., : weight.shape[-1]].to(weight.dtype)

"""Runs ModelOpt's quantizers as plain PyTorch ops, for calibration and for the reference of a check.

On a GPU, ModelOpt compiles its kernels on first use, with nvcc or Triton. On a CPU, it has none for NVFP4 and
MX. The code here needs no compiler, and is the same on every device.
"""

from contextlib import ExitStack
from typing import Any, Self
from unittest.mock import patch

import torch
from modelopt.torch.quantization import extensions, tensor_quant
from modelopt.torch.quantization.nn.modules import quant_conv
from modelopt.torch.quantization.qtensor import MXFP4QTensor, MXFP8QTensor, NVFP4QTensor
from torch import Tensor, nn
from torch.nn.functional import conv3d, pad
from torch.overrides import TorchFunctionMode

# The keys are the op's arguments: the total and exponent bits of a code, and then those of a scale.
_CLASSES = {(4, 2, 8, 4): NVFP4QTensor, (4, 2, 9, 8): MXFP4QTensor, (8, 4, 9, 8): MXFP8QTensor}


class QuantizersInPyTorch(TorchFunctionMode):
    """A context in which ModelOpt runs its CPU code on every device. The tensors stay where they are.

    The CUDA-only block quantization op runs on ModelOpt's ``QTensor`` classes. The results differ from the
    CUDA kernel's in two cases. If an NVFP4 block is too small for any FP8 scale, the kernel gives zeros,
    while ``NVFP4QTensor`` uses the smallest scale. ``MXFP4QTensor`` rounds a tie toward zero, while the
    kernel rounds it to even. An NVFP4 ``Conv3d`` leaves its input unquantized, as it does in an engine.

    ``is_frozen`` promises that the weights do not change. Each weight is then packed only once, even if the
    context is entered again, and an input that consecutive layers share is also quantized only once.
    """

    def __init__(self, *, is_frozen: bool = False) -> None:
        super().__init__()
        self._is_frozen = is_frozen
        self._weights: dict[Tensor, tuple[Any, ...]] = {}
        self._last: tuple[Any, ...] = (None,)
        self._patches = ExitStack()

    def __enter__(self) -> Self:
        # A compressed INT4 weight asks for this extension on any device. None is how a failed build is kept.
        self._patches.enter_context(patch.object(extensions.get_cuda_ext, "extension", None, create=True))
        self._patches.enter_context(patch.object(tensor_quant, "DISABLE_TRITON_KERNEL", True))
        self._patches.enter_context(patch.object(quant_conv, "conv3d_implicit_gemm_cuda", _conv3d))
        super().__enter__()  # type: ignore[no-untyped-call]
        return self

    def __exit__(self, *error: object) -> None:
        with self._patches:
            super().__exit__(*error)  # type: ignore[no-untyped-call]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        op, kwargs = getattr(func, "overloadpacket", func), kwargs or {}
        if op is torch.ops.tensorrt.quantize_op:
            return _static(*args, **kwargs)
        if op is not torch.ops.tensorrt.dynamic_block_quantize_op or tuple(args[3:7]) not in _CLASSES:
            return func(*args, **kwargs)
        x, block, amax = args[:3]
        cache = self._weights if self._is_frozen and isinstance(x, nn.Parameter) else {}
        # Two layers can share a weight but quantize it with different settings.
        settings = tuple(args[3:7]), block, None if amax is None else amax.float().amax().item()
        # The query, key and value projections all quantize the same input, so the last result is reused.
        state = (x._version, settings) if self._is_frozen and not x.is_inference() else None
        if state is not None and self._last[0] is x and self._last[1] == state:
            return self._last[2].clone()
        if x not in cache or cache[x][0] != settings:
            cache[x] = settings, *_packed(_CLASSES[settings[0]], x, block, amax)
        _, packed, scales, global_scale = cache[x]
        values = packed.dequantize(scale=scales, double_scale=global_scale, block_sizes={-1: block})
        values = values[:, : x.shape[-1]].reshape(x.shape).to(x.dtype)
        if state is not None and cache is not self._weights:
            self._last = x, state, values.clone()
        return values


def _static(
    x: Tensor,
    amax: Tensor | None,
    num_bits: int,
    exponent_bits: int,
    unsigned: bool,
    narrow_range: bool,
    *_: object,
    **__: object,
) -> Any:
    """What ModelOpt's ``quantize_op`` does on a CPU."""
    if exponent_bits:
        return tensor_quant.fp8_eager(x, amax)
    return tensor_quant._tensor_quant(x, amax, num_bits, unsigned, narrow_range)


def _conv3d(x: Tensor, weight: Tensor, *, bias: Tensor | None, **options: Any) -> Tensor:
    return conv3d(x, weight, bias, options["stride"], options["padding"], options["dilation"])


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
    """Gives the values of ModelOpt's export, in place of a static quantizer's Triton-only forward."""
    block = quantizer.block_sizes[-1]
    padded = pad(weight, (0, -weight.shape[-1] % block))
    global_scale = NVFP4QTensor.get_weights_scaling_factor_2_from_quantizer(quantizer)
    scales, _ = NVFP4QTensor.get_weights_scaling_factor_from_quantizer(quantizer, padded, global_scale)
    packed, *_ = NVFP4QTensor.quantize(padded.float(), block, scales, global_scale)
    values: Tensor = packed.dequantize(scale=scales, double_scale=global_scale, block_sizes={-1: block})
    return values[..., : weight.shape[-1]].to(weight.dtype)

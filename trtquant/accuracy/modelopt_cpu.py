"""Runs a ModelOpt NVFP4 model eagerly with no GPU."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from modelopt.torch.quantization.qtensor import NVFP4QTensor
from torch import Tensor
from torch.nn.functional import pad
from torch.overrides import TorchFunctionMode


class Nvfp4OnCpu(TorchFunctionMode):
    """In this context, ModelOpt's CUDA-only block op is answered by ModelOpt's own ``NVFP4QTensor``.

    The two differ only in a block too small for any FP8 scale: the kernel gives zeros, this the least scale.
    """

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        op = torch.ops.tensorrt.dynamic_block_quantize_op
        if func in (op, op.default) and tuple(args[3:7]) == (4, 2, 8, 4) and not args[0].is_cuda:
            return _fake_quantize(*args[:3])
        return func(*args, **(kwargs or {}))


def _fake_quantize(x: Tensor, block: int, amax: Tensor) -> Tensor:
    rows = pad(x.float().reshape(-1, x.shape[-1]), (0, -x.shape[-1] % block))
    global_scale = amax.float().amax() / (6 * 448)
    global_scale = torch.where(global_scale > 0, global_scale, 1.0)
    packed, scales, _ = NVFP4QTensor.quantize(rows, block, weights_scaling_factor_2=global_scale)
    values: Tensor = packed.dequantize(scale=scales, double_scale=global_scale, block_sizes={-1: block})
    return values[:, : x.shape[-1]].reshape(x.shape).to(x.dtype)

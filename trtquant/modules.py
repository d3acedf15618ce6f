"""The module that stands in for a quantized linear layer in a prepared model."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from trtquant import ops
from trtquant.errors import InputError
from trtquant.planning import PlannedLayer
from trtquant.readers.found import Linear


class PackedLinear(nn.Module):
    """Holds the weight as integer buffers and calls ``trtquant::linear``."""

    def __init__(self, found: Linear, planned: PlannedLayer, bare: PlannedLayer) -> None:
        """``bare`` is the plan for code that reads ``.weight`` and multiplies by itself."""
        super().__init__()
        self.out_features, self.in_features = planned.layer.weight.shape
        self._spec, self._bare_spec = planned.spec(), bare.spec()
        self._dtype, self._compute_dtype = found.dtype, found.compute_dtype
        self._keeps_float_weight = found.keeps_float_weight
        tensors = planned.layer.weight.tensors()
        self._parts = [f"packed{i}" for i in range(len(tensors))]
        for name, tensor in zip(self._parts, tensors, strict=True):
            self.register_buffer(name, tensor)
        self.bias = None if found.bias is None else nn.Parameter(found.bias.detach(), requires_grad=False)

    def forward(self, input: Tensor) -> Tensor:
        if self._keeps_float_weight and torch.is_autocast_enabled(input.device.type):
            input = _cast(input, torch.get_autocast_dtype(input.device.type))
        x = input if self._compute_dtype is None else _cast(input, self._compute_dtype)
        bias = None if self.bias is None else _cast(self.bias, x.dtype)
        return _cast(ops.LINEAR(x, self._tensors(), bias, self._spec), input.dtype)

    @property
    def weight(self) -> Tensor:
        weight: Tensor = ops.DEQUANTIZE(self._tensors(), self._dtype, self._bare_spec)
        return weight

    def found(self, name: str) -> Linear:
        """The layer as its reader gave it, so that a prepared model can be planned again."""
        layer = dataclasses.replace(PlannedLayer.assemble(self._spec, self._tensors()).layer, name=name)
        return Linear(layer, self.bias, self._dtype, self._compute_dtype, self._keeps_float_weight)

    def extra_repr(self) -> str:
        row = PlannedLayer.assemble(self._spec, self._tensors()).report()
        return f"{self.in_features}, {self.out_features}, format={row.format}, lowering={row.lowering}"

    def _tensors(self) -> list[Tensor]:
        return [getattr(self, name) for name in self._parts]

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any) -> None:
        """The buffers are shared with the source model, and the input's scale is not among them."""
        if any(key.startswith(f"{prefix}packed") for key in state_dict):
            raise InputError(
                f"{prefix.rstrip('.') or 'model'}: a prepared layer cannot load other weights. "
                "Load them into the source model, and prepare it again."
            )
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """``.half()`` and the like skip integer buffers, but ``.weight`` must follow them."""
        self._dtype = fn(torch.empty(0, dtype=self._dtype)).dtype
        return super()._apply(fn, recurse)  # type: ignore[no-untyped-call]


def _cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Export records even a ``.to`` that does nothing."""
    return x if x.dtype == dtype else x.to(dtype)

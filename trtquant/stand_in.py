"""The tensor that a model's own code gets in place of a packed one. It holds no data.

Whatever reads it calls one of our ops instead, in eager mode and under export alike. It derives from the
source tensor's class, so that code which asks ``isinstance`` or for a layout's name takes the same path.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from trtquant.errors import InputError


class Owner(Protocol):
    def dense(self) -> Tensor: ...

    def product(self, x: Tensor, bias: Tensor | None) -> Tensor: ...


_FIELDS = (
    "shape",
    "dtype",
    "device",
    "ndim",
    "layout",
    "requires_grad",
    "grad_fn",
    "is_cuda",
    "is_meta",
    "is_cpu",
)
_METHODS = ("size", "dim", "numel", "nelement", "stride", "is_floating_point", "element_size", "__len__")
_DESCRIPTIONS = {
    *(getattr(Tensor, name).__get__ for name in _FIELDS),
    *(getattr(Tensor, name) for name in _METHODS),
    torch.is_floating_point,
    torch.numel,
}
_KEEP_IT_PACKED = {Tensor.data.__get__, Tensor.detach, Tensor.contiguous}  # type: ignore[attr-defined]


class StandIn(Tensor):
    _owner: Owner
    _attributes: Mapping[str, Any]

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _DESCRIPTIONS:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        if func in _KEEP_IT_PACKED:
            return args[0]
        if func is Tensor.t:  # bitsandbytes' callers transpose its column of bytes, and it views that again.
            return _dense(args[0]).t().contiguous()
        if func is torch.nn.functional.linear:
            named = dict(zip(("input", "weight", "bias"), args, strict=False)) | kwargs
            x, weight, bias = (named.get(name) for name in ("input", "weight", "bias"))
            if isinstance(weight, StandIn):
                return weight._owner.product(_dense(x), _dense(bias))
        return cls.__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = pytree.tree_map(_dense, (args, kwargs or {}))
        return func(*args, **kwargs)

    def dequantize(self, dtype: torch.dtype | None = None, device: Any = None) -> Tensor:
        return self._owner.dense().to(device=device, dtype=dtype)

    def unpack(self) -> Tensor:
        return self._owner.dense()

    def __getattr__(self, name: str) -> Any:
        attributes = vars(self).get("_attributes", {})
        if name not in attributes:
            raise AttributeError(f"a packed tensor has no attribute {name!r}")
        if isinstance(attributes[name], Tensor):
            raise InputError(
                f"the model's code reads {name} from inside a packed tensor, so the engine would hold the "
                "weight dense. Use the tensor itself, or its dequantize()."
            )
        return attributes[name]

    def __repr__(self) -> str:  # type: ignore[override]
        return f"PackedTensor(shape={tuple(self.shape)}, dtype={self.dtype})"

    __str__ = __repr__


def stand_in(
    owner: Owner, like: Tensor, source_class: type | None, attributes: Mapping[str, Any], shape: Sequence[int]
) -> Tensor:
    """``like`` gives the type and the device."""
    result: Tensor = Tensor._make_wrapper_subclass(
        _class_for(source_class), shape, dtype=like.dtype, device=like.device
    )
    vars(result).update(_owner=owner, _attributes=attributes)
    return result


@functools.cache
def _class_for(source_class: type | None) -> Any:
    return StandIn if source_class is None else type(source_class.__name__, (StandIn, source_class), {})


def _dense(value: Any) -> Any:
    return value._owner.dense() if isinstance(value, StandIn) else value

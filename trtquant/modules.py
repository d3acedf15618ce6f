"""The modules that hold packed weights and activation quantizers in a prepared or a loaded model."""

import dataclasses
import functools
import json
import math
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from trtquant import ops
from trtquant.errors import InputError
from trtquant.options import Prefer
from trtquant.planning import PlannedActivation, PlannedLayer
from trtquant.readers.found import Around, Packed
from trtquant.stand_in import stand_in
from trtquant.target import Target

HOLDER = "packed_"
"""A module's packed ``weight`` lives in its child ``packed_weight``."""
NOTES = "_trtquant_notes"
"""The attribute in which ``load`` leaves its remarks on a model, for the report."""
ORIGIN = "_trtquant_origin"
"""And the one with a Hugging Face checkpoint's method and directory, for ``check``."""


class PackedWeight(nn.Module):
    """Holds a weight as integer buffers, and calls our ops on them."""

    def __init__(self, packed: Packed, target: Target | None, prefer: Prefer = "size") -> None:
        super().__init__()
        self._spec = PlannedLayer(packed.layer, target, prefer).spec()
        self._outside_spec = packed.outside and PlannedLayer(packed.outside, target, prefer).spec()
        self._dtype, self._transposed = packed.dtype, packed.transposed
        self._shape = packed.layer.weight.shape[:: -1 if packed.transposed else 1]
        # Behind a function, so that export does not take the source's tensor for part of the model.
        self._original = functools.partial(_first, packed.original)
        tensors = packed.layer.tensors()
        self._parts = [f"part{i}" for i in range(len(tensors))]
        for name, tensor in zip(self._parts, tensors, strict=True):
            self.register_buffer(name, tensor)

    @property
    def name(self) -> str:
        return str(json.loads(self._spec)["name"])

    def found(self) -> Packed:
        """As its reader gave it, so that the model can be planned again."""
        layer, outside = (
            PlannedLayer.assemble(spec, self._tensors()).layer if spec else None
            for spec in (self._spec, self._outside_spec)
        )
        assert layer is not None
        return Packed(layer, self._dtype, self._transposed, self._original(), outside)

    def forward(self, x: Tensor, bias: Tensor | None) -> Tensor:
        """The product in its own layer's forward."""
        return self._linear(x, bias, self._spec)

    def tensor(self) -> Tensor:
        """What the model's code gets for the attribute."""
        if torch.compiler.is_dynamo_compiling():
            return self.dense()
        original, like = self._original(), torch.empty(0, dtype=self._dtype, device=self._tensors()[0].device)
        if original is None:
            return stand_in(self, like, None, {}, self._shape)
        return stand_in(self, like, type(original), vars(original), self._shape)

    def dense(self) -> Tensor:
        weight: Tensor = ops.DEQUANTIZE(self._tensors(), self._dtype, self._outside_spec or self._spec)
        return weight.t() if self._transposed else weight

    def product(self, x: Tensor, bias: Tensor | None) -> Tensor:
        """``linear(x, tensor, bias)`` in any other code."""
        if self._transposed or len(self._shape) != 2 or not self._dtype.is_floating_point:
            return nn.functional.linear(x, self.dense(), bias)
        return self._linear(_under_autocast(x), bias, self._outside_spec or self._spec)

    def extra_repr(self) -> str:
        return f"{'x'.join(map(str, self._shape))}, format={json.loads(self._spec)['weight']['format']}"

    def _linear(self, x: Tensor, bias: Tensor | None, spec: str) -> Tensor:
        y: Tensor = ops.LINEAR(x, self._tensors(), None if bias is None else _cast(bias, x.dtype), spec)
        return y

    def _tensors(self) -> list[Tensor]:
        return [getattr(self, name) for name in self._parts]

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any) -> None:
        """The buffers are shared with the source, and the input's scale is not among them."""
        if any(key.startswith(prefix) for key in state_dict):
            raise InputError(
                f"{prefix.rpartition(HOLDER)[0].rstrip('.') or 'model'}: a prepared layer cannot load other "
                "weights. Load them into the source model and prepare it again, or use trtquant.load."
            )
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """``.half()`` and the like skip integer buffers, but the weight's type must follow them."""
        self._dtype = fn(torch.empty(0, dtype=self._dtype)).dtype
        return super()._apply(fn, recurse)  # type: ignore[no-untyped-call]


class PackedLinear(nn.Linear):
    """A linear layer that calls ``trtquant::linear``."""

    packed_weight: PackedWeight
    _compute_dtype: torch.dtype | None = None
    _follows_autocast = True

    @classmethod
    def of(
        cls,
        weight: PackedWeight,
        bias: Tensor | None,
        compute_dtype: torch.dtype | None,
        follows_autocast: bool,
    ) -> "PackedLinear":
        layer = cls.__new__(cls)
        nn.Module.__init__(layer)
        layer.packed_weight, (layer.out_features, layer.in_features) = weight, weight._shape
        layer._compute_dtype, layer._follows_autocast = compute_dtype, follows_autocast
        layer.register_parameter("bias", None if bias is None else nn.Parameter(bias.detach(), False))
        return layer

    def forward(self, input: Tensor | None = None, *, x: Tensor | None = None) -> Tensor:
        """bitsandbytes' layers call their argument ``x``."""
        input = x if input is None else input
        assert input is not None
        input = _under_autocast(input) if self._follows_autocast else input
        x = input if self._compute_dtype is None else _cast(input, self._compute_dtype)
        return _cast(self.packed_weight.forward(x, self.bias), input.dtype)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        return self.packed_weight.tensor()


class Quantize(nn.Module):
    """An activation quantizer that belongs to no weight."""

    def __init__(self, planned: PlannedActivation) -> None:
        super().__init__()
        self.planned, self._spec = planned, planned.spec()

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = ops.QUANTIZE(x, None, self._spec)
        return y


def install(module: nn.Module, weights: dict[str, PackedWeight], base: type[nn.Module] | None = None) -> None:
    """Makes these attributes read as stand-ins, through a subclass, as PyTorch's ``parametrize`` does."""
    state = vars(module)
    for table in ("_parameters", "_buffers"):
        state[table] = {name: value for name, value in state[table].items() if name not in weights}
    for name, weight in weights.items():
        state.pop(name, None)
        state["_modules"][HOLDER + name] = weight
    if base is not None and "_hf_hook" in state:  # accelerate's forward would call the old class's.
        for name in ("forward", "_old_forward", "_hf_hook"):
            state.pop(name, None)
    cls: Any = base or type(module)
    is_linear = cls is nn.Linear and list(weights) == ["weight"] and not weights["weight"]._transposed
    if is_linear:
        state["out_features"], state["in_features"] = weights["weight"]._shape
    object.__setattr__(module, "__class__", PackedLinear if is_linear else _with_stand_ins(cls, *weights))


def surround(module: nn.Module, name: str, around: Around, target: Target | None) -> list[Quantize]:
    """Adds the quantizers as children, and hooks that call them ahead of any of the user's."""
    for table in (module._forward_pre_hooks, module._forward_hooks):
        for handle in around.replaced_hooks:
            table.pop(handle, None)
    added = []
    for side, activation in (("input", around.input), ("output", around.output)):
        if activation is not None:
            added.append(Quantize(PlannedActivation(f"{name}.{side}", around.source, activation, target)))
            module._modules[f"packed_{side}_quantizer"] = added[-1]
    if around.input is not None:
        module.register_forward_pre_hook(_quantize_input, prepend=True)
    if around.output is not None:
        module.register_forward_hook(_quantize_output, prepend=True)
    return added


def float_type(model: nn.Module) -> torch.dtype:
    """That of most of its weights, packed or not. A model may keep a few layers in float32."""
    counts = Counter[torch.dtype]()
    for module in model.modules():
        if isinstance(module, PackedWeight):
            counts[module._dtype] += math.prod(module._shape)
        for parameter in module.parameters(recurse=False):
            # bitsandbytes' 4-bit weight is bytes, and its state has the type.
            counts[getattr(getattr(parameter, "quant_state", None), "dtype", parameter.dtype)] += (
                parameter.numel()
            )
    floats = (torch.float32, torch.float16, torch.bfloat16)
    return max(floats, key=counts.__getitem__)


def renamed(packed: Packed, name: str) -> Packed:
    outside = packed.outside and dataclasses.replace(packed.outside, name=f"{name}.weight")
    return dataclasses.replace(packed, layer=dataclasses.replace(packed.layer, name=name), outside=outside)


@functools.cache
def _with_stand_ins(base: type[nn.Module], *names: str) -> type:
    if not names:
        return base
    members: dict[str, Any] = {name: property(_getter(HOLDER + name)) for name in names}
    # A library's own way to save would look inside the tensor.
    members |= {"_save_to_state_dict": nn.Module._save_to_state_dict, "__module__": base.__module__}
    return type(base.__name__, (base,), members | {"__qualname__": base.__qualname__})


def _getter(holder: str) -> Callable[[Any], Tensor]:
    return lambda module: module._modules[holder].tensor()


def _quantize_input(module: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
    return module.packed_input_quantizer(args[0]), *args[1:]


def _quantize_output(module: Any, args: object, output: Tensor) -> Any:
    return module.packed_output_quantizer(output)


def _first(value: Any) -> Any:
    return value


def _under_autocast(x: Tensor) -> Tensor:
    device = x.device.type
    return _cast(x, torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else x


def _cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Export records even a ``.to`` that does nothing."""
    return x if x.dtype == dtype else x.to(dtype)

"""Packs adapters into an engine's inputs. Stacked adapters are concatenated along the rank axis."""

import math
import numbers
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from trtquant.core.errors import InputError, about
from trtquant.core.wording import some, spelled
from trtquant.manifest.lora_inputs import Route
from trtquant.manifest.signature import Signature
from trtquant.runtime.lora import matching
from trtquant.runtime.lora.matching import Shape
from trtquant.runtime.lora.reading import Adapter, Difference, Pair, read

Adapters = Adapter | Sequence[Adapter] | None
Strengths = float | Sequence[float]
Alphas = float | Sequence[float | None] | None
Matrices = tuple[Tensor, Tensor]
"""A layer's ``down`` and ``up``. The scale is folded into ``up``."""


@dataclass(frozen=True)
class Slots:
    """What adapters can change in a model."""

    shapes: Mapping[str, Shape]
    """The shape of the weight of each layer that takes matrices."""
    dtypes: Mapping[str, torch.dtype]
    routes: Mapping[str, Route]
    """For the layers' original names."""
    rank: int
    parameters: Mapping[str, Shape | None] | None = None
    """None for an engine of the whole model, in which they are constants. A packed weight's shape is None."""
    parameter_routes: Mapping[str, Route] = field(default_factory=dict)


@dataclass
class Stack:
    """The sum of some adapters, at their strengths."""

    slots: Slots
    pairs: dict[str, list[Matrices]] = field(default_factory=dict)
    differences: dict[str, Tensor] = field(default_factory=dict)
    """What to add to each parameter, in float32."""
    _known_zeros: dict[object, Tensor] = field(default_factory=dict)

    @classmethod
    def of(cls, slots: Slots, given: Adapters, strength: Strengths, alpha: Alphas) -> "Stack":
        adapters = [] if given is None else _as_list(given, 1)
        strengths, alphas = _as_list(strength, len(adapters)), _as_list(alpha, len(adapters))
        if len(strengths) != len(adapters) or not all(map(_is_number, strengths)):
            raise InputError(f"strength is {strength!r:.60}. Give a number, or one for each adapter.")
        if len(alphas) != len(adapters) or not all(x is None or _is_number(x) for x in alphas):
            raise InputError(f"alpha is {alpha!r:.60}. Give a number, or a number or None for each adapter.")
        stack = cls(slots)
        for adapter, factor, given_alpha in zip(adapters, strengths, alphas, strict=True):
            pairs, differences = read(adapter, given_alpha, slots.shapes)
            with nullcontext() if isinstance(adapter, Mapping) else about(adapter):
                stack._add_differences(differences, float(factor))
                for layer, pair in matching.by_layer(pairs, slots.shapes, slots.routes):
                    with about(layer or "the top level"):
                        stack._add_pair(layer, pair, float(factor))
        return stack

    def rank(self, layer: str) -> int:
        return sum(len(down) for down, _ in self.pairs.get(layer, ()))

    def matrices(self, layer: str, rank: int) -> Matrices:
        """New tensor objects on the CPU, padded with zeros. Layers with only zeros share memory."""
        (outputs, *inputs), spare = self.slots.shapes[layer], rank - self.rank(layer)
        dtype = self.slots.dtypes[layer]
        down, up = self._zeros((spare, *inputs), dtype), self._zeros((outputs, spare), dtype)
        if layer not in self.pairs:
            return down, up
        downs, ups = zip(*self.pairs[layer], (down, up), strict=True)
        return torch.cat(downs).contiguous(), torch.cat(ups, 1)

    def _zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        if (shape, dtype) not in self._known_zeros:
            self._known_zeros[shape, dtype] = torch.zeros(shape, dtype=dtype, device="cpu")
        return self._known_zeros[shape, dtype].detach()

    def _add_pair(self, layer: str, pair: Pair, strength: float) -> None:
        slots, earlier = self.slots, self.rank(layer)
        if (rank := earlier + len(pair.down)) > slots.rank:
            what = f"the adapters' ranks add up to {rank}" if earlier else f"the adapter has rank {rank}"
            if slots.parameters is not None:
                raise InputError(f"{what}, and the limit is {slots.rank}. Use fewer or smaller adapters.")
            advice = f"Build again with a larger {spelled('lora_rank')}."
            raise InputError(f"{what}, but the engine was built for {slots.rank}. {advice}")
        down = finite(pair.down.reshape(-1, *slots.shapes[layer][1:]).cpu(), slots.dtypes[layer])
        up = finite(pair.up.cpu().float() * (pair.scale * strength), slots.dtypes[layer])
        self.pairs.setdefault(layer, []).append((down, up))

    def _add_differences(self, differences: Sequence[Difference], strength: float) -> None:
        if not differences:
            return
        if (shapes := self.slots.parameters) is None:
            raise InputError(
                f"{some([difference.key for difference in differences], 3)}: this is a bias, a norm or "
                "another parameter that an engine of the whole model holds as a constant. Use "
                "trtquant.compile_blocks, whose engines take them as inputs, or pass a state dict without "
                "those keys."
            )
        for name, values in matching.by_parameter(differences, shapes, self.slots.parameter_routes):
            self.differences[name] = self.differences.get(name, 0) + values.cpu().float() * strength


def packed(signature: Signature, given: Adapters, strength: Strengths, alpha: Alphas) -> dict[str, Tensor]:
    """The tensor for each LoRA input of an engine of the whole model, by name."""
    lora, bindings = signature.lora, {binding.name: binding for binding in signature.inputs}
    assert lora is not None
    shapes, dtypes = {}, {}
    for layer, inputs in lora.layers.items():
        shapes[layer] = [bindings[inputs.up].max_shape[0], *bindings[inputs.down].max_shape[1:]]
        dtypes[layer] = getattr(torch, bindings[inputs.down].dtype)
    stack = Stack.of(Slots(shapes, dtypes, lora.routes, lora.rank), given, strength, alpha)
    return {
        name: matrix
        for layer, inputs in lora.layers.items()
        for name, matrix in zip((inputs.down, inputs.up), stack.matrices(layer, lora.rank), strict=True)
    }


def finite(values: Tensor, dtype: torch.dtype) -> Tensor:
    if not (values := values.to(dtype)).isfinite().all():
        raise InputError(
            f"its values, times alpha and the strength, are NaN or too large for {dtype}. "
            "Use an undamaged adapter, or a lower strength."
        )
    return values


def refuse_scale(name: str, value: object) -> None:
    """For an argument of a diffusers model. The scale that it may hold reaches only PEFT's layers."""
    if name.endswith("attention_kwargs") and isinstance(value, Mapping) and value.get("scale", 1) != 1:
        raise InputError(f"{name} sets a LoRA scale. Give it to set_lora as strength=.")


def _as_list(value: object, repeats: int) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value] * repeats


def _is_number(value: object) -> bool:
    return isinstance(value, numbers.Real) and math.isfinite(value)

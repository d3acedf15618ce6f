"""The base class of the model families, and the types with which a family describes its inputs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from trtquant.core.errors import InputError
from trtquant.core.libraries import is_from
from trtquant.core.options import Options
from trtquant.core.sizes import SizeRange
from trtquant.core.wording import spelled


@dataclass(frozen=True)
class Axis:
    """One dimension of an input, with the range of sizes that the engine will take."""

    sizes: SizeRange
    options: tuple[str, ...]
    """The options that set the range, each with its value, for the error about a size outside it."""
    step: int = 1
    example: int | None = None
    """The size to export with, if the usual size would take a special-case path through the model.

    The path that this size takes is correct for every size, so export's guards on this dimension are dropped.
    """

    def mapped(self, function: Callable[[int], int], step: int = 1) -> "Axis":
        """Converts the range from the user's units, such as pixels, to the tensor's."""
        return Axis(SizeRange(*map(function, self.sizes)), self.options, step)

    def times(self, other: "Axis") -> "Axis":
        sizes = (a * b for a, b in zip(self.sizes, other.sizes, strict=True))
        return Axis(SizeRange(*sizes), self.options + other.options)


Fill = Callable[[Sequence[int], torch.Generator], Tensor]


def normal(shape: Sequence[int], generator: torch.Generator) -> Tensor:
    return torch.randn(shape, generator=generator)


def uniform(high: float) -> Fill:
    """Values from 0 up to ``high``. Cast to integers, they are the whole numbers below ``high``."""
    return lambda shape, generator: torch.rand(shape, generator=generator, dtype=torch.float64) * high


def constant(value: float) -> Fill:
    return lambda shape, generator: torch.full(shape, value)


@dataclass(frozen=True)
class Input:
    shape: tuple[Axis | int, ...]
    dtype: torch.dtype
    fill: Fill = normal
    """Generates example values that resemble real ones."""
    absent: int | None = None
    """If set, a call may omit this input. It then has this value, in the shape of the first input."""

    @property
    def axes(self) -> list[Axis]:
        return [n if isinstance(n, Axis) else Axis(SizeRange(n, n, n), ()) for n in self.shape]


class SizeOptions:
    """The user's size options. It records which a family uses, so that any other can be refused."""

    def __init__(self, options: Options) -> None:
        self.options, self.used = options, dict[str, SizeRange]()

    def axis(self, name: str, default: SizeRange, *, least: int = 1, limit: int | None = None) -> Axis:
        """The range of one option. ``least`` and ``limit`` are the model's bounds, and clamp the default."""
        clamped = SizeRange(*(min(max(size, least), limit or 2**31) for size in default))
        sizes = self.options.size_range(name, clamped)
        if sizes.low < least or sizes.high > (limit or sizes.high):
            allowed = f"{least} to {limit}" if limit else f"{least} or more"
            raise InputError(f"{spelled(name)} is {sizes}, but the model takes {allowed}. Narrow the range.")
        self.used[name] = sizes
        most = f" (the model takes {limit} at most)" if limit else ""
        return Axis(sizes, (f"{spelled(name)}, which was {sizes}{most}",))

    def batch(self, high: int) -> Axis:
        return self.axis("batch", SizeRange(1, 1, high))


class Family(ABC):
    name: str

    @abstractmethod
    def matches(self, model: Any) -> bool: ...

    @abstractmethod
    def inputs(self, model: Any, asked: SizeOptions) -> dict[str, Any]:
        """The inputs by parameter name. ``a.b`` is item ``b`` of the dict ``a``, and ``a.0`` of a list.

        A tensor is described by an ``Input``. Any other value is passed as it is.
        """

    def part(self, model: nn.Module) -> nn.Module:
        """The module to build an engine of: the whole model, unless a family builds only a part."""
        return model

    def adjust(self, prepared: nn.Module) -> None:  # noqa: B027  Most families change nothing.
        """Changes the copy of the model that is about to be exported."""

    def notes(self, model: Any, options: Options) -> list[str]:
        return []


def unwrapped(model: Any) -> Any:
    """The model inside a PEFT wrapper, which only forwards calls to it. Any other is returned as it is."""
    return model.get_base_model() if is_from(model, "peft", "PeftModel") else model


def is_transformers_model(model: object) -> bool:
    return is_from(model, "transformers", "PreTrainedModel")


def model_type(model: Any) -> str | None:
    return model.config.model_type if is_transformers_model(model) else None

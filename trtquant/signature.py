"""How a model's arguments and results map to an engine's flat inputs and outputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from trtquant.errors import InputError

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Binding:
    """One of the engine's tensors."""

    name: str
    dtype: str
    min_shape: list[int]
    opt_shape: list[int]
    max_shape: list[int]

    def __post_init__(self) -> None:
        if not len(self.min_shape) == len(self.opt_shape) == len(self.max_shape):
            raise ValueError("its three shapes differ in rank")

    def describe(self) -> str:
        ranges = zip(self.min_shape, self.max_shape, strict=True)
        return "x".join(str(low) if low == high else f"{low}..{high}" for low, high in ranges) or "scalar"

    def check(self, value: object) -> "torch.Tensor":
        import torch

        if not isinstance(value, torch.Tensor) or dtype_name(value.dtype) != self.dtype:
            got = dtype_name(value.dtype) if isinstance(value, torch.Tensor) else type(value).__name__
            raise InputError(f"input {self.name} must be a tensor of {self.dtype}, but is {got}.")
        sizes = zip(self.min_shape, value.shape, self.max_shape, strict=False)
        if value.ndim != len(self.min_shape) or not all(low <= size <= high for low, size, high in sizes):
            raise InputError(
                f"input {self.name} is {'x'.join(map(str, value.shape))}, but the engine takes "
                f"{self.describe()}. Build it with a wider range: dynamic_shapes= or --input."
            )
        return value


@dataclass(frozen=True)
class Signature:
    """A path names a leaf of the arguments by parameter and keys: ``input_ids``, ``cond['text'][0]``."""

    inputs: list[Binding]
    outputs: list[Binding]
    parameters: list[str]
    """The parameters that can be passed by position, in order."""
    paths: dict[str, str]
    """The input that each tensor argument feeds, by path."""
    constants: dict[str, Any]
    """The other arguments, by path. Their values are built into the engine."""
    returns: Any
    """The result's structure; see trtquant.structure."""
    data_dependent: bool = False
    """Whether some size depends on the inputs' values, so that the runtime must allocate as it goes."""

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> "dict[str, torch.Tensor]":
        """Checks a call against what was built, and gives the engine's inputs by name."""
        leaves = flatten_arguments(self.parameters, args, kwargs)
        for path, value in leaves.items():
            if path in self.constants:
                built = self.constants[path]
                if not isinstance(value, bool | int | float | str | None) or value != built:
                    raise InputError(f"{path} is fixed at {built!r}. Build again for another value.")
            elif path not in self.paths and value is not None:
                raise InputError(
                    f"the engine has no input {path}; it takes {', '.join(self.paths)}. "
                    "Build again with this argument among the examples."
                )
        if missing := [path for path in self.paths if path not in leaves]:
            raise InputError(f"input {missing[0]} is missing; the engine takes {', '.join(self.paths)}.")
        values = {name: leaves[path] for path, name in self.paths.items()}
        return {binding.name: binding.check(values[binding.name]) for binding in self.inputs}


def flatten_arguments(
    parameters: Sequence[str], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    """The leaves of a call by path, in the order in which ``torch.export`` makes them placeholders."""
    from torch.utils import _pytree as pytree

    if len(args) > len(parameters):
        raise InputError(f"got {len(args)} positional arguments, but the model takes {len(parameters)}.")
    named = dict(zip(parameters, args, strict=False))
    if twice := named.keys() & kwargs.keys():
        raise InputError(f"{min(twice)} was given both by position and by name.")
    return {
        name + pytree.keystr(keys): leaf
        for name, value in (named | dict(kwargs)).items()
        for keys, leaf in pytree.tree_flatten_with_path(value)[0]
    }


def dtype_name(dtype: "torch.dtype") -> str:
    return str(dtype).removeprefix("torch.")

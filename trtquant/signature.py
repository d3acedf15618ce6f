"""How a model's arguments and results map to an engine's flat inputs and outputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from trtquant.errors import InputError
from trtquant.provenance import Origin
from trtquant.slots import Slots

if TYPE_CHECKING:
    import torch

CARRIERS = {"float64": "float32", "int16": "int32", "complex64": "float32", "complex128": "float32"}
"""An engine's type for each that TensorRT lacks. A complex tensor gains a last axis for its two parts."""


@dataclass(frozen=True)
class Rule:
    """What the ends of an axis do not say."""

    advice: str = ""
    """Names the options that set its range, and what they were."""
    step: int = 1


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

    def outside(self, shape: Sequence[int]) -> list[int]:
        """The axes along which a shape of this rank is out of range."""
        sizes = zip(self.min_shape, shape, self.max_shape, strict=True)
        return [axis for axis, (low, size, high) in enumerate(sizes) if not low <= size <= high]

    def check(self, value: object, rules: Sequence[Rule] = ()) -> "torch.Tensor":
        import torch

        if not isinstance(value, torch.Tensor) or dtype_name(value.dtype) != self.dtype:
            got = dtype_name(value.dtype) if isinstance(value, torch.Tensor) else type(value).__name__
            raise InputError(f"input {self.name} must be a tensor of {self.dtype}, but is {got}.")
        shape = "x".join(map(str, value.shape)) or "a scalar"
        start = f"input {self.name} is {shape}, but the engine takes {self.describe()}"
        if value.ndim != len(self.min_shape):
            raise InputError(f"{start}. Pass a tensor with {len(self.min_shape)} axes.")
        if axes := self.outside(value.shape):
            advice = (
                rules[axes[0]].advice if rules else "Build it with a wider range: dynamic_shapes= or --input."
            )
            raise InputError(f"{start}. {advice or 'The model fixes that size, so change the input.'}")
        for axis, rule in enumerate(rules):
            if value.shape[axis] % rule.step:
                raise InputError(f"{start}, with axis {axis} a multiple of {rule.step}. Pad or crop it.")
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
    ties: list[list[tuple[str, int]]] = field(default_factory=list)
    """Groups of inputs' axes that must be equally long."""
    rules: dict[str, list[Rule]] = field(default_factory=dict)
    """For each axis, by the input's name."""
    sizes: dict[str, list[int]] = field(default_factory=dict)
    """Where the inputs were inferred: the least, usual and greatest of each size option."""
    absent: dict[str, int] = field(default_factory=dict)
    """What an argument holds, in the first input's shape, if a call leaves it out. By path."""
    profiles: dict[str, list[Binding]] = field(default_factory=dict)
    """Where there are several: the inputs' ranges in each, the widest first."""
    caches: dict[str, str] = field(default_factory=dict)
    """The inputs that the engine writes to, by the output that shares their memory."""
    slots: Slots | None = None
    origin: Origin | None = None
    carried: dict[str, str] = field(default_factory=dict)
    """The model's type of each input and output whose type TensorRT lacks, by name. See ``CARRIERS``."""

    @property
    def arguments(self) -> list[Binding]:
        """The inputs that the caller gives. The engine holds the adapters itself."""
        names = set(self.paths.values())
        return [self._as_given(binding) for binding in self.inputs if binding.name in names]

    def _as_given(self, binding: Binding) -> Binding:
        dtype = self.carried.get(binding.name, binding.dtype)
        shapes = (binding.min_shape, binding.opt_shape, binding.max_shape)
        return Binding(binding.name, dtype, *(s[:-1] if "complex" in dtype else s for s in shapes))

    def to_engine(self, tensors: "Mapping[str, torch.Tensor]") -> "dict[str, torch.Tensor]":
        return {name: to_carrier(x) if name in self.carried else x for name, x in tensors.items()}

    def from_engine(self, tensors: "Mapping[str, torch.Tensor]") -> "dict[str, torch.Tensor]":
        carried = self.carried
        return {name: from_carrier(x, carried[name]) if name in carried else x for name, x in tensors.items()}

    @property
    def context(self) -> int:
        """The tokens that a cache holds."""
        return self.input(next(iter(self.caches.values()))).max_shape[2]

    def input(self, name: str) -> Binding:
        return next(binding for binding in self.inputs if binding.name == name)

    def profile_for(self, tensors: "Mapping[str, torch.Tensor]") -> int:
        """The index of the narrowest that fits."""
        fits = [not any(b.outside(tensors[b.name].shape) for b in p) for p in self.profiles.values()]
        return max((index for index, fit in enumerate(fits) if fit), default=0)

    def named(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        return _named(self.parameters, args, kwargs)

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> "dict[str, torch.Tensor]":
        """Checks a call against what was built, and gives the engine's inputs by name."""
        leaves = flatten_arguments(self.parameters, args, kwargs)
        first: Any = leaves.get(next(iter(self.paths), ""))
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
        if self.absent and hasattr(first, "new_full"):
            absent = {path: value for path, value in self.absent.items() if leaves.get(path) is None}
            leaves |= {path: first.new_full(first.shape, value) for path, value in absent.items()}
        if missing := [path for path in self.paths if path not in leaves]:
            raise InputError(f"input {missing[0]} is missing; the engine takes {', '.join(self.paths)}.")
        values = {name: leaves[path] for path, name in self.paths.items()}
        tensors = {b.name: b.check(values[b.name], self.rules.get(b.name, ())) for b in self.arguments}
        for (name, axis), *others in self.ties:
            for other, its in others:
                if (size := tensors[name].shape[axis]) != tensors[other].shape[its]:
                    raise InputError(
                        f"axis {its} of input {other} is {tensors[other].shape[its]} long, but must be as "
                        f"long as axis {axis} of {name}, which is {size}. Change one of them."
                    )
        return tensors


def flatten_arguments(
    parameters: Sequence[str], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    """The leaves of a call by path, in the order in which ``torch.export`` makes them placeholders."""
    from torch.utils import _pytree as pytree

    return {
        name + pytree.keystr(keys): leaf
        for name, value in _named(parameters, args, kwargs).items()
        for keys, leaf in pytree.tree_flatten_with_path(value)[0]
    }


def _named(parameters: Sequence[str], args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    if len(args) > len(parameters):
        raise InputError(f"got {len(args)} positional arguments, but the model takes {len(parameters)}.")
    named = dict(zip(parameters, args, strict=False))
    if twice := named.keys() & kwargs.keys():
        raise InputError(f"{min(twice)} was given both by position and by name.")
    return named | dict(kwargs)


def to_carrier(x: "torch.Tensor") -> "torch.Tensor":
    import torch

    carrier = getattr(torch, CARRIERS[dtype_name(x.dtype)])
    return (torch.view_as_real(x.resolve_conj()) if x.is_complex() else x).to(carrier)


def from_carrier(x: "torch.Tensor", dtype: str) -> "torch.Tensor":
    import torch

    return (torch.complex(x[..., 0], x[..., 1]) if "complex" in dtype else x).to(getattr(torch, dtype))


def dtype_name(dtype: "torch.dtype") -> str:
    return str(dtype).removeprefix("torch.")

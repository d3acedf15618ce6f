"""Records the TensorRT layers that compute one call of a PyTorch op.

The call runs on fake tensors under a dispatch mode. The mode applies trtquant's rule for the op, or else
PyTorch's decomposition, and does the same for each op that those call, until only emitted layers are left.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.node import map_aggregate
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode_temporarily

from trtquant.backend.symbols import NUMBERS
from trtquant.converters.passes import empty_tensors, emulated_types
from trtquant.converters.passes.rules.registry import RECORDER, RULES, Unsupported, aten, require
from trtquant.converters.passes.rules.shapes import is_static

_MAX_RANK = 8
# The ops that build an empty result with a dynamic shape. Replacing them with zeros would never end.
_MAKE_ZEROS = (aten.zeros.default, aten.expand.default, aten.complex.default, aten._to_copy.default)
_FACTORIES = (aten.arange.default, aten.scalar_tensor.default)
_SHAPE_QUERIES = (aten.sym_size, aten.sym_stride, aten.sym_numel, aten.sym_storage_offset, aten.is_same_size)


@dataclass(eq=False)
class Step:
    """A graph node that has not been added yet.

    Its arguments hold other steps in place of tensors, and sympy expressions in place of dynamic sizes.
    """

    kind: Literal["input", "literal", "folded", "layer", "conversion", "refused"]
    op: Any
    value: Any
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    is_constant: bool = False
    reason: str = ""


class Recorder(TorchDispatchMode):
    """The dispatch mode that collects the steps. Each fake tensor has its step as an attribute."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.steps: list[Step] = []
        self.items: dict[Any, Tensor] = {}
        """For each symbol that came from a call of ``item()``, the tensor that it was read from."""
        self._device = device
        self._active_calls: list[object] = []

    def input(self, value: Tensor, *, is_constant: bool) -> Tensor:
        return self._add(Step("input", None, value, is_constant=is_constant))

    def run(self, op: OpOverload, args: Any, kwargs: Any, out: Any) -> Any:
        """Records the call, and returns the step of its result, or a list of steps for several results."""
        token = RECORDER.set(self)
        try:
            with torch._C._AutoDispatchBelowADInplaceOrView():
                return map_aggregate(self._call(op, args, kwargs, out), _reference)
        finally:
            RECORDER.reset(token)

    def emit(self, op: Any, args: Any, kwargs: Any, shape: Any, dtype: Any, kind: Any = "layer") -> Any:
        """Records a call as it is. ``dtype`` is a tuple for an op with several results."""
        require(
            len(shape) <= _MAX_RANK, f"it needs a tensor with more than {_MAX_RANK} axes, TensorRT's limit"
        )
        # The call must also be correct in PyTorch, because Torch-TensorRT may leave part of the graph there.
        if op in _FACTORIES:
            kwargs = {"dtype": dtype, "device": self._device}
        elif op is aten._to_copy.default:
            kwargs = {"dtype": dtype}
        with _pop_mode_temporarily():
            value = pytree.tree_map(lambda one: torch.empty(shape, dtype=one, device=self._device), dtype)
            return self._record(kind, op, args, kwargs, value)

    def convert(self, op: Any, args: Any, dtype: torch.dtype) -> Any:
        """Records a conversion to or from a dtype that TensorRT lacks."""
        kind = "folded" if all(map(_is_constant, args)) else "conversion"
        return self.emit(op, args, {}, args[0].shape, dtype, kind)

    def unexpanded(self, x: Tensor) -> Tensor:
        """The tensor that ``x`` was expanded from, or ``x`` itself."""
        source: Tensor = vars(x).get("unexpanded", x)
        return source

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.namespace == "prim" or op.overloadpacket in _SHAPE_QUERIES:
            return op(*args, **kwargs)
        if op.overloadpacket is aten.lift_fresh:
            return self._literal(args[0])
        if op._schema.is_mutable:
            return self._in_place(op, args, kwargs)
        if op in empty_tensors.ZEROS:
            op, args, kwargs = empty_tensors.as_zeros(op, args, kwargs)
        if "device" in kwargs and op is not aten._to_copy.default:
            kwargs["device"] = self._device
        result = self._call(op, args, kwargs)
        if op.is_view and isinstance(args[0], Tensor) and (_rule_for(op) or not _is_composite(op)):
            for view in tensors_in(result):
                if view is not args[0]:
                    vars(view)["is_view"] = True
                    vars(args[0]).setdefault("views", []).append(view)
        return result

    def _call(self, op: Any, args: Any, kwargs: Any, out: Any = None) -> Any:
        rule = _rule_for(op)
        if rule is None and out is None and _is_composite(op):
            with self:
                return op.decompose(*args, **kwargs)
        out = self._inferred(op, args, kwargs) if out is None else out
        if all(map(_is_constant, pytree.arg_tree_leaves(*args, **kwargs))) and not _is_random(op):
            return self._record("folded", op, args, kwargs, out)
        try:
            with self._entered(op, args, kwargs):
                result = self._rewritten(op, rule, out, _by_position(op, args, kwargs), args, kwargs)
                result = _each(self._conformed, out, result)
        except Unsupported as error:
            return self._record("refused", op, (), {}, out, str(error))
        return _each(self._bound, out, result)

    def _rewritten(self, op: Any, rule: Any, out: Any, values: list[Any], args: Any, kwargs: Any) -> Any:
        require(
            not _is_random(op) or rule,
            "it draws random numbers. Call model.eval(), or pass them in as an input",
        )
        # If all the results are empty, or all the tensor arguments are, the results are constants.
        if all(_is_empty(x, fixed=op in _MAKE_ZEROS) for x in tensors_in(out)):
            return _each(_zeros, out)
        tensors = tensors_in(values)
        has_symbols = any(isinstance(leaf, NUMBERS) for leaf in pytree.tree_leaves(values))
        if tensors and all(map(_is_empty, tensors)) and not has_symbols:
            return op(*map_aggregate(args, _zeros), **kwargs)
        result = emulated_types.rewritten(op, out, args, kwargs)
        if result is NotImplemented and rule is not None:
            result = rule(out, *values)
        if result is NotImplemented:
            result = _decomposed(op, args, kwargs)
        require(result is not NotImplemented, f"TensorRT has no layer for {op.overloadpacket}")
        return result

    @contextmanager
    def _entered(self, op: Any, args: Any, kwargs: Any) -> Iterator[None]:
        """Refuses a call that is already being rewritten. Some decompositions lead back to their own op."""
        key = op, repr(map_aggregate((args, kwargs), _outline))
        require(key not in self._active_calls, f"TensorRT has no layer for {op.overloadpacket}")
        self._active_calls.append(key)
        try:
            with self:
                yield
        finally:
            self._active_calls.pop()

    def _inferred(self, op: Any, args: Any, kwargs: Any) -> Any:
        """Runs the op on fake tensors, to find the shapes and dtypes of its results."""
        depends = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(op.tags)
        is_plain_index = op is aten.index.Tensor and torch.bool not in [x.dtype for x in tensors_in(args[1])]
        has_size = op is aten.repeat_interleave.Tensor and kwargs.get("output_size") is not None
        require(not depends or is_plain_index or has_size, "one of its sizes depends on the data")
        return op(*args, **kwargs)

    def _conformed(self, like: Tensor, x: Tensor | None) -> Tensor:
        """Casts a rule's result to the dtype that PyTorch gives it.

        A rule may omit a result that inference seldom uses. That result is recorded as refused, which is an
        error only if the graph uses it.
        """
        sizes = zip(like.shape, () if x is None else x.shape, strict=False)
        if x is None or like.ndim != x.ndim or any(a != b for a, b in sizes if is_static(a, b)):
            with _pop_mode_temporarily():
                reason = "the model uses one of its results that is meant only for training"
                refused: Tensor = self._record("refused", None, (), {}, like, reason)
                return refused
        return x if x.dtype == like.dtype else x.to(like.dtype)

    def _bound(self, like: Tensor, x: Tensor) -> Tensor:
        """Gives the result its own tensor object, so that a later in-place write changes no other tensor."""
        result = self._fresh(like, _reference(x))
        if "unexpanded" in vars(x):
            vars(result)["unexpanded"] = vars(x)["unexpanded"]
        return result

    def _in_place(self, op: Any, args: Any, kwargs: Any) -> Tensor:
        """Records an in-place op as its functional variant, and points the target tensor to the new step."""
        target: Tensor = args[0]
        name, _, overload = op.__name__.partition(".")
        functional = getattr(getattr(aten, name.removesuffix("_"), None), overload, None)
        is_own = "is_view" not in vars(target) and _reference(target).kind != "input"
        require(name.endswith("_") and functional and is_own, "its decomposition writes into a view")
        with self:
            result = functional(*args, **kwargs).to(target.dtype)  # type: ignore[misc]
        require(result.ndim == target.ndim, "its decomposition changes a shape in place")
        _forget_views(target)
        vars(target).pop("unexpanded", None)
        vars(target)["step"] = _reference(result)
        return target

    def _literal(self, x: Tensor) -> Tensor:
        real = x.constant if isinstance(x, FakeTensor) else x
        require(real is not None, "its decomposition uses a constant tensor whose values are not available")
        return self._add(Step("literal", real, x, is_constant=True))

    def _record(self, kind: Any, op: Any, args: Any, kwargs: Any, value: Any, reason: str = "") -> Any:
        source = args[0] if op is aten.expand.default else None
        args, kwargs = map_aggregate((tuple(args), kwargs), _reference)
        step = Step(kind, op, value, args, dict(kwargs), kind == "folded", reason)
        if isinstance(value, Tensor):
            result = self._add(step)
            if source is not None:
                inner = self.unexpanded(source)
                vars(result)["unexpanded"] = self._fresh(inner, _reference(inner))
            return result
        self.steps.append(step)
        if not isinstance(value, tuple | list):
            raise Unsupported("it turns a tensor into a Python number")
        parts = [
            Step(kind, None, part, (step, i), {}, step.is_constant, reason) for i, part in enumerate(value)
        ]
        return [None if part.value is None else self._add(part) for part in parts]

    def _add(self, step: Step) -> Tensor:
        self.steps.append(step)
        return self._fresh(step.value, step)

    def _fresh(self, like: Tensor, step: Step) -> Tensor:
        """A new fake tensor for the step. It is contiguous, because tensors in a network have no strides."""
        result = torch.empty(like.shape, dtype=like.dtype, device=self._device)
        vars(result)["step"] = step
        return result


def _reference(argument: Any) -> Any:
    """How a step holds an argument: a tensor as its step, and a dynamic size as its expression."""
    if isinstance(argument, Tensor):
        require("step" in vars(argument), "its decomposition reads a view of a tensor that it has changed")
        return vars(argument)["step"]
    if isinstance(argument, torch.SymInt):
        return argument.node.expr if argument.node.expr.free_symbols else int(argument.node.expr)
    return argument


def _forget_views(x: Tensor) -> None:
    for view in vars(x).pop("views", ()):
        vars(view).pop("step", None)
        _forget_views(view)


def tensors_in(values: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(values) if isinstance(leaf, Tensor)]


def _each(function: Callable[..., Tensor], out: Any, *results: Any) -> Any:
    if isinstance(out, Tensor):
        return function(out, *results)
    require(isinstance(out, tuple | list), "it turns a tensor into a Python number")
    return [None if parts[0] is None else function(*parts) for parts in zip(out, *results, strict=True)]


def _outline(argument: Any) -> Any:
    return (argument.dtype, *argument.shape) if isinstance(argument, Tensor) else argument


def _is_constant(argument: Any) -> bool:
    if isinstance(argument, Tensor):
        return bool(_reference(argument).is_constant)
    return not isinstance(argument, NUMBERS)


def _is_empty(x: Tensor, *, fixed: bool = True) -> bool:
    known = [size for size in x.shape if isinstance(size, int)]
    return 0 in known and (len(known) == x.ndim or not fixed)


def _zeros(argument: Any) -> Any:
    return torch.zeros(argument.shape, dtype=argument.dtype) if isinstance(argument, Tensor) else argument


def _rule_for(op: OpOverload) -> Any:
    return RULES.get(op) or RULES.get(op.overloadpacket)


def _is_random(op: OpOverload) -> bool:
    return torch.Tag.nondeterministic_seeded in op.tags


def _is_composite(op: OpOverload) -> bool:
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    return key in op.py_kernels or bool(op.has_kernel_for_dispatch_key(key))


def _by_position(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    rest = op._schema.arguments[len(args) :]
    return [*args, *(kwargs.get(argument.name, argument.default_value) for argument in rest)]


def _decomposed(op: Any, args: Any, kwargs: Any) -> Any:
    if op.namespace == "prims":
        return op.impl_aten(*args, **kwargs) if hasattr(op, "impl_aten") else NotImplemented
    if op in decomposition_table:
        return decomposition_table[op](*args, **kwargs)
    return op.decompose(*args, **kwargs)

"""``Net``: shorthands for adding TensorRT layers. Its methods take tensors and return the layer's output."""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeAlias, TypeVar

import torch
from torch import Tensor

from trtquant.backend.context import current_node, device_target, keep_alive, operand_inputs, shared
from trtquant.backend.torch_trt import get_trt_tensor, trt
from trtquant.core.errors import InputError
from trtquant.ops.forms import Forms

ITensor: TypeAlias = Any
"""A ``tensorrt.ITensor``."""
DataType: TypeAlias = Any
"""A ``tensorrt.DataType``."""
T = TypeVar("T")

FLOAT_TYPES = {torch.float32: trt.float32, torch.float16: trt.float16, torch.bfloat16: trt.bfloat16}
TYPES = FLOAT_TYPES | {
    torch.int64: trt.int64,
    torch.int32: trt.int32,
    torch.int8: trt.int8,
    torch.uint8: trt.uint8,
    torch.bool: trt.bool,
}
TORCH_FLOATS = {tensorrt: pytorch for pytorch, tensorrt in FLOAT_TYPES.items()}


class Net:
    """Adds the layers for one graph node. Each call of a converter makes its own ``Net``."""

    def __init__(self, ctx: Any, name: str) -> None:
        self.settings = ctx.compilation_settings
        if not self.settings.immutable_weights:
            raise InputError(
                "Torch-TensorRT cannot refit packed weights or their scales, and its engine cache relies on "
                "refitting. Compile with immutable_weights=True."
            )
        self._ctx, self._name = ctx, name
        self.node = current_node(ctx)
        """The graph node that is being converted."""
        self.last: Any = None
        """The layer that was added last."""
        self.metadata = ""
        """A tag for every layer that is added from now on. The builder's log shows it on their kernels."""

    @property
    def forms(self) -> Forms:
        """The forms that this network may hold."""
        return self.once(None, "forms", lambda: Forms.of(device_target(self.settings), self.node.graph))

    def add(
        self, kind: str, *arguments: Any, inputs: dict[int, ITensor | None] | None = None, **attributes: Any
    ) -> ITensor:
        """Calls the network's ``add_<kind>``. ``inputs`` has any tensors for ``set_input``, by position."""
        self.last = getattr(self._ctx.net, f"add_{kind}")(*arguments)
        self.last.name = f"{self._name}:{kind}{self._ctx.net.num_layers}"
        for attribute, value in {"metadata": self.metadata, **attributes}.items():
            setattr(self.last, attribute, value)
        for position, tensor in (inputs or {}).items():
            if tensor is not None:
                self.last.set_input(position, tensor)
        return self.last.get_output(0)

    def once(self, source: ITensor, key: Hashable, make: Callable[[], T]) -> T:
        """Calls ``make`` once for each tensor and key in the whole network, so nodes share its result."""
        made = shared(self._ctx)
        if (id(source), key) not in made:
            made[id(source), key] = source, make()
        result: T = made[id(source), key][1]
        return result

    def tensor(self, value: Tensor | ITensor) -> ITensor:
        """An operand as a TensorRT tensor. Constant folding may have turned it into a PyTorch tensor."""
        return get_trt_tensor(self._ctx, value, f"{self._name}:operand{self._ctx.net.num_layers}")

    def constant(self, data: Tensor, dtype: DataType, shape: Sequence[int]) -> ITensor:
        """A constant that reads the bytes of ``data`` as ``dtype``. The network only points to them.

        For an operand, which is a meta tensor, this is an input of the network instead.
        """
        if data.is_meta:
            return operand_inputs(self._ctx).read(data, dtype, shape, math.prod(shape))
        data = data.cpu().contiguous()
        keep_alive(self._ctx, data)
        return self.add("constant", tuple(shape), trt.Weights(dtype, data.data_ptr(), math.prod(shape)))

    def literal(self, values: Tensor) -> ITensor:
        """A constant with the tensor's own type and shape."""
        return self.constant(values, TYPES[values.dtype], values.shape)

    def floats(self, values: Tensor | float, *shape: int) -> ITensor:
        return self.constant(torch.as_tensor(values, dtype=torch.float32), trt.float32, shape)

    def floats_as(self, values: Tensor, dtype: DataType, *shape: int) -> ITensor:
        """A constant of the float type ``dtype``. A single value gets a shape of ones, so it broadcasts.

        A tensor of int8 values stays one byte a value in the plan, if the network may dequantize INT8.
        """
        shape = (1,) * len(shape) if values.numel() == 1 else shape
        if values.is_meta:
            return self.cast(self.constant(values, TYPES[values.dtype], shape), dtype)
        if values.dtype == torch.int8 and values.numel() > 1 and self.forms.has_int8:
            return self.dequantize(self.constant(values, trt.int8, shape), self.floats(1.0), dtype)
        return self.constant(values.to(TORCH_FLOATS[dtype]), dtype, shape)

    def cast(self, x: ITensor, dtype: DataType) -> ITensor:
        return x if x.dtype == dtype else self.add("cast", x, dtype)

    def unary(self, op: str, x: ITensor) -> ITensor:
        return self.add("unary", x, getattr(trt.UnaryOperation, op))

    def binary(self, op: str, a: ITensor, b: ITensor | float) -> ITensor:
        """``op`` names a ``trt.ElementWiseOperation``. A Python number becomes a float32 constant."""
        b = self.floats(b, *[1] * len(a.shape)) if isinstance(b, int | float) else b
        return self.add("elementwise", a, b, getattr(trt.ElementWiseOperation, op))

    def multiply(self, a: ITensor, b: ITensor | float) -> ITensor:
        return self.binary("PROD", a, b)

    def plus(self, a: ITensor, b: ITensor) -> ITensor:
        return self.binary("SUM", a, b)

    def reduce(self, op: str, x: ITensor, axes: Iterable[int], *, keep: bool = True) -> ITensor:
        return self.add("reduce", x, getattr(trt.ReduceOperation, op), sum(1 << axis for axis in axes), keep)

    def times_transposed(self, a: ITensor, b: ITensor, **attributes: Any) -> ITensor:
        plain, transposed = trt.MatrixOperation.NONE, trt.MatrixOperation.TRANSPOSE
        return self.add("matrix_multiply", a, plain, b, transposed, **attributes)

    def no_op(self, x: ITensor) -> ITensor:
        """A leaky ReLU of slope 1. The builder moves no reshape, slice or transpose across this layer."""
        return self.add("activation", x, trt.ActivationType.LEAKY_RELU, alpha=1.0)

    def copy(self, x: ITensor) -> ITensor:
        """A maximum over a new axis of size 1: a copy that the builder neither removes nor sees through."""
        rank = len(x.shape)
        return self.reduce("MAX", self.add("shuffle", x, reshape_dims=(*[0] * rank, 1)), [rank], keep=False)

    def dequantize(
        self, codes: ITensor, scales: ITensor, dtype: DataType = trt.float32, **how: Any
    ) -> ITensor:
        """``how`` is ``axis=`` or ``block_shape=``, or nothing for a single scale."""
        return self.add("dequantize", codes, scales, dtype, **how)

    def reshape(self, x: ITensor, *shape: int) -> ITensor:
        """Adds no layer if ``x`` already has this shape. A size of -1 matches any size."""
        same = len(x.shape) == len(shape) and all(n in (-1, m) for m, n in zip(x.shape, shape, strict=True))
        return x if same else self.add("shuffle", x, reshape_dims=shape)

    def with_rank(self, x: ITensor, rank: int) -> ITensor:
        """Adds leading axes of size 1, because TensorRT broadcasts only between tensors of equal rank."""
        missing = rank - len(x.shape)
        return self.add("unsqueeze", x, self.literal(torch.arange(missing).int())) if missing else x

    def unflatten_rows(self, rows: ITensor, like: ITensor, columns: int) -> ITensor:
        """Reshapes a matrix so that it has the leading axes of ``like``, followed by ``columns``."""
        leading = tuple(like.shape)[:-1]
        if leading.count(-1) <= 1:
            return self.reshape(rows, *leading, columns)
        shape = self.once(like, ("shape", columns), lambda: self._with_last_size(like, columns))
        return self.add("shuffle", rows, inputs={1: shape})

    def resize_columns(self, x: ITensor, columns: int) -> ITensor:
        """Crops a matrix to this many columns, or pads it with columns of zeros."""
        height, width = x.shape
        if width == columns:
            return x
        mode = trt.SampleMode.FILL if columns > width else trt.SampleMode.STRICT_BOUNDS
        shape = self._with_last_size(x, columns) if height == -1 else None
        return self.add("slice", x, (0, 0), (max(height, 1), columns), (1, 1), mode=mode, inputs={2: shape})

    def flat_slice(self, x: ITensor, start: int, count: int) -> ITensor:
        """``x.flatten()[start : start + count]`` as a matrix of one row. The shape must be static."""
        row = self.reshape(x, 1, math.prod(x.shape))
        if start:
            return self.add("slice", row, (0, start), (1, count), (1, 1))
        return self.resize_columns(row, count)

    def size(self, value: int | ITensor) -> ITensor:
        """A size as a shape tensor with one element."""
        if isinstance(value, int):
            return self.literal(torch.tensor([value]))
        return self.reshape(self.cast(value, trt.int64), 1)

    def axis_size(self, x: ITensor, axis: int) -> int | ITensor:
        if x.shape[axis] != -1:
            return int(x.shape[axis])
        return self.once(x, axis, lambda: self.add("slice", self.add("shape", x), (axis,), (1,), (1,)))

    def shape(self, sizes: Sequence[int | ITensor]) -> ITensor:
        """A shape tensor. Equal sizes give the same tensor, so the builder knows that the shapes match."""
        if len(sizes) == 1:
            return self.size(sizes[0])
        key = tuple(size if isinstance(size, int) else ("tensor", id(size)) for size in sizes)
        # The sizes are stored with the result to keep them alive, because the key holds their ids.
        made = self.once(
            None, key, lambda: (sizes, self.add("concatenation", [*map(self.size, sizes)], axis=0))
        )
        return made[1]

    def _with_last_size(self, x: ITensor, size: int) -> ITensor:
        leading = self.add("slice", self.add("shape", x), (0,), (len(x.shape) - 1,), (1,))
        return self.add("concatenation", [leading, self.size(size)], axis=0)

"""Shorthands for adding layers to the network, on tensors in and tensors out."""

import math
import warnings
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeAlias, TypeVar

import torch
from torch import Tensor

from trtquant.backend.context import keep_alive, shared
from trtquant.backend.torch_trt import get_trt_tensor, trt
from trtquant.errors import InputError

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
    """The layers of one graph node."""

    def __init__(self, ctx: Any, name: str) -> None:
        self.settings = ctx.compilation_settings
        if not self.settings.immutable_weights:
            raise InputError(
                "Torch-TensorRT cannot refit packed weights or their scales, and its engine cache relies on "
                "refitting. Compile with immutable_weights=True."
            )
        if self.settings.max_aux_streams is None:
            warnings.warn(
                "max_aux_streams is unset, so each layer may get scratch memory of its own. "
                "Pass **trtquant.settings() to torch_tensorrt.compile.",
                stacklevel=1,
            )
        self._ctx, self._name = ctx, name
        self.shares_kernels = False
        self.last: Any = None
        """The layer added last."""
        self.metadata = ""
        """Goes on each layer from here on, and from there into the builder's log."""

    def add(self, kind: str, *arguments: Any, **attributes: Any) -> ITensor:
        self.last = getattr(self._ctx.net, f"add_{kind}")(*arguments)
        self.last.name = f"{self._name}:{kind}{self._ctx.net.num_layers}"
        for attribute, value in {"metadata": self.metadata, **attributes}.items():
            setattr(self.last, attribute, value)
        return self.last.get_output(0)

    def once(self, source: ITensor, key: Hashable, make: Callable[[], T]) -> T:
        """What another node has made of the same tensor under the same key, if one has."""
        made = shared(self._ctx)
        if (id(source), key) not in made:
            made[id(source), key] = source, make()
        result: T = made[id(source), key][1]
        return result

    def tensor(self, value: Tensor | ITensor) -> ITensor:
        """An operand that may have been folded to a constant."""
        return get_trt_tensor(self._ctx, value, f"{self._name}:operand{self._ctx.net.num_layers}")

    def constant(self, data: Tensor, dtype: DataType, shape: Sequence[int]) -> ITensor:
        """Hands the bytes over as they are. The network keeps only a pointer to them."""
        data = data.cpu().contiguous()
        keep_alive(self._ctx, data)
        return self.add("constant", tuple(shape), trt.Weights(dtype, data.data_ptr(), math.prod(shape)))

    def floats(self, values: Tensor | float, *shape: int) -> ITensor:
        return self.constant(torch.as_tensor(values, dtype=torch.float32), trt.float32, shape)

    def spread(self, values: Tensor, dtype: DataType, *shape: int) -> ITensor:
        """As floats of this type, of which one fills any shape. Many integers stay bytes in the plan."""
        shape = (1,) * len(shape) if values.numel() == 1 else shape
        if values.dtype == torch.int8 and values.numel() > 1:
            return self.dequantize(self.constant(values, trt.int8, shape), self.floats(1.0), dtype)
        return self.constant(values.to(TORCH_FLOATS[dtype]), dtype, shape)

    def cast(self, x: ITensor, dtype: DataType) -> ITensor:
        return x if x.dtype == dtype else self.add("cast", x, dtype)

    def binary(self, op: str, a: ITensor, b: ITensor | float) -> ITensor:
        """``op`` names a ``trt.ElementWiseOperation``. A number stands for a float32."""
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

    def barrier(self, x: ITensor) -> ITensor:
        """Changes no value, but the builder moves no reshape, slice or transpose across it."""
        return self.add("activation", x, trt.ActivationType.LEAKY_RELU, alpha=1.0)

    def copy(self, x: ITensor) -> ITensor:
        """The greatest of one value, which the builder neither drops nor looks through."""
        rank = len(x.shape)
        return self.reduce("MAX", self.add("shuffle", x, reshape_dims=(*[0] * rank, 1)), [rank], keep=False)

    def dequantize(
        self, codes: ITensor, scales: ITensor, dtype: DataType = trt.float32, **how: Any
    ) -> ITensor:
        """``how`` is ``axis=`` or ``block_shape=``, or nothing for a single scale."""
        return self.add("dequantize", codes, scales, dtype, **how)

    def reshape(self, x: ITensor, *shape: int) -> ITensor:
        """The tensor itself if it has that shape, for which -1 stands for any one size."""
        same = len(x.shape) == len(shape) and all(n in (-1, m) for m, n in zip(x.shape, shape, strict=True))
        return x if same else self.add("shuffle", x, reshape_dims=shape)

    def unflatten_rows(self, rows: ITensor, like: ITensor, columns: int) -> ITensor:
        """Gives a matrix the leading axes of ``like``."""
        leading = tuple(like.shape)[:-1]
        if leading.count(-1) <= 1:
            return self.reshape(rows, *leading, columns)
        shape = self.once(like, ("shape", columns), lambda: self._with_last_size(like, columns))
        result = self.add("shuffle", rows)
        self.last.set_input(1, shape)
        return result

    def resize_columns(self, x: ITensor, columns: int) -> ITensor:
        """Crops a matrix's rows, or pads them with zeros."""
        height, width = x.shape
        if width == columns:
            return x
        mode = trt.SampleMode.FILL if columns > width else trt.SampleMode.STRICT_BOUNDS
        shape = self._with_last_size(x, columns) if height == -1 else None
        result = self.add("slice", x, (0, 0), (max(height, 1), columns), (1, 1), mode=mode)
        if shape is not None:
            self.last.set_input(2, shape)
        return result

    def span(self, x: ITensor, start: int, count: int) -> ITensor:
        """Part of a tensor of static shape, flat and as a single row."""
        row = self.reshape(x, 1, math.prod(x.shape))
        return (
            self.add("slice", row, (0, start), (1, count), (1, 1))
            if start
            else self.resize_columns(row, count)
        )

    def size(self, value: int | ITensor) -> ITensor:
        """As a shape of one axis."""
        if isinstance(value, int):
            return self.constant(torch.tensor([value], dtype=torch.int64), trt.int64, (1,))
        return self.reshape(self.cast(value, trt.int64), 1)

    def axis_size(self, x: ITensor, axis: int) -> int | ITensor:
        if x.shape[axis] != -1:
            return int(x.shape[axis])
        return self.once(x, axis, lambda: self.add("slice", self.add("shape", x), (axis,), (1,), (1,)))

    def shape(self, sizes: Sequence[int | ITensor]) -> ITensor:
        """Layers that have the same sizes share it, which tells the builder that they are the same."""
        if len(sizes) == 1:
            return self.size(sizes[0])
        key = tuple(size if isinstance(size, int) else ("tensor", id(size)) for size in sizes)
        made = self.once(
            None, key, lambda: (sizes, self.add("concatenation", [*map(self.size, sizes)], axis=0))
        )
        return made[1]

    def narrow(self, x: ITensor, axis: int, start: ITensor, size: ITensor) -> ITensor:
        result = self.add("slice", x, (0,), (1,), (1,), axes=(axis,))
        self.last.set_input(1, start)
        self.last.set_input(2, size)
        return result

    def _with_last_size(self, x: ITensor, size: int) -> ITensor:
        leading = self.add("slice", self.add("shape", x), (0,), (len(x.shape) - 1,), (1,))
        return self.add("concatenation", [leading, self.size(size)], axis=0)

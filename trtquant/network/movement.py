"""Simulates the layers that create, move or cast values."""

import torch
from torch import Tensor

from trtquant.network.layers import Dims, Weights
from trtquant.network.values import TORCH_TYPES, Data, from_weights, only, require, same_rank, same_type


def _sizes(dynamic: Tensor | None, static: Dims | None) -> list[int]:
    """A layer's optional input overrides the attribute that has the same meaning."""
    require(dynamic is not None or static is not None, "a size is given neither as input nor as attribute")
    return list(static or ()) if dynamic is None else dynamic.reshape(-1).tolist()


def constant(*, shape: Dims, weights: Weights) -> Data:
    return from_weights(weights, shape)


def identity(x: Tensor) -> Tensor:
    return x


def cast(x: Tensor, *, to_type: str) -> Tensor:
    only("to_type", to_type, *TORCH_TYPES)
    return x.to(TORCH_TYPES[to_type])


def shape(x: Tensor) -> Tensor:
    return torch.tensor(x.shape, dtype=torch.int64)


def shuffle(
    x: Tensor,
    new_shape: Tensor | None = None,
    *,
    first_transpose: Dims,
    reshape_dims: Dims | None,
    second_transpose: Dims,
    zero_is_placeholder: bool,
) -> Tensor:
    x = x.permute(first_transpose[: x.ndim])
    if new_shape is not None or reshape_dims is not None:
        sizes = _sizes(new_shape, reshape_dims)
        x = x.reshape([x.shape[i] if n == 0 and zero_is_placeholder else n for i, n in enumerate(sizes)])
    return x.permute(second_transpose[: x.ndim])


def squeeze(x: Tensor, axes: Tensor) -> Tensor:
    dims = _sizes(axes, None)
    require(all(x.shape[axis] == 1 for axis in dims), "only an axis of length 1 can be removed")
    return x.squeeze(dims)


def unsqueeze(x: Tensor, axes: Tensor) -> Tensor:
    rank = x.ndim + axes.numel()
    for axis in sorted(axis % rank for axis in _sizes(axes, None)):
        x = x.unsqueeze(axis)
    return x


def concatenation(*parts: Tensor, axis: int) -> Tensor:
    same_type(*parts)
    same_rank(*parts)
    return torch.cat(parts, axis)


def select(condition: Tensor, then: Tensor, otherwise: Tensor) -> Tensor:
    same_type(then, otherwise)
    same_rank(condition, then, otherwise)
    return torch.where(condition, then, otherwise)


def slice_(
    x: Tensor,
    start_input: Tensor | None = None,
    size_input: Tensor | None = None,
    stride_input: Tensor | None = None,
    fill_value: Tensor | None = None,
    axes_input: Tensor | None = None,
    *,
    start: Dims | None,
    shape: Dims | None,
    stride: Dims | None,
    axes: Dims | None,
    mode: str,
) -> Tensor:
    dims = _sizes(axes_input, axes or tuple(range(x.ndim)))
    windows = (_sizes(start_input, start), _sizes(size_input, shape), _sizes(stride_input, stride))
    for axis, first, size, step in zip(dims, *windows, strict=True):
        length = x.shape[axis]
        if (first, size, step) == (0, length, 1):
            continue
        index = first + step * torch.arange(size)
        outside = (index < 0) | (index >= length)
        require(
            mode != "STRICT_BOUNDS" or not outside.any(), f"it reads outside axis {axis}, of length {length}"
        )
        if mode == "REFLECT":
            index = length - 1 - (index % max(2 * length - 2, 1) - length + 1).abs()
        x = x.index_select(axis, index % length if mode == "WRAP" else index.clamp(0, length - 1))
        if mode == "FILL":
            x.index_fill_(axis, outside.nonzero().flatten(), 0 if fill_value is None else fill_value.item())
    return x


def gather(data: Tensor, index: Tensor, *, axis: int, mode: str, num_elementwise_dims: int) -> Tensor:
    only("num_elementwise_dims", num_elementwise_dims, 0)
    require(index.dtype in (torch.int32, torch.int64), "its indices must be 32- or 64-bit integers")
    if mode == "ND":
        return data[index.long().unbind(-1)]
    length = data.shape[axis]
    low, high = (int(end) for end in index.aminmax()) if index.numel() else (0, 0)
    require(
        -length <= low and high < length,
        f"its indices {low} to {high} are outside an axis of length {length}",
    )
    index = index % length if low < 0 else index
    if mode == "ELEMENT":
        return data.gather(axis, index.long())
    picked = data.index_select(axis, index.reshape(-1))
    return picked.reshape((*data.shape[:axis], *index.shape, *data.shape[axis + 1 :]))


def scatter(data: Tensor, index: Tensor, updates: Tensor, *, mode: str, axis: int) -> Tensor:
    same_type(data, updates)
    if mode == "ND":
        return data.index_put(index.long().unbind(-1), updates)
    return data.scatter(axis, torch.where(index < 0, index + data.shape[axis], index).long(), updates)


def kv_cache_update(
    cache: Tensor, new: Tensor, starts: Tensor, *, cache_mode: str, update_form: str, update_lengths: object
) -> Tensor:
    """Writes into the cache in place, as the engine does."""
    only("form", (cache_mode, update_form, update_lengths), ("LINEAR", "PADDED_BHND", None))
    same_type(cache, new)
    require(len(cache) == len(new) == len(starts), "its inputs must have the same batch size")
    for row, start in enumerate(starts.tolist()):
        require(
            0 <= start <= cache.shape[2] - new.shape[2], f"it writes outside the cache, starting at {start}"
        )
        cache[row, :, start : start + new.shape[2]] = new[row]
    return cache


def fill(
    shape_input: Tensor | None = None,
    start: Tensor | None = None,
    steps: Tensor | None = None,
    *,
    operation: str,
    shape: Dims | None,
    alpha: float,
    beta: float,
    to_type: str,
) -> Tensor:
    """``start + sum(index[axis] * steps[axis])``."""
    only("operation", operation, "LINSPACE")
    sizes = _sizes(shape_input, shape)
    exact = torch.float64 if TORCH_TYPES[to_type].is_floating_point else torch.int64
    result = torch.full(sizes, alpha if start is None else start.item(), dtype=exact)
    for axis, step in enumerate([beta] if steps is None else steps.reshape(-1).tolist()):
        index = torch.arange(sizes[axis], dtype=exact).reshape(-1, *[1] * (len(sizes) - axis - 1))
        result += (index * step).to(exact)
    return result.to(TORCH_TYPES[to_type])

"""Writes a quantized checkpoint of random values for any model, as fast as the disk takes it.

The codes are slices of one pool of random bytes, so a file of any size needs little memory. The scales give
each weight the spread of a freshly initialized one, so that the model computes finite values.
"""

import functools
import json
import math
import random
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

FORMATS = ("nf4", "fp8", "int8", "nvfp4")
"""NF4 has bitsandbytes' keys and nested scales. The rest are ComfyUI's, whose INT8 is rotated."""
_POOL = 1 << 24
_SPREAD = 32
"""The standard deviation of 8-bit codes."""
_TYPES = {
    torch.float32: "F32",
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.int8: "I8",
    torch.uint8: "U8",
}
"""In the order in which safetensors writes them, which keeps every tensor aligned."""


@dataclass(frozen=True)
class Codes:
    """Stands for a tensor of random bytes."""

    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def nbytes(self):
        return math.prod(self.shape)

    def write(self, file):
        for start in range(0, self.nbytes, _POOL):
            offset = random.randrange(_POOL)
            file.write(_pool(self.dtype)[offset : offset + min(_POOL, self.nbytes - start)])


def write(model, format, path: Path, seed=0, *, keeps_codes=False):
    """``model`` may be on the meta device. Returns the number of its quantized weights.

    With ``keeps_codes``, an existing file becomes another checkpoint: every scale, bias and norm is replaced.
    """
    torch.manual_seed(seed)
    tensors, weights = {}, 0
    for name, module in model.named_modules():
        own = {
            key: _dense(key, like) for key, like in module.named_parameters(recurse=False) if like.ndim < 2
        }
        if isinstance(module, nn.Linear):
            own |= _LAYERS[format](module.weight)
            weights += module.weight.numel()
        tensors |= {f"{name}.{key}": value for key, value in own.items()}
    tensors = dict(sorted(tensors.items(), key=lambda item: list(_TYPES).index(item[1].dtype)))
    unfinished = path.with_suffix(".unfinished")
    with (path.replace(unfinished) if keeps_codes else unfinished).open(
        "r+b" if keeps_codes else "wb"
    ) as file:
        file.write(_header(tensors))
        for tensor in tensors.values():
            if not isinstance(tensor, Codes):
                file.write(tensor.reshape(-1).view(torch.uint8).numpy())
            elif keeps_codes:
                file.seek(tensor.nbytes, 1)
            else:
                tensor.write(file)
    unfinished.replace(path)
    return weights


def _header(tensors):
    entries, end = {}, 0
    for key, tensor in tensors.items():
        start, end = end, end + tensor.nbytes
        entries[key] = {"dtype": _TYPES[tensor.dtype], "shape": tensor.shape, "data_offsets": [start, end]}
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


@functools.cache
def _pool(dtype):
    if dtype == torch.uint8:
        return memoryview(random.randbytes(2 * _POOL))
    values = torch.randn(_POOL // 16, generator=torch.Generator().manual_seed(0))
    codes = (values * _SPREAD).clamp(-127, 127).to(dtype).view(torch.uint8)
    return memoryview(codes.repeat(32).numpy())


def _dense(key, like):
    return (torch.randn(like.shape) / 10 + (key == "weight")).to(like.dtype)


def _near(value, *shape):
    return value * (0.75 + torch.rand(shape) / 2)


def _json(**fields):
    return torch.tensor(list(json.dumps(fields).encode()), dtype=torch.uint8)


@functools.cache
def _nf4_tables():
    from bitsandbytes import functional

    return functional.get_4bit_type("nf4", device="cpu"), functional.create_dynamic_map()


def _nf4(like):
    blocks, absmax, (table, nested_table) = like.numel() // 64, 2 * like.shape[1] ** -0.5, _nf4_tables()
    state = {"quant_type": "nf4", "blocksize": 64, "dtype": str(like.dtype).removeprefix("torch.")}
    nested = {"nested_blocksize": 256, "nested_dtype": "float32", "nested_offset": absmax}
    return {
        "weight": Codes(torch.uint8, (32 * blocks, 1)),
        "weight.absmax": Codes(torch.uint8, (blocks,)),
        "weight.quant_map": table,
        "weight.nested_absmax": _near(absmax / 2, -(-blocks // 256)),
        "weight.nested_quant_map": nested_table,
        "weight.quant_state.bitsandbytes__nf4": _json(**state, shape=like.shape, **nested),
    }


def _fp8(like):
    return {
        "weight": Codes(torch.float8_e4m3fn, like.shape),
        "weight_scale": _near(like.shape[1] ** -0.5 / _SPREAD),
        "input_scale": _near(0.1),
        "comfy_quant": _json(format="float8_e4m3fn"),
    }


def _int8(like):
    rows, columns = like.shape
    return {
        "weight": Codes(torch.int8, like.shape),
        "weight_scale": _near(columns**-0.5 / _SPREAD, rows, 1),
        "comfy_quant": _json(format="int8_tensorwise", convrot=columns % 256 == 0, convrot_groupsize=256),
    }


def _nvfp4(like):
    rows, columns = like.shape
    return {
        "weight": Codes(torch.uint8, (rows, columns // 2)),
        "weight_scale": _near(256, rows + -rows % 128, columns // 16).to(torch.float8_e4m3fn),
        "weight_scale_2": _near(columns**-0.5 / (3 * 256)),
        "input_scale": _near(0.02),
        "comfy_quant": _json(format="nvfp4"),
    }


_LAYERS = dict(zip(FORMATS, (_nf4, _fp8, _int8, _nvfp4), strict=True))

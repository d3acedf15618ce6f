"""``--input [NAME=]SHAPE[:DTYPE]``, such as ``input_ids=1..4x1..512:int64``."""

import math
import re
from dataclasses import dataclass

from trtquant.errors import InputError

ELEMENT_LIMIT = 2**31 - 1
"""TensorRT's limit on one tensor."""

_USUAL_SIZE = 128
_DTYPES = {
    **{name: name for name in ("float32", "float16", "bfloat16", "int64", "int32", "int8", "uint8", "bool")},
    "fp32": "float32",
    "float": "float32",
    "fp16": "float16",
    "half": "float16",
    "bf16": "bfloat16",
    "long": "int64",
}


@dataclass(frozen=True)
class Axis:
    low: int
    usual: int
    high: int

    @classmethod
    def of(cls, low: int, usual: int, high: int) -> "Axis":
        """Export takes an example size of 1 for a fixed one."""
        return cls(low, max(usual, 2) if low < high else usual, high)


@dataclass(frozen=True)
class InputSpec:
    name: str | None
    axes: tuple[Axis, ...]
    dtype: str | None

    @classmethod
    def parse(cls, text: str) -> "InputSpec":
        def wrong(cause: str) -> InputError:
            return InputError(
                f"--input {text!r}: {cause}. Write [NAME=]SHAPE[:DTYPE], such as "
                "input_ids=1..4x1..512:int64; an axis is SIZE, MIN..MAX or MIN..USUAL..MAX."
            )

        match = re.fullmatch(r"(?:(\w+)[=:](?=\d))?([\d.x,*]+)(?::(?:torch\.)?(\w+))?", "".join(text.split()))
        if match is None:
            raise wrong("it is not an input's shape")
        name, shape, dtype = match.groups()
        if dtype is not None and dtype.lower() not in _DTYPES:
            raise wrong(f"{dtype} is not one of {', '.join(dict.fromkeys(_DTYPES.values()))}")
        axes: list[Axis] = []
        for axis in re.split(r"[^\d.]", shape):
            if not re.fullmatch(r"[0-9]{1,10}(\.\.[0-9]{1,10}){0,2}", axis):
                raise wrong(f"{axis!r} is not an axis")
            sizes = [int(size) for size in axis.split("..")]
            if sizes != sorted(sizes) or sizes[0] < 1:
                raise wrong(f"the sizes in {axis} must be 1 or more, and rise")
            low, high = sizes[0], sizes[-1]
            usual = sizes[1] if len(sizes) == 3 else min(high, max(low, _USUAL_SIZE if axes else 1))
            axes.append(Axis.of(low, usual, high))
        if math.prod(axis.high for axis in axes) > ELEMENT_LIMIT:
            raise wrong(f"a tensor holds at most {ELEMENT_LIMIT} elements")
        return cls(name, tuple(axes), dtype and _DTYPES[dtype.lower()])

"""Parses ``--input [NAME=]SHAPE[:DTYPE]``, such as ``input_ids=1..4x1..512:int64``."""

import math
import re
from dataclasses import dataclass

from trtquant.core.errors import InputError
from trtquant.core.sizes import ELEMENT_LIMIT, SizeRange

_USUAL_SIZE = 128
_TIMES = "xX*\N{MULTIPLICATION SIGN}"
_SPEC = re.compile(rf"(?:(\w+) ?[=:] ?(?=[\d\[(]))?[\[(]?([\d., {_TIMES}]+)[\])]?(?: ?: ?(?:torch\.)?(\w+))?")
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
class InputSpec:
    name: str | None
    axes: tuple[SizeRange, ...]
    dtype: str | None

    @classmethod
    def parse(cls, text: str) -> "InputSpec":
        def wrong(cause: str) -> InputError:
            return InputError(
                f"--input {text!r}: {cause}. Write [NAME=]SHAPE[:DTYPE], such as "
                "input_ids=1..4x1..512:int64; an axis is SIZE, MIN..MAX or MIN..USUAL..MAX."
            )

        if (match := _SPEC.fullmatch(" ".join(text.split()))) is None:
            raise wrong("it cannot be parsed")
        name, shape, dtype = match.groups()
        if re.search(r"\d \d", shape):
            raise wrong("two numbers with a space between them could be one size or two")
        if "," in shape and re.search(rf"[{_TIMES}]|,0", shape):
            raise wrong("a comma here could separate two axes or group the digits of one size")
        if dtype is not None and dtype.lower() not in _DTYPES:
            raise wrong(f"{dtype} is not one of {', '.join(dict.fromkeys(_DTYPES.values()))}")
        try:
            parts = enumerate(re.split(f"[,{_TIMES}]", shape))
            axes = [SizeRange.of(axis.strip(), _USUAL_SIZE if i else 1) for i, axis in parts]
        except ValueError as error:
            raise wrong(str(error)) from None
        if math.prod(axis.high for axis in axes) > ELEMENT_LIMIT:
            raise wrong(f"a tensor holds at most {ELEMENT_LIMIT} elements")
        return cls(name, tuple(axes), dtype and _DTYPES[dtype.lower()])

"""The lowerings, in order of preference."""

from typing import Protocol

from trtquant.converters.fp4 import Fp4Dequantize, Fp4Matmul
from trtquant.converters.fp8 import Fp8Dequantize, Fp8Matmul
from trtquant.converters.lookup import ByteLookup, Lookup
from trtquant.converters.net import DataType, ITensor, Net
from trtquant.formats import QuantizedWeight
from trtquant.planning import Candidate


class Lowering(Candidate, Protocol):
    """``refusal`` decides, ``emit`` only builds."""

    def emit(self, net: Net, weight: QuantizedWeight, dtype: DataType) -> ITensor:
        """The decoded weight, in its stored shape."""


LOWERINGS: tuple[Lowering, ...] = (
    Fp4Matmul(),
    Fp4Dequantize(),
    Fp8Matmul(),
    Fp8Dequantize(),
    Lookup(),
    ByteLookup(),
)
BY_NAME = {lowering.name: lowering for lowering in LOWERINGS}

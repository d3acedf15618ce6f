"""The lowerings, in order of preference."""

from trtquant.converters.fp4 import Fp4Dequantize, Fp4Matmul
from trtquant.converters.fp8 import Fp8Dequantize, Fp8Matmul
from trtquant.converters.int4 import Int4Matmul
from trtquant.converters.int8 import Int8Matmul, Int8WeightMatmul
from trtquant.converters.lookup import ByteLookup, IntDequantize, Lookup
from trtquant.converters.lowering import Lowering
from trtquant.converters.mx import MxDequantize
from trtquant.converters.planes import Int4Planes

LOWERINGS: tuple[Lowering, ...] = (
    Fp4Matmul(),
    Int4Planes(),
    Fp4Dequantize(),
    MxDequantize(),
    Fp8Matmul(),
    Fp8Dequantize(),
    Int8Matmul(),
    Int8WeightMatmul(),
    Int4Matmul(),
    IntDequantize(),
    Lookup(),
    ByteLookup(),
)
BY_NAME = {lowering.name: lowering for lowering in LOWERINGS}

"""Which forms of the quantize and dequantize layers a network may hold.

TensorRT-RTX builds here, so its networks use whatever its builder was seen to take. Standard TensorRT builds
only on the GPU itself, so its networks keep to what NVIDIA documents. docs/formats.md lists the differences.
"""

from dataclasses import dataclass

from torch.fx import Graph, Node

from trtquant.backend.torch_trt import IS_RTX
from trtquant.core.target import Target
from trtquant.formats.activation import FP8_FORMATS
from trtquant.ops import library as ops
from trtquant.ops.spec import ActivationSpec, read_spec

INT4_BLOCKS = (128, 64)
"""The block sizes of INT4 that standard TensorRT documents."""
_BLACKWELL = 100
_MODELOPT_BITS = {"tensorrt::quantize_op": slice(2, 4), "tensorrt::dynamic_block_quantize_op": slice(3, 5)}
"""Where each of ModelOpt's ops has its element's total bits and exponent bits."""


@dataclass(frozen=True)
class Forms:
    target: Target
    beside_fp8: bool = False
    """Whether the model quantizes some tensor to FP8 while it runs."""

    @classmethod
    def of(cls, target: Target, graph: Graph) -> "Forms":
        return cls(target, any(map(_quantizes_to_fp8, graph.nodes)))

    @property
    def is_standard(self) -> bool:
        """Whether the network is for standard TensorRT, because of the GPU or because that is installed."""
        return self.target.is_datacenter_only or not IS_RTX

    @property
    def has_int8(self) -> bool:
        """Before Blackwell, standard TensorRT refuses a network that has both INT8 and FP8 quantization."""
        return not (self.beside_fp8 and self.target.has_fp8 and self._is_standard_before_blackwell)

    def has_mx(self, element: str) -> bool:
        """Whether "fp8" or "fp4" may have E8M0 scales. MXFP8 is a type of Blackwell's hardware."""
        return not self.is_standard or (element == "fp8" and not self._is_standard_before_blackwell)

    @property
    def _is_standard_before_blackwell(self) -> bool:
        return self.is_standard and self.target.sm < _BLACKWELL


def _quantizes_to_fp8(node: Node) -> bool:
    if node.target is ops.QUANTIZE:
        quantizers = [read_spec(str(node.args[-1]), ActivationSpec).activation]
    elif node.target in ops.QUANTIZED:
        layer = read_spec(str(node.args[-1]))
        quantizers = [layer.activation, layer.weight_rounding]
    else:
        bits = _MODELOPT_BITS.get(getattr(getattr(node.target, "_schema", None), "name", ""))
        return bits is not None and node.args[bits] == (8, 4)
    return any(quantizer and quantizer.format in FP8_FORMATS for quantizer in quantizers)

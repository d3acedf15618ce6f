"""What every lowering has. ``refusal`` decides, ``emit`` only builds."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from trtquant.converters.net import DataType, ITensor, Net
from trtquant.formats import ActivationQuant, QuantizedWeight
from trtquant.planning import Cost, Use


class Lowering(ABC):
    name: str
    narrow = False
    """Whether the matmul reads the input's codes too."""
    decodes = False
    """Whether a kernel writes the dense weight on every run."""
    has_block_dequantize = False

    @abstractmethod
    def refusal(self, weight: QuantizedWeight, use: Use) -> str | None:
        """Why this lowering does not apply, or None. Pure."""

    @abstractmethod
    def emit(self, net: Net, weight: QuantizedWeight, dtype: DataType) -> ITensor:
        """The decoded weight, in its stored shape, less ``leftover``."""

    def terms(self, weight: QuantizedWeight, dtype: torch.dtype) -> list[QuantizedWeight]:
        """Weights that add up to this one, each for a matmul of its own."""
        return [weight]

    def leftover(self, weight: QuantizedWeight) -> Tensor | None:
        """``[rows, groups]``: what has yet to be added to every value of each group."""
        return None

    def cost(self, weight: QuantizedWeight, use: Use) -> Cost:
        return Cost(weight.nbytes)

    def copied_bytes(self, weight: QuantizedWeight, nbytes: int) -> int:
        """How many of the bytes that go to TensorRT cannot be handed over where they lie."""
        return nbytes - (weight.codes.nbytes if self.takes_codes_as_they_are(weight) else 0)

    def takes_codes_as_they_are(self, weight: QuantizedWeight) -> bool:
        return weight.has_tensorrt_codes


def has_row_scales(inputs: ActivationQuant | None, format: str) -> bool:
    """Whether these are inputs of that format whose scales can be applied after the matmul."""
    if inputs is None or inputs.format != format or inputs.outliers or isinstance(inputs.span, int):
        return False
    return inputs.bounds[0] >= -128 and inputs.bounds[1] <= 127

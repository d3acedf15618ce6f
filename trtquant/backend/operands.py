"""*Operands*: the tensors of packed weights that are inputs of a block's graph, and not constants.

Passes and converters get a meta tensor for each, so they can see its type and its size but no value. The
network reads an operand through inputs of its own, which have TensorRT's type for those bytes. Only their
addresses are bound.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.fx import Node

from trtquant.core.errors import BuildError

OPERAND = "trtquant_operand"
"""The key of a node's metadata that holds its ``Operand``."""
PREFIX = "packed."
"""How the name of a network input that reads an operand begins. No other input's name has a dot."""
_BITS = {"FP4": 4, "INT4": 4, "E8M0": 8}
"""The types whose ``itemsize`` is no whole number, or is missing."""


@dataclass(frozen=True, eq=False)
class Operand:
    path: str
    """The argument of the graph that holds the bytes."""
    tensor: Tensor
    """A meta tensor with the argument's dtype and shape."""


def operand_of(node: object) -> Operand | None:
    operand: Operand | None = node.meta.get(OPERAND) if isinstance(node, Node) else None
    return operand


def memory_of(tensor: Tensor) -> Hashable:
    """Equal for two tensors that start at the same byte. A meta tensor has no address, but has a storage."""
    return (tensor.untyped_storage(), tensor.storage_offset()) if tensor.is_meta else tensor.data_ptr()


@dataclass
class OperandInputs:
    """Adds the inputs through which one network reads operands."""

    network: Any
    paths: dict[str, str] = field(default_factory=dict)
    """The path of the argument that each of those inputs reads, by the input's name."""
    _known: dict[Hashable, Operand] = field(default_factory=dict)
    _inputs: dict[Hashable, Any] = field(default_factory=dict)

    def offer(self, operand: Operand) -> Tensor:
        self._known[memory_of(operand.tensor)] = operand
        return operand.tensor

    def read(self, view: Tensor, dtype: Any, shape: Sequence[int], count: int) -> Any:
        """An input of ``count`` values. ``view`` must be an operand itself, with any dtype and shape."""
        operand = self._known.get(memory_of(view))
        nbytes = -(-count * (_BITS.get(dtype.name) or 8 * dtype.itemsize) // 8)
        if operand is None or not view.is_contiguous() or not nbytes <= view.nbytes == operand.tensor.nbytes:
            raise BuildError(
                "its lowering needs other bytes than the stored ones, but the weight is an input of the "
                "plan. Build one plan for the whole model, and report this as a bug in trtquant."
            )
        key = operand, dtype, tuple(shape)
        if key not in self._inputs:
            name = f"{PREFIX}{len(self.paths)}"
            self.paths[name] = operand.path
            self._inputs[key] = self.network.add_input(name, dtype, tuple(shape))
        return self._inputs[key]

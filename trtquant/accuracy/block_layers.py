"""Runs the layers of a model from ``compile_blocks`` by themselves.

With 4-bit inputs, rounding alone moves a block's result by a tenth, which can hide a wrong layer. So each
layer of a block also runs as a block of its own, on the simulator. Its weights are inputs there too, so it
gets the lowering that it has in its block's plan, and equal layers share one network.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.utils import _pytree as pytree

from trtquant.accuracy import call_copies
from trtquant.accuracy.layers import Alone, Call, LayerChecks, ancestors, tensors
from trtquant.accuracy.reference import Reference
from trtquant.accuracy.result_rows import LayerCheck, OutputCheck
from trtquant.accuracy.samples import Sample
from trtquant.blocks.model import BlockModel
from trtquant.blocks.placement import Placement
from trtquant.blocks.routing import Router
from trtquant.core.devices import beside
from trtquant.core.errors import TrtQuantError
from trtquant.manifest.report import LayerReport


class _Holder(nn.Module):
    """Puts a layer's own hooks inside the trace, as they are in its block."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.layer(*args, **kwargs)


class BlockLayers(LayerChecks):
    """``router`` simulates the layers. One that is in no plan runs in PyTorch, as it does in the model."""

    has_same_codes = False

    def __init__(
        self,
        rows: Sequence[LayerReport],
        fast: nn.Module,
        state: BlockModel,
        router: Router,
        reference: Reference,
    ) -> None:
        super().__init__(rows, fast, reference)
        self._state, self._router, self._failed = state, router, set[str]()

    def results(self, whole: Sequence[OutputCheck], limit: float | None) -> list[LayerCheck]:
        """A layer that was not compared alone gets no row, since its block or the outputs stand for it."""
        return [row for row in super().results(whole, limit) if row.name in self.sums]

    def _watched(self, sample: Sample) -> list[str]:
        """A module that holds blocks is left out, and so is a block, unless it is a layer itself."""
        holders = {path for name in self._state.blocks for path in ancestors(name)}
        holders -= self._state.blocks.keys() & self.owners.values()
        return [path for path in self.rows_in if path not in holders and path in self.prepared]

    def _run_alone(self, path: str, count: int, call: Call, expected: list[Tensor]) -> Alone | None:
        is_plain = all(isinstance(x, (Tensor, *call_copies.PLAIN)) for x in pytree.tree_leaves(call))
        if path in self._failed or not is_plain:  # A KV cache must not be written twice.
            return None
        layer = call_copies.isolated(self.prepared[path])
        holder = _Holder(layer)
        block = next((name for name in ancestors(path) if name in self._state.blocks), None)
        if block is not None and block not in self._state.router.backend.in_pytorch:
            self._router.attach({path: holder}, Placement({path: holder}, False))
        args, kwargs = beside(holder, self._in_own_type(path, call))
        try:
            return self._with_dtype(path, tensors(holder(*args, **kwargs)))
        except TrtQuantError:  # The layer is compared in the enclosing module.
            self._failed.add(path)
            return None

"""The KV cache: the converter for ``trtquant::update_cache``, and a rewrite of attention that reads it.

The update is a TensorRT layer that writes the new keys or values in place, into an input of the engine.
"""

from collections.abc import Sequence
from typing import Any

from trtquant.backend.context import update_in_place
from trtquant.backend.torch_trt import claim
from trtquant.converters.graph import ATTENTION, COPIES, RESHAPES, Editor, aten, skipping
from trtquant.converters.net import ITensor, Net
from trtquant.core.errors import BuildError
from trtquant.ops import library as ops


def register() -> None:
    claim(ops.UPDATE_CACHE, _convert)


def read_directly(editor: Editor) -> None:
    """Lets grouped-query attention read the cache itself.

    The model's code repeats each key and value head for its group, which would copy the cache on every token.
    """
    for node in editor.nodes(ATTENTION):
        caches = [_repeated_cache(operand) for operand in node.args[1:3]]
        if None not in caches:
            node.args = (node.args[0], *caches, *node.args[3:])
            node.update_kwarg("enable_gqa", True)


def _repeated_cache(operand: Any) -> Any:
    """The cache node, if the operand is that cache with each head repeated in a row. Otherwise None."""
    expanded = skipping(operand.args[0], COPIES) if operand.target in RESHAPES else None
    if expanded is None or expanded.target is not aten.expand.default:
        return None
    cache = skipping(expanded.args[0], (aten.slice.Tensor, aten.unsqueeze.default))
    if cache.target is not ops.UPDATE_CACHE or expanded.meta["val"].ndim != 5:
        return None
    (batch, heads, *rest), groups = cache.meta["val"].shape, expanded.meta["val"].shape[2]
    found = [list(node.meta["val"].shape) for node in (expanded.args[0], operand)]
    return cache if str(found) == str([[batch, heads, 1, *rest], [batch, heads * groups, *rest]]) else None


def _convert(ctx: Any, args: Sequence[Any], name: str) -> ITensor:
    net = Net(ctx, name)
    cache, new, start = map(net.tensor, args[:3])
    # The update layer needs a static number and size of heads, which TensorRT loses after a reshape with -1.
    new = net.add("shuffle", new, reshape_dims=(0, cache.shape[1], 0, cache.shape[3]))
    updated = update_in_place(ctx, name, cache, new, start)
    if updated is None:
        raise BuildError(f"{name}: TensorRT cannot update this KV cache in place. Build without a KV cache.")
    filled = {1: net.size(0), 2: net.size(args[3])}  # The start and length of the part that holds tokens.
    return net.add("slice", updated, (0,), (1,), (1,), axes=(2,), inputs=filled)

"""Lets optimum-quanto's layers serve as the reference of a check."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from trtquant.accuracy.libraries.target_types import lacks
from trtquant.checkpoints import empty_model
from trtquant.checkpoints.contents import Contents
from trtquant.core.errors import require
from trtquant.core.libraries import is_from
from trtquant.core.quanto_kernels import without_compiling
from trtquant.core.target import Target
from trtquant.core.tensor_files import open_checkpoint


def adjust(name: str, layer: Any, target: Target) -> None:
    """Removes the hooks that quantize activations, if the target lacks their type."""
    kind = layer.activation_qtype if is_from(layer, "optimum.quanto", "QModuleMixin") else None
    if kind is not None and lacks(target, kind.dtype):
        for side, handle in layer._quantize_hooks.items():
            (layer._forward_pre_hooks if side == "input" else layer._forward_hooks).pop(handle.id, None)


def running(target: Target) -> AbstractContextManager[None]:
    return without_compiling()


def needs_floats(x: Tensor, weight: Any, target: Target) -> bool:
    """quanto gives a weight these layouts on a GPU. Their matmuls need nvcc, but dequantize does not."""
    kinds = "AWQWeightQBitsTensor", "MarlinF8QBytesTensor", "MarlinInt4WeightQBitsTensor"
    return is_from(weight, "optimum.quanto", *kinds)


def reload(loaded: nn.Module, directory: Path, dtype: Any, device: Any) -> tuple[Any, list[str]]:
    """Returns the model, and the names of the checkpoint's tensors that quanto did not load."""
    quanto, checkpoint = require("optimum.quanto", "This reference", "quanto"), open_checkpoint(directory)
    table = Contents.of(checkpoint, None).description.quanto_map
    assert table is not None
    model: Any = empty_model(directory, checkpoint, str(directory), dtype, trust=False)
    buffers = dict(model.named_buffers())
    quanto.requantize(model, dict(checkpoint.tensors), dict(table.rows))
    for name, buffer in buffers.items():  # quanto leaves a buffer uninitialized if it was not saved.
        if name not in checkpoint.tensors:
            model.get_buffer(name).data = buffer
    if getattr(model.config, "tie_word_embeddings", False) and "lm_head" not in table.rows:
        model.tie_weights()
    with without_compiling():
        model.to(device)
    return model, sorted(checkpoint.tensors.keys() - model.state_dict().keys())

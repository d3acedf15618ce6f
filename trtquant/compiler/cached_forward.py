"""The forward that a language model is exported with when the engine has a KV cache.

Each layer's keys and values are engine inputs as long as the whole context. The attention mask covers the
tokens seen so far and the new ones, so its length says where the new keys are written and how far attention
reads.
"""

from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache

from trtquant.core.errors import InputError
from trtquant.ops import library as ops
from trtquant.runtime.generation.cache_layer import Layer


def install(model: nn.Module) -> None:
    """Replaces the forward of the model, which must be a copy. A wrapper would change its layers' names."""
    own = model.forward

    def forward(
        self: Any,
        input_ids: Tensor,
        attention_mask: Tensor,
        position_ids: Tensor,
        keys: list[Tensor],
        values: list[Tensor],
    ) -> dict[str, Tensor]:
        (batch, new), total = input_ids.shape, attention_mask.shape[1]
        torch._check(position_ids.shape[1] == new)
        for tensor in (attention_mask, position_ids, *keys, *values):
            torch._check(tensor.shape[0] == batch)
        start = (torch.zeros_like(input_ids[:, 0]) + (total - new)).int()
        cache = Cache([_Traced(*pair, total - new, total, start) for pair in zip(keys, values, strict=True)])
        arguments = {"attention_mask": attention_mask, "position_ids": position_ids, "cache": cache}
        logits = own(
            input_ids=input_ids, **arguments, use_cache=True, logits_to_keep=1, return_dict=True
        ).logits
        if not all(layer.is_written for layer in cache.layers):
            raise InputError("not every layer of this model keeps keys and values. Leave out the KV cache.")
        return {"logits": logits}

    model.forward = MethodType(forward, model)


class _Traced(Layer):
    """One layer's cache during export. Its update becomes a ``trtquant::update_cache`` node."""

    def __init__(self, keys: Tensor, values: Tensor, length: int, total: int, start: Tensor) -> None:
        super().__init__(keys, values, length)
        self.total, self.start, self.is_written = total, start, False

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        self.is_written = True
        return self._written(self.keys, key_states), self._written(self.values, value_states)

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.total, 0

    def _written(self, cache: Tensor, new: Tensor) -> Tensor:
        if new.ndim != 4 or new.shape[1::2] != cache.shape[1::2] or new.dtype != cache.dtype:
            raise InputError(
                "this model's keys or values do not have the heads or the dtype in its configuration. "
                "Build it without a cache."
            )
        seen: Tensor = ops.UPDATE_CACHE(cache, new, self.start, self.total)
        return seen

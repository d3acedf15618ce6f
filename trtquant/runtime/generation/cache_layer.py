"""One layer of a transformers ``Cache``, whose tensors the engine writes to in place."""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import CacheLayerMixin

from trtquant.core.errors import InputError


class Layer(CacheLayerMixin):  # type: ignore[misc]
    """Keys and values as long as the whole context, of which the first ``length`` tokens are filled.

    The base class reorders the rows for beam search.
    """

    is_sliding, is_croppable = False, True

    def __init__(self, keys: Tensor, values: Tensor, length: int = 0) -> None:
        super().__init__()
        self.keys, self.values, self.length, self.is_initialized = keys, values, length, True

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        """Does nothing, because the tensors are allocated up front."""

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        raise InputError("this cache belongs to an engine. Give the PyTorch model a new one.")

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.length + query_length, 0

    def get_seq_length(self) -> int:
        return self.length

    def get_max_length(self) -> int:
        return self.keys.shape[2]

    def crop(self, tokens_to_remove: int) -> None:
        self.length = max(0, self.length - abs(tokens_to_remove))

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(len(self.keys)).repeat_interleave(repeats))

    def batch_select_indices(self, indices: Tensor) -> None:
        self.keys, self.values = self.keys[indices], self.values[indices]

    def reset(self) -> None:
        self.length = 0

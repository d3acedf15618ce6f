"""An engine with a key-value cache as a transformers model, whose ``generate`` is transformers' own."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, GenerationConfig, GenerationMixin, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

from trtquant.errors import InputError, refusing
from trtquant.generation.cache_layer import Layer
from trtquant.signature import Signature


class EngineForCausalLM(PreTrainedModel, GenerationMixin):  # type: ignore[misc]
    save_pretrained = refusing("save_pretrained", "Use the engine's save.")

    def __init__(
        self, config: Any, run: Callable[..., Any], signature: Signature, device: torch.device
    ) -> None:
        assert signature.origin is not None
        config._attn_implementation = "eager"
        super().__init__(config)
        self.generation_config = GenerationConfig.from_dict(
            {**(signature.origin.generation or {}), "use_cache": True, "cache_implementation": None}
        )
        self._run, self._device, self._dtype = run, device, getattr(torch, signature.origin.dtype)
        self._bindings, self._rules = {b.name: b for b in signature.inputs}, signature.rules
        self._layer_count = len(signature.caches) // 2
        self.eval()

    @property
    def device(self) -> torch.device:
        return self._device

    @property
    def dtype(self) -> torch.dtype:
        dtype: torch.dtype = self._dtype
        return dtype

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Any = None,
        use_cache: bool = True,
        logits_to_keep: int = 1,
        return_dict: bool = True,
        **others: Any,
    ) -> Any:
        """The logits are the last token's."""
        cache = others.pop("past_key_values", cache)  # Its earlier name.
        others.pop("tokenizer", None)  # It is for stop strings, and generate passes it on.
        if given := [name for name, value in others.items() if value is not None and value is not False]:
            raise InputError(f"the engine does not take {given[0]}. Leave it out.")
        if not isinstance(logits_to_keep, int) or logits_to_keep != 1:
            raise InputError("an engine with a cache gives the last token's logits only. Build one without.")
        if not isinstance(input_ids, Tensor) or input_ids.ndim != 2 or not input_ids.numel():
            raise InputError("input_ids must be a batch of rows of tokens, and not empty.")
        if cache is not None and (cache.is_compileable or cache.offloading):
            raise InputError("the engine keeps its own kind of cache. Leave out cache_implementation.")
        (batch, new), seen = input_ids.shape, 0 if cache is None else cache.get_seq_length()
        ids = input_ids.to(self.device, torch.int64)
        mask = ids.new_ones(batch, seen + new) if attention_mask is None else attention_mask.to(ids)
        self._bindings["attention_mask"].check(mask, self._rules["attention_mask"])
        if mask.shape != (batch, seen + new):
            raise InputError(f"attention_mask must cover the {seen} cached tokens and the {new} new ones.")
        positions = self._positions(mask)[:, seen:] if position_ids is None else position_ids
        cache = self._own(cache, batch)
        logits = self._passes(ids, mask, positions.to(ids).expand(batch, new), cache.layers)
        result = CausalLMOutputWithPast(
            logits=logits.to(input_ids.device), cache=cache if use_cache else None
        )
        return result if return_dict else result.to_tuple()

    def _positions(self, mask: Tensor) -> Tensor:
        """What the model takes if it is given none. OPT does not count padding."""
        if self.config.model_type == "opt":
            return mask.cumsum(1) * mask - 1
        return torch.arange(mask.shape[1])[None]

    def _passes(self, ids: Tensor, mask: Tensor, positions: Tensor, layers: list[Layer]) -> Tensor:
        keys, values = [layer.keys for layer in layers], [layer.values for layer in layers]
        limit = self._bindings["input_ids"].max_shape[1]
        for part, places in zip(ids.split(limit, 1), positions.split(limit, 1), strict=True):
            length = layers[0].length + part.shape[1]
            logits: Tensor = self._run(part, mask[:, :length], places, keys, values)["logits"]
            for layer in layers:
                layer.length = length
        return logits

    def _own(self, cache: Any, batch: int) -> Any:
        """``generate`` brings an empty cache of its own kind, which gets our layers."""
        cache = Cache([]) if cache is None else cache
        if not (cache.layers and isinstance(cache.layers[0], Layer)):
            if cache.get_seq_length():
                raise InputError(
                    "the engine keeps its own kind of cache. Pass none, or one that it returned."
                )
            shape = (batch, *self._bindings["keys_0"].max_shape[1:])
            zeros = functools.partial(torch.zeros, shape, dtype=self.dtype, device=self.device)
            cache.layers = [Layer(zeros(), zeros()) for _ in range(self._layer_count)]
        if len(cache.layers[0].keys) != batch:
            raise InputError(f"the cache has {len(cache.layers[0].keys)} rows, not {batch}. Start a new one.")
        return cache

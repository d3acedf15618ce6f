"""What an engine and a lowered model share: both can be called, take adapters and generate text."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from trtquant import structure
from trtquant.errors import InputError, require
from trtquant.options import spelled
from trtquant.paths import expanded
from trtquant.signature import Signature

if TYPE_CHECKING:
    import torch

    from trtquant.generation.text import Completion, Prompt
    from trtquant.lora.reading import Adapter

NO_CACHE = f"it was built without a key-value cache. Build it with {spelled('kv_cache')}."


class Runnable(ABC):
    def __init__(self, signature: Signature, tokenizer: bytes | None) -> None:
        self._signature, self._tokenizer_bundle = signature, tokenizer
        self._adapters: dict[str, torch.Tensor] | None = None
        self._are_placed = False

    def set_lora(
        self,
        adapter: "Adapter | Sequence[Adapter] | None",
        strength: float | Sequence[float] = 1.0,
        *,
        alpha: float | None = None,
    ) -> None:
        """Replaces the adapters: a path or a state dict, a list to stack, or None. Errors change none."""
        if self._signature.slots is None:
            raise InputError(f"this engine takes no adapter. Build it with {spelled('lora_rank')}.")
        from trtquant.lora.packing import packed

        self._adapters, self._are_placed = packed(self._signature, adapter, strength, alpha), False

    def as_module(self) -> "torch.nn.Module":
        """A module with the model's call, result and ``config``, to put in its place in a pipeline."""
        from trtquant.drop_in import module_for

        return module_for(self._run, self._signature, self._device)

    def generate(
        self,
        prompt: "Prompt | Sequence[Prompt]",
        *,
        chat: bool | None = None,
        tokenizer: Any = None,
        on_text: Callable[[str], object] | None = None,
        **options: Any,
    ) -> str | list[str]:
        """The text that follows a prompt, or each of a list. ``options`` are those of a GenerationConfig."""
        texts = [completion.text for completion in self._complete(prompt, chat, tokenizer, on_text, options)]
        from trtquant.generation.text import is_one

        return texts[0] if is_one(prompt) and len(texts) == 1 else texts

    def _complete(
        self,
        prompt: Any,
        chat: bool | None,
        tokenizer: Any,
        on_text: Callable[[str], object] | None,
        options: Mapping[str, Any],
    ) -> "list[Completion]":
        if not self._signature.caches:
            raise InputError(f"this engine cannot generate text: {NO_CACHE}")
        require("transformers", "Generating text", "huggingface")
        from trtquant.generation import text, tokenizers

        model = self.as_module()
        if isinstance(tokenizer, str | os.PathLike):
            tokenizer = tokenizers.load(str(expanded(tokenizer)))
        prompts = [prompt] if text.is_one(prompt) else prompt
        tokenizer = self._tokenizer if tokenizer is None else tokenizer
        return text.complete(model, tokenizer, prompts, self._signature.context, chat, on_text, options)

    @cached_property
    def _tokenizer(self) -> Any:
        from trtquant.generation import tokenizers

        return tokenizers.from_bundle(self._tokenizer_bundle)

    def _run(self, /, *inputs: Any, **kwargs: Any) -> Any:
        signature = self._signature
        results = self._execute(signature.to_engine(signature.bind(inputs, kwargs)) | self._held())
        return structure.restore(signature.returns, signature.from_engine(results))

    def _held(self) -> "dict[str, torch.Tensor]":
        """The adapters go to the device with the first call, so that setting them needs none."""
        if self._adapters is None and self._signature.slots is not None:
            self.set_lora(None)
        if self._adapters is not None and not self._are_placed:
            self._adapters = {name: matrix.to(self._device) for name, matrix in self._adapters.items()}
            self._are_placed = True
        return self._adapters or {}

    @property
    @abstractmethod
    def _device(self) -> "torch.device": ...

    @abstractmethod
    def _execute(self, tensors: "Mapping[str, torch.Tensor]") -> "Mapping[str, torch.Tensor]":
        """From the flat inputs to the flat outputs."""

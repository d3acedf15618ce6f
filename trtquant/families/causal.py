"""Causal language models from transformers, such as Llama, Qwen and GPT-2."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from trtquant.errors import InputError
from trtquant.families.family import Axis, Choices, Family, Input, constant, model_type, uniform
from trtquant.modules import float_type
from trtquant.options import Options, spelled
from trtquant.signature import Binding
from trtquant.sizes import Span

PASS_LIMIT = 512
"""Tokens in one pass with a cache. Scratch memory grows with it, and a longer prompt takes several."""
_CONTEXT = 4096
_PLAIN_LAYERS = {"full_attention", "sliding_attention"}


def is_causal(names: Sequence[object]) -> bool:
    return any(str(name).endswith(("ForCausalLM", "LMHeadModel")) for name in names)


def position_limit(config: Any) -> int | None:
    """Past its original length, LongRoPE changes its frequencies, which an engine cannot."""
    text = config.get_text_config()
    rope = getattr(text, "rope_parameters", None) or {}
    original = rope.get("original_max_position_embeddings") if rope.get("rope_type") == "longrope" else None
    limits = (getattr(text, name, None) for name in ("max_position_embeddings", "max_seq_len"))
    limit: int | None = original or next(filter(None, limits), None)
    return limit


class Causal(Family):
    name = "a causal language model"

    def matches(self, model: Any) -> bool:
        return model_type(model) is not None and is_causal([cls.__name__ for cls in type(model).__mro__])

    def adjust(self, prepared: nn.Module) -> None:
        """Within the position limit, these rotary embeddings keep the frequencies that they start with."""
        for module in prepared.modules():
            if vars(module).get("rope_type") in ("dynamic", "longrope"):
                module._buffers["inv_freq"], vars(module)["rope_type"] = module.original_inv_freq, "default"  # type: ignore[assignment]

    def notes(self, model: Any, options: Options) -> list[str]:
        return [] if options.kv_cache else [f"To generate text, build it with {spelled('kv_cache')}."]

    def inputs(self, model: Any, choices: Choices) -> dict[str, Input]:
        config, has_cache = model.config.get_text_config(), choices.options.kv_cache
        batch, default = choices.batch(4), Span(1, 128, _CONTEXT if has_cache else 512)
        tokens = choices.axis("tokens", default, limit=position_limit(config))
        if not has_cache:
            return {"input_ids": Input((batch, tokens), torch.int64, uniform(config.vocab_size))}
        # Whatever the least was, a cache fills up from one token.
        if (context := tokens.span.high) < 4:
            raise InputError(f"a cache of {context} tokens is too short. Give --tokens (tokens=) 4 or more.")
        usual = max(2, min(tokens.span.usual, default.usual, context // 2))
        new = Axis(Span(1, usual, min(context, PASS_LIMIT)), tokens.options if context < PASS_LIMIT else ())
        # Traced with a full cache, a slice of a table as long as the context would fix the length.
        seen = Axis(Span(1, 2 * usual, context), tokens.options, example=min(2 * usual, context - 1))
        heads, size = _head_shape(config)
        cache = Input((batch, heads, context, size), float_type(model), constant(0))
        return {
            "input_ids": Input((batch, new), torch.int64, uniform(config.vocab_size)),
            "attention_mask": Input((batch, seen), torch.int64, constant(1)),
            "position_ids": Input((batch, new), torch.int64, _positions),
            **{f"{side}.{i}": cache for side in ("keys", "values") for i in range(config.num_hidden_layers)},
        }


def profiles(inputs: list[Binding]) -> dict[str, list[Binding]]:
    """The builder chooses other kernels for one new token than for many."""

    def for_one_token(binding: Binding) -> Binding:
        shapes = ([shape[0], 1] for shape in (binding.min_shape, binding.opt_shape, binding.max_shape))
        return Binding(binding.name, binding.dtype, *shapes)

    decode = [for_one_token(b) if b.name in ("input_ids", "position_ids") else b for b in inputs]
    return {"prefill": inputs, "decode": decode}


def _head_shape(config: Any) -> tuple[int, int]:
    if others := sorted(set(getattr(config, "layer_types", None) or ()) - _PLAIN_LAYERS):
        raise InputError(
            f"this model has layers of the type {others[0]}, whose state is no plain key-value cache. "
            "Build it without a cache."
        )
    heads = config.num_attention_heads
    size = getattr(config, "head_dim", None) or config.hidden_size // heads
    return getattr(config, "num_key_value_heads", None) or heads, size


def _positions(shape: Sequence[int], generator: torch.Generator) -> Tensor:
    return torch.arange(shape[-1]).expand(shape).contiguous()

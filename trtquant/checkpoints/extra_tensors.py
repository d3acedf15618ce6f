"""Decides what happens to the tensors of a checkpoint that the model has no place for.

Such a tensor is left out, with a note, only if it cannot change the result or the user has said to ignore it.
Any other is an error.
"""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from trtquant.checkpoints import key_names
from trtquant.checkpoints.contents import FOR_THIS_MODEL
from trtquant.checkpoints.layer_tensors import INPUT_SCALE_KEYS, WEIGHT_SCALE_KEYS, split_key
from trtquant.core.errors import InputError
from trtquant.core.options import matches
from trtquant.core.wording import some
from trtquant.families.family import is_transformers_model

_SHOWN = 3
_IGNORE = "If the model does not need it, name it with ignore= or --ignore."
_MULTIPLIER_KEYS = (*WEIGHT_SCALE_KEYS, "pre_quant_scale", "output_scale")
# A key that looks like a layer's parameter, and not like a marker, a lookup table or other data.
_LAYER_KEY = re.compile(r"(^|[._])(q?weight|bias)($|[._])|\.(scales?|gamma|beta|kernel|diff(_.)?)$")
_ADAPTER_KEY = re.compile(r"(^|[._])(lora|lokr|hada)")
_COMPUTED = ("inv_freq", "cos_cached", "sin_cached", "position_ids", "masked_bias", "num_batches_tracked")
_CAUSAL_MASK = re.compile(r"(^|\.)(attn|attention)\.(bias|mask|causal_mask)$")
_PRETRAINING_HEAD = re.compile(r"(.*\.)?(pooler\.dense|cls\.seq_relationship|cls\.predictions)(?=\.)")


@dataclass(frozen=True)
class ExtraTensor:
    """A tensor in the checkpoint that no parameter, buffer or reader has used."""

    key: str
    """The key in the file."""
    place: str
    """The same key, translated to the model's names."""
    tensor: Tensor | None
    """None if another library has read the file, so that the values are not known."""
    is_quantized: bool = False
    """Whether the layer that it belongs to is quantized."""
    is_unused: bool = False
    """Whether it is a scale that the layer's format does not apply."""
    has_layer: bool = False
    """Whether the weight of its layer was loaded, even under another name."""
    has_branch: bool = False
    """Whether any tensor under the same top-level name was loaded."""


class _Model:
    def __init__(self, root: nn.Module) -> None:
        self.root = root
        self.layers = dict(root.named_modules(remove_duplicate=False))
        self.computed = {
            _tail(f"{name}.{buffer}".lstrip("."))
            for name, layer in self.layers.items()
            for buffer in layer._non_persistent_buffers_set
        }

    def has_layer(self, extra: ExtraTensor) -> bool:
        owner = self.layers.get(split_key(extra.place)[0])
        return extra.has_layer or (owner is not None and "weight" in owner._parameters)

    def has_branch(self, extra: ExtraTensor) -> bool:
        """Whether the tensor belongs under one of the model's submodules."""
        top = extra.place.partition(".")[0]
        return extra.has_branch or self.has_layer(extra) or (top != extra.place and top in self.layers)


def _reason_to_leave_out(extra: ExtraTensor, model: _Model, ignore: Collection[str]) -> str | None:
    suffix, has_layer = split_key(extra.key)[1], model.has_layer(extra)
    if has_layer and suffix in _MULTIPLIER_KEYS and _is_all(extra.tensor, 1):
        return "a scale of 1"
    if extra.is_unused or (has_layer and not extra.is_quantized and suffix in INPUT_SCALE_KEYS):
        return "a scale that its layer does not use"
    if has_layer and suffix == "bias" and _is_all(extra.tensor, 0):  # GPTQ saves one if the layer has none.
        return "a bias of zeros"
    if extra.key.endswith(".comfy_attention.config"):
        return "ComfyUI's choice of an attention kernel"
    if _is_stale_buffer(extra, model):
        return "a copy of a buffer that the model computes"
    if _is_declared_unused(extra, model):
        return "a part that the model's class does not use"
    if _is_unrelated(extra, model):
        return "data beside the model"
    return "ignored as asked" if any(matches(pattern, extra.key) for pattern in ignore) else None


def _is_stale_buffer(extra: ExtraTensor, model: _Model) -> bool:
    """Older library versions saved buffers that the model now computes, sometimes one per layer."""
    (layer, _, name), tensor = extra.place.rpartition("."), extra.tensor
    if name in _COMPUTED or _tail(extra.place) in model.computed:
        return True
    if _CAUSAL_MASK.search(extra.place):
        return tensor is None or (
            tensor.ndim == 4 and tensor.float().equal(tensor.float().new_ones(tensor.shape).tril())
        )
    own = vars(model.layers[layer]).get(name) if layer in model.layers else None
    if tensor is None or not isinstance(own, Tensor) or own.is_meta:
        return False
    return tensor.double().equal(own.to(tensor).double())


def _is_declared_unused(extra: ExtraTensor, model: _Model) -> bool:
    """Whether the model's class lists the key as one to ignore.

    BERT's pretraining heads count too, although its classes do not list them.
    """
    patterns = getattr(model.root, "_keys_to_ignore_on_load_unexpected", None) or ()
    head = _PRETRAINING_HEAD.match(extra.place)
    if head and head[0] not in model.layers and is_transformers_model(model.root):
        return True
    return any(re.search(pattern, extra.place) for pattern in patterns)


def _is_unrelated(extra: ExtraTensor, model: _Model) -> bool:
    """Whether it is outside the model's submodules, and is either another model's or not a weight."""
    is_matrix = extra.tensor is None or extra.tensor.ndim > 1
    is_weight = _LAYER_KEY.search(extra.key) or (is_matrix and _ADAPTER_KEY.search(extra.key))
    return not model.has_branch(extra) and (key_names.is_other_model(extra.key) or not is_weight)


def notes_on(extras: Iterable[ExtraTensor], root: nn.Module, ignore: Collection[str]) -> list[str]:
    """Returns a note for each reason that tensors are left out, or raises if any may be needed."""
    model, keys, refused = _Model(root), dict[str, list[str]](), []
    for extra in extras:
        if reason := _reason_to_leave_out(extra, model, ignore):
            keys.setdefault(reason, []).append(extra.key)
        else:
            refused.append(extra)
    if inside := [extra.key for extra in refused if model.has_branch(extra)]:
        layer = split_key(inside[0])[0] or "the top level"
        raise InputError(
            f"{layer}: the file has the key {some(inside, _SHOWN)}, which trtquant does not know, and which "
            f"may change the numbers: the module has no place for it. {FOR_THIS_MODEL} {_IGNORE}"
        )
    if unknown := [extra.key for extra in refused]:
        raise InputError(
            f"the module has no place for {some(unknown, _SHOWN)}. {FOR_THIS_MODEL} If the file holds "
            f"several models, choose one with prefix= or --prefix. {_IGNORE}"
        )
    return [note(left_out, reason) for reason, left_out in keys.items()]


def note(keys: Sequence[str], reason: str) -> str:
    return f"{some(keys, _SHOWN)}: in the checkpoint, but not part of the model ({reason}), so left out."


def _tail(key: str) -> str:
    return ".".join(key.split(".")[-2:])


def _is_all(tensor: Tensor | None, value: int) -> bool:
    if tensor is None or not tensor.is_floating_point() or not tensor.numel():
        return False
    return bool((tensor.double() == value).all())

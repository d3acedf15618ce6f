"""Judges the tensors of a checkpoint that no part of the model has taken.

One is left out, with a note, only if a rule here shows that it cannot change the result. Others are refused.
"""

import re
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from trtquant.checkpoints import naming
from trtquant.checkpoints.contents import FOR_THIS_MODEL
from trtquant.checkpoints.entry import INPUT_SCALE_KEYS, WEIGHT_SCALE_KEYS, split_key
from trtquant.errors import InputError
from trtquant.options import matches
from trtquant.readers.found import derives_from
from trtquant.report import some

_SHOWN = 3
_IGNORE = "If the model does not need it, name it with ignore= or --ignore."
# As against a marker, a table or a blob.
_LAYER_KEY = re.compile(r"(^|[._])(q?weight|bias)($|[._])|\.(scales?|gamma|beta|kernel|diff(_.)?)$")
_ADAPTER_KEY = re.compile(r"(^|[._])(lora|lokr|hada)")
_COMPUTED = ("inv_freq", "cos_cached", "sin_cached", "position_ids", "masked_bias", "num_batches_tracked")
_CAUSAL_MASK = re.compile(r"(^|\.)(attn|attention)\.(bias|mask|causal_mask)$")
_PRETRAINING_HEAD = re.compile(r"(.*\.)?(pooler\.dense|cls\.seq_relationship|cls\.predictions)(?=\.)")


@dataclass(frozen=True)
class Leftover:
    key: str
    """As in the file."""
    place: str
    """The same in the model's names."""
    tensor: Tensor | None
    """None if another library has read the file, and the values are not known."""
    is_quantized: bool = False
    """Whether its layer is."""
    is_unused: bool = False
    """Whether its layer's format says that it is not applied."""
    has_layer: bool = False
    """Whether the model has taken a weight of its layer, under whatever name."""
    has_branch: bool = False
    """Whether the model has taken any tensor under the same top-level name."""


class _Model:
    def __init__(self, root: nn.Module, ignore: Collection[str]) -> None:
        self.root, self.ignore = root, ignore
        self.layers = dict(root.named_modules(remove_duplicate=False))
        self.computed = {
            _tail(f"{name}.{buffer}".lstrip("."))
            for name, layer in self.layers.items()
            for buffer in layer._non_persistent_buffers_set
        }

    def has_layer(self, left: Leftover) -> bool:
        owner = self.layers.get(split_key(left.place)[0])
        return left.has_layer or (owner is not None and "weight" in owner._parameters)

    def has_branch(self, left: Leftover) -> bool:
        """Whether it lies under one of the model's modules."""
        top = left.place.partition(".")[0]
        return left.has_branch or self.has_layer(left) or (top != left.place and top in self.layers)


def _is_asked_for(left: Leftover, model: _Model) -> bool:
    return any(matches(pattern, left.key) for pattern in model.ignore)


def _is_unit_scale(left: Leftover, model: _Model) -> bool:
    is_scale = split_key(left.key)[1] in (*WEIGHT_SCALE_KEYS, "pre_quant_scale", "output_scale")
    return is_scale and model.has_layer(left) and _is_all(left.tensor, 1)


def _is_unused_scale(left: Leftover, model: _Model) -> bool:
    is_dense = model.has_layer(left) and not left.is_quantized
    return left.is_unused or (is_dense and split_key(left.key)[1] in INPUT_SCALE_KEYS)


def _is_zero_bias(left: Leftover, model: _Model) -> bool:
    """GPTQ writes one for a layer that has none."""
    return split_key(left.key)[1] == "bias" and model.has_layer(left) and _is_all(left.tensor, 0)


def _is_stale_buffer(left: Leftover, model: _Model) -> bool:
    """Older code saved what the model now computes, sometimes once for each layer."""
    (layer, _, name), tensor = left.place.rpartition("."), left.tensor
    if name in _COMPUTED or _tail(left.place) in model.computed:
        return True
    if _CAUSAL_MASK.search(left.place):
        return tensor is None or (
            tensor.ndim == 4 and tensor.float().equal(tensor.float().new_ones(tensor.shape).tril())
        )
    own = vars(model.layers[layer]).get(name) if layer in model.layers else None
    if tensor is None or not isinstance(own, Tensor) or own.is_meta:
        return False
    return tensor.double().equal(own.to(tensor).double())


def _is_declared(left: Leftover, model: _Model) -> bool:
    """transformers' and diffusers' classes list such keys, apart from BERT's heads for pretraining."""
    patterns = getattr(model.root, "_keys_to_ignore_on_load_unexpected", None) or ()
    head = _PRETRAINING_HEAD.match(left.place)
    if (
        head
        and head[0] not in model.layers
        and derives_from(type(model.root), "transformers", "PreTrainedModel")
    ):
        return True
    return any(re.search(pattern, left.place) for pattern in patterns)


def _is_beside(left: Leftover, model: _Model) -> bool:
    is_matrix = left.tensor is None or left.tensor.ndim > 1
    is_weight = _LAYER_KEY.search(left.key) or (is_matrix and _ADAPTER_KEY.search(left.key))
    return not model.has_branch(left) and (naming.is_other_model(left.key) or not is_weight)


_RULES: dict[str, Callable[[Leftover, _Model], bool]] = {
    "a scale of 1": _is_unit_scale,
    "a scale that its layer does not use": _is_unused_scale,
    "a bias of zeros": _is_zero_bias,
    "a copy of a buffer that the model computes": _is_stale_buffer,
    "a part that the model's class does not use": _is_declared,
    "data beside the model": _is_beside,
    "ignored as asked": _is_asked_for,
}


def notes_on(leftovers: Iterable[Leftover], root: nn.Module, ignore: Collection[str]) -> list[str]:
    """Says what is left out and why. Raises for the rest."""
    model, keys, refused = _Model(root, ignore), dict[str, list[str]](), []
    for left in leftovers:
        if reason := next((reason for reason, holds in _RULES.items() if holds(left, model)), None):
            keys.setdefault(reason, []).append(left.key)
        else:
            refused.append(left)
    if inside := [left.key for left in refused if model.has_branch(left)]:
        layer = split_key(inside[0])[0] or "the top level"
        raise InputError(
            f"{layer}: the file has the key {some(inside, _SHOWN)}, which trtquant does not know, and which "
            f"may change the numbers: the module has no place for it. {FOR_THIS_MODEL} {_IGNORE}"
        )
    if unknown := [left.key for left in refused]:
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

"""Finds a model's repeated blocks: the modules that will each run as one engine."""

import itertools
from collections import Counter
from collections.abc import Iterable

from torch import nn

from trtquant.core.errors import InputError
from trtquant.core.options import matches

Blocks = dict[str, nn.Module]
Selector = type | str
_LISTS = (nn.ModuleList, nn.ModuleDict)
_DECLARATIONS = ("_repeated_blocks", "_no_split_modules")
_LEAST_SHARE = 0.01
"""A list of modules with less of the model's weights than this is not worth a plan."""


def find(model: nn.Module, selectors: Selector | Iterable[Selector] | None) -> Blocks:
    """The blocks by name, in the model's order. No block holds another."""
    found = _selected(model, selectors) if selectors is not None else _declared(model) or _listed(model)
    if not found:
        raise InputError(
            f"{type(model).__name__} declares no repeated blocks, and has no list of modules that holds its "
            "weights. Name the blocks with blocks=, or build the whole model with trtquant.build."
        )
    return found


def weight_bytes(module: nn.Module) -> int:
    tensors = itertools.chain(module.parameters(), module.buffers())
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)


def _selected(model: nn.Module, given: Selector | Iterable[Selector]) -> Blocks:
    selectors = list(given) if isinstance(given, list | tuple | set) else [given]
    names = set[str]()
    for selector in selectors:
        if not (isinstance(selector, type | str) and selector):
            raise InputError(
                f"blocks= has {selector!r:.60}. Give the blocks' classes, or patterns of their names, such "
                'as "layers.*".'
            )
        chosen = {name for name, module in _callable(model).items() if _is_selected(selector, name, module)}
        if not chosen:
            shown = selector if isinstance(selector, str) else selector.__name__
            raise InputError(f"blocks=: {shown} matches no module in the model. See model.named_modules().")
        names |= chosen
    outermost = {name for name in names if names.isdisjoint(ancestors(name))}
    return {name: module for name, module in model.named_modules() if name in outermost}


def _is_selected(selector: Selector, name: str, module: nn.Module) -> bool:
    if isinstance(selector, type):
        return isinstance(module, selector)
    return type(module).__name__ == selector or matches(selector, name)


def _declared(model: nn.Module) -> Blocks:
    """diffusers and transformers list their blocks' class names.

    Those lists also name modules that occur once, such as embeddings, and modules that hold the blocks.
    """
    modules = _callable(model)
    for attribute in _DECLARATIONS:
        classes = {name for module in model.modules() for name in getattr(module, attribute, None) or ()}
        named = {name: module for name, module in modules.items() if type(module).__name__ in classes}
        counts = Counter(map(type, named.values()))
        listed = {name for name in named if isinstance(model.get_submodule(name.rpartition(".")[0]), _LISTS)}
        names = listed or {name for name, module in named.items() if counts[type(module)] > 1}
        holders = {ancestor for name in names for ancestor in ancestors(name)}
        if found := {name: module for name, module in named.items() if name in names - holders}:
            return found
    return {}


def _listed(model: nn.Module) -> Blocks:
    least = _LEAST_SHARE * weight_bytes(model)
    found = _items(model, (nn.ModuleList,), least) or _items(model, (nn.ModuleDict, nn.Sequential), least)
    return {name: module for name, module in _callable(model).items() if module in found}


def _items(module: nn.Module, kinds: tuple[type, ...], least: float) -> set[nn.Module]:
    """The items of the outermost lists. An item that is mostly a list of repeated blocks gives those."""
    found = set[nn.Module]()
    for child in module.children() if weight_bytes(module) > least else ():
        inner = _items(child, kinds, least if not isinstance(module, kinds) else 0)
        if isinstance(module, kinds) and not isinstance(child, _LISTS) and not _is_stage(child, inner):
            inner = {child} if weight_bytes(child) else set()
        found |= inner
    return found


def _is_stage(module: nn.Module, items: set[nn.Module]) -> bool:
    is_repeated = len(items) > 1 and len(set(map(type, items))) == 1
    # A quantized layer has children too, which are its quantizers.
    are_blocks = all(len(list(item.children())) > 1 and not hasattr(item, "weight") for item in items)
    return is_repeated and are_blocks and 2 * sum(map(weight_bytes, items)) > weight_bytes(module)


def _callable(model: nn.Module) -> Blocks:
    return {name: module for name, module in model.named_modules() if name and not isinstance(module, _LISTS)}


def ancestors(name: str) -> list[str]:
    return [name[:end] for end, letter in enumerate(name) if letter == "."]

"""Swaps quantized layers for plain buffers and our ops, in a copy of the model.

The source libraries' modules do not survive export and lowering as they are.
"""

import copy
import dataclasses
import functools
from collections import OrderedDict
from dataclasses import dataclass
from types import MethodType
from typing import Any

from torch import Tensor, nn

from trtquant import readers
from trtquant.converters.lowerings import LOWERINGS
from trtquant.modules import PackedLinear
from trtquant.planning import plan
from trtquant.readers.found import Bypassed, InGraph, Linear
from trtquant.report import LayerReport, some
from trtquant.target import Target

PENDING = "pending"
_PENDING_NOTE = "The model's own code calls this quantizer, so it is planned when the model is lowered."
_NO_CACHE = "The model is exported with use_cache=False, so it returns no key-value cache."
_BARE_NOTE = "The weight is read outside its own layer."
_FLOAT_NOTE = "The weight is read outside its own layer, where eager sees it unquantized."
_HOOK_TABLES = (
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
)


@dataclass(frozen=True)
class Prepared:
    module: nn.Module
    layers: tuple[LayerReport, ...]
    notes: tuple[str, ...]


def prepare(model: nn.Module, target: Target) -> Prepared:
    replacements: dict[nn.Module, nn.Module] = {}
    absorbed: set[nn.Module] = set()
    rows: list[LayerReport] = []
    dense: dict[nn.Module, str] = {}
    quantizers: set[nn.Module] = set()
    for path, module in model.named_modules():
        if module in absorbed:
            continue
        name = path or "model"
        found = module.found(name) if isinstance(module, PackedLinear) else readers.read(name, module)
        if isinstance(found, Linear):
            replacements[module], row = _replace(module, found, target)
            rows.append(row)
            absorbed.update(module.modules())
        elif isinstance(found, Bypassed):
            absorbed.update(module.modules())
            dense[module] = name
        elif isinstance(found, InGraph):
            rows.append(LayerReport(name, found.source, found.format, PENDING, None, note=_PENDING_NOTE))
            quantizers.add(module)
        elif any(parameter.ndim > 1 for parameter in module.parameters(recurse=False)):
            dense[module] = name
    names = [name for module, name in dense.items() if quantizers.isdisjoint(module.children())]
    notes: tuple[str, ...] = (f"{some(names)}: not quantized in the source, and left so.",) if names else ()
    copies: dict[int, Any] = {id(old): new for old, new in replacements.items()}
    # By default a Hugging Face language model returns a cache object, which export refuses.
    for config in (vars(module).get("config") for module in model.modules()):
        if getattr(config, "use_cache", False) and id(config) not in copies:
            copies[id(config)] = copy.copy(config)
            copies[id(config)].use_cache = False
            notes += () if _NO_CACHE in notes else (_NO_CACHE,)
    return Prepared(_copy(model, copies), tuple(rows), notes)


def _replace(module: nn.Module, found: Linear, target: Target) -> tuple[PackedLinear, LayerReport]:
    planned = plan(found.layer, target, LOWERINGS)
    bare = dataclasses.replace(
        found.layer,
        name=f"{found.layer.name}.weight",
        activation=None,
        note=_FLOAT_NOTE if found.keeps_float_weight else _BARE_NOTE,
        exact=not found.keeps_float_weight,
    )
    replacement = PackedLinear(found, planned, plan(bare, target, LOWERINGS))
    replacement.training = module.training
    for table in _HOOK_TABLES:
        getattr(replacement, table).update(getattr(module, table))
    return replacement, planned.report()


def _copy(value: Any, copies: dict[int, Any]) -> Any:
    """Copies modules and whatever leads to them, and shares the rest, storage included.

    ``copy.deepcopy`` would duplicate the weights, and fails on several libraries' tensors. Parameters
    are new objects, since ``.half()`` and ``.cuda()`` change a parameter in place.
    """
    if id(value) in copies:
        return copies[id(value)]
    new: Any
    if isinstance(value, nn.Module):
        new = copies[id(value)] = object.__new__(type(value))
        vars(new).update({key: _copy(item, copies) for key, item in vars(value).items()})
    elif isinstance(value, Tensor):
        new = nn.Parameter(value.detach(), requires_grad=False) if type(value) is nn.Parameter else value
    elif type(value) in (dict, OrderedDict):
        new = copies[id(value)] = type(value)()
        new.update({key: _copy(item, copies) for key, item in value.items()})
    elif type(value) in (list, tuple, set):
        new = type(value)(_copy(item, copies) for item in value)
    elif isinstance(value, MethodType):
        new = MethodType(value.__func__, _copy(value.__self__, copies))
    elif isinstance(value, functools.partial):
        new = functools.partial(_copy(value.func, copies), *_copy(value.args, copies), **value.keywords)
        vars(new).update({key: _copy(item, copies) for key, item in vars(value).items()})
    else:
        return value
    copies[id(value)] = new
    return new

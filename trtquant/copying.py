"""Copies of a model that share its tensors."""

import copy
import functools
from collections import OrderedDict
from types import MethodType
from typing import Any

from torch import Tensor, nn

_TABLES = ("_parameters", "_buffers", "_modules")


def switch_off_caches(model: nn.Module, copies: dict[int, Any]) -> bool:
    """By default a Hugging Face language model returns a cache object, which export refuses."""
    configs = (vars(module).get("config") for module in model.modules())
    caching = [config for config in configs if getattr(config, "use_cache", False)]
    for config in caching:
        copies[id(config)] = copy.copy(config)
        copies[id(config)].use_cache = False
    return bool(caching)


def copied(value: Any, copies: dict[int, Any], classes: dict[int, type]) -> Any:
    """Copies modules and whatever leads to them, and shares the rest, storage included.

    ``copy.deepcopy`` would duplicate the weights, and fails on several libraries' tensors. Parameters
    are new objects, since ``.half()`` and ``.cuda()`` change a parameter in place.
    """
    if id(value) in copies:
        return copies[id(value)]
    new: Any
    if isinstance(value, nn.Module):
        new = copies[id(value)] = object.__new__(classes.get(id(value), type(value)))
        vars(new).update({key: copied(item, copies, classes) for key, item in vars(value).items()})
        for key, table in vars(value).items():
            if key in _TABLES and vars(new)[key] is table and isinstance(table, dict):
                vars(new)[key] = _table(table, copies, classes)
    elif isinstance(value, Tensor):
        new = nn.Parameter(value.detach(), requires_grad=False) if type(value) is nn.Parameter else value
    elif type(value) in (dict, OrderedDict):
        new = copies[id(value)] = type(value)()
        new.update({key: copied(item, copies, classes) for key, item in value.items()})
    elif type(value) in (list, tuple, set):
        new = type(value)(copied(item, copies, classes) for item in value)
    elif isinstance(value, MethodType):
        new = MethodType(value.__func__, copied(value.__self__, copies, classes))
    elif isinstance(value, functools.partial):
        new = functools.partial(
            copied(value.func, copies, classes), *copied(value.args, copies, classes), **value.keywords
        )
        vars(new).update({key: copied(item, copies, classes) for key, item in vars(value).items()})
    else:
        return value
    copies[id(value)] = new
    return new


def _table(table: dict[str, Any], copies: dict[int, Any], classes: dict[int, type]) -> dict[str, Any]:
    """A module's table in a library's own class, whose way to set an item may quantize it."""
    base: Any = OrderedDict if isinstance(table, OrderedDict) else dict
    new: dict[str, Any] = base.__new__(type(table))
    vars(new).update(copied(vars(table), copies, classes))
    for key, item in base.items(table):
        base.__setitem__(new, key, copied(item, copies, classes))
    return new

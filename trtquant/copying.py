"""Copies of a model that share its tensors."""

import copy
import functools
from collections import OrderedDict
from types import MethodType
from typing import Any

from torch import Tensor, nn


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

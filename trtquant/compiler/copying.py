"""Copies a model's modules without copying its weights, so that trtquant never edits the user's model."""

import copy
import functools
from collections import OrderedDict
from types import FunctionType, MethodType
from typing import Any

from torch import Tensor, nn
from torch._dynamo.eval_frame import OptimizedModule

from trtquant.core.errors import InputError

_TABLES = ("_parameters", "_buffers", "_modules")
_HOOK_TABLES = (
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
)
_SCALARS = frozenset((type(None), bool, int, float, str))
_COMPILED_CALL = "_compiled_call_impl"
BLOCKS = "_trtquant_blocks"
"""The attribute in which a model from ``compile_blocks`` holds its state."""


def switch_off_caches(model: nn.Module, copies: dict[int, Any]) -> bool:
    """Adds a copy of each Hugging Face config to ``copies``, with ``use_cache=False``.

    By default a language model returns a cache object, which export refuses. Returns whether any config had
    it on.
    """
    configs = (vars(module).get("config") for module in model.modules())
    caching = [config for config in configs if getattr(config, "use_cache", False)]
    for config in caching:
        copies[id(config)] = copy.copy(config)
        copies[id(config)].use_cache = False
    return bool(caching)


def copy_hooks(old: nn.Module, new: nn.Module) -> None:
    """Gives a replacement module the forward hooks of the module that it replaces."""
    for table in _HOOK_TABLES:
        getattr(new, table).update(getattr(old, table))


def detach_buffers(model: nn.Module) -> None:
    """Gives a copy its own buffer objects, on the same storage. An offloader assigns to their ``data``."""
    tables = [module._buffers for module in model.modules()]
    own = {x: x.detach() for table in tables for x in table.values() if type(x) is Tensor}
    for table in tables:
        table.update({key: own[x] for key, x in table.items() if type(x) is Tensor})


def uncompiled(model: nn.Module) -> nn.Module:
    """The model itself, or a copy without the wrappers that ``torch.compile`` has put in it."""
    if any(BLOCKS in vars(module) for module in model.modules()):
        raise InputError("this model already runs as blocks. Pass the model that compile_blocks was given.")
    parts = (part for module in model.modules() for part in (module, vars(module).get("forward")))
    is_compiled = any(_inside_compiled(part) is not None for part in parts)
    is_compiled |= any(vars(module).get(_COMPILED_CALL) for module in model.modules())
    plain: nn.Module = copied(model, {}, {}) if is_compiled else model
    return plain


def _inside_compiled(value: Any) -> Any:
    if isinstance(value, OptimizedModule):
        return value._orig_mod
    home = value.__globals__.get("__name__", "") if isinstance(value, FunctionType) else ""
    return vars(value).get("__wrapped__") if home.startswith("torch._dynamo.") else None


def copied(value: Any, copies: dict[int, Any], classes: dict[int, type]) -> Any:
    """Copies modules and the containers that lead to them, and shares everything else, storage included.

    ``copy.deepcopy`` would duplicate the weights, and fails on several libraries' tensors. Parameters become
    new objects, since ``.half()`` and ``.cuda()`` change a parameter in place. ``copies`` maps ``id(object)``
    to its copy, and may be filled beforehand with replacements. ``classes`` maps ``id(module)`` to another
    class for its copy.
    """
    if type(value) in _SCALARS:
        return value
    if id(value) in copies:
        return copies[id(value)]
    new: Any
    if type(value) in (dict, OrderedDict):
        new = copies[id(value)] = type(value)()
        if value:  # Each module has a dozen tables of hooks, which are nearly always empty.
            new.update({key: copied(item, copies, classes) for key, item in value.items()})
    elif (inner := _inside_compiled(value)) is not None:
        new = copied(inner, copies, classes)
    elif isinstance(value, nn.Module):
        new = copies[id(value)] = object.__new__(classes.get(id(value), type(value)))
        vars(new).update({key: copied(item, copies, classes) for key, item in vars(value).items()})
        vars(new).pop(_COMPILED_CALL, None)
        for key, table in vars(value).items():
            if key in _TABLES and vars(new)[key] is table and isinstance(table, dict):
                vars(new)[key] = _table(table, copies, classes)
    elif isinstance(value, Tensor):
        new = nn.Parameter(value.detach(), requires_grad=False) if type(value) is nn.Parameter else value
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
    """Copies a dict subclass that a library uses as ``_parameters``, whose ``__setitem__`` may quantize."""
    base: Any = OrderedDict if isinstance(table, OrderedDict) else dict
    new: dict[str, Any] = base.__new__(type(table))
    vars(new).update(copied(vars(table), copies, classes))
    for key, item in base.items(table):
        base.__setitem__(new, key, copied(item, copies, classes))
    return new

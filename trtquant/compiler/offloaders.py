"""Knows the hooks with which accelerate, diffusers and mmgp move or cast a model's weights.

Each of them wraps a module's ``forward``. They are recognized without importing their library.
"""

import functools
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import nn

from trtquant.compiler import copying, redirecting
from trtquant.core.errors import InputError, blaming_input
from trtquant.core.libraries import is_from

Forward = Callable[..., Any]
ACCELERATE, GROUPS, CASTING = "accelerate's offloading", "group offloading", "layerwise casting"
MMGP = "mmgp"
_GROUP_HOOKS = ("group_offloading", "layer_execution_tracker", "lazy_prefetch_group_offloading")
_IN_DIFFUSERS = dict.fromkeys(_GROUP_HOOKS, GROUPS) | {"layerwise_casting": CASTING}
_COMPILE_FIRST = "Pass the model before {0} gets it. For blocks, give the result of compile_blocks to {0}."


@dataclass(frozen=True)
class Wrapper:
    """One hook around a ``forward``. Each of ``hooks`` has ``pre_forward`` and ``post_forward``."""

    hooks: tuple[Any, ...]
    inner: Forward


def offloader_of(module: nn.Module) -> str | None:
    """What has a hook on this module to move or cast weights, if anything does.

    A hook that only calls ``.to()`` on a whole model does not count, since a user may do that too.
    """
    state = vars(module)
    if "_mm_forward" in state:
        return MMGP
    if any(_is(hook, "AlignDevicesHook") and hook.offload for hook in _accelerate_hooks(module)):
        return ACCELERATE
    names = getattr(state.get("_diffusers_hook"), "hooks", ())
    return next((_IN_DIFFUSERS[name] for name in names if name in _IN_DIFFUSERS), None)


def wrappers_of(module: nn.Module) -> Iterator[Wrapper]:
    """The offloaders' wrappers, from the outermost to the first that something else has put there."""
    forward = vars(module).get("forward")
    while isinstance(forward, functools.partial) and (wrapper := _wrapper(module, forward)):
        yield wrapper
        forward = wrapper.inner


def set_forward(module: nn.Module, forward: Forward) -> None:
    """The class's own method leaves no attribute, as in a module that was never wrapped."""
    vars(module)["forward"] = forward
    if forward == type(module).forward.__get__(module):
        del vars(module)["forward"]


def taken_off(model: nn.Module) -> tuple[nn.Module, Callable[[nn.Module], object]]:
    """A copy of the model with its real weights and no offloading, and a function to offload another alike.

    The hooks cannot stay, since they hold the model's tensors by name or by identity.
    """
    modules = dict(model.named_modules())
    offloaders = set(map(offloader_of, modules.values()))
    if MMGP in offloaders:
        advice = _COMPILE_FIRST.format(MMGP)
        raise InputError(f"mmgp manages this model's weights, and would not know those of a copy. {advice}")
    registries = (vars(module).get("_diffusers_hook") for module in modules.values())
    group = next(filter(None, (one.get_hook(_GROUP_HOOKS[0]) for one in registries if one)), None)
    if group and group.config.offload_to_disk_path:
        raise InputError(
            "group offloading has put this model's weights on disk, so its tensors hold no values. "
            + _COMPILE_FIRST.format("enable_group_offload")
        )
    hooks = {path: found for path, module in modules.items() if (found := _accelerate_hooks(module))}
    if not (group or hooks):
        return model, lambda other: None
    copies: dict[int, Any] = {}
    plain: nn.Module = copying.copied(model, copies, {})
    redirecting.redirect(plain, copies)
    for path, module in plain.named_modules():
        if path in hooks:
            _remove_accelerate(path, module)
        for name in _GROUP_HOOKS if group and "_diffusers_hook" in vars(module) else ():
            vars(module)["_diffusers_hook"].remove_hook(name, recurse=False)
        if "forward" in vars(module):
            set_forward(module, module.forward)
    if group:  # diffusers applies it again in this way after it has added an adapter's layers.
        apply = sys.modules[type(group).__module__]._apply_group_offloading
        return plain, lambda other: apply(other, group.config)
    return plain, functools.partial(_with_accelerate, hooks, vars(model).get("hf_device_map"))


def _is(hook: object, *names: str) -> bool:
    """A subclass does not count, since it may change values."""
    return type(hook).__module__ == "accelerate.hooks" and type(hook).__name__ in names


def _accelerate_hooks(module: nn.Module) -> tuple[Any, ...]:
    """Empty unless all of the module's hooks only move tensors."""

    def each(hook: Any) -> list[Any]:
        return [one for part in hook.hooks for one in each(part)] if _is(hook, "SequentialHook") else [hook]

    hooks = each(vars(module).get("_hf_hook"))
    return tuple(hooks) if all(_is(hook, "AlignDevicesHook", "CpuOffload") for hook in hooks) else ()


def _wrapper(module: nn.Module, forward: Any) -> Wrapper | None:
    state, home = vars(module), getattr(forward.func, "__module__", None)
    if home == "accelerate.hooks" and (hooks := _accelerate_hooks(module)):
        return Wrapper(hooks, state["_old_forward"])
    if home == "diffusers.hooks.hooks":
        reference = forward.func.__closure__[0].cell_contents
        hook = getattr(reference.pre_forward, "__self__", None)
        kinds = "GroupOffloadingHook", "LayerExecutionTrackerHook", "LayerwiseCastingHook"
        return Wrapper((hook,), reference.forward) if is_from(hook, "diffusers", *kinds) else None
    # mmgp's wrapper of a layer only loads the block that holds it, as the block's own wrapper has done.
    is_mmgp = "_mm_forward" in state and vars(forward).get("__wrapped__") == state["_mm_forward"]
    return Wrapper((), state["_mm_forward"]) if is_mmgp else None


def _remove_accelerate(path: str, module: nn.Module) -> None:
    """Removing a hook puts the real weights into the module."""
    if not any(wrappers_of(module)):
        raise InputError(
            f"{path or 'model'}: its forward was wrapped after accelerate's hook was added, so the hook "
            "cannot be taken off. Add the wrapper first, or the hook after compile_blocks."
        )
    problem = f"{path or 'model'}: accelerate cannot give back the weights that it has offloaded"
    with blaming_input(problem, _COMPILE_FIRST.format("accelerate")):
        sys.modules["accelerate.hooks"].remove_hook_from_module(module)


def _with_accelerate(hooks: dict[str, tuple[Any, ...]], device_map: Any, model: nn.Module) -> None:
    """A packed weight is a buffer, so buffers are offloaded too. What was on disk is mapped from there."""
    accelerate = sys.modules["accelerate"]
    offloading = [hook for found in hooks.values() for hook in found if getattr(hook, "offload", False)]
    if offloading and device_map:
        device_map = {name: "cpu" if place == "disk" else place for name, place in device_map.items()}
        accelerate.dispatch_model(model, device_map, offloading[0].execution_device, offload_buffers=True)
    elif offloading:
        accelerate.cpu_offload(model, offloading[0].execution_device, offload_buffers=True)
    else:
        for hook in hooks.get("", ()):
            accelerate.hooks.add_hook_to_module(model, hook, append=True)

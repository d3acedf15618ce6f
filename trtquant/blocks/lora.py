"""LoRA adapters for a model that runs as blocks.

A block that an adapter touches gets a branch on all its layers, with matrices of one dynamic rank. So each
kind of block has one more trace and one more plan, whatever the adapter. Any other block stays as it was.
"""

import math
from collections import OrderedDict, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from trtquant.backend.dynamo import dynamic_name
from trtquant.blocks.offload_weights import CPU, plain_mode, put
from trtquant.blocks.rehearsal import staged
from trtquant.compiler import lora_paths
from trtquant.core.errors import InputError, about, refusing
from trtquant.core.options import RANK_LIMIT, Options
from trtquant.core.wording import some
from trtquant.families.family import unwrapped
from trtquant.ops.modules import HOLDER, PackedWeight, float_type, layer_name
from trtquant.runtime.lora import packing
from trtquant.runtime.lora.packing import Matrices, Slots, Stack

_DOWN, _UP, _STEPS = map(dynamic_name, ("lora_down", "lora_up", "lora_steps"))
_STEP, _LEAST_STEPS = 8, 2
"""Both matrices are held as ``[rank / 8, 8, ...]``. Otherwise the builder, which then cannot know that the
rank is a multiple of 8, pads and transposes them at every call. Dynamo would trace a single step by itself.
"""
_LOADERS = ("load_lora_adapter", "add_adapter", "load_adapter", "load_attn_procs")
_ADVICE = "To apply an adapter, use trtquant.set_lora(model, adapter)."
Place = tuple[nn.Module, str]
"""A module, and the name of one of its own parameters."""


class Given(NamedTuple):
    """The arguments of ``set_lora``."""

    adapter: packing.Adapters
    strength: packing.Strengths
    alpha: packing.Alphas


class _PackedKeyError(InputError, KeyError):
    __str__ = Exception.__str__


class _StateDict(OrderedDict[str, Any]):
    """Some pipelines look up each adapted layer's weight here, before they call the model's own loader."""

    @classmethod
    def of(cls, model: nn.Module, state: Mapping[str, Any], *_: object) -> "_StateDict":
        vars(new := cls(state)).update(getattr(state, "__dict__", {}))
        return new

    def __missing__(self, key: object) -> NoReturn:
        owner, _, name = str(key).rpartition(".")
        if any(other.startswith(f"{owner}.{HOLDER}{name}.") for other in self):
            raise _PackedKeyError(f"{key} is packed, so it is not in the state dict. {_ADVICE}")
        raise KeyError(key)

    def __reduce__(self) -> Any:
        """It is saved as an ordinary one, which ``torch.load`` accepts."""
        return OrderedDict, *super().__reduce__()[1:]


class _Group:
    """Supplies the matrices of layers that share one rank."""

    def __init__(self, steps: int) -> None:
        setattr(self, _STEPS, steps)

    def matrices(self, layer: nn.Module) -> Matrices:
        down, up = getattr(layer, _DOWN), getattr(layer, _UP)
        if not down.size(0) == up.size(0) == getattr(self, _STEPS):  # This gives Dynamo one symbol for all.
            raise InputError("a layer's LoRA matrices were replaced. Use trtquant.set_lora to change them.")
        return down.flatten(0, 1), up.flatten(0, 1).t()


@dataclass(frozen=True)
class _Branch:
    layer: nn.Module
    group: _Group
    matrices: Matrices

    def attach(self) -> None:
        for name, matrix in zip((_DOWN, _UP), self.matrices, strict=True):
            self.layer.register_buffer(name, matrix, persistent=False)
        lora_paths.attach(self.layer, self.group)

    @staticmethod
    def detach(layer: nn.Module) -> None:
        lora_paths.detach(layer)
        for name in (_DOWN, _UP):
            delattr(layer, name)


class Lora:
    """The adapters of one model. Their tensors in blocks start on the host, and travel as the weights do."""

    def __init__(self, model: nn.Module, names: Collection[str], options: Options) -> None:
        self._names, self._options = names, options
        self.given: Given | None = None
        self.notes: list[str] = []
        self._layers: set[nn.Module] = set()
        self._originals: dict[Place, Tensor] = {}
        if options.given("lora_rank", "lora_layers"):
            lora_paths.layers_of(model, options)  # It refuses a pattern that matches nothing.

    def guard(self, model: nn.Module) -> None:
        """Makes errors of the libraries' own ways to load and scale adapters, which would not reach these."""
        vars(model).update({name: refusing(name, _ADVICE) for name in _LOADERS if hasattr(model, name)})
        model.register_forward_pre_hook(self._refuse_scale, with_kwargs=True)
        if any(hasattr(model, name) for name in _LOADERS):
            model._register_state_dict_hook(_StateDict.of)

    def with_zeros(self, model: nn.Module) -> nn.Module:
        """A copy of the model whose blocks all have branches, for building their plans ahead of time."""
        stage = staged(model)
        layers, rank = self._selected(stage), self._options.lora_rank or 1
        stack = Stack(_slots(stage, layers))
        with plain_mode():
            for names in self._by_block(stage, layers):
                for branch in _branches(stack, {name: layers[name] for name in names}, rank, CPU):
                    branch.attach()
        return stage

    def set(self, model: nn.Module, given: Given) -> None:
        """Nothing changes until all that can fail is done. The caller holds the router's lock."""
        has_any = given.adapter is not None and not (
            isinstance(given.adapter, list | tuple) and not given.adapter
        )
        with plain_mode():
            layers = self._selected(model) if has_any else {}
            stack = Stack.of(_slots(model, layers), *given)
            branches = list(self._planned(model, layers, stack))
            originals, parameters = self._parameters(model, stack.differences)
            for layer in self._layers:
                _Branch.detach(layer)
            for branch in branches:
                branch.attach()
        for (module, key), parameter in parameters.items():
            put(module._parameters, key, parameter)
        self._layers, self._originals = {branch.layer for branch in branches}, originals
        self.given = Given(*(list(x) if isinstance(x, list) else x for x in given)) if has_any else None  # type: ignore[arg-type]
        self.notes = list(_notes(stack))

    def _refuse_scale(self, model: nn.Module, args: object, kwargs: Mapping[str, Any]) -> None:
        for name, value in kwargs.items() if self.given else ():
            packing.refuse_scale(name, value)

    def _selected(self, model: nn.Module) -> dict[str, nn.Module]:
        unused = {layer for module in model.modules() for layer in _never_called(module)}
        layers = lora_paths.layers_of(model, self._options)
        return {name: layer for name, layer in layers.items() if layer not in unused}

    def _by_block(self, model: nn.Module, layers: Mapping[str, nn.Module]) -> list[list[str]]:
        """The names of each block's layers. A layer that several blocks share counts for the last."""
        homes = {module: name for name in self._names for module in model.get_submodule(name).modules()}
        groups = defaultdict(list)
        for name, layer in layers.items():
            if layer in homes:
                groups[homes[layer]].append(name)
        return list(groups.values())

    def _planned(self, model: nn.Module, layers: Mapping[str, nn.Module], stack: Stack) -> Iterator[_Branch]:
        outside = dict.fromkeys(stack.pairs)
        for names in self._by_block(model, layers):
            if rank := max(map(stack.rank, names)):
                yield from _branches(stack, {name: layers[name] for name in names}, rank, CPU)
            for name in names:
                outside.pop(name, None)
        for name in outside:
            device = lora_paths.device_of(layers[name])
            yield from _branches(stack, {name: layers[name]}, stack.rank(name), device)

    def _parameters(
        self, model: nn.Module, differences: Mapping[str, Tensor]
    ) -> tuple[dict[Place, Tensor], dict[Place, nn.Parameter]]:
        """The originals to keep, and a new parameter for each place that changes now or changed before.

        A parameter may have been moved or cast since its original was put aside.
        """
        inside = {module for name in self._names for module in model.get_submodule(name).modules()}
        holders, changes = defaultdict(list), defaultdict[object, list[str]](list)
        for name, (module, key) in _places(model).items():
            holders[module._parameters[key]].append((module, key))
            changes[module._parameters[key]] += [name] if name in differences else []
        originals, parameters = dict[Place, Tensor](), dict[Place, nn.Parameter]()
        for present, places in holders.items():
            assert present is not None
            if not changes[present] and places[0] not in self._originals:
                continue
            device = CPU if all(module in inside for module, _ in places) else present.device
            value = original = self._originals.get(places[0], present).detach()
            if names := changes[present]:
                originals |= dict.fromkeys(places, original := original.cpu())
                change = torch.stack([differences[name] for name in names]).sum(0)
                with about(names[0]):
                    packing.finite(change, present.dtype)
                value = original + change
            parameters |= dict.fromkeys(places, nn.Parameter(value.to(device, present.dtype), False))
        return originals, parameters


def _branches(
    stack: Stack, layers: Mapping[str, nn.Module], least: int, device: torch.device
) -> Iterator[_Branch]:
    group = _Group(steps := max(_LEAST_STEPS, math.ceil(least / _STEP)))
    for name, layer in layers.items():
        down, up = stack.matrices(name, steps * _STEP)
        up = up.t().contiguous() if name in stack.pairs else up.view(steps * _STEP, -1)  # Zeros stay shared.
        down, up = (x.unflatten(0, (steps, _STEP)).to(device).detach() for x in (down, up))
        yield _Branch(layer, group, (down, up))


def _slots(model: nn.Module, layers: Mapping[str, nn.Module]) -> Slots:
    parameters: dict[str, Any] = {
        lora_paths.own_name(layer_name(path, module) + (".weight" if path.endswith("_weight") else "")): None
        for path, module in unwrapped(model).named_modules()
        if isinstance(module, PackedWeight)
    }
    for name, (module, key) in _places(model).items():
        x: Any = module._parameters[key]
        is_plain = type(x) is nn.Parameter and x.is_floating_point() and x.element_size() > 1
        parameters[name] = x.shape if is_plain else None
    routes, parameter_routes = lora_paths.routes_of(model) if layers else ({}, {})
    shapes = {name: lora_paths.weight_shape(layer) for name, layer in layers.items()}
    dtypes = {name: float_type(layer) for name, layer in layers.items()}
    return Slots(shapes, dtypes, routes, RANK_LIMIT, parameters, parameter_routes)


def _places(model: nn.Module) -> dict[str, Place]:
    """Every parameter by name. One that is tied has several."""
    return {
        lora_paths.own_name(f"{path}.{key}".removeprefix(".")): (module, key)
        for path, module in unwrapped(model).named_modules()
        for key, x in dict.items(module._parameters)
        if x is not None
    }


def _never_called(module: nn.Module) -> Iterable[object]:
    """Layers whose weights their owner uses without calling them, so that a branch would have no effect."""
    if isinstance(module, nn.MultiheadAttention):
        return [module.out_proj]
    children, is_fused = module._modules, vars(module).get("fused_projections")
    fused = {
        "to_qkv": ("to_q", "to_k", "to_v"),
        "to_kv": ("to_k", "to_v"),
        "to_added_qkv": ("add_q_proj", "add_k_proj", "add_v_proj"),
        "to_added_kv": ("add_k_proj", "add_v_proj"),
    }
    return [children.get(part) for name in fused if is_fused and name in children for part in fused[name]]


def _notes(stack: Stack) -> Iterator[str]:
    if stack.pairs:
        rank = max(map(stack.rank, stack.pairs))
        yield f"LoRA adapters are set on {some(list(stack.pairs))}, with a rank of up to {rank}."
    if stack.differences:
        yield f"LoRA adapters change the values of {some(list(stack.differences))}."

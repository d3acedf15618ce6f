"""Adds a low-rank branch beside each layer of a prepared model, so that the engine takes LoRA adapters."""

import dataclasses
import functools
import re
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional

from trtquant import families
from trtquant.core.errors import InputError
from trtquant.core.options import Options, matches
from trtquant.core.wording import spelled
from trtquant.families.diffusion import Denoiser
from trtquant.families.family import unwrapped
from trtquant.families.key_routes import by_layer
from trtquant.manifest.lora_inputs import LoraInputs, LoraPair, Route
from trtquant.manifest.signature import Signature
from trtquant.ops.modules import float_type, subclass
from trtquant.readers.results import is_conv1d


class Supplier(Protocol):
    def matrices(self, layer: nn.Module) -> tuple[Tensor, Tensor]:
        """The layer's ``down`` and ``up``, for a call that is under way."""


def attach(layer: nn.Module, supplier: Supplier) -> None:
    """Gives the layer a subclass whose call adds the branch.

    As in PEFT, the branch lies around the layer's hooks, so it reads the input before any quantizer does.
    """
    vars(layer)["_trtquant_lora"] = supplier
    cls: Any = type(layer)
    object.__setattr__(layer, "__class__", _with_branch(cls))


def detach(layer: nn.Module) -> None:
    object.__setattr__(layer, "__class__", type(layer).__base__)
    del vars(layer)["_trtquant_lora"]


@functools.cache
def _with_branch(base: Any) -> type:
    def call(self: Any, /, *args: Any, **kwargs: Any) -> Tensor:
        y: Tensor = base.__call__(self, *args, **kwargs)
        parts = args[0] if args else next(iter(kwargs.values())), *self._trtquant_lora.matrices(self)
        x, down, up = (p if (p.dtype, p.device) == (y.dtype, y.device) else p.to(y) for p in parts)
        # A no-op layer. Without it, the builder merges the two matmuls that read x, and copies the weight.
        x = functional.leaky_relu(x, 1.0)
        if not isinstance(self, nn.Conv2d):
            return y + functional.linear(functional.linear(x, down), up)
        if torch.compiler.is_dynamo_compiling():  # A block's rank is dynamic, which no kernel's size may be.
            low = functional.linear(_patches(self, x), down.flatten(1))
            return y + functional.linear(low, up).movedim(-1, -3)
        return y + functional.conv2d(self._conv_forward(x, down, None), up[..., None, None])

    return subclass(base, {"__call__": call})


def _patches(layer: nn.Conv2d, x: Tensor) -> Tensor:
    """For each place of the layer's result, the values that its kernel covers, along the last axis."""
    mode = "constant" if layer.padding_mode == "zeros" else layer.padding_mode
    x = functional.pad(x, layer._reversed_padding_repeated_twice, mode).movedim(-3, -1)
    rows, columns = (
        [slice(i * gap, (i + 1 - size) * gap or None, step) for i in range(size)]
        for size, gap, step in zip(layer.kernel_size, layer.dilation, layer.stride, strict=True)
    )
    return torch.stack([x[..., row, column, :] for row in rows for column in columns], -1).flatten(-2)


class Attached:
    """Adds the branches to the model, which must be a copy.

    Their matrices are buffers of zeros, which become engine inputs after export.
    """

    def __init__(self, model: nn.Module, options: Options) -> None:
        assert options.lora_rank is not None
        self.model, self.rank, self.paths = model, options.lora_rank, dict[str, _Path]()
        for index, (name, layer) in enumerate(layers_of(model, options).items()):
            outputs, *inputs = weight_shape(layer)
            buffers = LoraPair(f"trtquant_lora_down{index}", f"trtquant_lora_up{index}")
            zero = torch.zeros((), dtype=float_type(layer), device=device_of(layer))
            model.register_buffer(buffers.down, zero.repeat(self.rank, *inputs), persistent=False)
            model.register_buffer(buffers.up, zero.repeat(outputs, self.rank), persistent=False)
            self.paths[name] = _Path(model, buffers)
            attach(layer, self.paths[name])

    def buffers(self) -> dict[str, str]:
        """The buffers to turn into inputs, by a path that no argument can have. Unused layers have none."""
        buffers = {
            _path(name, role): buffer
            for name, path in self.paths.items()
            for role, buffer in (("A", path.buffers.down), ("B", path.buffers.up))
            if path.was_called
        }
        if not buffers:
            raise InputError(
                f"the model calls no layer that would take an adapter. Leave out {spelled('lora_rank')}."
            )
        return buffers

    def held_by_engine(self, signature: Signature) -> Signature:
        """Marks the matrices as inputs that the engine supplies, and not the caller."""
        paths = dict(signature.paths)
        layers = {
            name: LoraPair(paths.pop(_path(name, "A")), paths.pop(_path(name, "B")))
            for name in self.paths
            if _path(name, "A") in paths
        }
        routes = {name: to for name, to in routes_of(self.model)[0].items() if set(to.parts) <= layers.keys()}
        return dataclasses.replace(signature, paths=paths, lora=LoraInputs(self.rank, layers, routes))


def _path(layer: str, role: str) -> str:
    return f"<{layer}.lora_{role}>"


@dataclasses.dataclass(eq=False)
class _Path:
    """Supplies one layer's matrices from the model's buffers."""

    root: nn.Module
    buffers: LoraPair
    was_called: bool = False

    def matrices(self, layer: nn.Module) -> tuple[Tensor, Tensor]:
        self.was_called = True
        return getattr(self.root, self.buffers.down), getattr(self.root, self.buffers.up)


def routes_of(model: nn.Module) -> tuple[dict[str, Route], dict[str, Route]]:
    """The routes from the original names of a model's layers, and from those of its parameters."""
    if not isinstance(family := families.of(model), Denoiser):
        return {}, {}
    routes = family.routes(family.original_keys(unwrapped(model)), unwrapped(model).config)
    layers = by_layer(routes)
    biases = {f"{name}.bias": Route([f"{p}.bias" for p in to.parts], to.order) for name, to in layers.items()}
    return layers, biases | routes


def own_name(name: str) -> str:
    """A layer's or a parameter's name without PEFT's wrapper."""
    return re.sub(r"(^|\.)base_layer\b", "", name)


def device_of(layer: nn.Module) -> torch.device:
    return next(x.device for x in (*layer.parameters(), *layer.buffers()))


def layers_of(model: nn.Module, options: Options) -> dict[str, nn.Module]:
    """The layers that take adapters, by their names without PEFT's wrappers. PEFT's matrices take none."""
    layers = {
        own_name(name): layer
        for name, layer in unwrapped(model).named_modules()
        if _takes_adapter(layer) and not re.search(r"(^|\.)lora_[AB]\.", name)
    }
    for pattern in options.lora_layers:
        if not any(matches(pattern, name) for name in layers):
            raise InputError(f"{spelled('lora_layers')}: {pattern} matches no linear layer or convolution.")
    if not layers:
        raise InputError(f"the model has no linear layer or convolution. Leave out {spelled('lora_rank')}.")
    patterns = options.lora_layers or ("*",)
    return {name: layer for name, layer in layers.items() if any(matches(p, name) for p in patterns)}


def _takes_adapter(layer: nn.Module) -> bool:
    return (
        isinstance(layer, nn.Linear)
        or is_conv1d(layer)
        or (isinstance(layer, nn.Conv2d) and layer.groups == 1)
    )


def weight_shape(layer: Any) -> tuple[int, ...]:
    if isinstance(layer, nn.Conv2d):
        return layer.out_channels, layer.in_channels, *layer.kernel_size
    return (layer.out_features, layer.in_features) if isinstance(layer, nn.Linear) else (layer.nf, layer.nx)

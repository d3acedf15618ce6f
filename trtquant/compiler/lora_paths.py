"""Adds a low-rank branch beside each layer of a prepared model, so that the engine takes LoRA adapters."""

import dataclasses
import re
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from trtquant import families
from trtquant.core.errors import InputError
from trtquant.core.options import Options, matches
from trtquant.core.wording import spelled
from trtquant.families.diffusion import Denoiser
from trtquant.families.family import unwrapped
from trtquant.manifest.lora_inputs import LoraInputs, LoraPair
from trtquant.manifest.signature import Signature
from trtquant.ops.modules import float_type
from trtquant.readers.results import is_conv1d


class Attached:
    """Adds the branches to the model, which must be a copy.

    Their matrices are buffers of zeros, which become engine inputs after export.
    """

    def __init__(self, model: nn.Module, options: Options) -> None:
        assert options.lora_rank is not None
        self.model, self.rank, self.paths = model, options.lora_rank, dict[str, _Path]()
        for index, (name, layer) in enumerate(layers_of(model, options).items()):
            outputs, *inputs = _weight_shape(layer)
            buffers = LoraPair(f"trtquant_lora_down{index}", f"trtquant_lora_up{index}")
            device = next(x.device for x in (*layer.parameters(), *layer.buffers()))
            zero = torch.zeros((), dtype=float_type(layer), device=device)
            model.register_buffer(buffers.down, zero.repeat(self.rank, *inputs), persistent=False)
            model.register_buffer(buffers.up, zero.repeat(outputs, self.rank), persistent=False)
            self.paths[name] = _Path(model, layer, buffers)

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
        family = families.of(self.model)
        routes = family.layer_routes(unwrapped(self.model)) if isinstance(family, Denoiser) else {}
        routes = {name: to for name, to in routes.items() if set(to.parts) <= layers.keys()}
        return dataclasses.replace(signature, paths=paths, lora=LoraInputs(self.rank, layers, routes))


def _path(layer: str, role: str) -> str:
    return f"<{layer}.lora_{role}>"


@dataclasses.dataclass(eq=False)
class _Path:
    """One layer's branch, as a pair of hooks. Like PEFT, it reads the input before any quantizer does."""

    root: nn.Module
    layer: Any
    buffers: LoraPair
    was_called: bool = False

    def __post_init__(self) -> None:
        self._inputs: list[Tensor] = []
        self.layer.register_forward_pre_hook(self._before, prepend=True, with_kwargs=True)
        self.layer.register_forward_hook(self._after)

    def _before(self, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._inputs.append(next(iter((*args, *kwargs.values()))))

    def _after(self, layer: Any, args: object, y: Tensor) -> Tensor:
        self.was_called = True
        parts = self._inputs.pop(), getattr(self.root, self.buffers.down), getattr(self.root, self.buffers.up)
        x, down, up = (part if part.dtype == y.dtype else part.to(y.dtype) for part in parts)
        # A no-op layer. Without it, the builder merges the two matmuls that read x, and copies the weight.
        x = functional.leaky_relu(x, 1.0)
        if not isinstance(layer, nn.Conv2d):
            return y + functional.linear(functional.linear(x, down), up)
        return y + functional.conv2d(layer._conv_forward(x, down, None), up[..., None, None])


def layers_of(model: nn.Module, options: Options) -> dict[str, nn.Module]:
    """The layers that take adapters, by their names without PEFT's wrappers. PEFT's matrices take none."""
    layers = {
        re.sub(r"(^|\.)base_layer\b", "", name): layer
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


def _weight_shape(layer: Any) -> tuple[int, ...]:
    if isinstance(layer, nn.Conv2d):
        return layer.out_channels, layer.in_channels, *layer.kernel_size
    return (layer.out_features, layer.in_features) if isinstance(layer, nn.Linear) else (layer.nf, layer.nx)

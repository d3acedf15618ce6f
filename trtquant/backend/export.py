"""The example call of a model, and its export."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from trtquant.errors import InputError, blaming_input
from trtquant.signature import flatten_arguments


def positional_names(module: nn.Module, given: int) -> list[str]:
    """``*args`` counts as ``args_0``, ``args_1`` and so on, up to the number of arguments given."""
    names: list[str] = []
    for parameter in inspect.signature(module.forward).parameters.values():
        if parameter.kind is parameter.VAR_POSITIONAL:
            names += [f"{parameter.name}_{i}" for i in range(given - len(names))]
        elif parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD):
            names.append(parameter.name)
    return names


@dataclass(frozen=True)
class Call:
    parameters: list[str]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    dynamic_shapes: Any = None

    @classmethod
    def of_module(
        cls, module: nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any], dynamic_shapes: Any
    ) -> "Call":
        return cls(positional_names(module, len(args)), args, dict(kwargs), dynamic_shapes)

    @classmethod
    def of_program(cls, program: ExportedProgram, dynamic_shapes: Any) -> "Call":
        """The call that the program was exported with."""
        if dynamic_shapes is not None:
            raise InputError(
                "an exported program has its shapes already. Give dynamic_shapes to torch.export."
            )
        fed = {spec.arg.name for spec in program.graph_signature.input_specs if spec.target is None}
        values = [node.meta["val"] for node in program.graph.find_nodes(op="placeholder") if node.name in fed]
        args, kwargs = pytree.tree_unflatten(values, program.call_spec.in_spec)
        signature = program.module_call_graph[0].signature
        names = (signature and signature.forward_arg_names) or [f"args_{i}" for i in range(len(args))]
        return cls(list(names[: len(args)]), args, kwargs)

    @property
    def leaves(self) -> dict[str, Any]:
        return flatten_arguments(self.parameters, self.args, self.kwargs)

    def export(self, module: nn.Module) -> ExportedProgram:
        # Export would take one tensor given twice for one input, and the engine would ignore the other.
        args, kwargs = pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, (self.args, self.kwargs))
        shapes = self.dynamic_shapes
        if isinstance(shapes, torch.export.ShapesCollection | torch.export.AdditionalInputs):
            shapes = self.dynamic_shapes.dynamic_shapes(module, self.args, self.kwargs)
        advice = "Check their shapes and types, and give each dynamic axis an example size of 2 or more."
        with blaming_input("torch.export cannot trace the model with these inputs", advice), torch.no_grad():
            return torch.export.export(module, args, kwargs, dynamic_shapes=shapes, strict=False)

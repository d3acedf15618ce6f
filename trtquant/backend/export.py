"""The example inputs of a model, and the call of ``torch.export`` with them."""

import copy
import inspect
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torch.utils import _pytree as pytree

from trtquant.backend import overheads
from trtquant.core.devices import beside
from trtquant.core.errors import InputError, blaming_input
from trtquant.manifest.signature import flatten_arguments


def positional_names(module: nn.Module, given: int) -> list[str]:
    """The names of the positional parameters. ``*args`` becomes ``args_0``, ``args_1`` and so on."""
    names: list[str] = []
    for parameter in inspect.signature(module.forward).parameters.values():
        if parameter.kind is parameter.VAR_POSITIONAL:
            names += [f"{parameter.name}_{i}" for i in range(given - len(names))]
        elif parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD):
            names.append(parameter.name)
    return names


def copied_graph(program: ExportedProgram) -> GraphModule:
    module: GraphModule = copy.deepcopy(program.graph_module)
    for node, original in zip(module.graph.nodes, program.graph.nodes, strict=True):
        node.name = original.name  # deepcopy renames a placeholder that is called "input".
    return module


def without_examples(program: ExportedProgram) -> ExportedProgram:
    """A copy of the program with no example inputs.

    With example inputs, ``module()`` generates the shape guards as Python source, which is invalid if a
    dict's key contains a quote.
    """
    bare = copy.copy(program)
    bare.example_inputs = None
    return bare


def input_names(program: ExportedProgram) -> list[str]:
    """The names of the placeholders for the user's inputs, as opposed to parameters and buffers."""
    return [spec.arg.name for spec in program.graph_signature.input_specs if spec.target is None]


def without_weight_swaps(program: ExportedProgram) -> ExportedProgram:
    """Removes each ``weight.data = repacked`` from the graph, because export cannot decompose it.

    bitsandbytes repacks its weights that way on some CPUs.
    """
    swap = torch.ops.aten.shallow_copy_data_.default
    if not program.graph.find_nodes(op="call_function", target=swap):
        return program
    module = copied_graph(program)
    for node in module.graph.find_nodes(op="call_function", target=swap):
        weight, new = node.all_input_nodes[0], node.all_input_nodes[-1]
        # Export turned the earlier read of ``weight.data`` into a constant of the same shape, without its
        # values.
        for source in _placeholders_behind(new):
            if "lifted_tensor" in source.name and source.meta["val"].shape == weight.meta["val"].shape:
                source.replace_all_uses_with(weight)
        node.replace_all_uses_with(node.args[1])
        module.graph.erase_node(node)
    module.recompile()
    return program._update(module, program.graph_signature)


def _placeholders_behind(node: Node) -> set[Node]:
    """The placeholders that a node depends on, also through the writes into views that bitsandbytes uses."""
    seen, stack = set[Node](), [node]
    while stack:
        if (node := stack.pop()) not in seen:
            seen.add(node)
            is_filled = node.target in (torch.ops.aten.empty.memory_format, torch.ops.aten.slice.Tensor)
            stack += [*node.all_input_nodes, *(node.users if is_filled else ())]
    return {node for node in seen if node.op == "placeholder"}


@dataclass(frozen=True)
class Call:
    """The example inputs and dynamic shapes that a model is exported with."""

    parameters: list[str]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    dynamic_shapes: Any = None
    advice: str = "Check their shapes and dtypes, and give each dynamic axis an example size of 2 or more."
    defaults: dict[str, Any] = field(default_factory=dict)
    """The default values of the parameters of ``forward``, if they are known."""

    @classmethod
    def of_module(
        cls, module: nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any], dynamic_shapes: Any
    ) -> "Call":
        parameters = inspect.signature(module.forward).parameters.values()
        defaults = {one.name: one.default for one in parameters if one.default is not one.empty}
        return cls(positional_names(module, len(args)), args, dict(kwargs), dynamic_shapes, defaults=defaults)

    @classmethod
    def of_program(cls, program: ExportedProgram, dynamic_shapes: Any) -> "Call":
        """The call that the program was exported with."""
        if dynamic_shapes is not None:
            raise InputError(
                "an exported program has its shapes already. Give dynamic_shapes to torch.export."
            )
        fed = input_names(program)
        values = [node.meta["val"] for node in program.graph.find_nodes(op="placeholder") if node.name in fed]
        args, kwargs = pytree.tree_unflatten(values, program.call_spec.in_spec)
        signature = program.module_call_graph[0].signature
        names = (signature and signature.forward_arg_names) or [f"args_{i}" for i in range(len(args))]
        return cls(list(names[: len(args)]), args, kwargs)

    @property
    def leaves(self) -> dict[str, Any]:
        return flatten_arguments(self.parameters, self.args, self.kwargs)

    def shapes_for(self, module: nn.Module) -> Any:
        """``dynamic_shapes`` as a tree with the same structure as the arguments."""
        shapes = self.dynamic_shapes
        is_collection = isinstance(shapes, torch.export.ShapesCollection | torch.export.AdditionalInputs)
        return shapes.dynamic_shapes(module, self.args, self.kwargs) if is_collection else shapes

    def export(self, module: nn.Module, shapes: Any) -> ExportedProgram:
        """``shapes`` is the result of ``shapes_for``."""
        # Export treats a tensor that is passed twice as one input, and the engine would then ignore the
        # second. detach() makes each argument a separate object.
        call = pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, (self.args, self.kwargs))
        args, kwargs = beside(module, call)
        with (
            blaming_input("torch.export cannot trace the model with these inputs", self.advice),
            torch.no_grad(),
            overheads.trimmed(),
        ):
            return torch.export.export(module, args, kwargs, dynamic_shapes=shapes, strict=False)

"""The public functions. docs/reference.md describes the arguments that they share."""

import dataclasses
import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.fx import GraphModule
from torch.utils import _pytree as pytree

from trtquant import preparation, writing
from trtquant.backend import builder, export
from trtquant.backend.driverless import answering_device_queries
from trtquant.backend.torch_trt import SETTINGS, torch_tensorrt
from trtquant.converters import bitsandbytes_graph
from trtquant.converters.rewrite import is_quantized, refuse_packed_constants
from trtquant.engine.engine import Engine
from trtquant.errors import InputError
from trtquant.lowered import Lowered, lower_program, progress
from trtquant.report import Report
from trtquant.target import Target

Model = nn.Module | ExportedProgram
Inputs = Sequence[Any] | Tensor
Prefer = Literal["size", "speed"]


def settings() -> dict[str, Any]:
    """The options that ``torch_tensorrt.compile`` needs for a prepared or a ModelOpt model."""
    return dict(SETTINGS)


def inspect(
    model: Model, *, target: str | None = None, prefer: Prefer = "size", requantize: None = None
) -> Report:
    """How each layer would be lowered, and why. A module is neither run nor exported."""
    gpu = _target(target, prefer, requantize)
    if isinstance(model, ExportedProgram):
        args, kwargs = model.example_inputs
        return lower(model, args, kwargs=kwargs, target=target).report
    prepared = _prepare(model, gpu)
    return Report(str(gpu), prepared.layers, notes=prepared.notes)


def prepare(
    model: nn.Module, *, target: str | None = None, prefer: Prefer = "size", requantize: None = None
) -> nn.Module:
    """A new module for ``torch_tensorrt.compile``. It shares storage and leaves ``model`` as it was."""
    return _prepare(model, _target(target, prefer, requantize)).module


def lower(
    model: Model,
    inputs: Inputs = (),
    *,
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    target: str | None = None,
    prefer: Prefer = "size",
    requantize: None = None,
) -> Lowered:
    """Defines the TensorRT network. With TensorRT-RTX it needs no GPU, and takes any target."""
    options = {"dynamic_shapes": dynamic_shapes, "target": target, "prefer": prefer, "requantize": requantize}
    return lower_and_keep(model, inputs, kwargs=kwargs, **options)[0]


def lower_and_keep(
    model: Model,
    inputs: Inputs,
    *,
    kwargs: Mapping[str, Any] | None,
    dynamic_shapes: Any,
    target: str | None,
    prefer: Prefer,
    requantize: None,
) -> tuple[Lowered, nn.Module | None]:
    """Private. Also gives the prepared module, if there is one."""
    gpu = _target(target, prefer, requantize)
    builder.check_can_define()
    if isinstance(model, ExportedProgram):
        call = export.Call.of_program(model, dynamic_shapes)
        return lower_program(_checked(model), call.parameters, call.leaves, gpu, (), ()), None
    prepared = _prepare(model, gpu, will_export=True)
    call = export.Call.of_module(prepared.module, arguments(inputs), keywords(kwargs), dynamic_shapes)
    program = _export(call, prepared)
    lowered = lower_program(program, call.parameters, call.leaves, gpu, prepared.layers, prepared.notes)
    return lowered, prepared.module


def build(
    model: Model,
    inputs: Inputs = (),
    *,
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    target: str | None = None,
    prefer: Prefer = "size",
    requantize: None = None,
) -> Engine:
    """``lower`` and ``Lowered.build`` in one."""
    builder.check_can_build(_target(target, prefer, requantize))
    return lower(
        model, inputs, kwargs=kwargs, dynamic_shapes=dynamic_shapes, target=target, prefer=prefer
    ).build()


def export_onnx(
    model: Model,
    inputs: Inputs,
    path: str | os.PathLike[str],
    *,
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    target: str | None = None,
    prefer: Prefer = "size",
    requantize: None = None,
) -> Report:
    """Writes the lowered network as an ONNX file whose weights stay packed."""
    file = writing.destination(path)
    options = {"target": target, "prefer": prefer, "requantize": requantize}
    lowered = lower(model, inputs, kwargs=kwargs, dynamic_shapes=dynamic_shapes, **options)  # type: ignore[arg-type]
    lowered._write_onnx(file)
    return lowered.report


def compile(
    model: Model,
    inputs: Inputs = (),
    *,
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    target: str | None = None,
    prefer: Prefer = "size",
    requantize: None = None,
    **options: Any,
) -> nn.Module:
    """``prepare``, then ``torch_tensorrt.compile`` with ``settings()`` and these options. Needs a GPU."""
    if Target.present() is None and not options.get("dryrun"):
        raise InputError("trtquant.compile needs a GPU. Without one, use trtquant.build with a target.")
    gpu = _target(target, prefer, requantize)
    present = Target.present() or gpu
    if gpu.has_fp4 > present.has_fp4 or gpu.has_fp8 > present.has_fp8:
        raise InputError(
            f"the GPU is {present}, which lacks the types of {gpu}. Use trtquant.build for that."
        )
    args, kwargs = arguments(inputs), keywords(kwargs)
    if isinstance(model, nn.Module):
        # Torch-TensorRT exports by itself from its own Input specs.
        has_specs = any(isinstance(leaf, torch_tensorrt.Input) for leaf in pytree.tree_leaves((args, kwargs)))
        prepared = _prepare(model, gpu, will_export=not has_specs)
        model = prepared.module
        if not has_specs:
            model = _export(export.Call.of_module(model, args, kwargs, dynamic_shapes), prepared)
    if isinstance(model, ExportedProgram):
        model = _checked(model)
        # The graph has the shapes; compile only wants tensors to look at.
        leaves = pytree.tree_leaves((args, kwargs) if args or kwargs else model.example_inputs)
        args, kwargs = tuple(leaf for leaf in leaves if isinstance(leaf, Tensor | torch_tensorrt.Input)), {}
    # Truncation moves the example inputs to the GPU, which a dry run may lack.
    options = {"ir": "dynamo", **SETTINGS, "truncate_double": torch.cuda.is_available(), **options}
    with answering_device_queries(gpu):
        compiled: nn.Module = torch_tensorrt.compile(model, arg_inputs=args, kwarg_inputs=kwargs, **options)
    return compiled


def _target(target: str | None, prefer: str, requantize: object) -> Target:
    """Also checks the options that go with it. No format yet has a faster exact form for ``prefer``."""
    if prefer not in ("size", "speed"):
        raise InputError(f'prefer is {prefer!r}. Use "size" or "speed".')
    if requantize is not None:
        raise InputError(
            f"requantize={requantize!r} is not offered: weights keep their format. Leave it out."
        )
    return Target.resolve(target)


def arguments(inputs: Inputs) -> tuple[Any, ...]:
    if isinstance(inputs, Tensor | torch_tensorrt.Input):
        return (inputs,)
    if not isinstance(inputs, tuple | list):
        raise InputError(
            f"inputs is a {type(inputs).__name__}. Pass a tuple of tensors, and named ones in kwargs."
        )
    return tuple(inputs)


def keywords(kwargs: object) -> dict[str, Any]:
    if kwargs is not None and not isinstance(kwargs, Mapping):
        raise InputError(f"kwargs is a {type(kwargs).__name__}. Pass a dict of the arguments by name.")
    return dict(kwargs or {})


def _prepare(model: nn.Module, target: Target, *, will_export: bool = False) -> preparation.Prepared:
    if not isinstance(model, nn.Module):
        raise InputError(f"the model is a {type(model).__name__}. Pass a torch.nn.Module.")
    progress.info("Reading the quantized layers")
    prepared = preparation.prepare(model, target)
    graphs = (module for module in model.modules() if isinstance(module, GraphModule))
    if prepared.layers or any(map(is_quantized, graphs)):
        return prepared
    # The model's own code may call bitsandbytes' ops, which only its exported graph shows.
    if "bitsandbytes" in sys.modules and (will_export or preparation.holds_bytes(model)):
        note = "No layer is quantized by itself. Ops that the model's code calls show when it is lowered."
        return dataclasses.replace(prepared, notes=prepared.notes if will_export else (note,))
    raise _nothing_quantized(model)


def _export(call: export.Call, prepared: preparation.Prepared) -> ExportedProgram:
    preparation.refuse_unexportable(prepared.module)
    progress.info("Exporting the model")
    program = _checked(call.export(prepared.module))
    if not prepared.layers and not is_quantized(program.graph_module):
        raise _nothing_quantized(prepared.module)
    return program


def _checked(program: ExportedProgram) -> ExportedProgram:
    refuse_packed_constants(program.state_dict | program.constants)
    bitsandbytes_graph.refuse_training(program.graph.nodes)
    return export.without_weight_swaps(program)


def _nothing_quantized(model: nn.Module) -> InputError:
    return InputError(
        f"{type(model).__name__} has no quantized layer that trtquant reads. Quantize it first; on the "
        "command line, add --quantize with a recipe such as nvfp4, fp8 or nf4."
    )

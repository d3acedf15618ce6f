"""The public functions. docs/reference.md describes the arguments that they share."""

import dataclasses
import functools
import os
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Unpack

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.fx import GraphModule
from torch.utils import _pytree as pytree

from trtquant import preparation, resources, writing
from trtquant.backend import builder, export
from trtquant.backend.driverless import answering_device_queries
from trtquant.backend.torch_trt import SETTINGS, torch_tensorrt
from trtquant.converters import bitsandbytes_graph
from trtquant.converters.rewrite import is_quantized, refuse_packed_constants
from trtquant.engine.engine import Engine
from trtquant.errors import InputError
from trtquant.lowered import Lowered, lower_program, progress
from trtquant.options import Keywords, Options
from trtquant.report import Report
from trtquant.target import Target

Model = nn.Module | ExportedProgram
Inputs = Sequence[Any] | Tensor


def settings() -> dict[str, Any]:
    """The options that ``torch_tensorrt.compile`` needs for a prepared or a ModelOpt model."""
    return dict(SETTINGS)


def inspect(model: Model, *, target: str | None = None, **options: Unpack[Keywords]) -> Report:
    """How each layer would be lowered, and why. A module is neither run nor exported."""
    if isinstance(model, ExportedProgram):
        args, kwargs = model.example_inputs
        lowered = lower(model, args, kwargs=kwargs, target=target, **options)
        return lowered._needs.stated_in(lowered.report)
    gpu, chosen = _setup(target, options)
    prepared = _prepare(model, gpu, chosen)
    return prepared.needs.stated_in(Report(str(gpu), prepared.layers, notes=prepared.notes))


def prepare(model: nn.Module, *, target: str | None = None, **options: Unpack[Keywords]) -> nn.Module:
    """A new module for ``torch_tensorrt.compile``. It shares storage and leaves ``model`` as it was."""
    return _prepare(model, *_setup(target, options)).module


def lower(
    model: Model,
    inputs: Inputs = (),
    *,
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    target: str | None = None,
    **options: Unpack[Keywords],
) -> Lowered:
    """Defines the TensorRT network. With TensorRT-RTX it needs no GPU, and takes any target."""
    return lower_and_keep(model, inputs, kwargs, dynamic_shapes, target, options)[0]


def lower_and_keep(
    model: Model,
    inputs: Inputs,
    kwargs: Mapping[str, Any] | None,
    dynamic_shapes: Any,
    target: str | None,
    options: Keywords,
    before_export: Callable[[resources.Needs], object] = lambda needs: None,
) -> tuple[Lowered, nn.Module | None]:
    """Private. Also gives the prepared module, if there is one."""
    gpu, chosen = _setup(target, options)
    builder.check_can_define()
    if isinstance(model, ExportedProgram):
        _refuse_changes(chosen)
        call = export.Call.of_program(model, dynamic_shapes)
        return lower_program(_checked(model), call, gpu, chosen.prefer, (), ()), None
    prepared = _prepare(model, gpu, chosen, will_export=True)
    before_export(prepared.needs)
    call = export.Call.of_module(prepared.module, arguments(inputs), keywords(kwargs), dynamic_shapes)
    lowered = lower_program(
        _export(call, prepared), call, gpu, chosen.prefer, prepared.layers, prepared.notes
    )
    return lowered, prepared.module


def build(
    model: Model,
    inputs: Inputs = (),
    *,
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    target: str | None = None,
    **options: Unpack[Keywords],
) -> Engine:
    """``lower`` and ``Lowered.build`` in one. It stops before both if the memory or the disk is not there."""
    builder.check_can_build(_setup(target, options)[0])
    require = functools.partial(resources.Needs.require, directory=resources.temporary_directory())
    return lower_and_keep(model, inputs, kwargs, dynamic_shapes, target, options, require)[0].build()


def export_onnx(
    model: Model,
    inputs: Inputs,
    path: str | os.PathLike[str],
    *,
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    target: str | None = None,
    **options: Unpack[Keywords],
) -> Report:
    """Writes the lowered network as an ONNX file whose weights stay packed."""
    file = writing.destination(path)
    lowered = lower(model, inputs, kwargs=kwargs, dynamic_shapes=dynamic_shapes, target=target, **options)
    lowered._write_onnx(file)
    return lowered.report


def compile(
    model: Model,
    inputs: Inputs = (),
    *,
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    target: str | None = None,
    **options: Any,
) -> nn.Module:
    """``prepare``, then ``torch_tensorrt.compile`` with ``settings()`` and the other options. Needs a GPU."""
    if Target.present() is None and not options.get("dryrun"):
        raise InputError("trtquant.compile needs a GPU. Without one, use trtquant.build with a target.")
    gpu, chosen = _setup(
        target, {name: options.pop(name) for name in Keywords.__annotations__ if name in options}
    )
    present = Target.present() or gpu
    if gpu.has_fp4 > present.has_fp4 or gpu.has_fp8 > present.has_fp8:
        raise InputError(
            f"the GPU is {present}, which lacks the types of {gpu}. Use trtquant.build for that."
        )
    args, kwargs = arguments(inputs), keywords(kwargs)
    if isinstance(model, ExportedProgram):
        _refuse_changes(chosen)
        if chosen.prefer != "size":
            warnings.warn(
                "compile keeps the prefer= that an exported program was prepared with.", stacklevel=2
            )
    if isinstance(model, nn.Module):
        # Torch-TensorRT exports by itself from its own Input specs.
        has_specs = any(isinstance(leaf, torch_tensorrt.Input) for leaf in pytree.tree_leaves((args, kwargs)))
        prepared = _prepare(model, gpu, chosen, will_export=not has_specs)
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


def _setup(target: str | None, options: Mapping[str, Any]) -> tuple[Target, Options]:
    if unknown := sorted(options.keys() - Keywords.__annotations__.keys()):
        raise TypeError(f"unexpected keyword argument {unknown[0]!r}")
    chosen, gpu = Options(**options), Target.resolve(target)
    chosen.check_target(gpu)
    return gpu, chosen


def _refuse_changes(options: Options) -> None:
    if options.changes_weights:
        raise InputError(
            "an exported program's weights cannot be given another format. Pass the module itself, or pass "
            "these options to trtquant.prepare and export that."
        )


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


def _prepare(
    model: nn.Module, target: Target, options: Options, *, will_export: bool = False
) -> preparation.Prepared:
    if not isinstance(model, nn.Module):
        raise InputError(f"the model is a {type(model).__name__}. Pass a torch.nn.Module.")
    progress.info("Reading the quantized layers")
    prepared = preparation.prepare(model, target, options)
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

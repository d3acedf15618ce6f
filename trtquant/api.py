"""The public functions. docs/reference.md describes the arguments that they share."""

import functools
import os
import warnings
from collections.abc import Mapping
from typing import Any, Unpack

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from trtquant import resources, stages, writing
from trtquant.backend import builder
from trtquant.backend.driverless import answering_device_queries
from trtquant.backend.torch_trt import SETTINGS, torch_tensorrt
from trtquant.compiler.dense_guard import guarding_stock_builds
from trtquant.engine.engine import Engine
from trtquant.errors import InputError
from trtquant.lowered import Lowered
from trtquant.options import ENGINE_ONLY, SIZES, Keywords
from trtquant.report import Report
from trtquant.stages import Example, Inputs, Model
from trtquant.target import Target

_USE_BUILD = "is for an engine of trtquant's own. Use trtquant.build, and that engine's as_module()."


def settings() -> dict[str, Any]:
    """The options that ``torch_tensorrt.compile`` needs for a prepared or a ModelOpt model."""
    return dict(SETTINGS)


def inspect(model: Model, *, target: str | None = None, **options: Unpack[Keywords]) -> Report:
    """How each layer would be lowered, and why. A module is neither run nor exported."""
    if isinstance(model, ExportedProgram):
        args, kwargs = model.example_inputs
        lowered = lower(model, args, kwargs=kwargs, target=target, **options)
        return lowered._needs.stated_in(lowered.report)
    gpu, chosen = stages.setup(target, options)
    prepared = stages.prepared_copy(model, gpu, chosen)
    return prepared.needs.stated_in(Report(str(gpu), prepared.layers, notes=prepared.notes))


def prepare(model: nn.Module, *, target: str | None = None, **options: Unpack[Keywords]) -> nn.Module:
    """A new module for ``torch_tensorrt.compile``. It shares storage and leaves ``model`` as it was."""
    gpu, chosen = stages.setup(target, options)
    chosen.refuse([*ENGINE_ONLY, *SIZES], _USE_BUILD)
    return stages.prepared_copy(model, gpu, chosen).module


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
    gpu, chosen = stages.setup(target, options)
    return stages.lower(Example.of(model, inputs, kwargs, dynamic_shapes, chosen), gpu, chosen)[0]


def build(
    model: Model,
    inputs: Inputs = (),
    *,
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    target: str | None = None,
    self_check: bool = True,
    **options: Unpack[Keywords],
) -> Engine:
    """``lower`` and ``Lowered.build`` in one. It stops before both if the memory or the disk is not there."""
    gpu, chosen = stages.setup(target, options)
    builder.check_can_build(gpu)
    require = functools.partial(resources.Needs.require, directory=resources.temporary_directory())
    example = Example.of(model, inputs, kwargs, dynamic_shapes, chosen)
    return stages.lower(example, gpu, chosen, require)[0].build(self_check=self_check)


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
    stages.setup(target, options)[1].refuse(ENGINE_ONLY, _USE_BUILD)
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
    gpu, chosen = stages.setup(
        target, {name: options.pop(name) for name in Keywords.__annotations__ if name in options}
    )
    present = Target.present() or gpu
    if gpu.has_fp4 > present.has_fp4 or gpu.has_fp8 > present.has_fp8:
        raise InputError(
            f"the GPU is {present}, which lacks the types of {gpu}. Use trtquant.build for that."
        )
    chosen.refuse(ENGINE_ONLY, _USE_BUILD)
    example = Example.of(model, inputs, kwargs, dynamic_shapes, chosen)
    model, args, kwargs = example.model, example.args, example.kwargs
    if isinstance(model, ExportedProgram):
        stages.refuse_changes(chosen)
        if chosen.prefer != "size":
            warnings.warn(
                "compile keeps the prefer= that an exported program was prepared with.", stacklevel=2
            )
    if isinstance(model, nn.Module):
        # Torch-TensorRT exports by itself from its own Input specs.
        has_specs = any(isinstance(leaf, torch_tensorrt.Input) for leaf in pytree.tree_leaves((args, kwargs)))
        prepared = stages.prepared_copy(model, gpu, chosen, will_export=not has_specs)
        model = prepared.module
        if not has_specs:
            model = stages.exported(example.call(model), prepared)
    if isinstance(model, ExportedProgram):
        model = stages.checked(model)
        # The graph has the shapes; compile only wants tensors to look at.
        leaves = pytree.tree_leaves((args, kwargs) if args or kwargs else model.example_inputs)
        args, kwargs = tuple(leaf for leaf in leaves if isinstance(leaf, Tensor | torch_tensorrt.Input)), {}
    # Truncation moves the example inputs to the GPU, which a dry run may lack.
    options = {"ir": "dynamo", **SETTINGS, "truncate_double": torch.cuda.is_available(), **options}
    with answering_device_queries(gpu), guarding_stock_builds():
        compiled: nn.Module = torch_tensorrt.compile(model, arg_inputs=args, kwarg_inputs=kwargs, **options)
    return compiled

"""Hooks into Torch-TensorRT's entry points, so that a quantized model needs no settings from the user."""

import dataclasses
import functools
import importlib
import operator
from collections.abc import Callable, Collection, Mapping
from contextvars import ContextVar
from types import FunctionType
from typing import Any

import torch
from torch.fx import GraphModule

from trtquant.backend.torch_trt import SETTINGS, torch_tensorrt

Hook = Callable[..., Any]
"""A hook is called with Torch-TensorRT's original function, followed by that function's arguments."""
_GIVEN_OPTIONS = ContextVar[Collection[str]]("given_options", default=())
_BACKENDS = "torch_tensorrt.dynamo.backend.backends"
_CHECK = "trtquant_check"
dynamo = torch_tensorrt.dynamo


def install(*, trace: Hook, compile: Hook, backend: Hook) -> None:
    """Hooks the two steps of ``torch_tensorrt.compile``, and the backend for ``torch.compile``.

    Each function's code object is replaced, and not the module's attribute, because the user may have
    imported the function by name before importing trtquant.
    """
    stock_backend = importlib.import_module(_BACKENDS).aot_torch_tensorrt_aten_backend
    for function, hook in ((dynamo.trace, trace), (dynamo.compile, compile), (stock_backend, backend)):
        stock = FunctionType(function.__code__, function.__globals__, argdefs=function.__defaults__)
        stock.__kwdefaults__ = function.__kwdefaults__
        function.__code__, function.__defaults__ = _redirected.__code__, None
        function.__kwdefaults__, function.__wrapped__ = {"_to": _calling(hook, stock)}, stock


def _redirected(*args: Any, _to: Callable[..., Any], **options: Any) -> Any:
    return _to(*args, **options)


def _calling(hook: Hook, stock: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **options: Any) -> Any:
        token = _GIVEN_OPTIONS.set(options)
        try:
            return hook(stock, *args, **options)
        finally:
            _GIVEN_OPTIONS.reset(token)

    return call


def apply_settings(module: GraphModule, settings: Any) -> None:
    """Replaces Torch-TensorRT's defaults with ``SETTINGS``, except for options that the user passed."""
    defaults = {field.name: field.default for field in dataclasses.fields(settings)}
    names = {name for name in SETTINGS if getattr(settings, name) == defaults[name]}
    names.difference_update(_GIVEN_OPTIONS.get())
    # The options of torch.compile bypass the hooks, so we cannot tell which ones the user passed. Only the
    # setting that affects results is changed.
    if is_torch_compile():
        names &= {"attn_bias_is_causal"}
    types = (getattr(node.meta.get("val"), "dtype", None) for node in module.graph.nodes)
    # truncate_double moves the example inputs to the GPU, so it is set only where it is needed.
    if {torch.float64, torch.complex128}.isdisjoint(types):
        names.discard("truncate_double")
    vars(settings).update({name: SETTINGS[name] for name in names})


def is_torch_compile() -> bool:
    """Whether the graph comes from ``torch.compile``, which makes the weights inputs."""
    return torch._guards.CompileContext.try_get() is not None


def move_pytorch_ops(
    compiled: GraphModule, traced: Collection[torch.device], options: Mapping[str, Any]
) -> None:
    """Moves the ops that were left to PyTorch to the engines' GPU, if the inputs were ``traced`` elsewhere.

    Torch-TensorRT moves the weights of those ops. But an op such as ``arange`` names its device in the graph.
    """
    parts: list[Any] = [part for name, part in compiled.named_children() if name.startswith("_run_on_gpu")]
    for part in parts:
        gpu = dynamo._compiler.to_torch_device(dynamo.utils.to_torch_tensorrt_device(options.get("device")))
        for node in part.graph.nodes:
            if gpu not in traced and node.kwargs.get("device") in traced:
                node.update_kwarg("device", gpu)
        part.recompile()


def check_first(compiled: GraphModule, check: Callable[[tuple[Any, ...]], None]) -> None:
    """Makes the module's generated ``forward`` call ``check`` with its flat arguments first.

    A forward hook would be simpler, but a copy of the module would lose it.
    """
    names = "".join(f"{node.name}, " for node in compiled.graph.find_nodes(op="placeholder"))
    # Another module that is made from this graph has no check in its meta, and calls the harmless len.
    line = f"self.meta.get({_CHECK!r}, len)(({names}))\n"
    compiled.meta[_CHECK] = check
    compiled.graph.on_generate_code(lambda _: functools.partial(operator.add, [line]))
    compiled.recompile()

"""Has the source libraries run a model with no GPU, and without the types that the target lacks.

Nothing here may use a reader: a fault in one must not move the reference.
"""

import copy
import functools
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from torch.overrides import TorchFunctionMode

from trtquant.accuracy.modelopt_cpu import BlocksOnCpu, static_nvfp4
from trtquant.readers.found import derives_from
from trtquant.target import Target


def is_from(value: object, package: str, *names: str) -> bool:
    return derives_from(type(value), package, *names)


def lacks(target: Target, kind: object) -> bool:
    """``kind`` is a dtype, or a float's exponent and mantissa bits."""
    return (
        kind in ((5, 2), torch.float8_e5m2, torch.float8_e4m3fnuz)
        or (kind in ((4, 3), torch.float8_e4m3fn) and not target.has_fp8)
        or (kind == (2, 1) and not target.has_fp4)
    )


def adjust(model: nn.Module, target: Target) -> None:
    """``model`` is a copy that shares its tensors with the user's."""
    for module in list(model.modules()):
        if is_from(module, "bitsandbytes", "Linear4bit", "Linear8bitLt", "Embedding4bit"):
            _bitsandbytes(module)
        elif is_from(module, "optimum.quanto", "QModuleMixin"):
            _quanto(module, target)
        elif hasattr(module, "quantization_scheme"):
            _compressed_tensors(module, target)
    for name, module in model.named_modules():
        if is_from(module, "modelopt", "TensorQuantizer"):
            _modelopt(name, module, target)


@contextmanager
def running(target: Target, blocks: BlocksOnCpu) -> Iterator[None]:
    with ExitStack() as stack:
        for context in (torch.no_grad(), blocks, _Products(target)):
            stack.enter_context(context)
        stack.enter_context(torch.compiler.set_stance("force_eager"))  # bitsandbytes would compile C++.
        if "optimum.quanto" in sys.modules:
            stack.enter_context(_portable_quanto())
        if "comfy_kitchen.tensor.base" in sys.modules and not target.has_fp4:
            stack.enter_context(_comfy_inputs(target))
        yield


def plain(value: Any) -> Any:
    """quanto, comfy-kitchen and torchao pass quantized tensors from layer to layer."""
    is_quantized = isinstance(value, Tensor) and type(value).dequantize is not Tensor.dequantize
    return value.dequantize() if is_quantized else value


def _bitsandbytes(layer: Any) -> None:
    """Its forward would repack the weight for some CPUs, or move the scales out of it."""
    layer.support_avx512bf16_for_cpu = False
    weight = Tensor._make_subclass(type(layer.weight), layer.weight.data, False)
    vars(weight).update(vars(layer.weight))
    layer._parameters["weight"] = weight
    if hasattr(layer, "state"):
        layer.state = copy.copy(layer.state)


def _quanto(layer: Any, target: Target) -> None:
    if layer.activation_qtype is not None and lacks(target, layer.activation_qtype.dtype):
        for side, handle in layer._quantize_hooks.items():
            (layer._forward_pre_hooks if side == "input" else layer._forward_hooks).pop(handle.id, None)


def _compressed_tensors(layer: Any, target: Target) -> None:
    inputs = layer.quantization_scheme.input_activations
    if (
        inputs is not None
        and inputs.type == "float"
        and lacks(target, (2, 1) if inputs.num_bits == 4 else (4, 3))
    ):
        layer.quantization_scheme = layer.quantization_scheme.model_copy(update={"input_activations": None})


def _modelopt(name: str, quantizer: Any, target: Target) -> None:
    """Of a weight's quantizers in a row, all but the first work as an activation's do."""
    quantizer._calibrator = copy.copy(quantizer._calibrator)
    if not name.endswith(("weight_quantizer", "weight_quantizer.0")):
        if lacks(target, quantizer.num_bits):
            quantizer.disable()
    elif (
        quantizer.is_enabled and (amax := getattr(quantizer, "global_amax", None)) is not None and amax.is_cpu
    ):
        quantizer.forward = functools.partial(static_nvfp4, quantizer)


class _Products(TorchFunctionMode):
    def __init__(self, target: Target) -> None:
        super().__init__()
        self.target = target

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if func is linear and len(args) > 1 and self._needs_floats(*args[:2]):
            args = [plain(arg) for arg in args]
        return func(*args, **(kwargs or {}))

    def _needs_floats(self, x: Tensor, weight: Any) -> bool:
        if is_from(weight, "torchao", "Float8Tensor"):
            return not self.target.has_fp8
        # comfy-kitchen's block-scaled products need CUDA, but its quantize and dequantize do not.
        return _comfy_kind(getattr(x, "_layout_cls", "")) in ("NVFP4", "MXFP8") and x.is_cpu


def _comfy_kind(layout: str) -> str | None:
    base = sys.modules.get("comfy_kitchen.tensor.base")
    cls = base.LAYOUTS.get(layout, object) if base else object
    kinds = ("NVFP4", "MXFP8", "FP8")
    return next(
        (kind for kind in kinds if derives_from(cls, "comfy_kitchen", f"TensorCore{kind}Layout")), None
    )


@contextmanager
def _comfy_inputs(target: Target) -> Iterator[None]:
    """The model's own code quantizes these, so the library's method is replaced, for this thread."""
    cls, thread = sys.modules["comfy_kitchen.tensor.base"].QuantizedTensor, threading.get_ident()
    original = vars(cls)["from_float"]

    def from_float(owner: type, /, tensor: Tensor, layout_cls: str, **options: Any) -> Any:
        kind = _comfy_kind(layout_cls)
        if (
            threading.get_ident() != thread
            or not kind
            or not lacks(target, (2, 1) if "4" in kind else (4, 3))
        ):
            return original.__func__(owner, tensor, layout_cls, **options)
        result: Any = tensor.detach()
        result.dequantize = tensor.detach
        return result

    cls.from_float = classmethod(from_float)
    try:
        yield
    finally:
        cls.from_float = original


@contextmanager
def _portable_quanto() -> Iterator[None]:
    """Its kernel for CPUs compiles C++ on first use. This is its own kernel in PyTorch."""
    kernel = torch.library.get_kernel("quanto::unpack", "Meta")
    with torch.library._scoped_library("quanto", "IMPL") as library:
        library.impl("unpack", kernel.call_boxed, "CPU", with_keyset=True, allow_override=True)
        yield

"""Accessors for the parts of Torch-TensorRT's conversion context and node metadata that converters use."""

from typing import Any

from torch import Tensor
from torch.fx import Node

from trtquant.backend.operands import OperandInputs
from trtquant.backend.torch_trt import emit_kv_cache_update_layer, torch_tensorrt
from trtquant.core.errors import InputError
from trtquant.core.target import Target


def keep_alive(ctx: Any, data: Tensor) -> None:
    """Keeps a constant's memory alive until the build ends.

    A weight that is on a GPU reaches a converter as a temporary CPU copy.
    """
    ctx.cpu_weights_reference_holder.append(data)


def marks(ctx: Any) -> list[tuple[str, Any, Any]]:
    """The list in which converters record each quantized layer's name, input tensor and output tensor."""
    noted: list[tuple[str, Any, Any]] = vars(ctx).setdefault("_trtquant_marks", [])
    return noted


def shared(ctx: Any) -> dict[Any, Any]:
    """A dict in which converters cache the tensors that other converters of the same network can reuse."""
    made: dict[Any, Any] = vars(ctx).setdefault("_trtquant_shared", {})
    return made


def operand_inputs(ctx: Any) -> OperandInputs:
    inputs: OperandInputs = vars(ctx).setdefault("_trtquant_operands", OperandInputs(ctx.net))
    return inputs


def current_node(ctx: Any) -> Node:
    node: Node = ctx.current_node
    return node


def module_path(node: Node) -> str:
    """The path of the module whose code made the node, or "" for the root. It decides no conversion."""
    return next((str(path) for path, _ in reversed(node.meta.get("nn_module_stack", {}).values())), "")


def softmax_scale(attention: Node) -> float | None:
    """The FP8 scale of the softmax. Torch-TensorRT sets it if the query, key and value are all in FP8."""
    scale: float | None = attention.meta.get("_fp8_softmax_scale")
    return scale


def device_target(settings: Any) -> Target:
    """The GPU that ``torch_tensorrt.compile`` is compiling for."""
    return target_of(settings.device)


def target_of(device: Any) -> Target:
    """``device`` is anything that ``torch_tensorrt.compile`` accepts as its ``device``."""
    target = Target.present(torch_tensorrt.dynamo.utils.to_torch_tensorrt_device(device).gpu_id)
    if target is None:
        raise InputError("torch_tensorrt.compile needs a GPU. Without one, use trtquant.build with a target.")
    return target


def update_in_place(ctx: Any, name: str, cache: Any, new: Any, start: Any) -> Any:
    """Adds a KV cache update layer, whose output shares the input's memory. Returns None if it cannot."""
    return emit_kv_cache_update_layer(ctx, name, cache, new, start)

"""What converters use of Torch-TensorRT's conversion context."""

from typing import Any

from torch import Tensor
from torch.fx import Node

from trtquant.backend.torch_trt import emit_kv_cache_update_layer
from trtquant.errors import InputError
from trtquant.target import Target


def keep_alive(ctx: Any, data: Tensor) -> None:
    """Until the build ends. A weight on a GPU reaches a converter as a temporary copy."""
    ctx.cpu_weights_reference_holder.append(data)


def marks(ctx: Any) -> list[tuple[str, Any, Any]]:
    """Where converters note a layer's name and its input and output tensors."""
    noted: list[tuple[str, Any, Any]] = vars(ctx).setdefault("_trtquant_marks", [])
    return noted


def shared(ctx: Any) -> dict[Any, Any]:
    """Where converters leave tensors for each other."""
    made: dict[Any, Any] = vars(ctx).setdefault("_trtquant_shared", {})
    return made


def current_node(ctx: Any) -> Node:
    node: Node = ctx.current_node
    return node


def softmax_scale(attention: Node) -> float | None:
    """Torch-TensorRT gives one to attention whose three inputs are quantized to FP8."""
    scale: float | None = attention.meta.get("_fp8_softmax_scale")
    return scale


def device_target(settings: Any) -> Target:
    """The GPU that the stock entry point is compiling for."""
    target = Target.present(settings.device.gpu_id)
    if target is None:
        raise InputError("torch_tensorrt.compile needs a GPU. Without one, use trtquant.build with a target.")
    return target


def update_in_place(ctx: Any, name: str, cache: Any, new: Any, start: Any) -> Any:
    """Adds a cache update, and an output that shares the input's memory. None if it cannot."""
    return emit_kv_cache_update_layer(ctx, name, cache, new, start)

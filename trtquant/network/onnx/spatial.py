"""Writes convolution, pooling, padding and resizing layers as ONNX nodes."""

import functools
from typing import Any

from trtquant.network.layers import Dims, Value, Weights
from trtquant.network.onnx.graph import Graph, expressible

_ROUNDINGS = {
    "FLOOR": "floor",
    "CEIL": "ceil",
    "HALF_UP": "round_prefer_ceil",
    "HALF_DOWN": "round_prefer_floor",
}


def convolution(
    graph: Graph,
    x: Value,
    kernel_input: Value | None = None,
    bias_input: Value | None = None,
    *,
    transposed: bool = False,
    kernel: Weights,
    bias: Weights,
    kernel_size_nd: Dims,
    num_output_maps: int,
    num_groups: int,
    stride_nd: Dims,
    dilation_nd: Dims,
    padding_nd: Dims,
    pre_padding: Dims,
    post_padding: Dims,
    padding_mode: str,
) -> str:
    expressible(padding_mode == "EXPLICIT_ROUND_DOWN", f"a convolution padded by {padding_mode}")
    whole, part = (x.shape[1], num_output_maps) if transposed else (num_output_maps, x.shape[1])
    weight = kernel_input or graph.weights(kernel, (whole, part // num_groups, *kernel_size_nd))
    offset = graph.weights(bias, (num_output_maps,)) if bias.count else bias_input
    inputs = [x, weight] if offset is None else [x, weight, offset]
    options = {"kernel_shape": kernel_size_nd, "strides": stride_nd, "dilations": dilation_nd}
    if transposed:  # TensorRT's negative padding at the end is ONNX's output padding.
        options["output_padding"] = tuple(max(-n, 0) for n in post_padding)
    pads = [*pre_padding, *(max(n, 0) for n in post_padding)]
    return graph.add(
        "ConvTranspose" if transposed else "Conv", *inputs, pads=pads, group=num_groups, **options
    )


def pooling(
    graph: Graph,
    x: Value,
    *,
    type: str,
    window_size_nd: Dims,
    stride_nd: Dims,
    padding_nd: Dims,
    pre_padding: Dims,
    post_padding: Dims,
    padding_mode: str,
    average_count_excludes_padding: bool,
    blend_factor: float,
) -> str:
    is_plain = type in ("MAX", "AVERAGE") and padding_mode.startswith("EXPLICIT")
    expressible(is_plain and len(x.shape) == len(window_size_nd) + 2, "this form of pooling")
    options = {} if type == "MAX" else {"count_include_pad": int(not average_count_excludes_padding)}
    return graph.add(
        f"{type.capitalize()}Pool",
        x,
        kernel_shape=window_size_nd,
        strides=stride_nd,
        pads=pre_padding + post_padding,
        ceil_mode=int(padding_mode == "EXPLICIT_ROUND_UP"),
        **options,
    )


def padding(graph: Graph, x: Value, *, pre_padding_nd: Dims, post_padding_nd: Dims) -> str:
    leading = [0] * (len(x.shape) - len(pre_padding_nd))
    return graph.add("Pad", x, graph.numbers([*leading, *pre_padding_nd, *leading, *post_padding_nd]))


def resize(
    graph: Graph,
    x: Value,
    shape_input: Value | None = None,
    *,
    shape: Dims | None,
    scales: list[float] | None,
    resize_mode: str,
    coordinate_transformation: str,
    nearest_rounding: str,
    selector_for_single_pixel: str,
    cubic_coeff: float,
    exclude_outside: int,
) -> str:
    sizes: list[str | None] = [
        None,
        graph.cast(shape_input, "INT64") if shape_input else graph.numbers(graph.output_shape),
    ]
    if shape_input is None and -1 in graph.output_shape:
        sizes = [graph.numbers(scales, "FLOAT")]
    transformation = coordinate_transformation.lower()
    if selector_for_single_pixel == "UPPER" and transformation == "half_pixel":
        transformation = "pytorch_half_pixel"
    return graph.add(
        "Resize",
        x,
        None,
        *sizes,
        mode=resize_mode.lower(),
        coordinate_transformation_mode=transformation,
        nearest_mode=_ROUNDINGS[nearest_rounding],
        cubic_coeff_a=cubic_coeff,
        exclude_outside=int(exclude_outside),
    )


WRITERS: dict[str, Any] = {
    "CONVOLUTION": convolution,
    "DECONVOLUTION": functools.partial(convolution, transposed=True),
    "PADDING": padding,
    "POOLING": pooling,
    "RESIZE": resize,
}

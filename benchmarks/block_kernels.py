"""The kernels of one transformer block, with its weights as constants and as inputs of the plan.

.venv/bin/python benchmarks/block_kernels.py [--formats FORMAT...] [--blocks BLOCK...] [--dtype float16]

It needs no GPU. The codes are random, and all calibrated scales are equal. With constants, layers that read
the same tensor therefore share its quantizer. With inputs they do so only if their scale is one and the same
input, which the column "Inputs, one scale" shows.
"""

import argparse
import io

import torch
from measuring import header, row
from torch import nn
from torch.export import Dim
from torch.utils import _pytree as pytree

from trtquant.backend import builder
from trtquant.backend.export import Call
from trtquant.blocks.generic import make_generic
from trtquant.compiler.lowered import _as_built
from trtquant.compiler.to_network import Extras, lower_program
from trtquant.core.target import Target
from trtquant.formats import ActivationQuant, Element, QuantizedLayer, QuantizedWeight, constructors
from trtquant.ops.modules import PackedLinear, PackedWeight
from trtquant.readers import bitsandbytes_layout
from trtquant.readers.results import Packed

HEAD, TOKENS, WORDS = 128, Dim("tokens", min=64, max=8192), Dim("words", min=32, max=512)


def _bytes(count):
    """None of them is NaN in FP8, or 0."""
    return (torch.empty(count // 8, dtype=torch.int64).random_().view(torch.uint8) & 0x37) | 8


def _eight_bit(shape, dtype, scales):
    codes = _bytes(shape.numel()).view(dtype).view(shape)
    return constructors.eight_bit(codes, torch.rand(scales, 1) + 1)


def _nvfp4(shape, dtype, high_first=False):
    scales = constructors.fp8_scales(_bytes(shape.numel() // 16), torch.rand(1) + 1)
    codes = _bytes(shape.numel() // 2)
    return QuantizedWeight("nvfp4", Element.FP4, tuple(shape), codes, 16, scales, high_first=high_first)


def _int4(shape, dtype):
    codes, scales = _bytes(shape.numel() // 2), (torch.rand(shape.numel() // 128) + 1).to(dtype)
    return QuantizedWeight("int4", Element.INT4, tuple(shape), codes, 128, scales, twos_complement=True)


def _nf4(shape, dtype):
    blocks = shape.numel() // 64
    scales = bitsandbytes_layout.blockwise(
        _bytes(blocks), torch.rand(blocks // 256), torch.linspace(-1, 1, 256), 256, torch.rand(1)
    )
    codes = _bytes(shape.numel() // 2)
    return bitsandbytes_layout.four_bit("nf4", tuple(shape), codes, 64, scales, torch.linspace(-1, 1, 16))


def _fp8(shape, dtype):
    return _eight_bit(shape, torch.float8_e4m3fn, 1)


def _int8(shape, dtype):
    return _eight_bit(shape, torch.int8, shape[0])


_PER_TOKEN, _NVFP4 = ActivationQuant("int8", span="row"), ActivationQuant("nvfp4", 2**-9)
FORMATS = {
    "fp8": (_fp8, {"activation": ActivationQuant("fp8", 2**-6)}),
    "int8": (_int8, {"activation": _PER_TOKEN}),
    "int8-rotated": (_int8, {"activation": _PER_TOKEN, "rotation": 256}),
    "nvfp4": (_nvfp4, {"activation": _NVFP4}),
    "nvfp4-comfyui": (lambda shape, dtype: _nvfp4(shape, dtype, True), {"activation": _NVFP4}),
    "nf4": (_nf4, {}),
    "int4-weights": (_int4, {}),
    "int8-weights": (_int8, {}),
    "fp8-weights": (_fp8, {}),
    "float": (None, {}),
}


def _flux(name, width, dtype):
    from diffusers.models.transformers import transformer_flux

    with torch.device("meta"):
        block = getattr(transformer_flux, name)(width, width // HEAD, HEAD)
    image, text, time = (torch.zeros(*shape, width, dtype=dtype) for shape in ((1, 256), (1, 64), (1,)))
    rotary = torch.zeros(320, HEAD), torch.zeros(320, HEAD)
    return block, (image, text, time, rotary), ({1: TOKENS}, {1: WORDS}, None, ({0: Dim.DYNAMIC},) * 2)


def _wan(width, dtype):
    from diffusers.models.transformers.transformer_wan import WanTransformerBlock

    with torch.device("meta"):
        block = WanTransformerBlock(width, 4 * width, width // HEAD, cross_attn_norm=True)
    video, text, time = (torch.zeros(1, length, width, dtype=dtype) for length in (256, 64, 6))
    rotary = torch.zeros(1, 256, 1, HEAD), torch.zeros(1, 256, 1, HEAD)
    return block, (video, text, time, rotary), ({1: TOKENS}, {1: WORDS}, None, ({1: TOKENS},) * 2)


BLOCKS = {
    "flux-double": lambda *how: _flux("FluxTransformerBlock", *how),
    "flux-single": lambda *how: _flux("FluxSingleTransformerBlock", *how),
    "wan": _wan,
}


def prepared_block(name, format, width, dtype, target):
    """The block with random packed weights, its example inputs, and their dynamic shapes."""
    block, inputs, shapes = BLOCKS[name](width, dtype)
    weight, steps = FORMATS[format]
    for path, dense in list(block.named_modules()):
        if weight and isinstance(dense, nn.Linear):
            layer = QuantizedLayer(path, "random", weight(dense.weight.shape, dtype), **steps)
            packed = PackedWeight(Packed(layer, dtype), target)
            block.set_submodule(path, PackedLinear.of(packed, dense.bias, None, True))
    for module in block.modules():
        for key, parameter in list(module.named_parameters(recurse=False)):
            setattr(module, key, nn.Parameter(torch.rand(parameter.shape, dtype=dtype), False))
    return block.eval(), inputs, shapes


def weights_of(block):
    return dict(block.named_parameters()) | dict(block.named_buffers())


class _Lifted(nn.Module):
    def __init__(self, block):
        super().__init__()
        self.call = lambda inputs, weights: torch.func.functional_call(block, weights, inputs)

    def forward(self, inputs, weights):
        return self.call(inputs, weights)


def lowered_with_inputs(block, inputs, shapes, target):
    """The network's arguments are ``inputs``, a tuple, and ``weights``, a dict as ``weights_of`` gives it."""
    weights = {name: tensor.detach() for name, tensor in weights_of(block).items()}
    shapes = shapes and (shapes, pytree.tree_map(lambda _: None, weights))
    with torch.no_grad():
        program = torch.export.export(_Lifted(block), (inputs, weights), dynamic_shapes=shapes)
    program.example_inputs = None
    return lower_program(program, Call.of_program(program, None), target, (), (), Extras(is_block=True))


def lowered_with_constants(block, inputs, shapes, target):
    with torch.no_grad():
        program = torch.export.export(block, inputs, dynamic_shapes=shapes)
    return lower_program(program, Call.of_program(program, None), target, (), (), Extras(is_block=True))


def built(lowered):
    """The builder's log, and the rows of the report as built."""
    log = builder.build_plan(lowered._definition, lowered._target, io.BytesIO())
    return log, [_as_built(layer, log) for layer in lowered.report.layers]


def share_input_scales(block):
    """Makes all layers hold one tensor as their calibrated scale, so that it is one input of the graph."""
    holders = [module for module in block.modules() if isinstance(module, PackedWeight)]
    for holder in holders:
        name = list(holder._buffers)[-1]
        holder._buffers[name] = holders[0]._buffers[name]


def each_way(name, format, width, dtype, target):
    """What ``built`` gives with constants and with inputs, and then with one calibrated scale, if any."""
    block, inputs, shapes = prepared_block(name, format, width, dtype, target)
    yield built(lowered_with_constants(block, inputs, shapes, target))
    make_generic(block)
    yield built(lowered_with_inputs(block, inputs, shapes, target))
    if getattr(FORMATS[format][1].get("activation"), "scale", None):
        share_input_scales(block)
        yield built(lowered_with_inputs(block, inputs, shapes, target))


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    parser.add_argument("--blocks", nargs="+", choices=BLOCKS, default=BLOCKS)
    parser.add_argument("--dtype", choices=("bfloat16", "float16"), default="bfloat16")
    parser.add_argument("--width", type=int, default=3072)
    parser.add_argument("--sm", type=int, default=120)
    given = parser.parse_args()
    header("Format", "Block", "Constants", "Inputs", "Inputs, one scale", "Fused layers", "Scratch (MB)")
    for format in given.formats:
        for name in given.blocks:
            results = list(each_way(name, format, given.width, getattr(torch, given.dtype), Target(given.sm)))
            constants, *counts = (len(log.kernels) for log, _ in results)
            inputs, shared, *_ = [*(f"{count} ({count / constants:.2f} x)" for count in counts), ""]
            fused = ", ".join(f"{sum(bool(r.fused) for r in rows)}/{len(rows)}" for _, rows in results[:2])
            scratch = ", ".join(f"{log.totals['Activation'] / 1e6:.0f}" for log, _ in results)
            row(format, name, constants, inputs, shared, fused, scratch)


if __name__ == "__main__":
    main()

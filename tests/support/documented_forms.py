"""Checks a network against what NVIDIA documents for standard TensorRT 11.1.

It reads only the plain list of layers. The rules come from these sources:

- "header": the comments in NvInfer.h on IQuantizeLayer, IDequantizeLayer, IDynamicQuantizeLayer and
  IAttention, and on the methods of INetworkDefinition that add them.
- "guide": the developer guide's page "Quantization Schemes".
- "notes": the limitations in the release notes of 10.12, as NVIDIA/TensorRT#4524 quotes them.
- "builder": the builder's own error message, as NVIDIA/TensorRT-Edge-LLM#89 quotes it.
- "ours": a caution of ours, where those sources say nothing.
"""

import io

from trtquant.backend import builder
from trtquant.compiler.dense_guard import DenseGuard
from trtquant.compiler.lowered import _as_built
from trtquant.core.target import Target
from trtquant.network.layers import Network, in_order
from trtquant.network.simulator import simulate

FLOATS = ("FLOAT", "HALF", "BF16")
BLOCKS = {"INT4": (64, 128), "FP4": (16,), "FP8": (32,), "INT8": ()}
FIRST_GPU = {"FP8": 89, "FP4": 100, "E8M0": 100}
NEAREST_RTX = {90: 89, 100: 120, 103: 120}


def undocumented(network, sm):
    """The rules that the network breaks on this GPU, each with its source."""
    return _Validator(network, sm).broken()


def built_for_the_nearest_rtx_gpu(lowered):
    """Validates the network, and builds it under the guard. Returns the log, and the rows as built."""
    sm = lowered._target.sm
    assert undocumented(lowered._layers, sm) == set()
    log = builder.build_plan(lowered._definition, Target(NEAREST_RTX.get(sm, sm)), io.BytesIO())
    assert DenseGuard(lowered._definition).check(log) == ()
    return log, [_as_built(row, log) for row in lowered.report.layers]


class _Validator:
    def __init__(self, network, sm):
        self.network, self.sm = network, sm
        self.producers = {value: layer for layer in network.layers for value in layer.outputs}
        self.varying = set(network.inputs)
        for layer in network.layers:
            if not self.varying.isdisjoint(layer.inputs):
                self.varying.update(layer.outputs)

    def broken(self):
        checks = {
            "QUANTIZE": self.quantize,
            "DEQUANTIZE": self.dequantize,
            "DYNAMIC_QUANTIZE": self.dynamic_quantize,
            "CONVOLUTION": self.convolution,
            "ATTENTION_OUTPUT": self.attention,
        }
        rules = [*self.types()]
        for layer in self.network.layers:
            rules += checks[layer.kind](layer) if layer.kind in checks else []
        return {rule for holds, rule in rules if not holds}

    def types(self):
        present = {value.dtype for value in self.producers}
        for dtype, first in FIRST_GPU.items():
            yield dtype not in present or self.sm >= first, f"ours: {dtype} needs a GPU that has it"
        codes = {layer.inputs[0].dtype for layer in self.network.layers if layer.kind == "DEQUANTIZE"}
        yield self.sm >= 100 or not codes >= {"INT8", "FP8"}, "builder: INT8 beside FP8 needs Blackwell"

    def quantize(self, layer):
        (x, scale, *_), (codes,) = layer.inputs, layer.outputs
        yield codes.dtype != "INT4" or x not in self.varying, "guide: INT4 is only for weights"
        yield scale not in self.varying, "ours: a quantize layer's scale is a constant"
        yield from self.scaling(layer, codes, x)

    def dequantize(self, layer):
        yield from self.scaling(layer, layer.inputs[0], layer.outputs[0])

    def scaling(self, layer, codes, floats):
        x, scale, *zero_point = layer.inputs
        yield len(x.shape) > 0, "header: the input is not a scalar"
        yield codes.dtype in BLOCKS and floats.dtype in FLOATS, "header: it converts between floats and codes"
        yield scale.dtype in ("FLOAT", "E8M0", floats.dtype), "header: a 16-bit scale has the floats' type"
        yield len(scale.shape) <= 2, "header: scales have at most two axes"
        yield not any(z and self.values(z).any() for z in zero_point), "header: zero points are 0"
        if scale.dtype != "E8M0" and scale not in self.varying:
            yield (self.values(scale) > 0).all(), "header: scales are positive"
        if len(scale.shape) > 1 or layer.attributes["block_shape"]:
            yield from self.blocks(codes, scale)
            return
        yield codes.dtype in ("INT8", "FP8"), f"guide: {codes.dtype} needs block scales"
        yield scale.dtype != "E8M0", "header: E8M0 scales are for MXFP8"
        if scale.shape not in ((), (1,)):
            yield x not in self.varying, "header: only weights have a scale per channel"
            axis = layer.attributes["axis"]
            yield axis >= 0 and scale.shape == (x.shape[axis],), "header: each channel has one scale"

    def blocks(self, codes, scale):
        pairs = list(zip(codes.shape, scale.shape, strict=True))
        blocked = [(size, count) for size, count in pairs if size != count]
        yield len(blocked) == 1 and pairs[:-2].count(blocked[0]) == 0, "header: blocks lie along one axis"
        sizes = BLOCKS.get(codes.dtype, ())
        fits = all(size in [count * block for block in sizes] for size, count in blocked)
        yield fits, f"guide: {codes.dtype} has blocks of {' or '.join(map(str, sizes)) or 'no size'}"
        yield scale.dtype != "E8M0" or codes.dtype == "FP8", "header: E8M0 scales are for MXFP8"
        yield scale.dtype == "E8M0" or codes.dtype != "FP8", "guide: FP8 blocks have E8M0 scales"
        if codes.dtype == "FP4" and scale.dtype != "E8M0":
            yield self.codes_behind(scale) == "FP8", "header: NVFP4 has FP8 block scales"

    def dynamic_quantize(self, layer):
        (x, *outer), given = layer.inputs, layer.attributes
        kind = given["to_type"], given["scale_type"], given["block_size"]
        yield kind in (("FP4", "FP8", 16), ("FP8", "E8M0", 32)), "header: dynamic blocks are NVFP4 or MXFP8"
        rank, size = len(x.shape), x.shape[given["axis"]]
        yield rank in (2, 3) and given["axis"] % rank >= rank - 2, "header: it blocks one of two last axes"
        yield size > 0 and size % given["block_size"] == 0, "header: blocks fill an axis of constant size"
        for scale in filter(None, outer):
            is_constant = scale.shape == () and scale not in self.varying
            yield is_constant and self.values(scale) > 0, "header: the global scale is a positive scalar"

    def convolution(self, layer):
        x, weight, *_ = (*layer.inputs, None)
        if self.codes_behind(x) == self.codes_behind(weight) == "FP8":
            yield layer.attributes["num_groups"] == 1, "notes: an FP8 convolution has one group"
            yield not any(n % 16 for n in weight.shape[:2]), "ours: FP8 channels come in multiples of 16"

    def attention(self, layer):
        yield layer.attributes["decomposable"], "header: attention with no fused kernel must be decomposable"
        if layer.inputs[4] is not None:
            yield layer.inputs[0].shape[-1] % 16 == 0, "ours: FP8 heads come in multiples of 16"

    def codes_behind(self, value):
        """The type of the codes that this value is dequantized from, if it is."""
        layer = self.producers.get(value)
        return layer.inputs[0].dtype if layer and layer.kind == "DEQUANTIZE" else None

    def values(self, constant):
        layers = in_order(self.network.layers, [constant])
        return simulate(Network((), (constant,), layers, self.network.owner), {})[constant.name]

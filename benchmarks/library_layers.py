"""Gives a model from ``trtquant.load`` the layers of its source library, and so that library's kernels.

Only ComfyUI reads a single file with a model's original keys. So each weight is dequantized, and the library
quantizes it again in the same format. The work of a step is the same, and the values nearly so.
"""

import torch
from torch import nn

from trtquant.ops.modules import PackedLinear, PackedWeight

_LAYOUTS = {
    "fp8": "TensorCoreFP8Layout",
    "int8": "TensorWiseINT8Layout",
    "mxfp8": "TensorCoreMXFP8Layout",
    "nvfp4": "TensorCoreNVFP4Layout",
}


class KitchenLinear(nn.Module):
    """Calls comfy-kitchen as ComfyUI's layers do. The codes are a buffer, so offloading moves them."""

    def __init__(self, layer, weight):
        super().__init__()
        from comfy_kitchen.tensor import QuantizedTensor

        self.tensor_class, self.layout, options = QuantizedTensor, _LAYOUTS[layer.weight.format], {}
        if is_int8 := layer.weight.format == "int8":
            options = {"convrot": True, "convrot_groupsize": layer.rotation} if layer.rotation else {}
            options["per_channel"] = layer.weight.blocks > 1
        elif layer.weight.format == "fp8" and layer.weight.blocks == 1:
            options = {"scale": layer.weight.decoded_scales().reshape(())}
        packed = QuantizedTensor.from_float(weight, self.layout, **options)
        self.params = packed.params
        self.register_buffer("codes", packed._qdata.cpu())
        # The INT8 kernel quantizes its own input. If a GPU lacks the format, trtquant quantizes none.
        has_format = weight.is_cpu or packed.layout_cls.supports_fast_matmul()
        self.quantizes_input = layer.activation is not None and has_format and not is_int8
        scale = layer.activation and layer.activation.scale
        self.input_options = {"scale": torch.tensor(scale, device=weight.device)} if scale else {}

    def forward(self, x):
        rows, weight = x.reshape(-1, x.shape[-1]), self.tensor_class(self.codes, self.layout, self.params)
        if self.quantizes_input:
            rows = self.tensor_class.from_float(rows, self.layout, **self.input_options)
            if x.is_cpu and self.layout != _LAYOUTS["fp8"]:  # A CPU has no matmul with block scales.
                rows = rows.dequantize()
        return nn.functional.linear(rows, weight, self.bias).reshape(*x.shape[:-1], -1)


def bitsandbytes_linear(layer, weight):
    import bitsandbytes as bnb

    rows, columns = weight.shape
    is_nested = not isinstance(layer.weight.scales, torch.Tensor)
    options = {"compress_statistics": is_nested, "quant_type": layer.weight.format}
    new = bnb.nn.Linear4bit(columns, rows, False, weight.dtype, device="meta", **options)
    new.support_avx512bf16_for_cpu = False  # On a CPU, its first call would repack the weight.
    packed = bnb.nn.Params4bit(weight, blocksize=layer.weight.block, module=new, **options)
    new.weight = packed.to(weight.device)
    new.weight.data = new.weight.data.cpu()
    return new


def restore(model, device):
    """Changes the model in place. The codes end up on the CPU, as trtquant's start there. Scales do not."""
    for name, old in list(model.named_modules()):
        if isinstance(old, PackedLinear):
            holder = old.packed_weight.to(device)
            layer, weight = holder.found().layer, holder.dense()
            holder.to("meta")
            if layer.source == "bitsandbytes" and layer.weight.format in ("nf4", "fp4"):
                new = bitsandbytes_linear(layer, weight)
            elif layer.source in ("comfyui", "safetensors") and layer.weight.format in _LAYOUTS:
                new = KitchenLinear(layer, weight)
            else:
                raise ValueError(
                    f"{name} is {layer.source} {layer.weight.format}. Give a diffusers directory."
                )
            new.bias = old.bias
            model.set_submodule(name, new.eval())
    if any(isinstance(module, PackedWeight) for module in model.modules()):
        raise ValueError("a layer other than a linear one is quantized. Give a diffusers directory.")
    return model

"""Every checkpoint format: its own library writes the files, and says what the model then computes.

A writer takes a float model, an example input and a directory, and returns the reference model.
"""

import copy
import importlib.util
import json
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace

import pytest
import torch
import transformers
import zoo
from comfy_kitchen import tensor as ck
from compressed_tensors import quantization as ct
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from optimum import quanto
from safetensors.torch import save_file
from torch import nn
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
from zoo import EIGHT_BIT, FOUR_BIT, Format

WEIGHTS = "model.safetensors"


def save(directory, tensors, config=None, **header):
    tensors = {key: tensor.detach().contiguous().clone() for key, tensor in tensors.items()}
    save_file(tensors, directory / WEIGHTS, header or None)
    if config is not None:
        path = directory / "config.json"
        rest = json.loads(path.read_text()) if path.exists() else {}
        path.write_text(json.dumps(rest | {"quantization_config": config}))


def as_tensor(data):
    return torch.tensor(list(json.dumps(data).encode()), dtype=torch.uint8)


def linears(model):
    return {name: m for name, m in model.named_modules() if isinstance(m, nn.Linear) and name != "lm_head"}


def state_of(quantize, config=None):
    def write(model, x, directory):
        model = quantize(model, x)
        save(directory, model.state_dict(), config)
        if any(isinstance(module, quanto.nn.QModuleMixin) for module in model.modules()):
            (directory / "quantization_map.json").write_text(json.dumps(quanto.quantization_map(model)))
        return model

    return write


def comfyui(layout, marker="comfy_quant", *, full_precision=False, input_scale=None, **options):
    format = {zoo.FP8: "float8_e4m3fn", zoo.NVFP4: "nvfp4", zoo.MXFP8: "mxfp8", zoo.INT8: "int8_tensorwise"}[
        layout
    ]
    if layout == zoo.FP8 and options.get("dtype") == torch.float8_e5m2:
        format = "float8_e5m2"
    scale = 1.0 if input_scale is None and layout == zoo.FP8 else input_scale  # As ComfyUI's own layout.
    quantize = zoo.comfy(
        layout, inputs=not full_precision and layout != zoo.INT8, input_scale=scale, **options
    )
    settings = {"format": format} | ({"full_precision_matrix_mult": True} if full_precision else {})
    settings |= {"convrot": True, "convrot_groupsize": 256} if options.get("convrot") else {}
    legacy = {"weight_scale": "scale_weight", "input_scale": "scale_input"} if marker == "scaled_fp8" else {}

    def write(model, x, directory):
        tensors = quantize(model, x).state_dict()
        layers = {
            name: m
            for name, m in model.named_modules()
            if isinstance(getattr(m, "weight", 0), ck.QuantizedTensor)
        }
        for name, layer in layers.items():
            parts = layer.weight.state_dict("weight")
            parts |= {} if input_scale is None else {"input_scale": torch.tensor(input_scale)}
            parts |= {"comfy_quant": as_tensor(settings)} if marker == "comfy_quant" else {}
            tensors |= {f"{name}.{legacy.get(key, key)}": part for key, part in parts.items()}
        if legacy:
            tensors["scaled_fp8"] = torch.empty(2 if full_precision else 0, dtype=torch.float8_e4m3fn)
        table = json.dumps({"format_version": "1.0", "layers": dict.fromkeys(layers, settings)})
        save(directory, tensors, **({marker: table} if marker == "_quantization_metadata" else {}))
        return model

    return write


def oracle(package, path):
    """One file of a package that `make install` unpacks, and whose own __init__ needs an old transformers."""
    root = Path(sys.prefix) / "oracles" / package
    if not root.is_dir():
        pytest.skip(f"{package} is not unpacked in {root.parent}: run make install")
    shell = sys.modules.setdefault(package, ModuleType(package))
    shell.__path__ = [str(root)]
    spec = importlib.util.spec_from_file_location(f"{package}_oracle", root / path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def ranges(weight, bits, groups, symmetric=False):
    """A scale and a zero point for each row and group. The packages then round and pack the weight."""
    parts = [weight.float()[:, groups == group] for group in range(int(groups.max()) + 1)]
    largest = torch.stack([part.abs().amax(1) for part in parts], 1)
    zeros = torch.full_like(largest, 2 ** (bits - 1))
    if not symmetric:
        zeros += torch.randint_like(zeros, -1, 1 + (bits > 2))
    return (largest / torch.minimum(zeros, 2**bits - 1 - zeros)).half(), zeros


def gptq(bits=4, group=128, *, act_order=False, symmetric=False, version=1):
    def write(model, x, directory):
        package = oracle("auto_gptq", "nn_modules/qlinear/qlinear_cuda.py")
        for name, dense in linears(model).items():
            layer = package.QuantLinear(
                bits, group, dense.in_features, dense.out_features, dense.bias is not None
            )
            groups = layer.g_idx[torch.randperm(dense.in_features)] if act_order else layer.g_idx
            layer.pack(dense, *ranges(dense.weight.data, bits, groups, symmetric), groups)
            model.set_submodule(name, layer)
        tensors = model.state_dict()
        config = {
            "quant_method": "gptq",
            "bits": bits,
            "group_size": group,
            "desc_act": act_order,
            "sym": symmetric,
        }
        if version == 2:  # GPTQModel's, with the zero points as they are.
            tensors |= {key: words + 0x11111111 for key, words in tensors.items() if key.endswith("qzeros")}
            config["checkpoint_format"] = "gptq_v2"
        save(directory, tensors, config)
        return model

    return write


def awq(group=128):
    def write(model, x, directory):
        package = oracle("awq", "modules/linear/gemm.py")
        for name, dense in (layers := linears(model)).items():
            scales, zeros = ranges(dense.weight.data, 4, torch.arange(dense.in_features) // group)
            parts = {"scales": scales.t().contiguous(), "zeros": zeros.t().contiguous()}
            model.set_submodule(name, package.WQLinear_GEMM.from_linear(dense, 4, group, **parts))
        config = {
            "quant_method": "awq",
            "bits": 4,
            "group_size": group,
            "version": "GEMM",
            "zero_point": True,
        }
        save(directory, model.state_dict(), config)
        for name, dense in layers.items():  # Its forward needs a GPU.
            packed = model.get_submodule(name)
            dense.weight.data = package.dequantize_gemm(
                packed.qweight, packed.qzeros, packed.scales, 4, group
            ).t()
            model.set_submodule(name, dense)
        return model

    return write


def transformers_fp8(block=(128, 128), *, static=False, scale_fmt="float"):
    """Its kernels need a GPU. Its conversions give the weights, and compressed-tensors rounds the inputs."""
    scheme = "static" if static else "dynamic"
    config = transformers.FineGrainedFP8Config(scheme, block, scale_fmt=scale_fmt)
    owner = SimpleNamespace(quantization_config=config)
    inputs = ct.QuantizationArgs(type="float", group_size=None if static else block[1], dynamic=not static)

    def write(model, x, directory):
        tensors = {key: tensor.clone() for key, tensor in model.state_dict().items()}
        for name, layer in linears(model).items():
            parts = Fp8Quantize(owner).convert({f"{name}.weight": layer.weight.data})
            stored = {key.removeprefix(f"{name}."): part for key, part in parts.items()}
            layer.weight.data = Fp8Dequantize(owner).convert(stored)["weight"].to(layer.weight.dtype)
            layer.quantization_status, layer.input_scale = ct.QuantizationStatus.FROZEN, torch.tensor([0.01])
            layer.register_forward_pre_hook(
                lambda m, args: ct.forward_quantize(m, args[0].float(), "input", inputs).to(args[0].dtype)
            )
            tensors |= parts | ({f"{name}.activation_scale": torch.tensor(0.01)} if static else {})
        save(directory, tensors, json.loads(config.to_json_string(use_diff=False)))
        return model

    return write


def observe(module, side, values, arguments):
    """compressed-tensors leaves finding the ranges to llm-compressor."""
    values, scale = values.detach().reshape(-1, values.shape[-1]), getattr(module, f"{side}_scale", None)
    global_scale = getattr(module, f"{side}_global_scale", None)
    if global_scale is not None:
        global_scale.data = generate_gparam(values.min(), values.max())
    if scale is not None:
        down, across = scale.shape if scale.ndim == 2 else (1, 1)
        blocks = values.unflatten(1, (across, -1)).unflatten(0, (down, -1))
        scales, zeros = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), arguments, global_scale)
        scale.data = scales.reshape(scale.shape).to(scale.dtype)
        if (zero := getattr(module, f"{side}_zero_point", None)) is not None:
            zero.data = zeros.reshape(zero.shape).to(zero.dtype)


def compressed(*schemes):
    """Each scheme is a preset's name, or a QuantizationScheme."""

    def write(model, x, directory):
        groups = {
            f"group_{i}": ct.preset_name_to_scheme(s, ["Linear"]) if isinstance(s, str) else s
            for i, s in enumerate(schemes)
        }
        seen = {}
        hooks = [
            m.register_forward_pre_hook(lambda m, args: seen.update({m: args[0]}))
            for m in linears(model).values()
        ]
        with torch.no_grad():
            model(x)
        for hook in hooks:
            hook.remove()
        config = ct.QuantizationConfig(config_groups=groups, ignore=["lm_head"])
        ct.apply_quantization_config(model, config, show_progress=False)
        for layer, inputs in seen.items():
            observe(layer, "weight", layer.weight, layer.quantization_scheme.weights)
            observe(layer, "input", inputs, layer.quantization_scheme.input_activations)
            layer.quantization_status = ct.QuantizationStatus.FROZEN
        compressor = ModelCompressor.from_pretrained_model(model)
        compressor.compress_model(model)
        save(directory, model.state_dict())
        if not (directory / "config.json").exists():
            (directory / "config.json").write_text("{}")
        compressor.update_config(str(directory))
        compressor.decompress_model(model)
        for layer in seen:
            layer.weight.data = layer.weight.data.to(x.dtype if x.is_floating_point() else model.dtype)
        return model

    return write


def scheme(weights, inputs=None, targets=("Linear",)):
    inputs = inputs and ct.QuantizationArgs(**inputs)
    return ct.QuantizationScheme(
        targets=list(targets), weights=ct.QuantizationArgs(**weights), input_activations=inputs
    )


def empty_like(model):
    return copy.deepcopy(model).to("meta")


BNB_INT8 = {"quant_method": "bitsandbytes", "load_in_8bit": True, "llm_int8_threshold": 6.0}
ONLY_IN_FILES = {
    "GPTQ, 4 bits": Format(gptq(), 4.156),
    "GPTQ, 4 bits, symmetric": Format(gptq(symmetric=True), 4.156),
    "GPTQ, 4 bits, act-order": Format(gptq(act_order=True), 4.187),
    "GPTQ, 2 bits": Format(gptq(2), 2.14),
    "GPTQ, 3 bits": Format(gptq(3), 3.148),
    "GPTQ, 8 bits": Format(gptq(8), 8.187),
    "AWQ": Format(awq(), 4.156),
    "transformers fp8": Format(transformers_fp8(), 8, EIGHT_BIT),
    "transformers fp8, static": Format(transformers_fp8(None, static=True), 8, EIGHT_BIT),
    "compressed-tensors W4A16": Format(compressed("W4A16"), 4.125),
    "compressed-tensors W4A16_ASYM": Format(compressed("W4A16_ASYM"), 4.156),
    "compressed-tensors W8A16": Format(compressed("W8A16"), 8.125),
    "compressed-tensors W8A8": Format(compressed("W8A8"), 8, EIGHT_BIT),
    "compressed-tensors W4A8": Format(compressed("W4A8"), 4.125, EIGHT_BIT),
    "compressed-tensors FP8": Format(compressed("FP8"), 8, EIGHT_BIT),
    "compressed-tensors FP8_DYNAMIC": Format(compressed("FP8_DYNAMIC"), 8, EIGHT_BIT),
    "compressed-tensors FP8_BLOCK": Format(compressed("FP8_BLOCK"), 8, EIGHT_BIT),
    "compressed-tensors NVFP4": Format(compressed("NVFP4"), 4.5, FOUR_BIT),
    "compressed-tensors NVFP4A16": Format(compressed("NVFP4A16"), 4.5),
    "compressed-tensors MXFP4A16": Format(compressed("MXFP4A16"), 4.25),
    "compressed-tensors MXFP8A16": Format(compressed("MXFP8A16"), 8.25),
}

"""One small checkpoint of each kind, for tests to damage or add to."""

import functools
import re
import tempfile
from pathlib import Path

import pytest
import torch
import zoo
from modelopt.torch.quantization.qtensor import NVFP4QTensor
from models import linear4bit, mlp
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from saved import (
    BNB_INT8,
    WEIGHTS,
    awq,
    comfyui,
    compressed,
    gptq,
    save,
    state_of,
    transformers_fp8,
)
from zoo import FP8, INT8, MXFP8, NVFP4

import trtquant

WIDTH = 128


def modelopt_nvfp4(model, x, directory):
    tensors = model.state_dict()
    for name in "02":
        packed, scales, global_scale = NVFP4QTensor.quantize(tensors[f"{name}.weight"], 16)
        parts = {"weight": packed._quantized_data, "weight_scale": scales, "weight_scale_2": global_scale}
        tensors |= {f"{name}.{key}": part for key, part in (parts | {"input_scale": torch.ones(())}).items()}
    save(directory, tensors, {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16})


KINDS = {
    "nf4": (state_of(zoo.each_linear(linear4bit)), "weight.absmax"),
    "nested": (state_of(zoo.each_linear(functools.partial(linear4bit, nested=True))), "weight.nested_absmax"),
    "llm.int8": (state_of(zoo.ZOO["bitsandbytes LLM.int8"].quantize, BNB_INT8), "SCB"),
    "quanto int4": (state_of(zoo.by_quanto("qint4")), "weight._scale"),
    "quanto int8": (state_of(zoo.by_quanto("qint8", "qint8")), "weight._scale"),
    "comfy fp8": (comfyui(FP8, input_scale=0.1), "weight_scale"),
    "comfy legacy": (comfyui(FP8, "scaled_fp8"), "scale_weight"),
    "comfy nvfp4": (comfyui(NVFP4, "_quantization_metadata"), "weight_scale"),
    "comfy mxfp8": (comfyui(MXFP8), "weight_scale"),
    "comfy int8": (comfyui(INT8, per_channel=True), "weight_scale"),
    "modelopt": (modelopt_nvfp4, "weight_scale"),
    "fp8": (transformers_fp8((64, 64)), "weight_scale_inv"),
    "gptq": (gptq(group=32, act_order=True), "scales"),
    "awq": (awq(32), "scales"),
    "compressed int": (compressed("W4A16_ASYM"), "weight_scale"),
    "compressed nvfp4": (compressed("NVFP4"), "weight_scale"),
}


@functools.cache
def sound(kind):
    """The tensors, the header's metadata and the JSON files."""
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        KINDS[kind][0](mlp(WIDTH), torch.randn(4, WIDTH).half(), directory)
        with safe_open(directory / WEIGHTS, "pt") as file:
            header = file.metadata()
        files = {path.name: path.read_text() for path in directory.glob("*.json")}
        return {key: t.clone() for key, t in load_file(directory / WEIGHTS).items()}, header, files


def write(directory, kind, changes=None, *, header=None, files=None):
    """A change to None removes the key."""
    tensors, own_header, own_files = sound(kind)
    tensors = {key: t.contiguous().clone() for key, t in (tensors | (changes or {})).items() if t is not None}
    save_file(tensors, directory / WEIGHTS, own_header if header is None else header)
    for name, text in (own_files if files is None else files).items():
        (directory / name).write_text(text)
    return directory / WEIGHTS


def assert_refused(path, *patterns, module=None):
    module = module or mlp(WIDTH)
    before = [(type(m), dict(m._parameters), dict(m._modules), list(vars(m))) for m in module.modules()]
    values = {key: tensor.clone() for key, tensor in module.state_dict().items()}
    with pytest.raises(trtquant.TrtQuantError) as refusal:
        trtquant.load(path, into=module)
    for pattern in (re.escape(str(path.parent)), *patterns):
        assert re.search(pattern, str(refusal.value))
    assert before == [(type(m), m._parameters, m._modules, list(vars(m))) for m in module.modules()]
    assert all(torch.equal(tensor, values[key]) for key, tensor in module.state_dict().items())

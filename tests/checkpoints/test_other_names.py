"""Known layouts under their other names. Each library packs the tensors, and says what they compute."""

import json

import pytest
import torch
from models import eager, error, mlp
from safetensors.torch import load_file
from saved import WEIGHTS, awq, comfyui, compressed, gptq, save
from torch import nn
from zoo import FP8, NVFP4

import trtquant

X = torch.randn(4, 128, generator=torch.Generator().manual_seed(0)).half()
ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 32, "sym": True, "data_type": "int"}
GPTQ = gptq(group=32, symmetric=True)


def assert_loads(directory, source, module=None, limit=0.002):
    assert error(eager(trtquant.load(directory, module or mlp(128)), X), eager(source, X)) < limit


@pytest.mark.parametrize(
    ("write", "config"),
    [
        (GPTQ, ROUND | {"packing_format": "auto_round:auto_gptq", "act_bits": 16, "rotation_config": None}),
        (GPTQ, ROUND | {"quant_method": "intel/auto-round", "backend": "auto_round:gptq:exllamav2"}),
        (gptq(group=32, version=2), ROUND | {"packing_format": "auto_round", "sym": False}),
        (awq(32), ROUND | {"packing_format": "auto_round:auto_awq", "sym": False}),
        (GPTQ, {"quant_method": "gptq_marlin", "w_bit": 4, "q_group_size": 32}),
        (awq(32), {"quant_method": "awq_marlin", "bits": 4, "group_size": 32}),
        (compressed("W4A16"), "sparseml"),
    ],
    ids=lambda value: "" if callable(value) else str(value)[18:],
)
def test_a_methods_other_names(write, config, tmp_path):
    source = write(mlp(128), X, tmp_path)
    if isinstance(config, str):
        own = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
        config = own | {"quant_method": config}
    save(tmp_path, load_file(tmp_path / WEIGHTS), config)
    assert_loads(tmp_path, source)


@pytest.mark.parametrize("name", ["2", "^[1-9]$"])
def test_autorounds_settings_for_one_layer(name, tmp_path):
    source, tensors = mlp(128), {}
    for index, write in ((0, GPTQ), (2, gptq(8, 64, symmetric=True))):
        source[index] = write(nn.Sequential(source[index]), X, tmp_path)[0]
        tensors |= source[index].state_dict(prefix=f"{index}.")
    save(tmp_path, tensors, ROUND | {"extra_config": {name: {"bits": 8, "group_size": 64}}})
    assert_loads(tmp_path, source)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"packing_format": "auto_round:fp8_static"}, "packing auto_round:fp8_static"),
        ({"act_bits": 8}, "act_bits is 8"),
        ({"data_type": "mx_fp"}, "data_type is 'mx_fp'"),
        ({"rotation_config": {"block_size": 32}}, "rotation_config is"),
        ({"extra_config": {"2": {"act_bits": 4}}}, "2: .*act_bits is 4"),
    ],
)
def test_autorounds_other_schemes_are_refused(changes, message, tmp_path):
    GPTQ(mlp(128), X, tmp_path)
    with pytest.raises(trtquant.TrtQuantError, match=message):
        trtquant.load(tmp_path, mlp(128), config=ROUND | changes)


@pytest.mark.parametrize(("layout", "marker"), [(FP8, "comfy_quant"), (NVFP4, "comfy_quant"), (FP8, None)])
def test_comfyuis_earlier_names_for_scales(layout, marker, tmp_path):
    comfyui(layout, marker, input_scale=0.01)(mlp(128), X, tmp_path)
    expected = eager(trtquant.load(tmp_path, mlp(128)), X)
    names = {"weight_scale": "scale_weight", "input_scale": "scale_input"}
    tensors = load_file(tmp_path / WEIGHTS)
    save(tmp_path, {key[:2] + names.get(key[2:], key[2:]): x for key, x in tensors.items()})
    assert eager(trtquant.load(tmp_path, mlp(128)), X).equal(expected)


class Norm(nn.Module):
    def __init__(self, weight, bias):
        super().__init__()
        for name in (weight, bias):
            self.register_parameter(name, nn.Parameter(torch.rand(128).half()))

    def forward(self, x):
        return nn.functional.layer_norm(x, (128,), *self.parameters())


@pytest.mark.parametrize(
    ("saved", "own"),
    [("weight bias", "scale bias"), ("scale bias", "weight bias"), ("gamma beta", "weight bias")],
)
def test_a_norms_other_names(saved, own, tmp_path):
    source = GPTQ(mlp(128).append(Norm(*saved.split())), X, tmp_path)
    assert_loads(tmp_path, source, mlp(128).append(Norm(*own.split())))

"""The simulator against PyTorch on ordinary ops, and its own checks."""

import dataclasses

import numpy as np
import pytest
import torch
from models import Function, eager, error, linear4bit
from torch import nn
from torch.export import Dim
from torch.nn import functional

import trtquant
from trtquant.backend.torch_trt import torch_tensorrt, trt
from trtquant.network.from_tensorrt import read_network
from trtquant.network.layers import Value
from trtquant.network.simulator import simulate

OPS = {
    "unary": lambda x: x.abs().sqrt().log().neg().exp() + x.sin() * x.cos() + x.erf() + x.floor() + x.sign(),
    "activations": lambda x: (
        x.relu() + x.tanh() + x.sigmoid() + functional.leaky_relu(x, 0.2) + functional.elu(x)
    ),
    "gelu": lambda x: functional.gelu(x) - functional.gelu(x, approximate="tanh") * 0.5,
    "clamp": lambda x: x.clamp(-0.2, 0.3) + functional.hardtanh(x, -0.1, 0.1) + functional.softplus(x, 2),
    "compare": lambda x: torch.where((x > 0.1) & ~(x >= 0.5) | (x < -0.5), x, x.pow(2)),
    "integers": lambda x: ((x * 20).int() // 3 + (x * 20).long() % 3).float(),
    "reduce": lambda x: x.sum(0) + x.mean((0, 1), keepdim=True)[0] + x.amax(0) - x.amin(0),
    "softmax": lambda x: x.softmax(1),
    "cumsum": lambda x: x.cumsum(1) + (x > 0).cumsum(-1),
    "layer norm": lambda x: functional.layer_norm(
        x, (64,), torch.linspace(1, 2, 64), torch.linspace(0, 1, 64)
    ),
    "shuffle": lambda x: x.permute(2, 0, 1).reshape(8, 8, -1).unsqueeze(1).squeeze(1),
    "slice": lambda x: torch.cat([x[:, 1:, ::2], x[:, :-1, 1::2].flip(2)], 1),
    "slices of static axes": lambda x: (
        x[..., -40:-8:4] + x[..., 56:999] + x[-1:, :, :8] + x[:, :][..., :64][..., 3:26:3]
    ),
    "an empty slice": lambda x: torch.cat([x[..., 64:], x[..., :3]], 2),
    "split": lambda x: torch.cat(torch.cat([x, x[:, :2]], 1).split([2, x.shape[1]], 1)[::-1], 1),
    "split of a constant": lambda x: x + torch.eye(64)[:40].split([x.shape[1], 40 - x.shape[1]])[0],
    "slices of a dynamic axis": lambda x: (
        (both := torch.cat([x, -x, x[:, :1]], 1))[:, : x.shape[1]] * both[:, x.shape[1] + 1 :]
        + both[:, 1 : x.shape[1] + 1]
    ),
    "layer norm with no weights": lambda x: functional.layer_norm(x.unflatten(2, (4, 16)), (4, 16), eps=0.1),
    "repeated heads": lambda x: (
        x[:, None].expand(2, 3, -1, 64) + x[:1, :, :1].expand(2, -1, 64).expand(2, -1, -1)[:, None]
    ),
    "pad": lambda x: functional.pad(x, (2, 3), value=1.5) + functional.pad(x, (3, 2), mode="replicate"),
    "expand": lambda x: x[:, :1].expand(-1, 3, -1) * torch.arange(2, 8, 2).view(3, 1),
    "arange": lambda x: x + torch.arange(x.shape[1]).view(-1, 1),
    "index": lambda x: x[:, :, torch.tensor([[3, 1], [0, -1]])],
    "gather": lambda x: x.gather(2, (x.abs() * 10).long().clamp(0, 63)[:, :, :9]),
    "embedding": lambda x: functional.embedding((x.abs() * 10).long().clamp(0, 7), torch.eye(8)),
    "matmul": lambda x: x @ x.transpose(1, 2) + (x @ torch.linspace(0, 1, 64)).unsqueeze(2),
    "causal attention": lambda x: functional.scaled_dot_product_attention(
        *[x.unsqueeze(0)] * 3, is_causal=True
    ),
    "attention with a bias": lambda x: functional.scaled_dot_product_attention(
        *[x.unsqueeze(0)] * 3, attn_mask=x[..., :1] * x[..., :1].mT
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("op", OPS)
def test_ordinary_ops(op):
    model = Function(lambda m, x: OPS[op](m.fc(x)), fc=linear4bit(nn.Linear(64, 64)))
    dynamic = (({1: Dim("length", min=3, max=16)},),)
    lowered = trtquant.lower(model, (torch.randn(2, 5, 64),), dynamic_shapes=dynamic, target="sm120")
    x = torch.randn(2, 7, 64)
    assert error(lowered.simulate(x), eager(model, x)) < 1e-5


def test_a_convolution_with_its_weights_in_the_layer():
    convolution = nn.Conv2d(4, 6, (3, 2), stride=(2, 1), padding=(1, 0), dilation=(1, 2), groups=2)
    model = nn.Sequential(linear4bit(nn.Linear(64, 64)), convolution).bfloat16()
    x = torch.randn(2, 4, 9, 64).bfloat16()
    assert error(trtquant.lower(model, (x,), target="sm120").simulate(x), eager(model, x)) < 2**-7


class Handmade:
    def __init__(self):
        self.builder = trt.Builder(torch_tensorrt.logging.TRT_LOGGER)
        self.net, self.buffers = self.builder.create_network(0), []

    def constant(self, dtype, shape, data):
        self.buffers.append(data)
        weights = trt.Weights(dtype, data.ctypes.data, int(np.prod(shape)))
        return self.net.add_constant(shape, weights).get_output(0)

    def read(self, layer):
        layer.get_output(0).name = "y"
        self.net.mark_output(layer.get_output(0))
        return read_network(trt, self.net, self)


def dequantized(dtype, scales, axis):
    made = Handmade()
    codes = made.constant(dtype, (2, 4), np.array([0x21, 0x87, 0x0F, 0x53], np.uint8))
    layer = made.net.add_dequantize(codes, made.constant(trt.float32, scales.shape, scales), trt.float32)
    layer.axis = axis
    return made.read(layer)


@pytest.mark.parametrize(
    ("dtype", "expected"),
    [("fp4", [[0.5, 1, 12, 0], [-18, 0, 6, 12]]), ("int4", [[1, 2, 14, -16], [-3, 0, 12, 20]])],
)
def test_four_bit_constants_are_low_nibble_first(dtype, expected):
    network = dequantized(getattr(trt, dtype), np.array([[1, 2], [3, 4]], np.float32), axis=1)
    assert simulate(network, {})["y"].tolist() == expected


def test_a_wrong_axis_is_caught():
    network = dequantized(trt.int4, np.ones((2, 2), np.float32), axis=0)
    with pytest.raises(trtquant.TrtQuantError, match=r"scales \[2, 2\] do not fit \[2, 4\] on axis 0"):
        simulate(network, {})


def test_an_unknown_layer_is_refused():
    made = Handmade()
    x = made.net.add_input("x", trt.float32, (1, 4, 4, 4))
    with pytest.raises(trtquant.TrtQuantError, match=r"LRN layer .*does not know this kind"):
        simulate(made.read(made.net.add_lrn(x, 3, 1.0, 1.0, 1.0)), {"x": torch.ones(1, 4, 4, 4)})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda layer: {"attributes": layer.attributes | {"novel": 1}},
            "does not know its inputs or attributes",
        ),
        (lambda layer: {"attributes": layer.attributes | {"to_type": "HALF"}}, "infers FLOAT .* has HALF"),
        (
            lambda layer: {"outputs": (Value("y", "FLOAT", (4, 2)),)},
            r"infers FLOAT \[4, 2\].* has FLOAT \[2, 4\]",
        ),
    ],
)
def test_disagreement_with_tensorrt_is_caught(change, message):
    network = dequantized(trt.int4, np.ones((2, 2), np.float32), axis=1)
    *constants, last = network.layers
    changed = dataclasses.replace(network, layers=(*constants, dataclasses.replace(last, **change(last))))
    with pytest.raises(trtquant.TrtQuantError, match=message):
        simulate(changed, {})


def test_it_runs_the_network_and_not_the_model():
    x = torch.randn(4, 64)
    model = nn.Sequential(linear4bit(nn.Linear(64, 64)), nn.ReLU())
    lowered = trtquant.lower(model, (x,), target="sm120")
    layers = [lowered.network.get_layer(i) for i in range(lowered.network.num_layers)]
    (activation,) = (layer for layer in layers if layer.type == trt.LayerType.ACTIVATION)
    activation.__class__ = trt.IActivationLayer
    activation.type = trt.ActivationType.TANH
    assert error(lowered.simulate(x), eager(model[0], x).tanh()) < 1e-5

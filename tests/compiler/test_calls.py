"""A lowered model takes and returns what the model does."""

from typing import NamedTuple

import pytest
import torch
from models import Function, eager, linear4bit, mlp, quantize
from torch import nn
from torch.export import Dim

import trtquant


class Pair(NamedTuple):
    low: torch.Tensor
    high: torch.Tensor


class Structured(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = linear4bit(nn.Linear(64, 64))

    def forward(self, x, extra, unused=None, *, gain=1.0, shift=None):
        y = self.fc(x + extra["a"] - extra["b"][0]) * gain + shift
        return {"y": y, "x": x, "again": [y, y.clone()], "pair": Pair(y.amin(), y.amax()), "none": None, 3: 4}


def arguments():
    x, a, b, unused, shift = torch.randn(5, 4, 64)
    return (x, {"a": a, "b": [b]}, unused), {"shift": shift, "gain": 2.0}


@pytest.fixture(scope="module")
def structured():
    model, (args, kwargs) = Structured(), arguments()
    return model, trtquant.lower(model, args, kwargs=kwargs, target="sm120")


def test_structured_arguments_and_results(structured):
    (model, lowered), (args, kwargs) = structured, arguments()
    expected = eager(model, *args, **kwargs)
    by_name = {"unused": args[2], "extra": {"b": args[1]["b"], "a": args[1]["a"]}, **kwargs}

    for actual in (lowered.simulate(*args, **kwargs), lowered.simulate(args[0], **by_name)):
        torch.testing.assert_close(actual, expected)
        assert (type(actual["pair"]), type(actual["again"])) == (Pair, list)
    assert lowered.build().plan


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"gain": 3.0}, "gain is fixed at 2.0"),
        ({"shift": torch.zeros(4, 64).half()}, "shift must be a tensor of float32, but is float16"),
        ({"shift": torch.zeros(5, 64)}, "shift is 5x64, but the engine takes 4x64"),
        ({"other": torch.zeros(1)}, "the engine has no input other"),
        ({"x": torch.zeros(4, 64)}, "x was given both by position and by name"),
    ],
)
def test_a_call_that_differs_from_what_was_built(structured, change, message):
    args, kwargs = arguments()
    with pytest.raises(trtquant.TrtQuantError, match=message):
        structured[1].simulate(*args, **kwargs | change)


def test_a_missing_input(structured):
    with pytest.raises(trtquant.TrtQuantError, match="input shift is missing"):
        structured[1].simulate(*arguments()[0], gain=2.0)


def test_one_example_tensor_given_twice_makes_two_inputs():
    x, y = torch.randn(2, 4, 64)
    model = Function(lambda m, a, b: m.fc(a) - b, fc=linear4bit(nn.Linear(64, 64)))
    lowered = trtquant.lower(model, (x, x), target="sm120")
    torch.testing.assert_close(lowered.simulate(x, y), eager(model, x, y))


def test_an_axis_with_no_upper_bound_is_reported():
    x = torch.randn(4, 64).half()
    lowered = trtquant.lower(quantize(mlp(), "nf4"), (x,), dynamic_shapes=({0: Dim("b")},), target="sm120")
    assert lowered.report.notes == ("input: a dynamic axis has no max, so the engine takes 1..4096x64.",)
    with pytest.raises(trtquant.TrtQuantError, match=r"input is 5000x64, but the engine takes 1..4096x64"):
        lowered.simulate(torch.zeros(5000, 64).half())


def test_an_op_that_tensorrt_lacks_is_named():
    inner = Function(lambda m, x: x.lgamma())
    model = nn.Sequential(linear4bit(nn.Linear(64, 64)), inner)
    with pytest.raises(trtquant.TrtQuantError, match=r"aten\.lgamma\.default in 1 cannot be converted"):
        trtquant.lower(model, (torch.randn(4, 64),), target="sm120")


def test_a_model_that_changes_its_buffers_is_refused():
    model = nn.Sequential(linear4bit(nn.Linear(64, 64)), nn.BatchNorm1d(64).train())
    with pytest.raises(trtquant.TrtQuantError, match=r"changes 1\.running_mean.*model\.eval"):
        trtquant.lower(model, (torch.randn(4, 64),), target="sm120")


def test_dropout_in_training_mode_is_refused():
    model = nn.Sequential(linear4bit(nn.Linear(64, 64)), nn.Dropout())
    with pytest.raises(trtquant.TrtQuantError, match=r"in 1 is in training mode. Call model\.eval"):
        trtquant.lower(model, (torch.randn(4, 64),), target="sm120")


def test_a_failure_in_torch_tensorrts_passes_is_our_error():
    """It folds constants, and this one cannot be computed."""
    model = Function(
        lambda m, x: m.fc(x) + torch.arange(3)[torch.arange(64)], fc=linear4bit(nn.Linear(64, 64))
    )
    with pytest.raises(trtquant.TrtQuantError, match="Torch-TensorRT could not lower the graph"):
        trtquant.lower(model, (torch.randn(4, 64),), target="sm120")


@pytest.mark.parametrize("name", ['say "a"', "a\\b", "a\nb"])
def test_a_name_that_would_break_exports_own_code_is_refused(name):
    model = nn.Sequential()
    model.add_module(name, quantize(mlp(), "nf4"))
    with pytest.raises(trtquant.TrtQuantError, match="Rename the module"):
        trtquant.lower(model, (torch.randn(2, 64).half(),), target="sm120")

"""A write in place to a packed weight would go to a decoded copy, so it is refused on every path."""

import pytest
import torch
from models import Function, bnb_weight, error, exported, quantize
from torch import nn
from zoo import WEIGHT_ONLY, ZOO

import trtquant
from trtquant.backend.driverless import answering_device_queries
from trtquant.backend.torch_trt import torch_tensorrt
from trtquant.core.target import Target

X = torch.randn(4, 64, generator=torch.Generator().manual_seed(0)).half()
REFUSAL = "^fc: its weight is packed, and cannot be changed in place"
WRITES = {
    "method": lambda w: w.mul_(2),
    "data": lambda w: w.data.clamp_(-0.01, 0.01),
    "operator": lambda w: w.__iadd__(1),
    "item": lambda w: w.__setitem__(0, 0.0),
    "out": lambda w: torch.neg(w, out=w),
    "copy": lambda w: w.copy_(torch.ones(64, 64)),
    "init": nn.init.zeros_,
    "new data": lambda w: setattr(w, "data", torch.ones(64, 64).half()),
    "list": lambda w: torch._foreach_mul_([w], 2.0),
    "row": lambda w: w[0].zero_(),
    "transpose": lambda w: w.t().mul_(2),
    "view of a view": lambda w: w.view(-1)[::2].detach().fill_(1),
    "chunk": lambda w: w.chunk(2)[1].mul_(2),
    "no cast": lambda w: w.half().mul_(2),
}
COPIES = {
    "clone": lambda w: w.clone().mul_(2),
    "cast": lambda w: w.float().mul_(2).half(),
    "dequantize": lambda w: w.dequantize().mul_(2),
    "sum": lambda w: w.clone().add_(w[:]),
}


def writing(write, format="bitsandbytes NF4"):
    def forward(m, x):
        with torch.no_grad():
            write(m.fc.weight)
        return m.fc(x)

    model = ZOO[format].quantize(Function(lambda m, x: m.fc(x), fc=nn.Linear(64, 64).half()), X)
    model.function = forward
    return model


@pytest.mark.parametrize("write", WRITES)
def test_a_write_in_the_forward_is_refused(write):
    with pytest.raises(trtquant.TrtQuantError, match=REFUSAL):
        trtquant.lower(writing(WRITES[write]), (X,), target="sm120")


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("write", WRITES)
def test_a_write_to_a_prepared_model_is_refused(write, mode):
    prepared = trtquant.prepare(writing(None), target="sm120")
    with mode(), pytest.raises(trtquant.TrtQuantError, match=REFUSAL):
        WRITES[write](prepared.fc.weight)


@pytest.mark.parametrize("format", ["quanto int4", "comfy-kitchen FP8", "torchao int8", "ModelOpt FP8"])
def test_whatever_the_source(format):
    with pytest.raises(trtquant.TrtQuantError, match=REFUSAL):
        trtquant.lower(writing(WRITES["data"], format), (X,), target="sm120")


@pytest.mark.parametrize("write", ["method", "row"])
@pytest.mark.parametrize("path", ["compile", "stock", "strict export"])
def test_whatever_the_path(path, write):
    model = writing(WRITES[write])
    prepared = trtquant.prepare(model, target="sm120")
    call = {
        "compile": lambda: trtquant.compile(model, (X,), target="sm120", dryrun=True),
        "stock": lambda: torch_tensorrt.dynamo.compile(
            torch.export.export(prepared, (X,)), [X], dryrun=True, truncate_double=False
        ),
        "strict export": lambda: trtquant.lower(exported(prepared, X, strict=True), target="sm120"),
    }[path]
    with answering_device_queries(Target(120)), pytest.raises(trtquant.TrtQuantError, match=REFUSAL):
        call()


def test_an_embedding_that_renormalizes_its_rows_is_refused():
    model = writing(lambda w: nn.functional.embedding(torch.tensor([1]), w, max_norm=0.1))
    with pytest.raises(trtquant.TrtQuantError, match=REFUSAL):
        trtquant.lower(model, (X,), target="sm120")


@pytest.mark.parametrize("copy", COPIES)
@pytest.mark.slow
def test_a_copy_may_be_changed(copy):
    model = Function(lambda m, x: x @ COPIES[copy](m.fc.weight), fc=nn.Linear(64, 64).half())
    expected = 2 * X @ bnb_weight(quantize(model, "nf4").fc)
    assert error(trtquant.prepare(model, target="sm120")(X), expected) < WEIGHT_ONLY
    assert error(trtquant.lower(model, (X,), target="sm120").simulate(X), expected) < WEIGHT_ONLY

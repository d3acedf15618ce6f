"""A GPU that trtquant does not build for is refused before any work."""

import pytest
import torch
from models import mlp, quantize

import trtquant
from trtquant.core.target import Target


@pytest.mark.parametrize("call", [trtquant.lower, trtquant.build, trtquant.check, trtquant.compile])
@pytest.mark.parametrize("sm", [70, 87, 110])
def test_an_unknown_gpu_is_refused_before_the_model_is_read(monkeypatch, call, sm):
    monkeypatch.setattr(Target, "present", classmethod(lambda cls, device=None: cls(sm)))
    monkeypatch.setattr("trtquant.readers.read", lambda *args: pytest.fail("the model was read"))
    with pytest.raises(trtquant.TrtQuantError, match=f"GPU is sm{sm}, which trtquant does not build for"):
        call(quantize(mlp(), "nf4"), (torch.randn(4, 64).half(),))

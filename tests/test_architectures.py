"""transformers' real classes, small and with random weights, quantized as ``--quantize`` does it."""

import pytest
import torch
import transformers
from models import LIMITS, eager, error
from torch.export import Dim

import trtquant
from trtquant.cli import recipes
from trtquant.cli.job import Job
from trtquant.cli.sources import Source

SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT = {**SIZES, "vocab_size": 100, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
MODELS = {
    "gpt2": lambda: transformers.GPT2Model(transformers.GPT2Config(**TEXT)),
    "phi3": lambda: transformers.Phi3Model(transformers.Phi3Config(**TEXT)),
    "bert": lambda: transformers.BertModel(transformers.BertConfig(**TEXT)),
    "vit": lambda: transformers.ViTModel(transformers.ViTConfig(**SIZES, image_size=64)),
}


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["nvfp4", "fp8", "nf4"])
@pytest.mark.parametrize("name", MODELS)
def test_dynamic_fused_and_close_to_eager(name, recipe):
    x = torch.randn(3, 3, 64, 64).half() if name == "vit" else torch.randint(3, 100, (3, 9))
    sizes = {0: Dim("batch", min=1, max=4)} | ({} if name == "vit" else {1: Dim("length", min=1, max=32)})
    model = recipes.quantize(Source(MODELS[name]().half().eval(), (x,)), Job("a:b", quantize=recipe))
    lowered = trtquant.lower(model, (x,), dynamic_shapes=(sizes,), target="sm120")

    linear = [row for row in lowered.build().report.layers if row.weights and "patch" not in row.name]
    assert len(linear) >= 4
    assert {row.fused for row in linear} == {recipe != "nf4"}
    actual, expected = lowered.simulate(x[:2]), eager(model, x[:2])
    assert error(actual.last_hidden_state, expected.last_hidden_state) < LIMITS[recipe]


def test_a_quantizer_that_calibration_does_not_reach_is_disabled(caplog):
    x, model = torch.randint(3, 100, (3, 9)), MODELS["bert"]().eval()
    model.spare = torch.nn.Linear(16, 16)
    with caplog.at_level("INFO", "trtquant.progress"):
        model = recipes.quantize(Source(model, (x,)), Job("a:b", quantize="fp8"))
    assert "did not reach: spare.input_quantizer" in caplog.text
    assert trtquant.inspect(model, target="sm120").layers[-1].input_format is None

"""A tensor that the checkpoint lacks stays on the meta device, and the model refuses to run with it."""

import pytest
import torch
from models import Function, eager, error, linear4bit
from safetensors.torch import save_file
from torch import nn

import trtquant


@pytest.mark.filterwarnings("ignore:table is on the meta device")
@pytest.mark.parametrize("is_buffer", [True, False])
def test_a_model_runs_only_once_its_meta_tensor_is_computed(is_buffer, tmp_path):
    x, table, layer = torch.randn(4, 64), torch.randn(64, 8), linear4bit(nn.Linear(64, 64))
    save_file({f"fc.{key}": value for key, value in layer.state_dict().items()}, file := tmp_path / "m.sft")
    with torch.device("meta"):
        model = Function(lambda m, x: m.fc(x) @ m.table.cos(), fc=nn.Linear(64, 64), table=torch.ones(64, 8))
    if is_buffer:
        model.register_buffer("table", vars(model).pop("table"), persistent=False)
    trtquant.load(file, into=model)

    with pytest.raises(trtquant.TrtQuantError, match=r"^table is on the meta device"):
        model(x)
    model.table = table
    assert (
        error(trtquant.lower(model, (x,), target="sm120").simulate(x), eager(layer, x) @ table.cos()) < 1e-5
    )

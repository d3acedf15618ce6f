import diffusers
import pytest
from denoisers import unet
from small_blocks import Block, Stack, stack
from torch import nn
from transformers_zoo import MODELS

from trtquant import TrtQuantError
from trtquant.blocks.finding import find


def names(model, selectors=None):
    return list(find(model, selectors))


@pytest.mark.parametrize("name", ["flux", "wan_vace", "z_image", "minimax_h3", "t5", "qwen3", "plain"])
@pytest.mark.parametrize("is_declared", [True, False])
def test_the_blocks_of_real_models(name, is_declared):
    model = MODELS[name].make()
    for module in () if is_declared else model.modules():
        module._repeated_blocks = module._no_split_modules = None
    assert set(find(model, None).values()) == set(MODELS[name].blocks(model))


def test_declared_names_of_single_modules_and_of_holders_are_passed_over():
    model = unet()
    model._repeated_blocks = None
    assert "CrossAttnUpBlock2D" in model._no_split_modules
    found = {type(block) for block in find(model, None).values()}
    assert found == {diffusers.models.attention.BasicTransformerBlock, diffusers.models.resnet.ResnetBlock2D}
    model = nn.Sequential(nn.Embedding(1000, 64), stack(depth=1))
    model._no_split_modules = ["Embedding", "Block"]
    assert names(model) == ["1.layers.0"]


def test_lists_of_stages_and_sequentials():
    assert names(Stack(stack(), stack())) == [f"layers.{i}.layers.{j}" for i in (0, 1) for j in (0, 1)]
    assert names(nn.Sequential(Block(), nn.ReLU(), Block())) == ["0", "2"]
    with pytest.raises(TrtQuantError, match=r"Block declares no repeated blocks.*blocks="):
        names(Block())


@pytest.mark.parametrize("selectors", [Block, [Block], "Block", "layers", "layers.*", ["layers.0", "*.1"]])
def test_blocks_by_class_or_name(selectors):
    assert names(stack(), selectors) == ["layers.0", "layers.1"]

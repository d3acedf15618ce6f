"""A plan is never used for a block that computes something else."""

import copy
import sys
from types import MethodType

import pytest
import torch
from models import LIMITS, eager, error, quantize
from small_blocks import Block, Stack, assert_same, plans, simulated, stack, tokens
from torch import nn

import trtquant

FACTOR = 1.0


class Varied(Block):
    def __init__(self):
        super().__init__()
        self.factor, self.count, self.gated, self.function, self.norm = (
            0.5,
            2,
            False,
            torch.relu,
            nn.Identity(),
        )
        self.helper = Helper()

    def forward(self, x):
        y = self.helper.apply(self.function(self.branch(self.norm(x)))) * self.factor * self.count * FACTOR
        return x + nn.functional.silu(y.tanh() if self.gated else y)


class Helper:
    def apply(self, x):
        return x


def doubled(self, x):
    return 2 * x


def hook(block):
    block.up.register_forward_hook(lambda module, args, y: 2 * y)


CHANGES = {
    "a float": lambda block: setattr(block, "factor", 1.5),
    "an integer": lambda block: setattr(block, "count", 3),
    "a flag": lambda block: setattr(block, "gated", True),
    "a function": lambda block: setattr(block, "function", torch.sin),
    "a module": lambda block: setattr(block, "norm", nn.Tanh()),
    "no bias": lambda block: setattr(block.up, "bias", None),
    "a hook": hook,
    "a pre-hook": lambda block: block.down.register_forward_pre_hook(lambda module, args: -args[0]),
    "a pre-hook with keywords": lambda block: block.down.register_forward_pre_hook(
        lambda module, args, kwargs: ((-args[0],), kwargs), with_kwargs=True
    ),
    "a method": lambda block: setattr(block, "branch", MethodType(doubled, block)),
    "a helper's method": lambda block: setattr(block.helper, "apply", lambda x: 3 * x),
    "a layer's forward": lambda block: setattr(block.up, "forward", MethodType(doubled, block.up)),
    "its forward": lambda block: setattr(block, "forward", MethodType(doubled, block)),
}
PATCHES = {
    "a global": (sys.modules[__name__], "FACTOR", 3.0),
    "the class's forward": (Varied, "forward", doubled),
    "a base class's method": (Block, "branch", doubled),
    "a new override": (Varied, "branch", doubled),
    "a helper class's method": (Helper, "apply", doubled),
    "a layer class's forward": (nn.Identity, "forward", doubled),
    "a function of PyTorch": (nn.functional, "silu", torch.cos),
}


def quick(cases, *names):
    return [name if name in names else pytest.param(name, marks=pytest.mark.slow) for name in cases]


@pytest.mark.parametrize("change", quick(CHANGES, "a float", "a hook"))
def test_blocks_of_one_class_that_differ(change):
    model, x = stack(Varied, 3), tokens()
    CHANGES[change](model.layers[1])
    assert_same(fast := simulated(model), model, x)
    assert {plan.blocks for plan in plans(fast)} == {("layers.0", "layers.2"), ("layers.1",)}


@pytest.mark.parametrize("change", quick(CHANGES, "a hook"))
def test_a_block_that_changes_between_two_calls(change):
    model, x = stack(Varied), tokens()
    fast = simulated(copy.deepcopy(model))
    assert_same(fast, model, x)
    for one in (model, fast):
        CHANGES[change](one.layers[1])
    assert_same(fast, model, x)
    assert {plan.blocks for plan in plans(fast)} == {("layers.0", "layers.1"), ("layers.1",)}


@pytest.mark.parametrize("patch", quick(PATCHES, "a global"))
def test_code_that_changes_between_two_calls(patch, monkeypatch):
    model, x = stack(Varied), tokens()
    assert_same(fast := simulated(model), model, x)
    with monkeypatch.context() as patching:
        patching.setattr(*PATCHES[patch])
        assert_same(fast, model, x)
        assert_same(simulated(model), model, x)  # The cache has the first plan by now.
    assert_same(fast, model, x)
    assert len(plans(fast)) == 2


@pytest.mark.slow
def test_a_hook_for_all_modules():
    model, x = stack(), tokens()
    assert_same(fast := simulated(model), model, x)
    with nn.modules.module.register_module_forward_hook(lambda m, _, y: 2 * y if type(m) is nn.Linear else y):
        assert_same(fast, model, x)
    assert_same(fast, model, x)


@pytest.mark.slow
def test_a_method_that_is_added_between_two_classes():
    class Middle(Block):
        pass

    class Derived(Middle):
        def branch(self, x):
            return -super().branch(x)

    model, x = stack(Derived), tokens()
    assert_same(fast := simulated(model), model, x)
    Middle.branch = doubled
    assert_same(fast, model, x)


def test_new_values_are_only_other_inputs():
    model, x = stack(), tokens()
    fast = simulated(copy.deepcopy(model))
    assert_same(fast, model, x)
    weight = torch.randn(64, 64)
    for one in (model, fast):
        one.layers[0].up.bias.data.add_(1)
        one.layers[1].up.weight = nn.Parameter(weight.clone(), requires_grad=False)
        one.layers[1].down.weight.data = weight.clone()
    assert_same(fast, model, x)
    assert len(plans(fast)) == 1


@pytest.mark.slow
def test_a_weight_that_is_given_another_layout_or_shape_through_data():
    model, x = Stack(Block()), tokens()
    fast = simulated(copy.deepcopy(model))
    assert_same(fast, model, x)
    for name, value in (("weight", torch.randn(64, 64).t()), ("bias", torch.ones(1))):
        for one in (model, fast):
            getattr(one.layers[0].up, name).data = value
        assert_same(fast, model, x)


@pytest.mark.slow
def test_blocks_that_differ_by_a_format_or_a_dense_layer():
    model, x = stack(depth=5), tokens()
    for block, format in zip(model.layers, ("nf4", "nf4", "nf4", "nf4-nested"), strict=False):
        dense = block.down
        quantize(block, format)
        block.down = dense if block is model.layers[2] else block.down
    assert_same(fast := simulated(model), model, x)
    assert [len(plan.blocks) for plan in plans(fast)] == [2, 1, 1, 1]
    names = [row.name for row in trtquant.inspect(fast).layers]
    assert len(names) == 7
    assert "layers.2.down" not in names


@pytest.mark.parametrize("format", quick(["fp8", "nvfp4", "nf4"], "fp8"))
def test_two_checkpoints_share_their_plans_and_give_their_own_results(format, tmp_path):
    x, results = tokens(), []
    for size in (1, 20):  # Their calibrated scales differ too.
        model = quantize(stack(), format, x * size)
        fast = simulated(model, cache=tmp_path)
        results.append(fast(x * size))
        assert error(results[-1] - x * size, eager(model, x * size) - x * size) < LIMITS[format] / 4
        assert [plan.built for plan in plans(fast)] == [size == 1]


@pytest.mark.slow
def test_nvfp4_layers_quantize_an_input_once_only_if_their_scales_are_equal():
    class Gated(Block):
        def branch(self, x):
            return self.up(x) * self.down(x)

    model = quantize(stack(Gated), "nvfp4", x := tokens())
    model.layers[1].up.input_quantizer.amax = model.layers[1].up.input_quantizer.amax / 3
    fast = simulated(model)
    assert error(fast(x) - x, eager(model, x) - x) < LIMITS["nvfp4"] / 4
    shared, separate = plans(fast)
    assert shared.kernels < separate.kernels


@pytest.mark.slow
def test_a_function_whose_code_dynamo_does_not_show():
    def block_with(factor):
        @torch.compiler.allow_in_graph
        def hidden(x):
            return x * factor

        block = Varied()
        block.function = hidden
        return block

    model = Stack(block_with(2), block_with(3), block_with(2))
    assert_same(fast := simulated(model), model, tokens())
    assert len(plans(fast)) == 2


@pytest.mark.slow
def test_constants_inside_the_forward():
    class Constant(Block):
        def forward(self, x):
            return self.branch(x) * torch.tensor(self.values).repeat(32)

    model = stack(Constant)
    model.layers[0].values, model.layers[1].values = [1.0, 2.0], [2.0, 1.0]
    assert_same(simulated(model), model, tokens())


def test_another_target_or_version_has_plans_of_its_own(tmp_path, monkeypatch):
    def is_built(target="sm120"):
        return plans(trtquant.compile_blocks(stack(), tokens(), target=target, cache=tmp_path))[0].built

    assert [is_built(), is_built(), is_built("sm89")] == [True, False, True]
    monkeypatch.setattr("trtquant.blocks.key.VERSION", "99.0")
    assert is_built()

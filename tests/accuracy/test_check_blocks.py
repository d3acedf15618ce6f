"""``check`` on a model from ``compile_blocks``. Most tests share the plans of one small kind of block."""

import copy
import json
import warnings
import weakref
from pathlib import Path

import pytest
import torch
from faults import Fault
from models import tiny_llama
from torch import nn
from zoo import ZOO

import trtquant
from trtquant.accuracy.block_checks import BlockChecks
from trtquant.blocks import first_call
from trtquant.blocks.model import BlockModel
from trtquant.converters.lowerings import linear
from trtquant.core.errors import BuildError, InputError
from trtquant.core.target import Target
from trtquant.testing import assert_matches_eager

pytestmark = pytest.mark.slow

WIDTH = 64
X = torch.randn(2, 12, WIDTH, generator=torch.Generator().manual_seed(0))
FORMATS = {
    "fp8": "ModelOpt FP8",
    "int8": "ModelOpt INT8",
    "nvfp4": "ModelOpt NVFP4",
    "nf4": "bitsandbytes NF4",
}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def branch(self, x):
        return self.down(nn.functional.gelu(self.up(self.norm(x))))

    def forward(self, x):
        return x + self.branch(x)


class Stack(nn.Module):
    def __init__(self, block=Block, depth=3):
        super().__init__()
        self.stack = nn.ModuleList(block() for _ in range(depth))

    def forward(self, x, *rest):
        for block in self.stack:
            x = block(x, *rest)
        return x


def made(format=None, dtype=torch.float32):
    model = Stack().to(dtype).eval()
    return model if format is None else ZOO[FORMATS[format]].quantize(model, X.to(dtype))


def compiled(model, **options):
    return trtquant.compile_blocks(model, target="sm120", simulate=True, self_check=False, **options)


def failed(rows):
    return sorted(row.name for row in rows if not row.passed)


def scaled(layer, index, factor):
    """Changes a scale in `fast` and not in the source. The last buffer is the input's, after the weight's."""
    name, old = list(layer.packed_weight.named_buffers())[index]
    setattr(layer.packed_weight, name, (old.view(torch.float32) * factor).view(old.dtype))


@pytest.mark.parametrize(
    ("format", "dtype"),
    [
        (None, torch.float32),
        (None, torch.bfloat16),
        ("fp8", torch.float32),
        ("fp8", torch.float16),
        ("int8", torch.float32),
        ("int8", torch.bfloat16),
        ("nvfp4", torch.float32),
        ("nvfp4", torch.bfloat16),
        ("nf4", torch.float32),
        ("nf4", torch.float16),
    ],
)
def test_a_right_model_passes_and_swapped_blocks_are_named(format, dtype):
    fast, x = compiled(made(format, dtype)), X.to(dtype)
    result = assert_matches_eager(fast, (x,))
    assert (result.ran_on, result.reference, result.model) == ("simulator", "eager", "Stack")
    assert sorted(row.name for row in result.blocks) == ["stack.0", "stack.1", "stack.2"]
    assert len(result.layers) == (6 if format else 0)
    assert [plan.blocks for plan in result.plans] == [("stack.0", "stack.1", "stack.2")]

    first, last = fast.stack[0], fast.stack[2]
    first.down, last.down = last.down, first.down
    result = trtquant.check(fast, (x,), reference="eager")
    assert failed(result.blocks) == ["stack.0", "stack.2"]
    assert result.failures[0].startswith("Block stack.0 (usual, result): relative_l2 is")


@pytest.mark.parametrize("format", ["fp8", "int8", "nvfp4"])
def test_a_wrong_scale_is_named_by_its_layer_and_its_block(format):
    fast = compiled(made(format, torch.bfloat16))
    scaled(fast.stack[1].down, -2, 1.1)
    scaled(fast.stack[2].up, -1, 0.25)
    result = trtquant.check(fast, (X.bfloat16(),))
    assert failed(result.layers) == ["stack.1.down", "stack.2.up"]
    assert failed(result.blocks) == ["stack.1", "stack.2"]


def test_a_wrong_lowering_is_found_in_every_layer(monkeypatch, tmp_path):
    model = made("nvfp4")
    Fault("", linear.emit_linear, "products[0][1]]", "products[0][1], 1.1]").plant(monkeypatch)
    result = trtquant.check(compiled(model, cache=tmp_path), (X,), reference="eager")
    assert [row.relative_l2 for row in result.layers] == pytest.approx([0.1] * 6, abs=0.02)
    assert len(failed(result.layers)) == 6


def test_a_large_residual_stream_hides_no_fault():
    fast, x = compiled(made()), X * 1000
    assert_matches_eager(fast, (x,))
    layer = fast.stack[1].down
    layer.weight, layer.bias = nn.Parameter(layer.weight * 1.1), nn.Parameter(layer.bias * 1.1)
    result = trtquant.check(fast, (x,))
    assert (failed(result.outputs), failed(result.blocks)) == ([], ["stack.1"])
    assert result.blocks[0].relative_l2 == pytest.approx(0.1, rel=0.01)
    assert trtquant.check(fast, (x,), limits={"block": 0.11}).passed
    assert failed(trtquant.check(fast, (x,), limits={"block": 0.09}).blocks) == ["stack.1"]


class Cache:
    def __init__(self):
        self.keys, self.count = [], 0


class Writing(Block):
    """Writes to its input, to a cache object and to a buffer, and returns nothing."""

    def __init__(self):
        super().__init__()
        self.key, self.stride = nn.Linear(WIDTH, WIDTH), 1
        self.register_buffer("seen", torch.ones(WIDTH))

    def forward(self, x, cache):
        cache.keys, cache.count = [self.key(x)], self.stride
        x += self.branch(x) * self.seen
        self.seen += 1


class Twice(Stack):
    def forward(self, x, cache):
        for block in (*self.stack, self.stack[0]):
            block(x, cache)
        return x


def test_what_a_block_writes_is_compared_and_nothing_of_the_users_changes():
    model, x, cache = Twice(Writing, 2).eval(), X.clone(), Cache()
    fast, state = compiled(model), copy.deepcopy(model.state_dict())
    result = assert_matches_eager(fast, (x, cache))
    assert {row.name: row.calls for row in result.blocks} == {"stack.0": 2, "stack.1": 1}
    assert (torch.equal(x, X), vars(cache)) == (True, vars(Cache()))
    for one in (model, fast):
        torch.testing.assert_close(one.state_dict(), state, rtol=0, atol=0)
        assert not any(block._forward_hooks or block._forward_pre_hooks for block in one.stack)

    fast.stack[0].key.weight = nn.Parameter(fast.stack[0].key.weight * 1.1)
    fast.stack[1].up = fast.stack[0].up
    fast.stack[1].register_forward_hook(lambda _, args, result: vars(args[1]).update(count=2))
    result = trtquant.check(fast, (x, cache))
    assert result.failures[0].startswith("Block stack.0 (usual, cache.keys[0]): relative_l2 is")
    assert result.failures[1].startswith("Block stack.1 (usual, x): relative_l2 is")
    assert result.blocks[0].problem == "it is 2, but in the reference it is 1"


def test_only_one_blocks_arguments_are_held_at_a_time(monkeypatch):
    held, counts, visit = [], [], BlockChecks._visit

    def counting(self, name, sample, model, earlier, saved, done):
        held.append(weakref.ref(saved[0][0]))
        counts.append(sum(reference() is not None for reference in held))
        visit(self, name, sample, model, earlier, saved, done)

    monkeypatch.setattr(BlockChecks, "_visit", counting)
    assert_matches_eager(compiled(made()), (X,))
    assert counts == [1, 1, 1]


def test_a_language_model_with_inferred_inputs_a_kv_cache_and_collected_outputs():
    model = tiny_llama(torch.float32)
    model.config.output_hidden_states = True
    result = assert_matches_eager(compiled(model), tokens=6, batch=2)
    assert [row.name for row in result.outputs] == ["logits", *(f"hidden_states[{i}]" for i in range(3))]
    assert (result.outputs[0].shape, result.outputs[0].top1) == ((2, 6, 300), 1)
    assert max(row.relative_l2 for row in (*result.outputs, *result.blocks)) < 1e-4


def test_a_model_built_ahead_of_time_is_checked_as_it_is_now(monkeypatch):
    monkeypatch.setattr(Target, "present", lambda device=None: None)
    fast = trtquant.compile_blocks(made("fp8"), (X,), target="sm120", self_check=False)
    scaled(fast.stack[1].down, -2, 1.1)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*called none of its blocks")
        result = trtquant.check(fast, (X,), target="rtx5090")
    assert (result.ran_on, failed(result.blocks)) == ("simulator", ["stack.1"])
    assert "This machine has no sm120 GPU, so the blocks ran on the simulator." in result.notes
    assert [plan.built for plan in result.plans] == [False]
    with pytest.raises(InputError, match="needs a GPU"):
        fast(X)


def test_with_a_gpu_the_engines_run_and_a_mismatch_is_a_failure(simulated_gpu, monkeypatch, tmp_path):
    model = made("fp8")
    monkeypatch.setattr(first_call, "compare", lambda *_: pytest.fail("It would end the check."))
    fast = trtquant.compile_blocks(model, cache=tmp_path / "plans", self_check=False, offload=1 << 20)
    scaled(fast.stack[1].down, -2, 1.1)
    result = trtquant.check(fast, (X,), reference="eager")
    assert (result.ran_on, failed(result.blocks)) == ("engine", ["stack.1"])
    assert ("start",) in simulated_gpu.log
    assert BlockModel.of(fast).router.backend.verify
    assert not BlockModel.of(fast).placement.notes()  # The weights were not placed a second time.


def test_samples_baselines_and_the_result_as_data(tmp_path):
    fast, samples, path = compiled(made("nf4")), [{"x": X}, {"x": X[:, :5]}], tmp_path / "base.json"
    result = assert_matches_eager(fast, (X,), samples=samples)
    assert [row.shape for row in result.outputs] == [(2, 12, WIDTH), (2, 5, WIDTH)]
    assert [row["calls"] for row in result.to_dict()["blocks"]] == [2, 2, 2]
    assert all(word in str(result) for word in ("simulated blocks", "worst result", "stack.2"))
    result.save_baseline(path)
    assert_matches_eager(fast, (X,), samples=samples, baseline=path)

    layer = fast.stack[1].norm
    layer.weight = nn.Parameter(layer.weight * 1.0005)
    assert_matches_eager(fast, (X,), samples=samples)
    result = trtquant.check(fast, (X,), samples=samples, baseline=path)
    assert failed(result.blocks) == ["stack.1"]
    assert result.failures[0].startswith("Block stack.1: relative_l2 went from")


@pytest.mark.parametrize(("reference", "options"), [("dequantized", {}), ("eager", {"requantize": "fp8"})])
def test_another_reference_or_format(reference, options):
    fast = compiled(made("nf4", torch.bfloat16), **options)
    result = assert_matches_eager(fast, (X.bfloat16(),), reference=reference, **options)
    assert (result.reference, len(result.blocks), len(result.layers)) == (reference, 3, 6)


def test_a_model_whose_own_code_quantizes_its_inputs():
    model = ZOO["comfy-kitchen FP8, from_float"].quantize(made(dtype=torch.float16), X.half())
    assert len(assert_matches_eager(compiled(model), (X.half(),), reference="eager").layers) == 6


def test_a_source_whose_forward_is_wrapped():
    model = made()
    inner = model.forward
    model.forward = lambda x: inner(x) * 2
    assert len(assert_matches_eager(compiled(model), (X,)).blocks) == 3


class Untraceable(Block):
    def forward(self, x):
        return x + self.branch(x) if x.sum() > 1e9 else x + 2 * self.branch(x)


class Skipping(Stack):
    def forward(self, x):
        return self.stack[0](x)


def test_a_block_that_no_plan_ran_for_is_said_so():
    model = Skipping(Untraceable).eval()
    with pytest.raises(BuildError, match=r"stack\.0: Dynamo cannot trace it"):
        trtquant.check(compiled(model), (X,))
    with pytest.warns(UserWarning, match="run in PyTorch"):
        notes = assert_matches_eager(compiled(model, fallback=True), (X,)).notes
    assert "stack.1, stack.2: not called with these inputs, so untested." in notes
    assert "stack.0: left to PyTorch, so no plan was tested." in notes


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "sm89"}, r"--target \(target=\) differs from what compile_blocks was given"),
        ({"requantize": "int8"}, "differs from what compile_blocks was given"),
        ({"engine": "engine"}, "engine= is for a whole model"),
        ({"dynamic_shapes": [{0: torch.export.Dim.AUTO}]}, "blocks take any size"),
        ({"kwargs": {"y": X}}, 'the model fails on "usual"'),
    ],
)
def test_what_does_not_fit_the_model_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        trtquant.check(compiled(made()), (X,), **options)


def test_the_limit_for_blocks_needs_blocks():
    with pytest.raises(InputError, match="the limit block is for a model from compile_blocks"):
        trtquant.check(made(), (X,), target="sm120", limits={"block": 0.1})


def test_adapters_are_refused_while_they_are_set():
    fast = compiled(made())
    matrices = {
        "stack.0.up.lora_A.weight": torch.ones(2, WIDTH),
        "stack.0.up.lora_B.weight": torch.ones(WIDTH, 2),
    }
    trtquant.set_lora(fast, matrices, alpha=2)
    with pytest.raises(InputError, match=r"LoRA adapters set.*set_lora\(model, None\)"):
        trtquant.check(fast, (X,))
    trtquant.set_lora(fast, None)
    assert_matches_eager(fast, (X,))


@pytest.mark.usefixtures("workplace")
def test_on_the_command_line(run):
    line = "check sources.py:dense --blocks --quantize nf4 --target sm120 --input 2..4..6x64"
    status, out, err = run(f"{line} --cache plans --json --html page.html")
    assert status == 0, err or out
    data = json.loads(out)
    assert [row["shape"] for row in data["outputs"]] == [[4, 64], [2, 64], [6, 64]]
    assert sorted((row["name"], row["calls"]) for row in data["blocks"]) == [("0", 3), ("2", 3)]
    assert sorted(row["name"] for row in data["layers"]) == ["0", "2"]
    assert list(Path("plans").glob("*.trtquant"))
    page = Path("page.html").read_text()
    assert all(part in page for part in ("<title>sources.py:dense: Passed", "<h2>Blocks", "<h2>Plans"))

"""Blocks on a GPU, with the simulator in the place of each plan."""

import warnings
from unittest.mock import patch

import pytest
import torch
from models import LIMITS, eager, error, quantize
from small_blocks import assert_same, stack, tokens

import trtquant
from trtquant import TrtQuantError
from trtquant.blocks import first_call
from trtquant.runtime import buffers


@pytest.fixture
def comparisons(monkeypatch):
    blocks, compare = [], first_call.compare
    monkeypatch.setattr(first_call, "compare", lambda *args: blocks.append(args[0]) or compare(*args))
    return blocks


def damage(gpu, change):
    """Makes the GPU read a changed copy of the first weight that it is given."""

    class Faulty(gpu.context):
        victim = None

        def bind(self, name, memory):
            if memory is not None and memory.numel() == 64 * 64 and self.victim in (None, name):
                self.victim, memory = name, buffers.bindable(change(memory), memory.device)
            super().bind(name, memory)

    gpu.context = Faulty


def test_each_plan_is_compared_once_for_each_gpu(simulated_gpu, comparisons, tmp_path, monkeypatch):
    model = stack(depth=3)
    for _ in range(2):
        assert_same(trtquant.compile_blocks(model, cache=tmp_path), model, tokens())
    assert comparisons == ["layers.0"]
    monkeypatch.setattr(first_call, "gpu_name", lambda device: "Another GPU")
    trtquant.compile_blocks(model, cache=tmp_path)(tokens())
    assert comparisons == ["layers.0"] * 2


@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "format", ["fp8", *(pytest.param(f, marks=pytest.mark.slow) for f in ("nvfp4", "nf4"))]
)
def test_a_right_engine_passes(format, dtype, simulated_gpu, comparisons, tmp_path):
    x = tokens(20).to(dtype)
    model = quantize(stack().to(dtype), format, x)
    assert error(trtquant.compile_blocks(model, cache=tmp_path)(x), eager(model, x)) < LIMITS[format]
    assert comparisons == ["layers.0"]


@pytest.mark.parametrize("change", [lambda w: w * 1.2, lambda w: w.roll(1), lambda w: w * torch.nan])
def test_a_mismatch_is_an_error_at_every_call(change, simulated_gpu, tmp_path):
    damage(simulated_gpu, change)
    fast = trtquant.compile_blocks(stack(), cache=tmp_path, fallback=True)
    for _ in range(2):
        with pytest.raises(TrtQuantError, match=r"layers.0: .*differs from PyTorch.*verify=False"):
            fast(tokens())
    assert trtquant.compile_blocks(stack(), cache=tmp_path, verify=False)(tokens()).shape == (1, 5, 64)


def test_a_call_that_shows_nothing_does_not_count(simulated_gpu, tmp_path):
    damage(simulated_gpu, lambda w: w.roll(1))
    fast = trtquant.compile_blocks(stack(depth=1), cache=tmp_path)
    fast(tokens() * torch.nan)
    with pytest.raises(TrtQuantError, match="differs from PyTorch"):
        fast(tokens())


def test_noise_that_overflows_excuses_no_other_row():
    expected = torch.randn(8, 64)
    noisy = expected.clone().index_fill_(0, torch.tensor([3]), torch.inf)
    assert first_call._problem(2 * expected, expected, noisy)
    assert not first_call._problem(expected, expected, noisy)


def test_a_reference_that_runs_out_of_memory_is_a_warning(simulated_gpu, comparisons, tmp_path):
    def run(*args):
        raise torch.OutOfMemoryError

    model = stack()
    with patch.object(first_call._Noisy, "run", run), pytest.warns(UserWarning, match="was not compared"):
        assert_same(trtquant.compile_blocks(model, cache=tmp_path), model, tokens())
    assert_same(trtquant.compile_blocks(model, cache=tmp_path), model, tokens())
    assert len(comparisons) == 2


@pytest.mark.parametrize(
    "format", ["fp8", *(pytest.param(f, marks=pytest.mark.slow) for f in ("nvfp4", "nf4"))]
)
def test_torch_compile_with_the_tensorrt_backend(format, simulated_gpu, tmp_path, monkeypatch):
    monkeypatch.setenv("TRTQUANT_CACHE", str(tmp_path))
    torch.compiler.reset()
    model = quantize(stack(depth=1), format, tokens())
    compiled = torch.compile(trtquant.prepare(model), backend="tensorrt", options={"min_block_size": 1})
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*ignored")
        for x in (tokens(5), tokens(9), tokens(30)):
            assert error(compiled(x) - x, eager(model, x) - x) < LIMITS[format] / 4
    assert len(simulated_gpu.networks) == 2  # Dynamo makes a size dynamic when it first changes.
    assert all(lowered._definition.constant_bytes < 1000 for lowered in simulated_gpu.networks.values())
    with pytest.warns(UserWarning, match="workspace_size: ignored"):
        torch.compile(trtquant.prepare(model), backend="tensorrt", options={"workspace_size": 1})(tokens(5))

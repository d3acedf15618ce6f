"""Loading and unloading an engine: weight streaming, the runtime cache and CUDA graphs."""

import copy
import gc
import json
import os
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from models import LIMITS, eager, error, mlp, quantize

import trtquant
from trtquant.core.errors import RunError
from trtquant.runtime import kernel_cache, loading
from trtquant.runtime.loading import budget_for

X, GB = torch.randn(4, 64, generator=torch.Generator().manual_seed(0)).half(), 1 << 30


@pytest.fixture(scope="module")
def built():
    lowered = trtquant.lower(model := quantize(mlp(), "nf4"), (X,), target="sm120")
    return eager(model, X), lowered, {flag: lowered.build(weight_streaming=flag) for flag in (False, True)}


@pytest.fixture
def gpu(built, simulated_gpu):
    """With fresh copies of the two engines, and ``runs`` to call one and compare its result."""
    expected, lowered, engines = built
    simulated_gpu.networks |= {engine._manifest.plan_sha256: lowered for engine in engines.values()}
    simulated_gpu.engine, simulated_gpu.streaming = map(copy.deepcopy, engines.values())
    simulated_gpu.runs = lambda engine: error(engine(X), expected) < LIMITS["nf4"]
    yield simulated_gpu
    for name in ("engine", "streaming"):
        vars(simulated_gpu).pop(name).unload()


def test_unloading_frees_the_plan_once_and_a_call_loads_it_again(gpu):
    gpu.engine.configure(runtime_cache=False)
    module = gpu.engine.as_module()
    assert gpu.runs(module)
    other = copy.deepcopy(gpu.engine)
    gpu.engine.unload()
    gpu.engine.unload()
    assert gpu.log == [("start",), ("close",)]
    assert gpu.runs(module)
    assert gpu.runs(other)
    del other
    gc.collect()
    assert gpu.log[2:] == [("start",), ("start",), ("close",)]


def test_the_builder_makes_another_plan_for_streaming_and_keeps_it_packed(built):
    plain, streaming = built[2].values()
    assert plain.plan != streaming.plan
    assert (streaming.report.layers, streaming.report.weight_bytes) == (
        plain.report.layers,
        plain.report.weight_bytes,
    )
    assert ("streamed" in str(plain.report), "streamed" in str(streaming.report)) == (False, True)


@pytest.mark.parametrize(
    ("weights", "scratch", "free", "asked", "budget"),
    [
        (6, 1, 20, None, 6),
        (30, 2, 20, None, 16),
        (30, 2, 2, None, 0),
        (30, 1, 4, None, 2.5),
        (6, 1, 20, 2, 2),
        (6, 1, 2, 9, 6),
    ],
)
def test_the_budget_for_weights(weights, scratch, free, asked, budget):
    assert budget_for(weights * GB, scratch * GB, free * GB, asked and asked * GB) == budget * GB


def test_a_plan_larger_than_the_gpu_streams_the_rest_and_says_so(gpu, caplog):
    gpu.streamable, gpu.scratch, gpu.free = 30 * GB, 2 * GB, 20 * GB
    gpu.streaming.configure(runtime_cache=False)
    assert gpu.runs(gpu.streaming)
    assert gpu.log == [("budget", 0), ("budget", 16 * GB), ("start",)]
    assert "15.0 GB of the weights do not fit" in caplog.text
    gpu.streaming.configure(cuda_graphs=True, weight_budget=4e9)
    with pytest.raises(trtquant.TrtQuantError, match="which a CUDA graph cannot do"):
        gpu.streaming(X)
    assert gpu.log[-2:] == [("budget", 0), ("close",)]


@pytest.mark.parametrize("budget", [-1, "4GB", True, float("nan")])
def test_a_budget_that_cannot_hold(gpu, budget):
    with pytest.raises(trtquant.TrtQuantError, match="Give a number of bytes"):
        gpu.streaming.configure(weight_budget=budget)
    with pytest.raises(trtquant.TrtQuantError, match="needs an engine built with --weight-streaming"):
        gpu.engine.configure(weight_budget=0)


def test_a_budget_is_never_ignored(gpu):
    gpu.streaming.configure(weight_budget=0)
    with pytest.raises(trtquant.TrtQuantError, match="can stream none"):
        gpu.streaming(X)


def test_a_failed_capture_keeps_tensorrts_message(monkeypatch):
    @contextmanager
    def capturing(graph, **options):
        try:
            yield
        finally:
            raise RuntimeError("the capture was invalidated")

    def enqueue():
        raise RunError("TensorRT's reason")

    for name, value in {"graph": capturing, "CUDAGraph": object, "current_stream": object}.items():
        monkeypatch.setattr(torch.cuda, name, value)
    with pytest.raises(trtquant.TrtQuantError, match=r"TensorRT's reason.*Leave out cuda_graphs"):
        loading._captured(enqueue)


def test_tensorrt_rtx_captures_its_own_graphs(gpu):
    gpu.engine.configure(cuda_graphs=True, runtime_cache=False)
    assert gpu.runs(gpu.engine)
    assert gpu.runs(gpu.engine)
    assert gpu.log == [("graphs",), ("start",)]


@pytest.mark.parametrize("is_default", [True, False])
def test_kernels_are_saved_after_loading_and_at_unloading(gpu, tmp_path, is_default, caplog):
    gpu.engine.configure(runtime_cache=is_default or tmp_path / "mine")
    assert gpu.runs(gpu.engine)
    (file,) = (path for path in tmp_path.rglob("*") if path.is_file())
    assert (file.parent.name == "kernels", file.read_bytes()) == (is_default, b"compiled")
    gpu.engine.unload()
    assert gpu.runs(gpu.engine)
    assert (gpu.log[-2:], caplog.text) == ([("cache", b"compiled+"), ("start",)], "")
    gpu.engine.unload()
    file.write_bytes(b"damaged")
    assert gpu.runs(gpu.engine)
    assert (file.read_bytes(), "will be replaced" in caplog.text) == (b"compiled", True)


def test_the_default_cache_drops_its_oldest_files_and_never_stops_a_run(gpu, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(kernel_cache, "SIZE_LIMIT", 120)
    (directory := tmp_path / "kernels").mkdir()
    for age, name in enumerate(("new.kernels", "old.kernels", "notes.txt")):
        (directory / name).write_bytes(bytes(100))
        os.utime(directory / name, (1000 - age, 1000 - age))
    assert gpu.runs(gpu.engine)
    assert [(directory / name).exists() for name in ("new.kernels", "old.kernels", "notes.txt")] == [
        True,
        False,
        True,
    ]
    monkeypatch.setattr(kernel_cache, "default_directory", lambda: directory / "notes.txt" / "kernels")
    assert gpu.runs(gpu.streaming)
    assert "The compiled kernels were not saved" in caplog.text


@pytest.mark.slow
def test_the_command_line_records_weight_streaming(workplace, run):
    assert (
        run("build sources.py:dense --quantize nf4 --target sm120 --weight-streaming --no-sample -o out")[0]
        == 0
    )
    data = json.loads(Path("out/engine.json").read_text())
    assert (data["arguments"][-1], data["report"]["weight_streaming"]) == ("--weight-streaming", True)
    assert sorted(path.name for path in Path("out").iterdir()) == ["engine.json", "model.plan"]

"""Block engines on a real GPU. ``make test-gpu`` runs these and prints a table."""

import functools
import subprocess

import pytest
import torch
from all_formats import FORMATS, made
from commands import COMMAND
from models import error, mlp, quantize
from torch import nn
from transformers_zoo import MODELS
from zoo import WEIGHT_ONLY, reference

import trtquant
from trtquant.backend.torch_trt import FLAVOUR, VERSION
from trtquant.blocks.finding import weight_bytes
from trtquant.ops.planning import PlannedLayer
from trtquant.runtime import timing

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="running an engine needs a GPU"),
]
WIDTH, DEPTH = 1024, 8


@pytest.fixture(autouse=True)
def machine(record_property):
    versions = f"TensorRT {VERSION} ({FLAVOUR}), torch {torch.__version__}, trtquant {trtquant.__version__}"
    record_property("machine", f"{torch.cuda.get_device_name()}, {versions}")


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp = mlp(WIDTH)

    def forward(self, x):
        return x + self.mlp(x)


@pytest.mark.parametrize("name", FORMATS)
def test_format_as_blocks(name, tmp_path, monkeypatch, record_property):
    x, gpu = torch.randn(2, 8, WIDTH).to(FORMATS[name].dtype), timing.gpu()
    model, source = made(name, tmp_path, x)
    fast = trtquant.compile_blocks(nn.Sequential(model), blocks="0").to(gpu)
    fast(x.to(gpu))  # The first call is also run in PyTorch.
    is_exact = all(row.exact for row in trtquant.inspect(fast).layers)

    inputs = [x[:, :2], x, torch.randn(2, 64, WIDTH).to(x.dtype)]
    expected = [reference(source, given, quantized_inputs=is_exact) for given in inputs]
    monkeypatch.setattr(PlannedLayer, "decoded", lambda *_: pytest.fail("PyTorch ran a layer, not TensorRT"))
    errors = [error(fast(given.to(gpu)).cpu(), y) for given, y in zip(inputs, expected, strict=True)]
    record_property("figure", f"{max(errors):.2g}")
    assert max(errors) < (FORMATS[name].limit if is_exact else WEIGHT_ONLY)


@pytest.mark.parametrize("format", ["fp8", "nf4"])
def test_streamed_blocks_equal_resident_ones(format, record_property):
    x, gpu = torch.randn(1, 256, WIDTH).half(), timing.gpu()
    model = quantize(nn.Sequential(*(Residual() for _ in range(DEPTH))), format, x[:, :32])
    budget, x = round(3.5 * weight_bytes(trtquant.prepare(model)) / DEPTH), x.to(gpu)
    changes, times = [], []
    for offload in (False, budget):
        fast = trtquant.compile_blocks(model, offload=offload).to(gpu)
        times.append(timing.measure(functools.partial(fast, x), 3, 10, 0).p50_ms)
        # Nothing waits for the GPU between these calls, so a copy that overtakes a block would show.
        changes.append(torch.stack([fast(factor * x) - factor * x for factor in (1, -1, 0.5)]).cpu())
    figure = error(*changes)
    record_property("figure", f"{figure:.2g}; {times[0]:.3g} ms resident, and {times[1]:.3g} ms streamed")
    assert any(note.startswith(f"1 of {DEPTH} blocks") for note in trtquant.inspect(fast).notes)
    # TensorRT-RTX changes to specialized kernels at a time of its own, so the last bits may differ.
    assert figure < WEIGHT_ONLY


def test_plans_from_another_process(tmp_path, record_property):
    case, gpu = MODELS["flux"], timing.gpu()
    case.make(1).save_pretrained(tmp_path / "model")
    line = ["build", str(tmp_path / "model"), "--blocks", "-o", str(tmp_path / "plans")]
    subprocess.run([*COMMAND, *line], check=True)

    tuned = case.make(2, seed=1)
    kwargs = case.call(tuned, 1, 20)[1]
    (expected,) = case.run(tuned, 1, 20)
    fast = trtquant.compile_blocks(tuned, cache=tmp_path / "plans").to(gpu)
    with torch.no_grad():
        (result,) = fast(**{name: x.to(gpu) if torch.is_tensor(x) else x for name, x in kwargs.items()})
    record_property("figure", f"{error(result.cpu(), expected):.2g}")
    assert [plan.built for plan in trtquant.inspect(fast).plans] == [False, False]
    assert error(result.cpu(), expected) < WEIGHT_ONLY

"""Every format and every planted fault, on real engines. ``make test-gpu`` runs these and prints a table."""

import json

import pytest
import torch
from adapters import adapted
from all_formats import FORMATS, made
from faults import FAULTS, SUSPECT
from models import eager, error, mlp, quantize, tiny_llama
from torch import nn
from torch.export import Dim
from zoo import WEIGHT_ONLY, reference

import trtquant
from trtquant.backend.torch_trt import FLAVOUR, VERSION, torch_tensorrt
from trtquant.ops.planning import PlannedLayer
from trtquant.runtime import timing

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="running an engine needs a GPU"),
]
TOKENS = ({1: Dim("tokens", min=1, max=64)},)


@pytest.fixture(autouse=True)
def machine(record_property):
    versions = f"TensorRT {VERSION} ({FLAVOUR}), torch {torch.__version__}, trtquant {trtquant.__version__}"
    record_property("machine", f"{torch.cuda.get_device_name()}, {versions}")


def through_compile(model, x, directory):
    program = torch.export.export(trtquant.prepare(model).cuda(), (x.cuda(),), dynamic_shapes=TOKENS)
    compiled = torch_tensorrt.compile(program, ir="dynamo", arg_inputs=[x.cuda()], **trtquant.settings())
    (partition,) = compiled.children()
    assert isinstance(partition, torch_tensorrt.dynamo.runtime.TorchTensorRTModule)
    assert [node.op for node in compiled.graph.nodes if node.op.startswith("call")] == ["call_module"]
    return compiled


def through_a_saved_engine(model, x, directory):
    trtquant.build(model, (x,), dynamic_shapes=TOKENS).save(directory)
    engine = trtquant.Engine.load(directory)
    assert engine.verify().passed, engine.verify()
    return engine


@pytest.mark.parametrize("way", [through_compile, through_a_saved_engine], ids=["compile", "engine"])
@pytest.mark.parametrize("name", FORMATS)
def test_format(name, way, tmp_path, monkeypatch, record_property):
    x = torch.randn(2, 8, 1024).to(FORMATS[name].dtype)
    model, source = made(name, tmp_path, x)
    is_exact = all(row.exact for row in trtquant.inspect(model).layers)
    run = way(model, x, tmp_path / "engine")

    monkeypatch.setattr(PlannedLayer, "decoded", lambda *_: pytest.fail("PyTorch ran a layer, not TensorRT"))
    inputs = [x[:, :1], x, torch.randn(2, 64, 1024).to(x.dtype)]
    expected = [reference(source, given, quantized_inputs=is_exact) for given in inputs]
    errors = [error(run(given.cuda()).cpu(), y) for given, y in zip(inputs, expected, strict=True)]
    record_property("figure", f"{max(errors):.2g}")
    assert max(errors) < (FORMATS[name].limit if is_exact else WEIGHT_ONLY)


@pytest.mark.parametrize("format", ["nvfp4", "fp8", "nf4-nested"])
def test_check_of_a_language_model(format, tmp_path, record_property):
    ids = torch.randint(300, (2, 9))
    model = quantize(tiny_llama(), format, ids)
    trtquant.build(model, (ids,), dynamic_shapes=TOKENS).save(tmp_path)
    result = trtquant.check(model, (ids,), engine=tmp_path)
    record_property("figure", f"{max(row.badness for row in result.outputs):.2g}")
    assert (result.ran_on, len(result.outputs), result.failures) == ("engine", 3, ())


@pytest.mark.parametrize("name", FAULTS)
def test_planted_fault(name, monkeypatch, record_property):
    model, x = FAULTS[name].model()
    if trtquant.inspect(model).layers != trtquant.inspect(model, target="sm120").layers:
        pytest.skip("this GPU takes another lowering than the one with the fault")
    trtquant.testing.assert_matches_eager(model, (x,))
    FAULTS[name].plant(monkeypatch)
    result = trtquant.check(model, (x,))
    record_property("figure", f"{result.outputs[0].badness:.2g}")
    assert (result.ran_on, result.passed, result.layers[0].name) == ("engine", False, SUSPECT)


@pytest.mark.parametrize("cuda_graphs", [False, True])
def test_on_another_stream_and_as_a_cuda_graph(cuda_graphs):
    x = torch.randn(2, 8, 64).half()
    model = quantize(mlp(), "nf4")
    engine = trtquant.build(model, (x,))
    engine.configure(cuda_graphs=cuda_graphs)
    with torch.cuda.stream(torch.cuda.Stream()):
        results = [engine(factor * x.cuda()) for factor in (1, 2, 3)]
        for factor, result in enumerate(results, start=1):
            assert error(result.cpu(), eager(model, factor * x)) < WEIGHT_ONLY


def test_streamed_weights_stay_off_the_gpu_and_unloading_frees_it():
    x, model = torch.randn(2, 8, 2048).half(), quantize(nn.Sequential(*(mlp(2048) for _ in range(16))), "nf4")
    engine, used = trtquant.build(model, (x,), weight_streaming=True), {}
    for budget in (None, None, 0):  # The first load also starts TensorRT itself.
        engine.configure(weight_budget=budget)
        before = timing.free_gpu_memory()
        assert error(engine(x).cpu(), eager(model, x)) < WEIGHT_ONLY
        used[budget] = before - timing.free_gpu_memory()
    engine.unload()
    assert used[0] < used[None] - engine.report.weight_bytes / 2
    assert before - timing.free_gpu_memory() < engine.report.weight_bytes / 10


def test_doctor(run):
    status, out, _ = run("doctor --gpu")
    assert (status, out.count("| passed")) == (0, 12), out


def test_what_compile_returns_can_be_saved(tmp_path):
    x, model = torch.randn(2, 8, 64).half(), quantize(mlp(), "nf4")
    expected = eager(model, x)
    compiled = trtquant.compile(trtquant.prepare(model).cuda(), (x.cuda(),))
    torch_tensorrt.save(compiled, str(tmp_path / "model.ep"), arg_inputs=[x.cuda()])
    assert error(torch.export.load(tmp_path / "model.ep").module()(x.cuda()).cpu(), expected) < WEIGHT_ONLY


def test_bench(workplace, run, llama):
    assert run("build llama --quantize int8-weights --kv-cache -o out")[0] == 0
    rows = json.loads(run("bench out --source llama --quantize int8-weights --runs 5 --json")[1])["results"]
    assert [(row["name"], row["p50_ms"] > 0) for row in rows] == 2 * [("engine", True)] + 2 * [
        ("eager", True)
    ]


def test_generation_with_a_cache_and_an_adapter(tmp_path, record_property):
    model, ids = quantize(tiny_llama(torch.float32), "nf4"), torch.randint(3, 300, (2, 9))
    trtquant.build(model, kv_cache=True, lora_rank=4).save(tmp_path / "engine")
    tuned, engine = adapted(model), trtquant.Engine.load(tmp_path / "engine")
    tuned.save_pretrained(tmp_path / "adapter")
    engine.set_lora(tmp_path / "adapter")
    assert engine.verify().passed, engine.verify()

    mask = (torch.arange(9) >= torch.tensor([[0], [4]])).long()
    options = {"max_new_tokens": 8, "output_logits": True, "return_dict_in_generate": True}
    ours = engine.as_module().generate(ids.cuda(), attention_mask=mask.cuda(), **options)
    theirs = tuned.generate(ids, attention_mask=mask, **options)
    figure = error(torch.stack(ours.logits).cpu(), torch.stack(theirs.logits))
    record_property("figure", f"{figure:.2g}")
    assert figure < WEIGHT_ONLY

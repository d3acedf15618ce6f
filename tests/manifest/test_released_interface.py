"""The names, arguments, flags and JSON fields that release 0.1.0 documents. None of them may go."""

import ast
import importlib
import inspect
import json
import operator
import shlex
import tomllib
from pathlib import Path

import onnx
import pytest
import torch
import transformers
from models import mlp, quantize

import trtquant
from trtquant.cli import arguments, bench
from trtquant.cli.parse_job import job_of
from trtquant.converters.lowerings import BY_NAME
from trtquant.runtime import timing

TESTS = Path(__file__).parents[1]
RELEASED = tomllib.loads((TESTS / "samples" / "release-0.1.0" / "interface.toml").read_text())
X = torch.randn(4, 64, generator=torch.Generator().manual_seed(0)).half()


@pytest.fixture(scope="module")
def model():
    return quantize(mlp(), "nf4")


@pytest.fixture(scope="module")
def lowered(model):
    return trtquant.lower(model, (X,), target="sm120")


@pytest.fixture(scope="module")
def engine(lowered):
    return lowered.build()


@pytest.fixture(scope="module")
def result(model):
    return trtquant.check(model, (X,), target="sm120")


def has(value, path, get):
    if isinstance(value, list | tuple) and path:
        return bool(value) and all(has(item, path, get) for item in value)
    try:
        return not path or has(get(value, path[0]), path[1:], get)
    except (KeyError, AttributeError):
        return False


def absent(kind, value, get=operator.getitem):
    return [path for path in RELEASED["fields"][kind].split() if not has(value, path.split("."), get)]


def printed(run, line):
    status, out, err = run(f"{line} --json")
    assert status == 0, err
    return json.loads(out)


def test_modules_classes_extras_and_settings():
    for name in RELEASED["modules"].split():
        importlib.import_module(name)
    assert all(isinstance(getattr(trtquant, name), type) for name in RELEASED["classes"].split())
    project = tomllib.loads((TESTS.parent / "pyproject.toml").read_text())["project"]
    assert set(RELEASED["extras"].split()) <= project["optional-dependencies"].keys()
    assert RELEASED["settings"].items() <= trtquant.settings().items()


@pytest.mark.parametrize("name", RELEASED["calls"])
def test_each_call_keeps_its_parameters(name):
    signature = inspect.signature(operator.attrgetter(name)(trtquant))
    by_position, _, by_name = (
        [word.partition("=") for word in part.split()] for part in RELEASED["calls"][name].partition("*")
    )
    assert list(signature.bind_partial(*by_position).arguments) == [name for name, _, _ in by_position]
    signature.bind(**{name: None for name, optional, _ in (*by_position, *by_name) if not optional})
    for name, _, default in (*by_position, *by_name):
        parameter = signature.parameters[name]
        assert parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
        assert not default or parameter.default == ast.literal_eval(default)


@pytest.mark.parametrize("name", ["inspect", "prepare", "lower", "build", "check", "export_onnx"])
def test_each_call_with_a_model_knows_the_shared_keywords(name, tmp_path):
    """The keywords are checked before the target, and an unknown one is a TypeError."""
    inputs = ((X,), tmp_path / "a.onnx") if name == "export_onnx" else ()
    sm75_lacks_fp8 = RELEASED["keywords"] | {"requantize": "fp8", "target": "sm75"}
    with pytest.raises(trtquant.TrtQuantError, match="sm75 has no FP8"):
        getattr(trtquant, name)(mlp(), *inputs, **sm75_lacks_fp8)


def test_the_named_values(model):
    values = {name: shlex.split(words) for name, words in RELEASED["values"].items()}
    assert all(trtquant.inspect(model, target=target).layers for target in values["target"])
    limits = dict.fromkeys(values["limits"], 0.5)
    assert trtquant.check(model, (X,), target="sm120", limits=limits, logits=True).limits == limits
    assert set(values["lowering"]) <= BY_NAME.keys()


def test_attributes(lowered, engine, result):
    for value in (lowered, engine, result):
        assert set(RELEASED["attributes"][type(value).__name__].split()) <= set(dir(value))
    assert not absent("report", engine.report, lambda x, key: x[key] if type(x) is dict else getattr(x, key))


@pytest.mark.parametrize("line", RELEASED["commands"])
def test_each_command_keeps_its_flags(line):
    parser = arguments.parser()
    for group in RELEASED["commands"][line].split():
        for flag, *values in map(str.split, RELEASED["flags"][group]):
            for words in [[flag, value] for value in values] or [[flag]]:
                assert parser.parse_args([*line.split(), *words]).command == line.split()[0]


def test_the_version_flag(capsys):
    with pytest.raises(SystemExit, match="0"):
        arguments.parser().parse_args(["--version"])
    assert trtquant.__version__ in capsys.readouterr().out


def test_the_fields_of_a_report_and_a_saved_engine(engine, workplace, run):
    engine.save("engine")
    saved = json.loads(Path("engine/engine.json").read_text())
    assert all(Path("engine", name).is_file() for name in RELEASED["files"]["engine"].split())
    assert not absent("engine", saved)
    for report in (engine.report.to_dict(), saved["report"], printed(run, "inspect engine")):
        assert not absent("report", report)


def test_the_fields_of_a_check_and_a_baseline(result, tmp_path):
    result.save_baseline(tmp_path / "baseline.json")
    assert not absent("check", result.to_dict())
    assert not absent("check", json.loads((tmp_path / "baseline.json").read_text()))


def test_the_metadata_of_an_onnx_file(model, tmp_path):
    trtquant.export_onnx(model, (X,), tmp_path / "a.onnx", target="sm120")
    properties = onnx.load(tmp_path / "a.onnx").metadata_props
    assert not absent("onnx_metadata", {entry.key: entry.value for entry in properties})


def test_the_fields_and_files_of_triton(engine, workplace, run):
    """Standard TensorRT needs a GPU, so this engine only carries its name."""
    engine.save("engine")
    file = Path("engine/engine.json")
    file.write_text(file.read_text().replace('"flavour": "rtx"', '"flavour": "standard"'))
    assert not absent("triton", printed(run, "triton engine -o models"))
    assert all(Path("models", name).is_file() for name in RELEASED["files"]["triton"].split())


def test_the_fields_of_bench(engine, workplace, monkeypatch):
    """The GPU's clock, memory and name are stood in for, and the engine is never called."""
    engine.save("engine")
    call_of = bench.call_of
    monkeypatch.setattr(bench, "call_of", lambda signature, shapes, _: call_of(signature, shapes, "cpu"))
    monkeypatch.setattr(timing, "measure", lambda *_: timing.Timing.of([1.0, 2.0], 0))
    monkeypatch.setattr(timing, "free_gpu_memory", int)
    monkeypatch.setattr(torch.cuda, "get_device_name", str)
    job = job_of(arguments.parser().parse_args(["bench", "engine"]))
    assert not absent("bench", bench.bench(engine, job, None))


@pytest.mark.slow
def test_the_fields_of_doctor(run):
    assert not absent("doctor", printed(run, "doctor"))


@pytest.mark.slow
def test_the_fields_of_generate(workplace, run, llama):
    line = "generate llama --quantize nf4 --simulate --prompt a --max-new-tokens 1"
    assert not absent("generate", printed(run, line))


@pytest.mark.slow
def test_the_tensors_and_keywords_of_an_engine_with_a_cache(workplace, llama):
    model = quantize(transformers.AutoModelForCausalLM.from_pretrained("llama"), "nf4")
    lowered = trtquant.lower(model, kv_cache=True, target="sm120")
    network, names = lowered.network, RELEASED["cache_engine"]
    assert set(names["inputs"].split()) <= {network.get_input(i).name for i in range(network.num_inputs)}
    assert set(names["outputs"].split()) <= {network.get_output(i).name for i in range(network.num_outputs)}
    assert isinstance(lowered.generate("a", **RELEASED["keywords_of_generate"]), str)


def test_a_field_that_is_gone_shows(result):
    data = result.to_dict()
    del data["notes"], data["layers"][-1]["limit"]
    assert absent("check", data) == ["notes", "layers.limit"]

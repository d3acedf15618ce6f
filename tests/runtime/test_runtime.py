"""All of running and timing an engine that comes before the GPU."""

import itertools
import json
import shlex
import shutil
from pathlib import Path

import pytest
import torch
from models import Function, eager, error, linear4bit, quantize, tiny_llama
from torch import nn
from torch.export import Dim

import trtquant
from trtquant.backend import builder
from trtquant.backend.torch_trt import VERSION
from trtquant.cli import arguments, bench, output
from trtquant.cli.parse_job import job_of
from trtquant.core.target import TARGETS, Target
from trtquant.runtime import timing

SAMPLE = Path(__file__).parents[1] / "samples" / "format-1"
no_gpu = pytest.mark.skipif(Target.present() is not None, reason="it is about a machine with no GPU")


def edited(directory, **changes):
    shutil.copytree(SAMPLE, directory)
    data = json.loads((SAMPLE / "engine.json").read_text()) | {
        "tensorrt": {"flavour": "rtx", "version": VERSION}
    }
    (directory / "engine.json").write_text(json.dumps(data | changes))
    return trtquant.Engine.load(directory)


def first_call(engine):
    args, kwargs = bench.call_of(
        engine._signature, {b.name: b.opt_shape for b in engine._signature.inputs}, "cpu"
    )
    return engine(*args, **kwargs)


@pytest.mark.parametrize("field", [0, 1, 2, 3, "flavour"])
def test_any_other_tensorrt_opens_but_says_how_to_build_again(field, tmp_path, monkeypatch):
    version = ".".join(str(int(part) + (i == field)) for i, part in enumerate(VERSION.split(".")))
    built = {"flavour": "standard" if field == "flavour" else "rtx", "version": version}
    engine = edited(tmp_path / "e", tensorrt=built, arguments=["my model", "--quantize=fp8"])
    monkeypatch.setattr(Target, "present", lambda: Target(89))
    with pytest.raises(trtquant.TrtQuantError) as raised:
        first_call(engine)
    assert f"built by TensorRT {version} ({built['flavour']}), but {VERSION} (rtx)" in str(raised.value)
    assert str(raised.value).endswith("trtquant build 'my model' --quantize=fp8 --target sm89 -o engine-sm89")


@pytest.mark.parametrize(
    ("present", "message"),
    [(None, "needs a GPU"), (Target(75), "GPU is sm75.*--target sm75"), (Target(90), "datacenter")],
)
def test_running_checks_the_gpu_first(tmp_path, monkeypatch, present, message):
    monkeypatch.setattr(Target, "present", lambda: present)
    with pytest.raises(trtquant.TrtQuantError, match=message):
        first_call(edited(tmp_path / "e"))


@pytest.fixture(scope="module")
def cached():
    model = quantize(tiny_llama(torch.float32), "nf4")
    return model, trtquant.lower(model, kv_cache=True, target="sm120")


def test_settings_that_cannot_hold(tmp_path):
    engine = edited(tmp_path / "e", tensorrt={"flavour": "standard", "version": VERSION}, caches={"a": "b"})
    with pytest.raises(trtquant.TrtQuantError, match="only TensorRT-RTX has a runtime cache"):
        engine.configure(runtime_cache=tmp_path / "file")
    with pytest.raises(trtquant.TrtQuantError, match="needs the same shapes"):
        engine.configure(cuda_graphs=True)
    with pytest.raises(trtquant.TrtQuantError, match="is a directory"):
        edited(tmp_path / "f").configure(runtime_cache=tmp_path)


def test_a_target_that_cannot_be_built_gets_commands_for_the_same_job(workplace, run):
    shutil.copy("sources.py", "it's mine.py")
    line = ["build", "it's mine.py:dense", "--quantize", "fp8", "--input", "1..4x64", "--requantize", "int8"]
    line += [
        "--exclude",
        "$(x) *",
        "--exclude",
        "b",
        "--max-weight-error",
        "1%",
        "--target",
        "h100",
        "-o",
        "out",
    ]
    job = job_of(arguments.parser().parse_args(line))
    with pytest.raises(trtquant.TrtQuantError, match="cannot build for sm90") as raised:
        builder.check_can_build(Target(90), job.arguments)

    venv, install, build = map(shlex.split, str(raised.value).partition("run: ")[2].split(" && "))
    assert (venv[-1], install[0], build[0]) == tuple(
        f".venv-datacenter{x}" for x in ("", "/bin/pip", "/bin/trtquant")
    )
    assert install[2].startswith("trtquant[datacenter,huggingface")
    again = job_of(arguments.parser().parse_args(build[1:]))
    assert vars(again) == vars(job) | {"output": "engine-sm90"}


def test_what_rtx_cannot_build_is_what_we_call_datacenter_only():
    assert [not builder.can_build(target) for target in TARGETS] == [t.is_datacenter_only for t in TARGETS]


def bench_job(line=""):
    return job_of(arguments.parser().parse_args(["bench", str(SAMPLE), *line.split()]))


def test_bench_makes_the_models_own_arguments():
    model = Function(
        lambda m, x, more, k: m.layer(x + more["a b"][1]) * k, layer=linear4bit(nn.Linear(64, 64))
    )
    x, batch = torch.randn(4, 64), {0: Dim("batch", max=8)}
    shapes = ((batch, {"a b": [None, batch]}, None),)
    lowered = trtquant.lower(model, (x, {"a b": [None, x + 1]}, 3), dynamic_shapes=shapes, target="sm120")

    (case,) = bench.shapes_for(lowered._signature, bench_job("--shape max")).values()
    args, kwargs = bench.call_of(lowered._signature, case, "cpu")
    assert (args[0].shape, args[1]["a b"][0], args[2], kwargs) == ((8, 64), None, 3, {})
    assert error(lowered.simulate(*args), eager(model, *args)) < 0.012
    (case,) = bench.shapes_for(lowered._signature, bench_job("--input 7x64")).values()
    assert list(case.values()) == [[7, 64], [7, 64]]
    with pytest.raises(
        trtquant.TrtQuantError, match="is 4 long, but must be as long as axis 0 of inputs_0, which is 2"
    ):
        lowered.simulate(x[:2], {"a b": [None, x]}, 3)
    with pytest.raises(trtquant.TrtQuantError, match=r"is 9x64, but the engine takes 1\.\.8x64"):
        bench.shapes_for(lowered._signature, bench_job("--input 9x64"))


@pytest.mark.slow
def test_bench_gives_eager_the_same_work_as_each_profile(cached):
    model, lowered = cached
    cases = bench.shapes_for(lowered._signature, bench_job())
    assert {name: shapes["input_ids"] for name, shapes in cases.items()} == {
        "prefill": [1, 32],
        "decode": [1, 1],
    }
    (given,) = bench.shapes_for(lowered._signature, bench_job("--input input_ids=3x5")).values()
    assert (given["position_ids"], given["attention_mask"][0], given["values_1"][0]) == ([3, 5], 3, 3)
    for shapes in cases.values():
        with torch.no_grad():
            step = bench.eager_call(
                model, lowered._signature, bench.call_of(lowered._signature, shapes, "cpu")
            )
            whole = model(torch.ones(shapes["attention_mask"], dtype=torch.int64)).logits[:, -1:]
            assert max(error(step(), whole) for _ in range(2)) < 0.012


def test_only_the_calls_after_the_warm_up_are_timed(monkeypatch):
    """CUDA's events and memory are stood in for by a clock that each call moves on."""
    clock, costs = [0.0], itertools.chain([500.0] * 3, range(1, 102))

    class Event:
        def __init__(self, enable_timing):
            self.synchronize = lambda: None

        def record(self):
            self.time = clock[-1]

        def elapsed_time(self, end):
            return end.time - self.time

    for name, value in {
        "Event": Event,
        "synchronize": lambda: None,
        "mem_get_info": lambda: (10**6, 0),
    }.items():
        monkeypatch.setattr(torch.cuda, name, value)
    figures = timing.measure(lambda: clock.append(clock[-1] + next(costs)), 3, 101, 3 * 10**6)
    assert figures == timing.Timing(51, 91, 100, 51, 1000 / 51, 2 * 10**6)
    row = {"name": "engine", "profile": "", "shapes": {"x": [2, 3]}, **vars(figures)}
    line = output.bench_lines({"gpu": "A GPU", "runs": 101, "warmup": 3, "results": [row]})[-1]
    assert line.split() == ["engine", "-", "2x3", "51.000", "91.000", "100.000", "19.6", "2.0", "MB"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        pytest.param("", "timing an engine needs its GPU", marks=no_gpu),
        ("--runs 1", "--runs is 1"),
        ("--quantize fp8", "Add --source"),
        ("--input other=1x64", "--input other: give one shape"),
        ("--source absent.py:f", "absent.py does not exist"),
    ],
)
def test_wrong_bench_lines(run, line, message):
    status, out, err = run(f"bench {SAMPLE} {line}")
    assert (status, out) == (2, "")
    assert message in err

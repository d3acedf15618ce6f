"""``--blocks`` in ``build``, ``inspect`` and ``bench``."""

import json
import shutil
from pathlib import Path

import denoisers
import pytest
import torch
from safetensors.torch import save_file
from transformers_zoo import MODELS

import trtquant
from trtquant.blocks import examples, suggestion
from trtquant.blocks.cache import PlanCache
from trtquant.compiler import resources
from trtquant.core.options import Options
from trtquant.core.sizes import SizeRange
from trtquant.core.target import Target

SAMPLE = Path(__file__).parents[1] / "samples" / "format-1"
STACKS = """
import torch
from torch import nn

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64))

    def forward(self, x):
        return x + self.mlp(x)

class Branching(Block):
    def forward(self, x):
        return x if x.sum() > 0 else self.mlp(x)

def stack():
    torch.manual_seed(0)
    return nn.Sequential(*(Block() for _ in range(4))).eval(), (torch.randn(1, 8, 64),)

def mixed():
    model, inputs = stack()
    return model.append(Branching()), inputs
"""
BUILD = "build stacks.py:stack --blocks --target sm120 --no-self-check"


@pytest.fixture
def stacks(workplace):
    Path("stacks.py").write_text(STACKS)
    exec(STACKS, found := {"__name__": __name__})
    return found


def origins(fast):
    return [plan.built for plan in trtquant.inspect(fast).plans]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "flags", "batches"),
    [("flux", "--height 64 --width 64", [1]), ("wan", "--frames 5 --batch 1..2", [1, 2])],
)
def test_the_pipelines_call_finds_the_plans_that_were_built(workplace, run, name, flags, batches):
    case = MODELS[name]
    case.make(1).save_pretrained("model")
    status, out, err = run(f"build model --blocks --target sm120 --no-self-check -o plans --json {flags}")
    assert status == 0, err
    assert [plan["built"] for plan in json.loads(out)["plans"]] == [True] * len(batches) * len(
        case.containers
    )

    tuned = case.make(2, seed=1)
    for batch in batches:
        kwargs = case.call(tuned, 1, 20, batch)[1]
        fast = trtquant.compile_blocks(tuned, kwargs=kwargs, target="sm120", cache="plans", self_check=False)
        assert origins(fast) == [False] * len(case.containers)


@pytest.mark.slow
def test_a_range_gets_a_plan_for_each_part_and_an_engine_in_the_directory_is_kept(stacks, run):
    shutil.copytree(SAMPLE, "out")
    status, out, err = run(f"{BUILD} --input 1..2x2..9000x64 -o out")
    assert (status, "Nothing is quantized" in out) == (0, True), err
    assert f"trtquant.compile_blocks(model, cache={str(Path('out').absolute())!r}, self_check=False)" in out
    assert all(file.read_bytes() == Path("out", file.name).read_bytes() for file in SAMPLE.iterdir())
    assert run("inspect out")[1] == run(f"inspect {SAMPLE}")[1]

    model = stacks["stack"]()[0]
    for shape in ((1, 2), (1, 8500), (2, 3), (2, 9000)):
        fast = trtquant.compile_blocks(
            model, (torch.ones(*shape, 64),), target="sm120", cache="out", self_check=False
        )
        assert origins(fast) == [False], shape


@pytest.mark.slow
def test_inspect_shows_a_models_plans_a_cache_and_an_entry(stacks, run, monkeypatch):
    monkeypatch.setenv("TRTQUANT_CACHE", "own")
    built = json.loads(run(f"{BUILD.removesuffix(' --no-self-check')} --quantize int8-weights --json")[1])
    assert [plan["blocks"] for plan in built["plans"]] == [["0", "1", "2", "3"]]
    assert built["against_float"]["recipe"] == "int8-weights"

    shown = json.loads(
        run("inspect stacks.py:stack --blocks --target sm120 --quantize int8-weights --json")[1]
    )
    assert (shown["layers"], shown["plans"]) == (built["layers"], [built["plans"][0] | {"built": False}])
    assert run("inspect own") == run("cache")
    entry = Path("own", PlanCache().listing()[0].name)
    status, out, _ = run(f"inspect {entry}")
    assert (status, "This is the plan of a block" in out) == (0, True)
    status, _, err = run(f"bench {entry}")
    assert (status, "holds no weights" in err) == (2, True)

    adapted = json.loads(run(f"{BUILD} --quantize int8-weights --lora-rank 4 --json")[1])
    assert [plan["built"] for plan in adapted["plans"]] == [False, True]


@pytest.mark.slow
def test_a_block_that_cannot_be_built_is_left_out_only_on_request(stacks, run, caplog):
    line = "build stacks.py:mixed --blocks --target sm120 --no-self-check"
    status, _, err = run(line)
    assert (status, "4: Dynamo cannot trace it" in err, "add --fallback" in err) == (1, True, True)
    status, out, _ = run(f"{line} --fallback")
    assert (status, "4: left to PyTorch" in out, "fallback=True, self_check=False)" in out) == (0, True, True)
    assert "4 and the blocks like it run in PyTorch" in caplog.text
    status, out, _ = run(f"{line} --block Block")
    assert (status, "Blocks: 4, with" in out, "blocks=['Block'], self_check=False)" in out) == (0, True, True)
    status, _, err = run(f"{line} --block Branching --fallback")
    assert (status, "no block could be built" in err) == (1, True)
    status, _, err = run(f"{line} --block absent")
    assert (status, "--block: absent matches no module" in err) == (2, True)


@pytest.mark.slow
@pytest.mark.parametrize("over_a_damaged_one", [False, True])
def test_a_plan_that_cannot_be_saved_fails_the_build(stacks, run, monkeypatch, over_a_damaged_one):
    def full(*_):
        raise OSError(28, "No space left on device")

    if over_a_damaged_one:
        run(f"{BUILD} -o plans")
        next(Path("plans").glob("*/model.plan")).unlink()
    monkeypatch.setattr("trtquant.blocks.cache._write", full)
    status, out, err = run(f"{BUILD} -o plans")
    assert (status, out, "1 of the 1 plans could not be kept" in err) == (1, "", True)


@pytest.mark.slow
def test_a_whole_build_that_is_too_large_or_slow_points_to_blocks(stacks, run, monkeypatch, caplog):
    line = "build stacks.py:stack --target sm120 --quantize int8-weights --no-self-check -o out"
    monkeypatch.setattr(resources, "_EACH_LAYER", 1e9)
    monkeypatch.setattr(resources, "free_memory", lambda: 4 * 10**9)
    status, _, err = run(line)
    assert (status, "of memory" in err, "4 blocks, and with --blocks" in err) == (1, True, True)
    assert run(f"{line} --blocks")[0] == 0

    needs, options = resources.Needs(4 * 10**9, 0, 0), Options()
    monkeypatch.setattr(resources.Needs, "require", lambda *_, **__: None)
    model = stacks["stack"]()[0]
    suggestion.require(needs, model[0].mlp[0], options, Path())
    suggestion.require(needs, model, options.but(kv_cache=True), Path())
    assert "--blocks" not in caplog.text
    suggestion.require(needs, model, options, Path())
    assert "--blocks" in caplog.text


@pytest.mark.slow
def test_bench_times_streamed_blocks_beside_eager_and_then_takes_the_plan_from_the_cache(
    stacks, run, simulated_gpu
):
    line = "bench stacks.py:stack --blocks --runs 2 --warmup 1 --input 1x4..16x64"
    status, out, err = run(f"{line} --offload 100kB --shape min --json")
    assert status == 0, err
    data = json.loads(out)
    assert [(row["name"], row["shapes"]) for row in data["results"]] == [
        (name, {"input": [1, 4, 64]}) for name in ("blocks", "eager")
    ]
    assert all(row["first_call_ms"] > 0 < row["p50_ms"] for row in data["results"])
    assert (data["weights"].startswith("1 of 4 blocks"), data["plans"][0]["built"]) == (True, True)
    assert (("eager",) in simulated_gpu.log, simulated_gpu.log[-1]) == (True, ("close",))

    status, out, _ = run(f"{line} --no-eager")
    assert (status, "1x16x64" in out, "1 from the cache" in out, "\neager" in out) == (0, True, True, False)
    status, _, err = run(f"{line} --offload 1kB")
    assert (status, "--offload 1000 is too little" in err) == (2, True)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("build stacks.py:stack --target sm120", "-o/--output is required"),
        ("build stacks.py:stack -o out --fallback", "--fallback is only for --blocks"),
        ("inspect stacks.py:stack --block Block", "--block is only for --blocks"),
        (f"{BUILD} --kv-cache", "--kv-cache is for an engine of the whole model"),
        (f"{BUILD} --weight-streaming", "--weight-streaming is for an engine of the whole model"),
        (f"{BUILD} --no-sample", "--no-sample is for an engine of the whole model"),
        (f"{BUILD} -o stacks.py", "stacks.py is not a directory"),
        (f"{BUILD} --block=", "--block is empty"),
        ("build model.pt2 --blocks --trust", "is an exported program"),
        (f"build {SAMPLE} --blocks", "is a built engine"),
        (f"bench {SAMPLE} --offload 8GB", "--offload is only for --blocks"),
        (f"bench {SAMPLE} --height 512", "--height (height=) cannot change a saved engine"),
        ("bench stacks.py:stack", "add --blocks"),
        ("bench stacks.py:stack --blocks --offload much", "is not auto, none, or a size"),
        ("bench stacks.py:stack --blocks --cuda-graphs", "--cuda-graphs is for an engine of the whole"),
        ("bench stacks.py:stack --blocks --source stacks.py:stack", "name the model only once"),
        pytest.param(
            "bench stacks.py:stack --blocks",
            "timing blocks needs a GPU",
            marks=pytest.mark.skipif(
                Target.present() is not None, reason="it is about a machine with no GPU"
            ),
        ),
    ],
)
def test_wrong_lines_are_refused_before_the_model_is_loaded(workplace, run, line, message):
    Path("stacks.py").write_text("raise ValueError")
    Path("model.pt2").touch()
    status, out, err = run(line)
    assert (status, out) == (2, "")
    assert message in err


def test_the_usual_sizes_come_first_and_a_size_of_one_meets_the_greatest_of_the_others():
    points = examples.points({"batch": SizeRange(1, 1, 4), "height": SizeRange(256, 1024, 2048)})
    assert [tuple(point.values()) for point in points] == [(1, 1024), (4, 2048), (1, 2048), (1, 256)]


@pytest.mark.slow
def test_a_single_file_takes_its_configuration(workplace, run):
    model = denoisers.flux(num_layers=1, num_single_layers=0)
    model.save_config("config")
    save_file(model.state_dict(), "flux.safetensors")
    line = "build flux.safetensors --blocks --height 32 --width 32 --tokens 4 --target sm120 --no-self-check"
    for flags, message in (
        ("", "give its config.json as --model-config"),
        ("--model-config gone", "gone does not exist"),
        ("--model-config config --frames 9", "sets no size of this model"),
    ):
        assert message in run(f"{line} {flags}")[2]
    assert "only for a single file" in run("build sources.py:dense --blocks --model-config config")[2]
    status, out, err = run(f"{line} --model-config config --json")
    assert status == 0, err
    assert [plan["blocks"] for plan in json.loads(out)["plans"]] == [["transformer_blocks.0"]]

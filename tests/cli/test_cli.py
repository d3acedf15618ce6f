"""The command line."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import transformers
from commands import COMMAND
from models import exported, mlp, quantize, tiny_llama
from safetensors.torch import save_file
from torch import nn

import trtquant
from trtquant.core.libraries import CALIBRATING, RECIPES

pytestmark = pytest.mark.usefixtures("workplace")


def manifest(directory="out"):
    return json.loads(Path(directory, "engine.json").read_text())


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["nvfp4", "fp8", "nf4"])
def test_a_language_model_needs_no_input(run, llama, recipe):
    status, out, _ = run(f"build llama --quantize {recipe} --target sm120 -o out")
    assert status == 0
    assert [line.split()[2] for line in out.splitlines() if line.startswith(recipe)] == ["14"]

    status, saved, _ = run("inspect out")
    assert saved.startswith(out.removesuffix("Saved to out\n"))
    assert "Input input_ids: 1..4x1..64 int64\nOutput logits: 1..4x1..64x300 float16\n" in saved


@pytest.mark.slow
def test_inputs_dtype_and_inspect_of_a_source(run, llama):
    options = "llama --quantize nf4 --target sm89 --dtype bfloat16 --json"
    assert run(f"build {options} --input 1x1..32 --input attention_mask=1x1..32 -o out")[0] == 0
    assert [(i["name"], i["max_shape"]) for i in manifest()["inputs"]] == [
        ("input_ids", [1, 32]),
        ("attention_mask", [1, 32]),
    ]
    assert manifest()["outputs"][0]["dtype"] == "bfloat16"

    report = json.loads(run(f"inspect {options}")[1])
    assert (report["plan_bytes"], len(report["layers"]), report["layers"][0]["fused"]) == (None, 14, None)


@pytest.mark.slow
def test_the_users_calibration_text_sets_the_scales(run, llama):
    Path("text.txt").write_text("aaaa")
    for output, flag in [("a", ""), ("b", ""), ("c", "--calibration text.txt")]:
        assert run(f"build llama --quantize fp8 --target sm89 --input 1x8 -o {output} {flag}")[0] == 0
    assert manifest("a")["plan_sha256"] == manifest("b")["plan_sha256"] != manifest("c")["plan_sha256"]


@pytest.mark.slow
def test_a_bitsandbytes_checkpoint(run, llama):
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    transformers.AutoModelForCausalLM.from_pretrained("llama", quantization_config=config).save_pretrained(
        "nf4"
    )
    status, out, _ = run("build nf4 --target sm120 -o out --json")
    assert (status, [layer["format"] for layer in json.loads(out)["layers"]]) == (0, ["nf4"] * 14)


@pytest.mark.parametrize("source", ["sources.py:dense", "sources:dense"])
def test_a_function(run, source):
    assert run(f"build {source} --quantize nvfp4 --target sm120 --input 1..16x64 -o out")[0] == 0
    assert manifest()["inputs"][0]["max_shape"] == [16, 64]


def test_an_exported_program(run):
    x = torch.randn(4, 64).half()
    torch.export.save(exported(quantize(mlp(), "nvfp4", x), x), "model.pt2")
    for command in ("inspect", "build -o out"):
        status, out, _ = run(f"{command} model.pt2 --trust --target sm120 --json")
        assert (status, [layer["lowering"] for layer in json.loads(out)["layers"]]) == (0, ["fp4_matmul"] * 2)


def test_an_exported_program_that_calls_bitsandbytes(run):
    torch.export.save(
        exported(quantize(mlp(), "nf4-nested"), torch.randn(4, 64).half(), strict=True), "model.pt2"
    )
    status, out, _ = run("build -o out model.pt2 --trust --target sm120 --json")
    assert (status, [layer["format"] for layer in json.loads(out)["layers"]]) == (0, ["nf4"] * 2)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", RECIPES)
def test_every_recipe(run, llama, recipe):
    Path("text.txt").write_text("A few words to calibrate on.")
    flag = "--calibration text.txt" if recipe in CALIBRATING else ""
    status, out, _ = run(f"inspect llama --quantize {recipe} {flag} --target sm120 --json")
    assert (status, [row["exact"] for row in json.loads(out)["layers"]]) == (0, [True] * 14)
    format = next(
        part for part in (*recipe.split("-"), "int4") if re.fullmatch(r"(int|nf|(nv|mx)?fp)\d", part)
    )
    assert {row["format"] for row in json.loads(out)["layers"]} == {format}


def test_weights_from_a_file_and_the_file_alone(run):
    save_file(
        quantize(nn.Sequential(*mlp()), "nf4").state_dict(prefix="model.diffusion_model."), "x.safetensors"
    )
    status, out, _ = run("build sources.py:empty --weights x.safetensors --target sm120 -o out --json")
    assert (status, [(row["name"], row["format"]) for row in json.loads(out)["layers"]]) == (
        0,
        [("0", "nf4"), ("2", "nf4")],
    )
    status, out, _ = run("inspect x.safetensors --target sm120 --json")
    assert (status, json.loads(out)["layers"][1]["name"]) == (0, "model.diffusion_model.2")


def test_weights_for_a_hugging_face_model(run, llama):
    tensors = quantize(tiny_llama(), "nf4").state_dict()
    save_file({key: tensor for key, tensor in tensors.items() if key != "lm_head.weight"}, "x.safetensors")
    status, out, _ = run("inspect llama --weights x.safetensors --target sm120 --json")
    assert (status, [layer["format"] for layer in json.loads(out)["layers"]]) == (0, ["nf4"] * 14)


def assert_refused(result, message):
    status, out, err = result
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert err.startswith("trtquant: ")
    assert message in err
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("sources.py:dense --target sm999", "unknown target 'sm999'"),
        ("sources.py:dense --target h100", "TensorRT-RTX cannot build for sm90"),
        ("./absent", "./absent does not exist"),
        ("absent.pt2", "absent.pt2 does not exist"),
        ("absent.py:make", "absent.py does not exist"),
        ("absent_module:make", "importing absent_module failed"),
        (".", "holds neither config.json nor engine.json"),
        ("sources.py:absent", "sources.py has no function absent"),
        ("sources.py:broken", "ValueError: no such layer"),
        ("sources.py:only_a_model", "Return (model, inputs)"),
        ("sources.py:dense", "has no quantized layer"),
        ("sources.py:uncalibrated", "0: input_quantizer: this quantizer is not calibrated"),
        ("sources.py:nan_scale", "2: input_quantizer: its scale (amax) is NaN"),
        ("sources.py:nan_scale --quantize nf4", "it is quantized already"),
        ("sources.py:dense --quantize int3", "invalid choice: 'int3'"),
        ("sources.py:dense --quantize fp8 --calibration absent.txt", "absent.txt: No such file"),
        ("sources.py:dense --quantize nf4 --calibration sources.py", "is only for a Hugging Face model"),
        ("sources.py:dense --quantize nf4 --input y=4x64", "--input y is not an input"),
        ("sources.py:dense --quantize nf4 --input 4x32", "takes 64 features, not 32"),
        ("sources.py:dense --quantize nf4 -o sources.py", "sources.py is not a directory"),
        ("sources.py:empty --weights absent.safetensors", "absent.safetensors does not exist"),
        ("sources.py:empty --weights model.pt2", "model.pt2: it is not a safetensors file"),
        ("x.safetensors", "x.safetensors: it is truncated"),
        ("model.pt2", "can run code. If you trust the file, add --trust"),
        ("model.pt2 --trust", "model.pt2: torch.export cannot load it"),
    ],
)
def test_bad_input(run, line, message):
    Path("model.pt2").write_text("not an archive")
    Path("x.safetensors").touch()
    assert_refused(run(f"build --target sm120 -o out {line}"), message)


@pytest.mark.skipif(torch.cuda.is_available(), reason="the GPU would be the target")
def test_no_target_and_no_gpu(run):
    assert_refused(run("build sources.py:dense -o out"), "no target was given")


@pytest.mark.parametrize("library", ["bitsandbytes", "transformers"])
def test_a_library_that_is_not_installed(run, llama, monkeypatch, library):
    monkeypatch.setitem(sys.modules, library, None)
    assert_refused(
        run("build llama --quantize nf4 --target sm120 -o out"), f"needs {library}, which is not installed"
    )


def pickled_weights():
    torch.save(tiny_llama().state_dict(), "llama/pytorch_model.bin")
    Path("llama/model.safetensors").unlink()


def configured(**changes):
    path = Path("llama/config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (pickled_weights, "need --trust"),
        (lambda: os.truncate("llama/model.safetensors", 1000), "llama/model.safetensors: it is truncated"),
        (lambda: os.truncate("llama/config.json", 10), "llama/config.json is not valid JSON"),
        (lambda: configured(num_hidden_layers=3), "its files lack model.layers.2"),
        (lambda: configured(quantization_config={"quant_method": "hqq"}), "it is quantized already"),
        (lambda: configured(architectures=["LlamaForSequenceClassification"]), "lack score.weight"),
    ],
)
def test_a_bad_checkpoint(run, llama, damage, message):
    damage()
    assert_refused(run("build llama --quantize fp8 --target sm120 -o out"), message)


def spawn(line):
    return subprocess.Popen(
        [*COMMAND, *line.split()], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )


def finish(line):
    process = spawn(line)
    out, err = process.communicate()
    assert "Traceback" not in err
    return process.returncode, out, err


@pytest.mark.slow
def test_in_a_child_process_piped_it_prints_json_alone():
    status, out, err = finish("build sources.py:dense --quantize fp8 --target sm89 -o out --json")
    assert (status, json.loads(out)) == (0, trtquant.Engine.load("out").report.to_dict())
    assert err == ""


@pytest.mark.slow
def test_bad_input_found_by_the_child():
    status, out, err = finish("build sources.py:uncalibrated --target sm89 -o out")
    assert (status, out) == (2, "")
    assert err.splitlines()[-1].startswith("trtquant: 0: input_quantizer: this quantizer is not calibrated")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "output", "message"),
    [
        ("crashing_builder", "old", 'crashed (Segmentation fault) during the step "Building the engine"'),
        ("killed_while_saving", "old", 'was killed during the step "Saving"'),
        ("killed_while_saving", "new", 'was killed during the step "Saving"'),
    ],
)
def test_a_crash_or_a_kill_gives_a_message_and_changes_nothing(source, output, message):
    def files():
        return {p: p.is_file() and p.read_bytes() for p in Path().rglob("*") if "__pycache__" not in p.parts}

    trtquant.Engine.load(Path(__file__).parents[1] / "samples" / "format-1").save("old")
    before = files()
    status, out, err = finish(f"build sources.py:{source} --quantize fp8 --target sm89 -o {output}")
    assert (status, out, files()) == (1, "", before)
    assert message in err.splitlines()[-1]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it sends signals and reads /proc")
@pytest.mark.parametrize(("name", "status"), [("SIGINT", 130), ("SIGKILL", -9)])
def test_the_child_ends_with_its_parent(name, status):
    def wait_for(condition):
        deadline = time.monotonic() + 100
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.1)

    def is_running(pid):
        try:
            return " Z " not in Path(f"/proc/{pid}/stat").read_text()
        except (FileNotFoundError, ProcessLookupError):
            return False

    # A shell's background job starts with SIGINT ignored, and the command would inherit that.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    process = spawn("build sources.py:waiting --target sm120 -o out")
    signal.signal(signal.SIGINT, previous)
    wait_for(lambda: Path("pid").exists() and Path("pid").read_text().endswith("\n"))
    process.send_signal(signal.Signals[name])
    process.communicate()
    wait_for(lambda: not is_running(int(Path("pid").read_text())))
    assert (process.returncode, Path("out").exists()) == (status, False)

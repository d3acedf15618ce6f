"""SmolLM2-135M-Instruct, from the hub, through the real builder."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from models import LIMITS, eager, error, quantize
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import trtquant
from trtquant.cli.calibration import read_text

pytestmark = pytest.mark.slow

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EMBEDDING_BYTES = 49152 * 576 * 2
TEXT = "Water boils sooner on a high mountain, because the air is thinner, so cooking there takes longer."


def output_of(*arguments):
    result = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize(("recipe", "limit"), [("nvfp4", 160e6), ("fp8", 210e6), ("nf4", 160e6)])
def test_the_command_line_builds_it_packed(recipe, limit, tmp_path):
    command = f"-m trtquant build {MODEL} --quantize {recipe} --target sm120 --json -o".split()
    report = json.loads(output_of(*command, tmp_path))
    (ids,) = json.loads((tmp_path / "engine.json").read_text())["inputs"]
    packed = sum(layer["weights"] * layer["bits_per_weight"] / 8 for layer in report["layers"])

    assert (tmp_path / "model.plan").stat().st_size == report["plan_bytes"] <= limit
    assert report["weight_bytes"] < 1.02 * (packed + EMBEDDING_BYTES)  # The tied embedding is there once.
    assert report["scratch_bytes"] < 50e6  # The linear layers, decoded all at once, would take 212 MB.
    assert (ids["min_shape"], ids["max_shape"]) == ([1, 1], [4, 512])
    assert [(layer["exact"], layer["fused"]) for layer in report["layers"]] == [(True, recipe != "nf4")] * 210


@pytest.mark.parametrize("format", ["nvfp4", "fp8", "nf4-nested"])
def test_the_simulated_network_against_eager(format):
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    calibration, ids = (tokenizer(text, return_tensors="pt").input_ids for text in (read_text(None), TEXT))
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float16).eval()
    model = quantize(model, format, calibration[:, :512])
    seen = {}
    blocks = (model.model.layers[i] for i in (0, 11, 29))
    for layer in (layer for block in blocks for layer in block.modules() if isinstance(layer, nn.Linear)):
        layer.register_forward_hook(lambda layer, args, result: seen.update({layer: (args, result)}))
    expected = eager(model, ids).logits
    for layer in seen:
        layer._forward_hooks.clear()

    assert len(seen) == 21
    for layer, (args, result) in seen.items():
        assert (
            error(trtquant.lower(layer, args, target="sm120").simulate(*args), result) < LIMITS["weight-only"]
        )

    # Over 30 blocks, activations that round to the next code compound. Eager differs from itself by about
    # as much when only its attention kernel changes, so that is the yardstick for the whole model.
    actual = error(trtquant.lower(model, (ids,), target="sm120").simulate(ids).logits, expected)
    model.set_attn_implementation("eager")
    spread = error(eager(model, ids).logits, expected)
    print(f"{format}: simulator {actual:.4f}, eager with its other attention kernel {spread:.4f}")
    assert actual < (LIMITS[format] if format == "nf4-nested" else 2 * spread)


def test_the_demo(tmp_path):
    out = output_of(Path(__file__).parents[1] / "examples" / "demo.py", "--tokens", 1, "-o", tmp_path)
    assert "nvfp4   modelopt  210     fp4_matmul" in out
    assert out.count("'The capital of France is Paris'") == 2

"""SmolLM2-135M-Instruct and ViT-base, from the hub."""

import json
import re
import runpy
import sys
from pathlib import Path

import pretrained
import pytest

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("fast_matmul")]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
README = (Path(__file__).parents[2] / "README.md").read_text()
EMBEDDING_BYTES, LINEAR_WEIGHTS = 49152 * 576 * 2, 106_168_320
LOSS = r"in (\d+) of 1385 \(([\d.]+)%\), KL ([\d.]+), relative L2 ([\d.]+)"
"""Another CPU rounds otherwise, which moves these figures."""
FP16_SCRATCH = 34.8e6
"""Of stock Torch-TensorRT, from benchmarks/engines.py."""


@pytest.mark.parametrize(("recipe", "bits"), [("nvfp4", 4.5), ("fp8", 8), ("nf4", 4.127)])
def test_the_readmes_command_builds_it_packed(recipe, bits, workplace, run):
    """The README's own recipe runs as typed. For the others only the plan counts, so they skip the checks."""
    command, _, shown = README.partition("```console\n$ trtquant ")[2].partition("\n```")[0].partition("\n")
    if recipe == "nvfp4":
        status, out, err = run(command)
        assert status == 0, err
        assert re.sub(LOSS, "", out) == re.sub(LOSS, "", f"{shown}\n")
        ours, readmes = (list(map(float, re.search(LOSS, text).groups())) for text in (out, shown))
        assert ours == pytest.approx(readmes, rel=0.1)
    else:
        status, _, err = run(f"{command.replace('nvfp4', recipe)} --no-self-check --no-float-comparison")
        assert status == 0, err
    manifest = json.loads(Path("engine/engine.json").read_text())
    report, (ids,) = manifest["report"], manifest["inputs"]
    checkpoint = LINEAR_WEIGHTS * bits / 8 + EMBEDDING_BYTES  # The tied embedding is there once.

    assert Path("engine/model.plan").stat().st_size == report["plan_bytes"] < 1.15 * checkpoint
    assert report["weight_bytes"] < 1.02 * checkpoint
    assert report["weight_bytes"] + report["code_bytes"] == report["plan_bytes"]
    assert report["scratch_bytes"] < FP16_SCRATCH + 2 * 1536 * 576 * 2
    assert (ids["min_shape"], ids["max_shape"]) == ([1, 1], [4, 512])
    assert [(layer["exact"], layer["fused"]) for layer in report["layers"]] == [(True, recipe != "nf4")] * 210


@pytest.mark.parametrize("kind", pretrained.MODELS)
@pytest.mark.parametrize("recipe", pretrained.RECIPES)
def test_the_short_form_of_the_regression_suite(kind, recipe):
    baseline = json.loads(pretrained.BASELINES.read_text())[pretrained.MODELS[kind]][recipe]["short"]
    figures = pretrained.measure(kind, recipe, ["short"])["short"]
    assert figures["count"] == baseline["count"]
    assert pretrained.regressions(recipe, figures, baseline) == []


def test_the_regression_suite_can_fail():
    baseline = json.loads(pretrained.BASELINES.read_text())[MODEL]["nf4"]["short"]
    for change in (
        {"added": 0.006},
        {"perplexity_ours": 1.01 * baseline["perplexity_ours"]},
        {"top1_ours_eager": 0.9},
    ):
        assert len(pretrained.regressions("nf4", baseline | change, baseline)) == 1


def test_the_demo(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["demo.py", "--tokens", "1", "-o", str(tmp_path)])
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "demo.py"), run_name="__main__")
    out = capsys.readouterr().out
    assert "nvfp4   modelopt  210     fp4_matmul" in out
    assert out.count("'The president of the United States of America'") == 2

"""The plan goes through a file, a build knows what it needs, and ``inspect`` reads little."""

import copy
import errno
import json
import mmap
import pickle
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import flux
import pytest
import torch
from measuring import Memory
from models import mlp, quantize
from saved import ONLY_IN_FILES, save, state_of
from torch import nn
from zoo import ZOO

import trtquant
from trtquant.backend import export
from trtquant.compiler import checkpoint_report, resources
from trtquant.core import tensor_files as files
from trtquant.core.target import Target

X = torch.ones(4, 256).half()
pytestmark = pytest.mark.usefixtures("workplace")


@pytest.fixture(scope="module")
def model():
    return quantize(mlp(256), "nf4")


def test_the_plan_is_mapped_from_a_file_that_has_no_name(model, tmp_path, monkeypatch):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    engine = trtquant.build(model, (X,), target="sm120")
    engine.save("engine")
    saved = Path("engine/model.plan").read_bytes()
    assert not list(scratch.iterdir())
    assert isinstance(engine.plan.obj, mmap.mmap)
    assert engine.plan == bytes(engine.plan) == copy.deepcopy(engine).plan == saved


def test_a_loaded_engine_outlives_its_file(model):
    trtquant.build(model, (X,), target="sm120").save("engine")
    engine, saved = trtquant.Engine.load("engine"), Path("engine/model.plan").read_bytes()
    assert isinstance(engine.plan.obj, mmap.mmap)
    Path("engine/model.plan").touch()
    shutil.rmtree("engine")
    assert engine.plan == pickle.loads(pickle.dumps(engine)).plan == saved


def test_a_plan_that_is_overwritten_in_place_is_never_used(model):
    trtquant.build(model, (X,), target="sm120").save("engine")
    engine = trtquant.Engine.load("engine")
    Path("engine/model.plan").write_bytes(b"written over in place")
    with pytest.raises(trtquant.TrtQuantError, match=r"model\.plan was overwritten after it was loaded"):
        engine.save("other")


def test_a_disk_that_fills_while_the_builder_writes(model, monkeypatch):
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda **_: Path("/dev/full").open("r+b"))  # noqa: SIM115
    with pytest.raises(trtquant.TrtQuantError, match=r"could not write the plan.*TMPDIR") as raised:
        trtquant.build(model, (X,), target="sm120")
    assert raised.value.__cause__.errno == errno.ENOSPC


@pytest.mark.parametrize("lacking", ["memory", "disk"])
def test_a_build_stops_before_export_with_the_figure_that_inspect_gives(lacking, run, monkeypatch):
    line = "sources.py:dense --quantize nf4 --target sm120"
    needed = json.loads(run(f"inspect {line} --json")[1])[f"build_{lacking}_bytes"]
    monkeypatch.setattr(export.Call, "export", lambda *_: pytest.fail("it went on"))
    if lacking == "memory":
        monkeypatch.setattr(resources, "free_memory", lambda: needed // 2)
    else:
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=needed - 1))
    status, _, err = run(f"build {line} -o engine")
    assert (status, Path("engine").exists()) == (1, False)
    assert f"needs about {needed / 1e6:.1f} MB of {lacking}" in err


V2 = {"max": 1000, "current": 700, "stat": "active_file 50\ninactive_file 100"}
V1 = {"limit_in_bytes": 1000, "usage_in_bytes": 700, "stat": "total_active_file 50\ntotal_inactive_file 100"}


@pytest.mark.parametrize(
    ("folder", "values", "free"),
    [
        ("", V2, 450),
        ("", V2 | {"swap.max": 0, "swap.current": 0}, 450),
        ("", V2 | {"swap.max": 300, "swap.current": 100}, 650),
        ("", V2 | {"swap.max": 10**6, "swap.current": 0}, 5450),
        ("", V2 | {"swap.max": "max", "swap.current": 0}, 5450),
        ("", V2 | {"max": "max"}, 25000),
        ("memory", V1, 450),
        ("memory", V1 | {"memsw.limit_in_bytes": 1000, "memsw.usage_in_bytes": 700}, 450),
        ("memory", V1 | {"memsw.limit_in_bytes": 2000, "memsw.usage_in_bytes": 800}, 1350),
        ("memory", V1 | {"limit_in_bytes": 2**63 - 4096}, 25000),
        ("", {}, 25000),
    ],
)
def test_a_container_s_limits_count_and_its_file_cache_is_free(folder, values, free, tmp_path, monkeypatch):
    (tmp_path / folder).mkdir(exist_ok=True)
    for name, value in values.items():
        (tmp_path / folder / f"memory.{name}").write_text(f"{value}\n")
    monkeypatch.setattr(resources, "_CGROUPS", tmp_path)
    monkeypatch.setattr(resources.psutil, "virtual_memory", lambda: SimpleNamespace(available=20000))
    monkeypatch.setattr(resources.psutil, "swap_memory", lambda: SimpleNamespace(free=5000))
    assert resources.free_memory() == free


def test_the_refusal_for_lack_of_memory_names_its_override(model, monkeypatch):
    monkeypatch.setattr(resources, "free_memory", lambda: 1)
    monkeypatch.setenv("TRTQUANT_SKIP_MEMORY_CHECK", "0")
    with pytest.raises(trtquant.TrtQuantError, match="set TRTQUANT_SKIP_MEMORY_CHECK=1"):
        trtquant.build(model, (X,), target="sm120")
    monkeypatch.setenv("TRTQUANT_SKIP_MEMORY_CHECK", "1")
    assert len(trtquant.build(model, (X,), target="sm120").report.layers) == 2


LIVE = ["bitsandbytes NF4, nested", "bitsandbytes LLM.int8", "quanto int4", "quanto int8", "quanto float8"]
WRITERS = {name: format.quantize for name, format in ONLY_IN_FILES.items()}
WRITERS |= {name: state_of(ZOO[name].quantize) for name in LIVE}


@pytest.mark.parametrize("name", WRITERS)
def test_a_skimmed_checkpoint_gives_the_same_rows(name, tmp_path, monkeypatch):
    WRITERS[name](mlp(256), X, tmp_path)

    def reports(**options):
        loaded = trtquant.load(tmp_path, into=mlp(256).to("meta"), **options)
        listed = checkpoint_report.report_of(tmp_path, Target(89), None, "speed")
        return listed, trtquant.inspect(loaded, target="sm120")

    whole = reports()
    monkeypatch.setattr(files, "SKIM_FROM", 0)
    for skimmed, expected in zip(reports(_skim=True), whole, strict=True):
        assert (skimmed.layers, skimmed.build_memory_bytes) == (expected.layers, expected.build_memory_bytes)
        assert files.SKIMMED in skimmed.notes


def test_a_skimmed_checkpoint_may_hold_plain_fp8_and_a_mask(tmp_path, monkeypatch):
    def made():
        model = nn.Sequential(nn.Embedding(8, 64), nn.Linear(64, 64), nn.Conv1d(4, 4, 3)).half()
        model.register_buffer("mask", torch.ones(8, 8).bool())
        return model

    state = made().state_dict()
    save(tmp_path, state | {k: v.to(torch.float8_e4m3fn) for k, v in state.items() if k.endswith("weight")})
    whole = trtquant.inspect(trtquant.load(tmp_path, into=made()), target="sm120")
    monkeypatch.setattr(files, "SKIM_FROM", 0)
    assert (
        trtquant.inspect(trtquant.load(tmp_path, into=made(), _skim=True), target="sm120").layers
        == whole.layers
    )


@pytest.mark.slow
def test_inspect_leaves_the_codes_of_a_large_checkpoint_unread(tmp_path):
    weights = flux.write_nf4({"num_layers": 1, "num_single_layers": 1}, tmp_path)
    memory = Memory()
    report = checkpoint_report.report_of(tmp_path, Target(120), None)
    assert sum(row.weights for row in report.layers) == weights
    assert memory.peak < 0.3 * weights / 2


def test_help_imports_nothing_heavy():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "trtquant", "--help"], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "trtquant.cli.arguments" in imported
    assert not imported & {"torch", "numpy", "tensorrt", "transformers", "pydantic"}

"""``Engine.save`` and ``Engine.load``."""

import hashlib
import json
import math
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from models import mlp, quantize
from torch.export import Dim

import trtquant
from trtquant.backend.torch_trt import VERSION
from trtquant.manifest import storage

SAMPLES = Path(__file__).parents[1] / "samples"
X = torch.ones(4, 64).half()


def built(format):
    dynamic = ({0: Dim("batch", min=1, max=8)},)
    return trtquant.build(quantize(mlp(), format, X), (X,), dynamic_shapes=dynamic, target="rtx5090")


@pytest.fixture(scope="module")
def old():
    return built("nf4")


@pytest.fixture(scope="module")
def new():
    return built("fp8")


def names(directory):
    return sorted(path.name for path in directory.iterdir())


def names_of(engine):
    return sorted({"engine.json", "model.plan", *engine._files})


def test_round_trip(old, tmp_path):
    directory = tmp_path / "new" / "a [b]* é"
    old.save(str(directory))
    loaded, data = trtquant.Engine.load(directory), json.loads((directory / "engine.json").read_text())

    assert (loaded.plan, loaded.report) == (old.plan, old.report)
    assert (names(directory.parent), names(directory)) == ([directory.name], names_of(old))
    assert (data["format_version"], data["target"]) == (2, "sm120")
    assert data["tensorrt"] == {"flavour": "rtx", "version": VERSION}
    assert data["plan_sha256"] == hashlib.sha256((directory / "model.plan").read_bytes()).hexdigest()
    shapes = {"dtype": "float16", "min_shape": [1, 64], "opt_shape": [4, 64], "max_shape": [8, 64]}
    assert (data["inputs"], data["outputs"]) == (
        [{"name": "input", **shapes}],
        [{"name": "output0", **shapes}],
    )
    assert data["report"] == old.report.to_dict()


@pytest.mark.parametrize("sample", sorted(SAMPLES.glob("format-*")), ids=lambda path: path.name)
def test_every_format_version_still_opens_whole(sample, tmp_path):
    engine = trtquant.Engine.load(sample)
    engine.save(tmp_path)
    before, after = (json.loads((place / "engine.json").read_text()) for place in (sample, tmp_path))

    def holds(new, old):
        if isinstance(old, dict):
            return all(holds(new[key], old[key]) for key in old.keys() - {"format_version"})
        return len(new) == len(old) and all(map(holds, new, old)) if isinstance(old, list) else new == old

    assert engine.plan == (sample / "model.plan").read_bytes()
    assert holds(after, before)


def test_there_is_a_sample_of_the_current_format(old, tmp_path):
    old.save(tmp_path)
    assert (
        SAMPLES / f"format-{json.loads((tmp_path / 'engine.json').read_text())['format_version']}"
    ).is_dir()


def test_saving_again_replaces_the_engine_and_keeps_other_files(old, new, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    old.save(tmp_path)
    new.save(tmp_path)
    assert trtquant.Engine.load(tmp_path).plan == new.plan
    assert names(tmp_path) == [*names_of(new), "notes.txt"]


@pytest.mark.parametrize("had_engine", [False, True])
def test_a_kill_at_any_step_leaves_a_whole_engine_or_none(old, new, tmp_path, monkeypatch, had_engine):
    directory, states = tmp_path / "work" / "engine", []
    directory.parent.mkdir()
    if had_engine:
        old.save(directory)

    def snapshot_around(step):
        def wrapped(*args):
            states.append(shutil.copytree(directory.parent, tmp_path / str(len(states))))
            step(*args)
            states.append(shutil.copytree(directory.parent, tmp_path / str(len(states))))

        return wrapped

    with monkeypatch.context() as patch:
        for step in ("replace", "rename", "fsync"):
            patch.setattr(os, step, snapshot_around(getattr(os, step)))
        new.save(directory)

    def held(state):
        return trtquant.Engine.load(state / "engine").plan if (state / "engine").exists() else None

    before = [held(state) for state in states]
    assert set(before) == {old.plan if had_engine else None, new.plan}
    for state, plan in zip(states, before, strict=True):
        storage.tidy(state / "engine", os.getpid())
        files = [path for path in state.rglob("*") if path.is_file()]
        assert (len(files), held(state)) == (len(names_of(new)) if plan else 0, plan)


def test_a_full_disk_leaves_the_old_engine(old, new, tmp_path, monkeypatch):
    old.save(tmp_path / "engine")

    def full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    for name in ("engine", "other"):
        with pytest.raises(trtquant.TrtQuantError, match="No space left"):
            new.save(tmp_path / name)
    assert trtquant.Engine.load(tmp_path / "engine").plan == old.plan
    assert (names(tmp_path), names(tmp_path / "engine")) == (["engine"], names_of(old))


def test_saves_into_one_directory_do_not_mix(old, new, tmp_path):
    def save_and_load(engine):
        engine.save(tmp_path / "engine")
        loaded = trtquant.Engine.load(tmp_path / "engine")
        return loaded.plan, loaded.report.layers[0].format

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(save_and_load, [old, new] * 10)) <= {(old.plan, "nf4"), (new.plan, "fp8")}


def edit(change):
    def apply(directory):
        data = json.loads((directory / "engine.json").read_text())
        change(data)
        (directory / "engine.json").write_text(json.dumps(data))

    return apply


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda d: (d / "engine.json").unlink(), "holds no engine.json"),
        (lambda d: (d / "model.plan").unlink(), "model.plan: No such file"),
        (lambda d: os.truncate(d / "model.plan", 100), "model.plan does not match the checksum"),
        (lambda d: os.truncate(d / "engine.json", 100), "engine.json: it is not an engine's JSON"),
        (lambda d: os.truncate(d / "engine.json", 65 << 20), "engine.json: it is over the limit of 64 MiB"),
        (lambda d: (d / "engine.json").write_text("[]"), "engine.json: it is not an engine's JSON"),
        (edit(lambda data: data.update(format_version=99)), "format version 99.*Upgrade trtquant"),
        (edit(lambda data: data.pop("inputs")), "lacks the field 'inputs'"),
        (edit(lambda data: data.update(plan_sha256="../x")), "its field plan_sha256 is wrong"),
        (edit(lambda data: data["inputs"][0].update(min_shape=[1])), "its field inputs.0 is wrong"),
        (edit(lambda data: data["report"]["layers"][1].update(weights="many")), "report.layers.1.weights is"),
        (edit(lambda data: data["report"]["layers"][0].update(bits_per_weight=math.nan)), "per_weight is"),
        (edit(lambda data: data["report"]["layers"][0].update(bits_per_weight=1e308)), "per_weight is"),
        (edit(lambda data: data["report"].update(plan_bytes=10**400)), "report.plan_bytes is wrong"),
        (edit(lambda data: data["inputs"][0].update(max_shape=[10**30, 64])), "inputs.0.max_shape.0 is"),
        (edit(lambda data: data["call"].update(ties=[[["input", 7]]])), "call.ties is wrong"),
        (edit(lambda data: data["call"].update(rules={"input": [{"step": 0}]})), "call.rules.input is"),
    ],
)
def test_a_damaged_directory(old, tmp_path, damage, message):
    old.save(tmp_path)
    damage(tmp_path)
    with pytest.raises(trtquant.TrtQuantError, match=message):
        trtquant.Engine.load(tmp_path)


def test_the_models_own_values_may_be_infinite(old, tmp_path):
    old.save(tmp_path)
    edit(lambda data: data["call"].update(constants={"limit": math.inf}))(tmp_path)
    assert trtquant.Engine.load(tmp_path)._signature.constants == {"limit": math.inf}


def test_a_file_in_the_way(old, tmp_path):
    (tmp_path / "file").write_text("mine")
    with pytest.raises(trtquant.TrtQuantError, match="file is not a directory"):
        old.save(tmp_path / "file" / "engine")


@pytest.mark.slow
def test_two_processes_that_save_into_one_directory_do_not_mix(old, new, tmp_path):
    script = "import sys, trtquant\nfor _ in range(30): trtquant.Engine.load(sys.argv[1]).save(sys.argv[2])"
    for name, engine in (("old", old), ("new", new), ("both", old)):
        engine.save(tmp_path / name)
    commands = ([sys.executable, "-c", script, tmp_path / name, tmp_path / "both"] for name in ("old", "new"))
    processes, seen = list(map(subprocess.Popen, commands)), set()
    while not seen or any(process.poll() is None for process in processes):
        loaded = trtquant.Engine.load(tmp_path / "both")
        seen.add((loaded.plan, loaded.report.layers[0].format))
    assert [process.wait() for process in processes] == [0, 0]
    assert seen <= {(old.plan, "nf4"), (new.plan, "fp8")}
    assert names(tmp_path / "both") == names_of(old)


def test_loading_unpickles_nothing_and_imports_no_class(old, tmp_path):
    old.save(tmp_path)
    edit(lambda data: data["call"].update(returns={"dict": [], "class": "this:s"}))(tmp_path)
    script = (
        "import sys, trtquant.runtime.engine, trtquant.manifest.result_structure; events = set()\n"
        "sys.addaudithook(lambda event, _: events.add(event))\n"
        "returns = trtquant.Engine.load(sys.argv[1])._signature.returns\n"
        "trtquant.manifest.result_structure.restore(returns, {})\n"
        "print('open' in events, 'pickle.find_class' in events, {'this', 'torch'} & sys.modules.keys())"
    )
    assert (
        subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True) == "True False set()\n"
    )

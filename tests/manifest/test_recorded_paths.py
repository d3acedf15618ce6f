"""A saved engine names no absolute path, and the commands made from it still name the right files."""

import dataclasses
import json
import os
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
from models import tiny_llama

import trtquant
from trtquant.cli import arguments, streams
from trtquant.cli.recorded_arguments import spelled_out
from trtquant.core import shell_commands
from trtquant.families.origin import origin_of

SAMPLE = Path(__file__).parents[1] / "samples" / "format-1"
pytestmark = pytest.mark.usefixtures("workplace")


def built_from(*line):
    engine = trtquant.Engine.load(SAMPLE)
    words = spelled_out(arguments.parser().parse_args(["build", *map(str, line), "-o", "out"]))
    return trtquant.Engine(dataclasses.replace(engine._manifest, arguments=words), engine._files)


def stored(directory):
    return json.loads(Path(directory, "engine.json").read_text())["arguments"]


def printed(directory):
    return shlex.split(shell_commands.build(trtquant.Engine.load(directory)._manifest.arguments, None))[2:-2]


def test_paths_follow_the_engine(tmp_path, monkeypatch):
    Path("project/deep/er").mkdir(parents=True)
    for name in ("m.py", "w=1.safetensors"):
        Path("project", name).touch()
    Path("link").symlink_to("project/deep/er")
    line = tmp_path / "project/m.py:f", "--weights", "project/w=1.safetensors", "--exclude", "/a"
    built_from(*line).save("project/out")
    assert stored("project/out") == ["../m.py:f", "--exclude=/a", "--weights=../w=1.safetensors"]
    trtquant.Engine.load("project/out").save("link/copy")
    assert stored("link/copy")[0] == "../../../m.py:f"
    Path("project").rename("moved")
    assert printed("moved/deep/er/copy")[::2] == ["moved/m.py:f", "--weights=moved/w=1.safetensors"]
    monkeypatch.chdir("moved/out")
    assert printed(".")[0] == f"{tmp_path}/moved/m.py:f"


@pytest.mark.parametrize("source", ["org/model", "package.module:make"])
def test_a_source_that_is_no_path_stays(source):
    built_from(source).save("a/out")
    assert stored("a/out") == printed("a/out") == [source]


def test_a_missing_folder_is_not_printed_as_an_id():
    Path("org/model").mkdir(parents=True)
    built_from("org/model").save("out")
    Path("org/model").rmdir()
    assert printed("out") == ["./org/model"]


def test_an_engine_outside_the_home_directory_does_not_name_the_user(tmp_path, monkeypatch):
    Path("alice/model").mkdir(parents=True)
    monkeypatch.setenv("HOME", str(tmp_path / "alice"))
    built_from("~/model").save("out")
    assert (stored("out"), printed("out")) == (["~/model"], ["alice/model"])


def test_the_arguments_of_an_earlier_release(tmp_path):
    shutil.copytree(SAMPLE, "old")
    words = ["../as/typed", f"--weights={tmp_path}/w.safetensors"]
    data = json.loads((SAMPLE / "engine.json").read_text()) | {"arguments": words}
    Path("old/engine.json").write_text(json.dumps(data))
    trtquant.Engine.load("old").save("a/new")
    assert stored("a/new") == ["../as/typed", "--weights=../../w.safetensors"]
    assert printed("old") == printed("a/new") == ["../as/typed", "--weights=./w.safetensors"]


def test_a_configuration_loses_its_paths_and_keeps_its_labels(tmp_path):
    model = tiny_llama()
    model.config.id2label = {0: "/m/09x0r", 1: str(tmp_path)}
    model.config.vision = {"_name_or_path": "/home/alice/clip", "tower": str(tmp_path), "width": 8}
    config = origin_of(model, generates=True).config
    assert (config["vision"], config["id2label"]) == ({"width": 8}, {"0": "/m/09x0r", "1": str(tmp_path)})


@pytest.mark.slow
def test_no_file_of_a_build_holds_a_path(run, llama, tmp_path):
    for name in ("llama/config.json", "llama/tokenizer_config.json"):
        extra = {"special_tokens_map_file": f"{tmp_path}/gone.json", "cache_dir": str(tmp_path)}
        Path(name).write_text(json.dumps(json.loads(Path(name).read_text()) | extra))
    source = f"{tmp_path}/llama --quantize nf4 --target sm120"
    assert run(f"build {source} --kv-cache --no-self-check -o out")[0] == 0
    assert run(f"onnx {source} --input 1x4 -o out/model.onnx")[0] == 0
    places = [os.fsencode(place) for place in (tmp_path, Path(trtquant.__file__).parent, "site-packages")]
    leaks = {path.name: any(place in path.read_bytes() for place in places) for path in Path("out").iterdir()}
    assert leaks == dict.fromkeys(
        ["engine.json", "model.plan", "model.sample", "model.tokenizer", "model.onnx"], False
    )


@pytest.mark.parametrize("name", ["a\u3000b", "a\xa0b", "it's\ta\\n\n1", "a\u200cb\u202e", "caf\udce9"])
def test_a_printed_command_names_the_same_file(name):
    line = streams.visible(shell_commands.build([name], None, program="printf").replace("build", "%s/", 1))
    assert subprocess.check_output(["bash", "-c", line]).split(b"/")[0] == os.fsencode(name)

"""``trtquant triton``. Standard TensorRT needs a GPU, so these engines only carry its name."""

import importlib.util
import json
import os
from pathlib import Path

import pytest
import torch
import tritonclient
from google.protobuf import text_format
from hypothesis import given
from hypothesis import strategies as st
from models import Function, linear4bit
from torch import nn
from torch.export import Dim

import trtquant
from trtquant.cli.main import main

pytestmark = pytest.mark.usefixtures("workplace")


def messages():
    """The package tritonclient.grpc would import gRPC too."""
    file = Path(*tritonclient.__path__, "grpc", "model_config_pb2.py")
    spec = importlib.util.spec_from_file_location("model_config_pb2", file)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


PROTO = messages()


@pytest.fixture(scope="module")
def lowered():
    def forward(m, x, ids, flags):
        return {"logits": m.layer(x), "count": (ids.sum(1) * flags).int()}

    batch, length = Dim("batch", min=1, max=8), Dim("length", min=1, max=32)
    inputs = (
        torch.randn(2, 5, 64).half(),
        torch.ones(2, 5, dtype=torch.int64),
        torch.ones(2, dtype=torch.bool),
    )
    shapes = (({0: batch, 1: length}, {0: batch, 1: length}, {0: batch}),)
    model = Function(forward, layer=linear4bit(nn.Linear(64, 48).half()))
    return trtquant.lower(model, inputs, dynamic_shapes=shapes, target="sm120")


@pytest.fixture(scope="module")
def engine(lowered):
    return lowered.build()


def save(engine, change=lambda data: None, flavour="standard"):
    engine.save("my-model")
    data = json.loads(Path("my-model/engine.json").read_text())
    data["tensorrt"]["flavour"] = flavour
    change(data)
    Path("my-model/engine.json").write_text(json.dumps(data))


def config(*flags, name="my-model"):
    assert main(["triton", "my-model/", "-o", "models", *flags]) == 0
    return text_format.Parse(Path("models", name, "config.pbtxt").read_text(), PROTO.ModelConfig())


def full_shape(config, tensor):
    dims = tensor.reshape.shape if tensor.HasField("reshape") else tensor.dims
    assert len(tensor.dims) > 0
    return (*[-1] * (config.max_batch_size > 0), *dims)


@pytest.mark.parametrize(("flags", "batch"), [(("--batching",), 8), ((), 0), (("--no-batching",), 0)])
def test_names_types_and_dims_are_the_networks(lowered, engine, flags, batch):
    save(engine)
    found, network = config(*flags), lowered.network
    types = {"HALF": "TYPE_FP16", "INT64": "TYPE_INT64", "INT32": "TYPE_INT32", "BOOL": "TYPE_BOOL"}
    inputs = [network.get_input(i) for i in range(network.num_inputs)]
    outputs = [network.get_output(i) for i in range(network.num_outputs)]

    for ours, theirs in ((found.input, inputs), (found.output, outputs)):
        assert [(t.name, PROTO.DataType.Name(t.data_type), full_shape(found, t)) for t in ours] == [
            (t.name, types[t.dtype.name], tuple(t.shape)) for t in theirs
        ]
    assert (found.name, found.platform, found.max_batch_size) == ("my-model", "tensorrt_plan", batch)
    assert found.HasField("dynamic_batching") == bool(batch)
    assert Path("models/my-model/1/model.plan").read_bytes() == engine.plan


@pytest.mark.parametrize(
    "change",
    [
        lambda data: data["inputs"][2].update(min_shape=[8]),
        lambda data: data["inputs"][2].update(max_shape=[9]),
        lambda data: data["outputs"][1].update(min_shape=[1], opt_shape=[1], max_shape=[1]),
        lambda data: [x["min_shape"].__setitem__(0, 2) for x in (*data["inputs"], *data["outputs"])],
    ],
)
def test_no_batching_unless_every_tensor_starts_with_the_batch(engine, change, capsys):
    save(engine, change)
    assert main(["triton", "my-model", "-o", "models", "--batching"]) == 2
    assert "leave out --batching" in capsys.readouterr().err
    found = config()
    assert (found.max_batch_size, list(found.output[0].dims)) == (0, [-1, -1, 48])


@given(
    st.text(st.characters(codec="utf-8", min_codepoint=1), min_size=1)
    | st.just('x" } max_batch_size: 9 #\\\n')
)
def test_any_tensor_name_stays_text(engine, name):
    save(engine, lambda data: data["outputs"][0].update(name=name))
    found = config("--batching")
    assert ([tensor.name for tensor in found.output], found.max_batch_size) == ([name, "count"], 8)


def scalar(data):
    data["outputs"][1].update(min_shape=[], opt_shape=[], max_shape=[])


@pytest.mark.parametrize(
    ("change", "flags", "message"),
    [
        *(
            (lambda data: None, [f"--name={n}"], "cannot name a model")
            for n in ("", "../x", "a b", '"', ".x", "é")
        ),
        (lambda data: None, ["-o", "."], "would go into my-model itself"),
        (
            lambda data: data["call"].update(guards=["inputs_0.shape[1] % 4 == 0"]),
            [],
            "would take others too",
        ),
        (scalar, [], "cannot take the tensor 'count', a scalar"),
        (lambda data: data.update(caches={"a": "b"}), [], "without --kv-cache"),
        (
            lambda data: data["call"].update(slots={"rank": 1, "layers": {}, "routes": {}}),
            [],
            "without --lora-rank",
        ),
        (lambda data: data.update(plan_sha256="0" * 64), [], "does not match the checksum"),
    ],
)
def test_what_is_refused_writes_nothing(engine, capsys, change, flags, message):
    save(engine, change)
    assert main(["triton", "my-model", "-o", "models", *flags]) == 2
    assert message in capsys.readouterr().err
    assert not Path("models").exists()


def test_an_rtx_plan_gets_the_commands_for_a_standard_one(run):
    assert run("build sources.py:dense --quantize fp8 --target sm120 -o out")[0] == 0
    status, _, err = run("triton out -o models --batching")
    assert (status, Path("models").exists()) == (2, False)
    assert "pip install 'trtquant[datacenter" in err
    assert err.endswith(
        "/trtquant build sources.py:dense --quantize=fp8 -o engine-rebuilt"
        " && .venv-datacenter/bin/trtquant triton engine-rebuilt --output=models --name=out --batching\n"
    )


def test_other_models_and_earlier_output_stay_whole(engine, capsys, monkeypatch):
    def files():
        return {path: path.read_bytes() for path in Path("models").rglob("*") if path.is_file()}

    save(engine)
    Path("models/theirs").mkdir(parents=True)
    Path("models/theirs/config.pbtxt").write_text('name: "theirs"')
    assert config("--batching").max_batch_size == 8
    before = files()
    assert main(["triton", "my-model", "-o", "models", "--name", "theirs"]) == 2
    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", lambda *_: open("/dev/full", "wb", buffering=0).write(b"x"))  # noqa: PTH123, SIM115
        assert main(["triton", "my-model", "-o", "models", "--no-batching"]) == 2
    assert "No space left" in capsys.readouterr().err
    assert files() == before
    assert config("--no-batching").max_batch_size == 0

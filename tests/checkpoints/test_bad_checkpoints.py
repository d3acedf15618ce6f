"""A damaged checkpoint gets an error that names the file, the layer and the cause, and changes nothing."""

import json
import struct
from contextlib import suppress

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from models import mlp, tiny_llama
from saved import (
    WEIGHTS,
    as_tensor,
)
from small_checkpoints import KINDS, WIDTH, assert_refused, sound, write
from torch import nn

import trtquant

STATE = "weight.quant_state.bitsandbytes__nf4"


# Each writer, and one of its keys that holds scales.


@pytest.mark.parametrize("kind", KINDS)
def test_a_missing_short_or_nan_scale(kind, tmp_path):
    trtquant.load(write(tmp_path, kind), into=mlp(WIDTH))
    key = f"2.{KINDS[kind][1]}"
    scale, layer = sound(kind)[0][key], rf"{WEIGHTS}: 2: "
    assert_refused(write(tmp_path, kind, {key: None}), layer, "missing")
    assert_refused(write(tmp_path, kind, {key: scale.flatten()[:-1]}), layer, "scale|shape")
    if scale.numel() > 1 and kind != "comfy int8":  # Which may have one scale in all.
        assert_refused(write(tmp_path, kind, {key: scale.flatten()[:1]}), layer, "scale|shape")
    if scale.ndim == 2 and 1 not in scale.shape and len(set(scale.shape)) == 2:
        assert_refused(write(tmp_path, kind, {key: scale.t()}), layer, "scale|shape")
    spoiled = (
        scale.float().flatten().index_fill(0, torch.tensor(0), torch.nan).view(scale.shape).to(scale.dtype)
    )
    assert_refused(write(tmp_path, kind, {key: spoiled}), layer, "NaN")


@pytest.mark.parametrize("kind", KINDS)
def test_a_wrong_shape_an_unknown_key_and_each_missing_key(kind, tmp_path):
    for sizes in ((WIDTH, 2 * WIDTH), (WIDTH // 2, 2 * WIDTH)):
        module = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(*sizes))
        assert_refused(write(tmp_path, kind), rf"{WEIGHTS}: 2: ", module=module)
    for key in ("2.weight_zero", "2.weight.rotation", "2.lora_up.weight"):
        assert_refused(
            write(tmp_path, kind, {key: torch.ones(2)}), f"has the key {key}, which trtquant does not know"
        )
    optional = ("2.weight_format", "2.input_scale", "2.output_scale", "2.weight_shape", "2.comfy_quant")
    for key in (key for key in sound(kind)[0] if key.startswith("2.") and key not in optional):
        assert_refused(write(tmp_path, kind, {key: None}), r"\b2[.:]")


def test_the_wrong_layers(tmp_path):
    path = write(tmp_path, "nf4")
    assert_refused(path, r"no place for 2\.", module=mlp(WIDTH)[:2])
    assert_refused(
        path, r"the key 3\.weight, 3\.bias is missing", module=mlp(WIDTH).append(nn.LayerNorm(WIDTH))
    )
    with pytest.raises(trtquant.TrtQuantError, match="is quantized already"):
        trtquant.load(path, into=trtquant.load(path, into=mlp(WIDTH)))
    with pytest.raises(trtquant.TrtQuantError, match=r"no config.json, .* pass into="):
        trtquant.load(path)


@pytest.mark.parametrize("kind", ["modelopt", "comfy nvfp4"])
def test_nvfp4_with_no_marker(kind, tmp_path):
    assert_refused(
        write(tmp_path, kind, header={}, files={}), ": 0: it is NVFP4 with no marker.*nibble order"
    )


@pytest.mark.parametrize("kind", ["gptq", "awq", "compressed int", "fp8", "quanto int4"])
def test_a_file_without_its_description(kind, tmp_path):
    assert_refused(write(tmp_path, kind, files={}), ": 0: ", "config=")


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        (
            "nf4",
            {f"2.{STATE}": as_tensor({"blocksize": 64})[:-1]},
            "2: its quantization state is not valid JSON",
        ),
        (
            "nf4",
            {
                f"2.{STATE}": as_tensor(
                    {"quant_type": "nf4", "blocksize": 64, "dtype": "float16", "shape": [2**30] * 2}
                )
            },
            "2: .* needs .* bytes of codes",
        ),
        (
            "nested",
            {"2.weight.nested_absmax": None, "2.weight.nested_quant_map": None},
            "2: .*nested_absmax is missing",
        ),
        (
            "comfy fp8",
            {"2.comfy_quant": as_tensor({"format": "svdquant"})},
            "2: in its comfy_quant, format is 'svdquant'",
        ),
        (
            "comfy fp8",
            {"2.comfy_quant": as_tensor({"format": "float8_e4m3fn", "skew": 1})},
            "2: .* has the field skew",
        ),
        ("comfy fp8", {"2.input_scale": torch.tensor(torch.inf)}, "2: input_scale is inf"),
        (
            "comfy fp8",
            dict.fromkeys(["2.comfy_quant", "2.weight_scale", "2.input_scale"]),
            "2: .* the scale is missing",
        ),
        ("comfy legacy", dict.fromkeys(["0.scale_weight", "2.scale_weight"]), "0: .* the scale is missing"),
        ("modelopt", {"2.weight_scale_2": torch.tensor(-1.0)}, "2: a scale of this nvfp4 weight is negative"),
        (
            "compressed nvfp4",
            {"2.weight_packed": torch.ones(64, 128, dtype=torch.uint8)},
            "2: 64x128 bytes do not make",
        ),
        ("gptq", {"2.g_idx": torch.zeros(WIDTH, dtype=torch.int32)}, "2: its g_idx does not put"),
        ("nf4", {"2.bias": torch.full((WIDTH,), 1e6)}, "2: bias has values too large for float16"),
    ],
)
def test_damage_of_one_kind(kind, changes, message, tmp_path):
    assert_refused(write(tmp_path, kind, changes), message)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quant_method": "aqlm"}, "cannot read checkpoints made by aqlm"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_SVD"}, "quant_algo NVFP4_SVD"),
        ({"quant_method": "awq", "version": "GEMV"}, "version is 'gemv'"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "checkpoint_format is 'marlin'"),
        ({"quant_method": "gptq", "bits": 4, "dynamic": {"+:(": {}}}, "the pattern .* cannot be used"),
        (
            {"quant_method": "compressed-tensors", "transform_config": {"config_groups": {}}},
            "transform_config",
        ),
    ],
)
def test_a_method_that_is_not_read(config, message, tmp_path):
    assert_refused(
        write(tmp_path, "gptq", files={"config.json": json.dumps({"quantization_config": config})}), message
    )


def with_header(header, data=b""):
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data[:-100], r"truncated: it has \d+ of \d+ bytes, and lacks 2\."),
        (lambda data: data[:100], "truncated inside its header"),
        (lambda data: b"", "truncated, to 0 bytes"),
        (lambda data: struct.pack("<Q", 2**60) + data[8:], "over the limit"),
        (lambda data: data[:12] + b"\xff" + data[13:], "damaged"),
        (
            lambda _: with_header(
                {"w": {"dtype": "F32", "shape": [2**40], "data_offsets": [0, 4]}}, bytes(4)
            ),
            "damaged",
        ),
        (lambda _: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (lambda _: b"PK\x03\x04" + bytes(100), "never unpickles"),
        (lambda _: b"<!DOCTYPE html><title>404</title>", "not a safetensors file"),
    ],
)
def test_a_damaged_file(change, message, tmp_path):
    path = write(tmp_path, "nf4")
    path.write_bytes(change(path.read_bytes()))
    assert_refused(path, message)


@pytest.mark.parametrize(
    ("shards", "message"),
    [
        *(
            ({"0.bias": f"{start}model.safetensors"}, "outside its directory")
            for start in ("../", "/", "..\\", "a\\..\\..\\", ".. \\", "C:\\", "C:", "\\")
        ),
        ({"0.bias": "other.safetensors"}, "other.safetensors: no such file"),
        ({"3.bias": WEIGHTS}, "lacks 3.bias"),
        ({"0.bias": 1}, "weight_map.0.bias is 1"),
    ],
)
def test_a_damaged_index(shards, message, tmp_path):
    write(tmp_path, "nf4")
    (index := tmp_path / "x.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    assert_refused(index, message)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_hidden_layers": 10**9}, "num_hidden_layers is 1000000000, over the limit"),
        ({"vocab_size": 10**12}, r"describes \d+ weights, which the checkpoint's \d+ bytes cannot hold"),
        ({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}, "Remote code needs trust"),
    ],
)
def test_a_configuration_that_claims_too_much(changes, message, tmp_path):
    tiny_llama().save_pretrained(tmp_path)
    (tmp_path / "own.py").write_text("raise SystemExit('this ran')")
    path = tmp_path / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(trtquant.TrtQuantError, match=message) as refusal:
        trtquant.load(tmp_path)
    assert "this ran" not in str(refusal.value)


JSON = st.recursive(
    st.none() | st.booleans() | st.sampled_from([-1, 0, 1, 3, 64, 2**70]) | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=5), inner, max_size=2),
    max_leaves=4,
)


def mutated(draw, value):
    """One value anywhere in it is replaced or removed."""
    if not isinstance(value, dict | list) or not value or not draw(st.integers(0, 5)):
        return draw(JSON)
    value, key = (
        value.copy(),
        draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value)))),
    )
    if draw(st.integers(0, 5)):
        value[key] = mutated(draw, value[key])
    else:
        del value[key]
    return value


def fuzzed(draw, text):
    if draw(st.integers(0, 5)):
        return json.dumps(mutated(draw, json.loads(text)))
    start = draw(st.integers(0, len(text)))
    return text[:start] + draw(st.text(max_size=3)) + text[start + draw(st.integers(0, 3)) :]


def assert_loads_or_is_refused(path):
    with suppress(trtquant.TrtQuantError):
        module = trtquant.load(path, into=mlp(WIDTH))
        assert module(torch.ones(2, WIDTH).half()).shape == (2, WIDTH)


@pytest.mark.slow
@settings(max_examples=400)
@given(st.sampled_from(list(KINDS)), st.data())
def test_fuzzed_metadata_raises_nothing_but_our_error(tmp_path_factory, kind, data):
    tensors, header, files = sound(kind)
    texts = {
        key: bytes(tensors[key].tolist()).decode()
        for key in (f"2.{STATE}", "2.comfy_quant")
        if key in tensors
    }
    changes = {
        k: torch.tensor(list(fuzzed(data.draw, t).encode()), dtype=torch.uint8) for k, t in texts.items()
    }
    header, files = (
        {name: fuzzed(data.draw, text) for name, text in (part or {}).items()} for part in (header, files)
    )
    assert_loads_or_is_refused(
        write(tmp_path_factory.mktemp("fuzz"), kind, changes, header=header, files=files)
    )


@pytest.mark.slow
@settings(max_examples=400)
@given(st.sampled_from(list(KINDS)), st.data())
def test_fuzzed_tensors_raise_nothing_but_our_error(tmp_path_factory, kind, data):
    tensors = sound(kind)[0]
    key = data.draw(st.sampled_from([key for key in tensors if not key.startswith("0.")]))
    old = tensors[key]
    shapes = [old.shape, old.shape[::-1], (old.numel(),), (1, *old.shape), old.shape[:-1], (), (0,), (0, 0)]
    dtypes = [
        old.dtype,
        torch.bool,
        torch.uint8,
        torch.int8,
        torch.int32,
        torch.int64,
        torch.float64,
        torch.float8_e5m2,
    ]
    new = torch.full(data.draw(st.sampled_from(shapes)), data.draw(st.sampled_from([0, 1, 100]))).to(
        data.draw(st.sampled_from(dtypes))
    )
    assert_loads_or_is_refused(write(tmp_path_factory.mktemp("fuzz"), kind, {key: new}))


@pytest.mark.parametrize("source", ["x" * 300 + ".safetensors", "~no-such-user/x.safetensors", "", None])
def test_a_path_that_cannot_be(source):
    with pytest.raises(trtquant.TrtQuantError, match=r"[Cc]heck the path|source must be a path"):
        trtquant.load(source, into=mlp())

"""One safetensors file into the user's own module."""

import json
import subprocess
import sys
from functools import partial

import pytest
import torch
import zoo
from hypothesis import given
from hypothesis import strategies as st
from models import Function, bnb_weight, error, linear4bit, mlp
from safetensors.torch import load_file
from saved import BNB_INT8, WEIGHTS, awq, comfyui, compressed, empty_like, gptq, save, scheme, state_of
from torch import nn
from zoo import EIGHT_BIT, FOUR_BIT, FP8, INT8, MXFP8, NVFP4, WEIGHT_ONLY, ZOO, Format, reference

import trtquant


def nf4(**options):
    return state_of(zoo.each_linear(partial(linear4bit, **options)))


FILES = {
    **{
        name: Format(state_of(f.quantize), f.bits, f.limit, f.dtype)
        for name, f in ZOO.items()
        if "quanto" in name
    },
    "NF4": Format(nf4(), 4.5),
    "NF4, nested, stored as bfloat16": Format(nf4(nested=True, storage=torch.bfloat16), 4.5),
    "FP4 in blocks of 128": Format(nf4(quant_type="fp4", blocksize=128), 4.25),
    "LLM.int8": Format(state_of(ZOO["bitsandbytes LLM.int8"].quantize, BNB_INT8), 8, EIGHT_BIT),
    "ComfyUI FP8": Format(comfyui(FP8), 8, EIGHT_BIT),
    "ComfyUI FP8, metadata": Format(comfyui(FP8, "_quantization_metadata", input_scale=0.01), 8, EIGHT_BIT),
    "ComfyUI FP8, legacy": Format(comfyui(FP8, "scaled_fp8", input_scale=0.002), 8, EIGHT_BIT),
    "ComfyUI FP8, legacy, full precision": Format(comfyui(FP8, "scaled_fp8", full_precision=True), 8),
    "ComfyUI E5M2": Format(comfyui(FP8, full_precision=True, dtype=torch.float8_e5m2), 8),
    "ComfyUI NVFP4": Format(comfyui(NVFP4, input_scale=0.002), 4.5, FOUR_BIT, torch.float32),
    "ComfyUI NVFP4, metadata": Format(comfyui(NVFP4, "_quantization_metadata"), 4.5, FOUR_BIT, torch.float32),
    "ComfyUI NVFP4, full precision": Format(comfyui(NVFP4, full_precision=True), 4.5, dtype=torch.bfloat16),
    "ComfyUI MXFP8": Format(comfyui(MXFP8), 8.25, EIGHT_BIT),
    "ComfyUI INT8, rotated": Format(comfyui(INT8, per_channel=True, convrot=True), 8, EIGHT_BIT),
    "GPTQ v2": Format(gptq(version=2), 4.2),
    "GPTQ, one group a row": Format(gptq(group=-1), 4.2),
    "compressed-tensors, 3 bits": Format(compressed("W3A16"), 4.2),
    "compressed-tensors, asymmetric inputs": Format(
        compressed(scheme({"strategy": "channel", "symmetric": False}, {"symmetric": False})), 8.2, EIGHT_BIT
    ),
    "compressed-tensors, two groups": Format(
        compressed("FP8_DYNAMIC", scheme({"num_bits": 4, "group_size": 32}, targets=["re:.*2$"])),
        8,
        EIGHT_BIT,
    ),
}


def written(write, directory, *, model=None, width=256, dtype=torch.float16):
    """The library's model, an empty one like it, and an input."""
    model, x = model or mlp(width, dtype), torch.randn(8, width).to(dtype)
    empty = empty_like(model)
    return write(model, x, directory), empty, x


def dense(layer):
    return layer.weight.dequantize()


@pytest.mark.slow
@pytest.mark.parametrize("name", FILES)
def test_a_loaded_module_computes_what_its_source_does(name, tmp_path):
    format = FILES[name]
    source, empty, x = written(format.quantize, tmp_path, dtype=format.dtype)
    assert trtquant.load(tmp_path / WEIGHTS, into=empty) is empty

    expected, lowered = reference(source, x), trtquant.lower(empty, (x,), target="sm120")
    assert error(empty(x).detach(), expected) < format.limit
    assert error(lowered.simulate(x), expected) < format.limit
    assert all(row.exact for row in lowered.report.layers)
    held = sum(tensor.nbytes for tensor in empty.state_dict().values())
    assert held < 2 * 256 * 256 * (format.bits + 0.5) / 8
    # The limits are too loose to show whether the inputs are quantized.
    assert (lowered.report.layers[0].input_format is None) == (format.limit == WEIGHT_ONLY)


@pytest.mark.parametrize(
    "write", [gptq(2), gptq(3), gptq(4, act_order=True), gptq(8), awq(), compressed("W4A16_ASYM")]
)
def test_packed_integers_decode_as_their_packages_do(write, tmp_path):
    source, empty, _ = written(write, tmp_path, model=nn.Sequential(nn.Linear(256, 64, bias=False)).half())
    identity = torch.eye(256).half()
    lowered = trtquant.lower(trtquant.load(tmp_path, into=empty), (identity,), target="sm120")
    assert torch.equal(dense(empty[0]).t(), source(identity))
    # The fused matmul adds the zero points' part afterwards, which rounds twice more.
    assert error(lowered.simulate(identity), source(identity).detach()) < 2**-10


def test_the_codes_are_the_files_own_pages(tmp_path):
    _, empty, _ = written(nf4(), tmp_path)
    trtquant.load(tmp_path / WEIGHTS, into=empty)
    with open("/proc/self/maps") as maps:  # noqa: PTH123
        spans = [
            [int(end, 16) for end in line.split()[0].split("-")] for line in maps if str(tmp_path) in line
        ]
    for tensor in (max(empty[0].buffers(), key=torch.numel), empty[0].bias):
        assert any(start <= tensor.data_ptr() < stop for start, stop in spans)


def mixed_file(directory, prefix):
    """Four layers in three formats, beside a text encoder with the same names."""
    x, layers, tensors = torch.randn(8, 64).half(), [], {}
    writers = [
        nf4(),
        comfyui(FP8, full_precision=True),
        state_of(lambda m, x: m),
        state_of(zoo.by_quanto("qint4")),
    ]
    for index, write in enumerate(writers):
        layers.append(write(nn.Sequential(nn.Linear(64, 64)).half(), x, directory)[0])
        tensors |= {
            f"{index}{key[1:]}": tensor.clone() for key, tensor in load_file(directory / WEIGHTS).items()
        }
    tensors |= {"0.input_scale": torch.ones(()), "0.output_scale": torch.ones(())}
    others = {f"text_encoders.t5.{key}": torch.zeros_like(tensor) for key, tensor in tensors.items()}
    table = json.dumps({"3": {"weights": "qint4", "activations": "none"}})
    save(
        directory, {prefix + key: tensor for key, tensor in tensors.items()} | others, quantization_map=table
    )
    return nn.Sequential(*layers), x


@pytest.mark.parametrize("prefix", ["", "model.diffusion_model."])
@pytest.mark.parametrize("device", ["meta", "cpu"])
def test_mixed_formats_under_a_prefix_beside_another_model(prefix, device, tmp_path):
    source, x = mixed_file(tmp_path, prefix)
    module = nn.Sequential(*(nn.Linear(64, 64, device=device, dtype=torch.float16) for _ in range(4)))
    lowered = trtquant.lower(trtquant.load(str(tmp_path / WEIGHTS), into=module), (x,), target="sm120")
    assert [(row.name, row.format) for row in lowered.report.layers] == [
        ("0", "nf4"),
        ("1", "fp8"),
        ("3", "int4"),
    ]
    assert error(lowered.simulate(x), reference(source, x)) < WEIGHT_ONLY


def test_two_models_that_fit_need_a_prefix(tmp_path):
    first, second = (linear4bit(nn.Linear(64, 64)) for _ in range(2))
    save(tmp_path, first.state_dict(prefix="high.") | second.state_dict(prefix="low."))
    with pytest.raises(trtquant.TrtQuantError, match=r"fits under high\., low\. Say which with prefix="):
        trtquant.load(tmp_path / WEIGHTS, into=nn.Linear(64, 64))
    assert torch.equal(
        dense(trtquant.load(tmp_path / WEIGHTS, nn.Linear(64, 64), prefix="low")), bnb_weight(second)
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("shape", [(), (1,)])
@pytest.mark.parametrize("layout", [FP8, NVFP4])
def test_scales_in_any_type_and_shape(dtype, shape, layout, tmp_path):
    source, empty, _ = written(comfyui(layout, input_scale=0.5), tmp_path, width=64, dtype=torch.float32)
    tensors = load_file(tmp_path / WEIGHTS)
    for key in (key for key, tensor in tensors.items() if tensor.ndim == 0):
        tensors[key] = tensors[key].to(dtype).reshape(shape)
    save(tmp_path, tensors)
    scale = source[0].weight._params.scale
    scale.copy_(scale.to(dtype))
    torch.testing.assert_close(
        dense(trtquant.load(tmp_path, into=empty)[0]), dense(source[0]), rtol=2e-7, atol=0
    )


def attention(names, sizes, width):
    parts = {name: nn.Linear(width, size, device="meta") for name, size in zip(names, sizes, strict=True)}
    return Function(lambda m, x: torch.cat([getattr(m, name)(x) for name in names], -1), **parts)


FUSED = {
    "nested": nf4(nested=True),
    "plain": nf4(),
    "quanto int2": state_of(zoo.by_quanto("qint2")),
    "FP8": comfyui(FP8, full_precision=True),
    "NVFP4": comfyui(NVFP4, full_precision=True),
    "dense": state_of(lambda model, x: model),
}


@given(
    st.sampled_from(list(FUSED)), st.lists(st.integers(1, 150), min_size=3, max_size=3), st.integers(2, 200)
)
def test_a_fused_weight_splits_without_losing_a_bit(tmp_path_factory, kind, sizes, width):
    directory, model = tmp_path_factory.mktemp("fused"), Function(None, qkv=nn.Linear(width, sum(sizes)))
    fused = FUSED[kind](model, None, directory).qkv
    whole = trtquant.load(directory, into=Function(None, qkv=nn.Linear(width, sum(sizes), device="meta"))).qkv
    split = trtquant.load(directory, into=attention(("to_q", "to_k", "to_v"), sizes, width))

    assert torch.equal(torch.cat([dense(layer) for layer in split.children()]), dense(whole))
    assert torch.equal(torch.cat([layer.bias for layer in split.children()]), fused.bias)
    expected = bnb_weight(fused) if kind in ("nested", "plain") else dense(fused)
    torch.testing.assert_close(dense(whole), expected, rtol=2e-7, atol=1e-7)


@pytest.mark.parametrize("nested", [False, True])
def test_a_split_inside_a_block_builds_and_is_exact(nested, tmp_path):
    fused, names = linear4bit(nn.Linear(100, 333), nested=nested), ("linear1_q", "linear1_kv", "linear1_mlp")
    save(tmp_path, fused.state_dict(prefix="model.linear1."))
    module = trtquant.load(tmp_path, attention(names, (33, 200, 100), 100), split={"linear1": names})
    lowered = trtquant.lower(module, (torch.eye(100),), target="sm120")
    assert torch.equal(lowered.simulate(torch.eye(100)), bnb_weight(fused).t() + fused.bias)
    assert "Each linear1 of the checkpoint is split by rows into linear1_q" in str(lowered.build().report)


def test_quanto_convolutions_and_norms_with_activations(tmp_path):
    def make():
        return nn.Sequential(
            nn.Conv2d(8, 16, 3), nn.ReLU(), nn.Flatten(2), nn.LayerNorm(36), nn.Linear(36, 8)
        )

    x = torch.randn(2, 8, 8, 8)
    source = state_of(zoo.by_quanto("qint4", "qint8"))(make(), x, tmp_path)
    lowered = trtquant.lower(trtquant.load(tmp_path, into=make()), (x,), target="sm120")
    assert {row.name for row in lowered.build().report.layers} == {
        "0",
        "0.output",
        "3.output",
        "4",
        "4.output",
    }
    assert error(lowered.simulate(x), reference(source, x)) < EIGHT_BIT


def test_float8_with_no_scales_stays_eight_bits(tmp_path):
    source, x = mlp(), torch.randn(8, 64).half()
    tensors = {key: tensor.to(torch.float8_e4m3fn) for key, tensor in source.state_dict().items()}
    save(tmp_path, tensors)
    source.load_state_dict(tensors)
    lowered = trtquant.lower(trtquant.load(tmp_path, into=mlp()), (x,), target="sm120")
    assert [row.format for row in lowered.report.layers] == ["fp8", "fp8"]
    assert error(lowered.simulate(x), source(x).detach()) < 1e-3


def test_llm_int8_with_no_configuration_says_what_is_not_known(tmp_path):
    _, empty, _ = written(state_of(ZOO["bitsandbytes LLM.int8"].quantize), tmp_path)
    row = trtquant.inspect(trtquant.load(tmp_path, into=empty), target="sm120").layers[0]
    assert (row.exact, row.input_format) == (False, None)
    assert "does not record LLM.int8's outlier threshold" in row.note
    row = trtquant.inspect(trtquant.load(tmp_path, mlp(256), config=BNB_INT8), target="sm120").layers[0]
    assert (row.exact, row.input_format) == (True, "int8")


@pytest.mark.parametrize(
    "name",
    [
        "NF4",
        "quanto int4",
        "quanto int8",
        "quanto float8",
        "LLM.int8",
        "ComfyUI NVFP4",
        "ComfyUI MXFP8",
        "ComfyUI INT8, rotated",
    ],
)
def test_a_row_of_zeros_is_ordinary(name, tmp_path):
    model = nn.Sequential(nn.Linear(256, 64, bias=False)).to(FILES[name].dtype)
    model[0].weight.data[3] = 0
    _, empty, x = written(FILES[name].quantize, tmp_path, model=model, dtype=FILES[name].dtype)
    y = trtquant.lower(trtquant.load(tmp_path, into=empty), (x,), target="sm120").simulate(x)
    assert y.isfinite().all()
    assert y.any(0).tolist() == [row != 3 for row in range(64)]


@pytest.mark.slow
def test_no_source_library_is_needed(tmp_path):
    mixed_file(tmp_path, "")
    code = f"""
import sys
sys.modules.update(dict.fromkeys("bitsandbytes optimum comfy_kitchen torchao compressed_tensors".split()))
import torch, trtquant
module = trtquant.load({str(tmp_path)!r}, torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(4))))
print(len(trtquant.build(module, (torch.ones(2, 64),), target="sm120").report.layers))
"""
    assert subprocess.run([sys.executable, "-c", code], stdout=subprocess.PIPE, check=True).stdout.endswith(
        b"3\n"
    )


def test_another_models_keys_markers_and_scales_play_no_part(tmp_path):
    ours = "model.diffusion_model."
    source, _, x = written(comfyui(FP8, "_quantization_metadata", full_precision=True), tmp_path, width=64)
    tensors, table = (
        load_file(tmp_path / WEIGHTS),
        json.dumps(
            {"layers": {n: {"format": "float8_e4m3fn", "full_precision_matrix_mult": True} for n in "02"}}
        ),
    )
    both = {prefix + key: tensor for key, tensor in tensors.items() for prefix in ("clip_l.", ours)}
    save(tmp_path, both, _quantization_metadata=table)
    assert error(trtquant.load(tmp_path, mlp(), prefix=ours)(x).detach(), reference(source, x)) < 1e-3

    plain = {ours + key: tensor.to(torch.float8_e4m3fn) for key, tensor in mlp().state_dict().items()}
    scaled = {f"text_encoders.t5.{key}": tensor for key, tensor in tensors.items()}
    save(tmp_path, plain | scaled)
    assert torch.equal(dense(trtquant.load(tmp_path, mlp())[0]), plain[f"{ours}0.weight"].half())
    save(tmp_path, {key: tensor for key, tensor in plain.items() if key != f"{ours}2.bias"} | scaled)
    with pytest.raises(trtquant.TrtQuantError, match=rf"the key {ours}2\.bias is missing"):
        trtquant.load(tmp_path, mlp())


@pytest.mark.parametrize("kind", ["nf4", "fp8"])
def test_a_packed_tensor_with_another_name(kind, tmp_path):
    def make():
        return Function(
            lambda m, x: m.a(x, x, x, need_weights=False)[0], a=nn.MultiheadAttention(64, 4).half()
        )

    source, x = make(), torch.randn(5, 2, 64).half()
    tensors, layer = source.state_dict(), linear4bit(nn.Linear(64, 192, bias=False).half())
    if kind == "nf4":
        tensors |= layer.state_dict(prefix="a.in_proj_")
    else:
        tensors["a.in_proj_weight"] = bnb_weight(layer).to(torch.float8_e4m3fn)
    save(tmp_path, tensors)
    source.a.in_proj_weight.data = bnb_weight(layer) if kind == "nf4" else tensors["a.in_proj_weight"].half()
    lowered = trtquant.lower(trtquant.load(tmp_path, make()), (x,), target="sm120")
    assert {(row.name.partition("#")[0], row.format) for row in lowered.report.layers} == {
        ("a.in_proj_weight", kind)
    }
    assert error(lowered.simulate(x), reference(source, x)) < 0.002


def test_inside_the_meta_context_into_float8_weights_beside_a_buffer_with_no_values(tmp_path):
    source, _, x = written(comfyui(FP8, "scaled_fp8", full_precision=True), tmp_path, width=64)
    with torch.device("meta"):
        module = mlp()
        module[0].weight.data = module[0].weight.to(torch.float8_e4m3fn)
        module.register_buffer("angles", torch.ones(4), persistent=False)
        with pytest.warns(UserWarning, match="angles is on the meta device"):
            trtquant.load(tmp_path, into=module)
    assert error(module(x).detach(), reference(source, x)) < 1e-3

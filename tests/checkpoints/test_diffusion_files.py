"""diffusers directories, and single files in the models' original key names."""

import json
from pathlib import Path

import denoisers
import diffusers
import pytest
import torch
import zoo
from diffusion_files import WRITERS, tree, values, write
from hypothesis import given
from hypothesis import strategies as st
from models import Function, linear4bit
from saved import WEIGHTS, save, state_of
from torch import nn

import trtquant
from trtquant.formats import slicing


@pytest.mark.parametrize(
    ("name", "format", "prefix"),
    [
        ("flux", "nf4", "model.diffusion_model."),
        ("flux", "fp8", ""),
        ("flux", "nvfp4", "diffusion_model."),
        ("flux", "int8", ""),
        ("wan", "nf4", ""),
        ("wan", "fp8", "model.diffusion_model."),
        ("unet", "nf4", "model.diffusion_model."),
        ("sdxl", "fp8", "model.diffusion_model."),
    ],
)
@pytest.mark.slow
def test_one_file_gives_the_model_with_the_librarys_values(name, format, prefix, tmp_path):
    model, expected = write(name, format, tmp_path, prefix)
    loaded = trtquant.load(tmp_path / WEIGHTS)

    assert type(loaded) is type(model)
    torch.testing.assert_close(denoisers.ORIGINAL[name](values(loaded)), expected, rtol=2e-7, atol=1e-7)
    assert [getattr(m, "heads", 0) for m in loaded.modules() if hasattr(m, "to_q")] == [
        m.heads for m in model.modules() if hasattr(m, "to_q")
    ]
    linear = sum(type(layer) is nn.Linear for layer in model.modules())
    assert len(trtquant.inspect(loaded, target="sm120").layers) == linear


def test_a_files_float_type(tmp_path):
    state = denoisers.wan_in_original_names(denoisers.wan().state_dict())
    fp8 = {key: x.to(torch.float8_e4m3fn) for key, x in state.items()}
    mixed = {key: fp8[key] if x.ndim == 2 else x if "patch" in key else x.half() for key, x in state.items()}
    for tensors, dtype in ((fp8, torch.bfloat16), (mixed, torch.float16)):
        (directory := tmp_path / str(dtype)).mkdir()
        save(directory, tensors)
        assert trtquant.load(directory / WEIGHTS).proj_out.bias.dtype == dtype


def test_the_written_out_flux_names_are_diffusers_own():
    """On the meta device, at the width that diffusers' mapping needs."""
    with torch.device("meta"):
        state = denoisers.flux(num_attention_heads=24).state_dict()
    rows = torch.arange(sum(map(len, state.values()))).split([len(x) for x in state.values()])
    numbered = dict(zip(state, rows, strict=True))
    convert = diffusers.loaders.single_file_utils.convert_flux_transformer_checkpoint_to_diffusers
    torch.testing.assert_close(convert(denoisers.flux_in_original_names(numbered)), numbered)


def test_a_model_whose_shapes_do_not_give_its_configuration(tmp_path):
    changes = {"attention_head_dim": 64, "axes_dims_rope": (16, 24, 24)}
    model, expected = write("flux", "nf4", tmp_path, **changes)
    with pytest.raises(
        trtquant.TrtQuantError, match=r"axes_dims_rope, since its head size is 64.*--model-config"
    ):
        trtquant.load(tmp_path / WEIGHTS)
    loaded = trtquant.load(tmp_path / WEIGHTS, into=model.to("meta"))
    torch.testing.assert_close(denoisers.flux_in_original_names(values(loaded)), expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state.pop("txt_in.weight"), "the key txt_in.weight is missing"),
        (lambda state: state.pop("double_blocks.0.img_mlp.0.bias"), r"cannot map .*img_mlp\.0\.bias"),
        (lambda state: state.update({"controlnet_blocks.0.bias": torch.ones(1)}), "no place for controlnet"),
    ],
)
def test_a_file_that_is_not_just_the_model(change, message, tmp_path):
    state = denoisers.flux_in_original_names(denoisers.flux().state_dict())
    change(state)
    WRITERS["nf4"](tree(state), None, tmp_path)
    with pytest.raises(trtquant.TrtQuantError, match=message):
        trtquant.load(tmp_path / WEIGHTS)


@given(st.sampled_from(list(WRITERS)), st.integers(1, 40), st.integers(2, 200), st.randoms())
@pytest.mark.slow
def test_packed_rows_move_without_losing_a_bit(tmp_path_factory, format, height, width, random):
    directory, order = tmp_path_factory.mktemp("rows"), random.sample(range(height), height)
    source = WRITERS[format](Function(None, a=nn.Linear(width, height)), None, directory)
    loaded = trtquant.load(directory, into=Function(None, a=nn.Linear(width, height, device="meta")))
    weight = loaded.a.packed_weight.found().layer.weight

    moved = slicing.rearranged(weight, torch.tensor(order))
    assert moved.decode().equal(weight.decode()[order])
    torch.testing.assert_close(moved.decode(), values(source)["a.weight"][order], rtol=2e-7, atol=1e-7)


def inputs_of(directory):
    inputs = json.loads(Path(directory, "engine.json").read_text())["inputs"]
    return {x["name"]: (x["min_shape"], x["max_shape"]) for x in inputs}


@pytest.mark.slow
def test_one_command_builds_a_comfyui_file(workplace, run):
    write("wan", "fp8", Path())
    sizes = "--height 32..70 --width 48 --frames 1..9 --tokens 4..16 --dtype bfloat16"
    status, out, err = run(f"build {WEIGHTS} {sizes} --target sm120 -o out --json")
    assert status == 0, err
    assert [row["fused"] for row in json.loads(out)["layers"]] == [True] * 16
    assert inputs_of("out")["hidden_states"] == ([1, 16, 1, 4, 6], [1, 16, 3, 8, 6])
    assert run(f"check {WEIGHTS} {sizes} --target sm120")[0] == 0


@pytest.mark.slow
def test_one_command_builds_a_quantized_pipeline(workplace, run):
    model = denoisers.flux()
    vae = diffusers.AutoencoderKL(latent_channels=16)  # One level, so that a latent is a pixel.
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    diffusers.FluxPipeline(scheduler, vae, None, None, None, None, model).save_pretrained("pipe")
    # diffusers itself quantizes only on a GPU.
    config = diffusers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4").to_dict()
    state_of(zoo.each_linear(linear4bit), config)(model, None, Path("pipe/transformer"))
    Path("pipe/transformer", WEIGHTS).replace("pipe/transformer/diffusion_pytorch_model.safetensors")

    status, _, err = run("build pipe --height 4..8 --width 4..16 --target sm120 -o out")
    assert status == 0, err
    assert inputs_of("out")["img_ids"] == ([4, 3], [32, 3])
    assert run("check pipe --height 4..8 --width 4 --tokens 8 --target sm120")[0] == 0


def test_a_float_directory_is_quantized_as_diffusers_would(workplace, run):
    denoisers.wan().to(torch.bfloat16).save_pretrained("wan", variant="bf16")
    names = [
        row["name"]
        for row in json.loads(run("inspect wan --quantize nf4 --target sm120 --json")[1])["layers"]
    ]
    assert len(names) == 14
    assert not any("time_embedder" in name for name in names)
    ours, theirs = (
        trtquant.load("wan"),
        diffusers.WanTransformer3DModel.from_pretrained("wan", variant="bf16", torch_dtype=torch.bfloat16),
    )
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("flux --frames 1..9", "--frames (frames=) sets no size of this model. It takes --batch, --tokens"),
        ("flux --height 8..64", "--height (height=) is 8..64, but the model takes 16 or more"),
        ("flux --height 64..32", "must be 1 or more, and rise"),
        ("flux --width wide", "'wide' is not SIZE, MIN..MAX"),
        ("flux --height 16..2000000 --width 16..2000000", "would be over TensorRT's"),
        ("flux --kv-cache", "are for a causal language model, not for FLUX"),
        ("pipe", "no transformer or unet folder"),
        ("other", "has no model DiffusionPipeline"),
    ],
)
def test_wrong_command_lines(workplace, run, line, message):
    for name in ("flux", "other"):
        denoisers.flux().save_pretrained(name)
    Path("other/config.json").write_text('{"_class_name": "DiffusionPipeline"}')
    Path("pipe").mkdir()
    Path("pipe/model_index.json").write_text("{}")
    status, _, err = run(f"build {line} --quantize nf4 --target sm120 -o out")
    assert status == 2
    assert message in err

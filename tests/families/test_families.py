"""Inferred inputs, the ends of their ranges, and the module that stands in for a model."""

import functools
import inspect
import json

import denoisers
import diffusers
import modelopt.torch.quantization as mtq
import numpy as np
import pytest
import torch
import transformers
from models import LIMITS, Function, eager, error, mlp, quantize
from torch import nn
from torch.export import Dim

import trtquant
from trtquant.accuracy.modelopt_in_pytorch import QuantizersInPyTorch
from trtquant.core.options import Options
from trtquant.families.example_inputs import infer

VARIANTS = denoisers.MODELS | {
    "wan-from-a-picture": lambda: denoisers.wan(in_channels=36, image_dim=32, added_kv_proj_dim=128),
    "wan-5b": lambda: denoisers.wan(in_channels=48, out_channels=48),
}


def sizes(name):
    found = denoisers.sizes(name.partition("-")[0]) | {"batch": (1, 2)}
    return {key: x for key, x in found.items() if (name, key) != ("wan-from-a-picture", "tokens")}


@functools.cache
def pair(name):
    model = denoisers.quantized(VARIANTS[name](), "int8-weights")
    return model, trtquant.lower(model, target="sm120", **sizes(name))


def call(name, end, **changes):
    return infer(pair(name)[0], Options(**{key: x[end] for key, x in sizes(name).items()} | changes)).values()


@pytest.mark.parametrize(
    "name", ["wan", *(pytest.param(n, marks=pytest.mark.slow) for n in VARIANTS if n != "wan")]
)
@pytest.mark.slow
def test_both_ends_of_every_range_match_eager(name):
    model, lowered = pair(name)
    for inputs in (
        call(name, 0),
        call(name, -1),
        call(name, -1, height=32, batch=1),
        call(name, -1, height=72, width=88),
    ):
        assert error(lowered.simulate(**inputs).sample, eager(model, **inputs).sample) < 1e-4
    if "-" in name:
        assert lowered.build().report.plan_bytes


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"height": 256},
            r"hidden_states is 1x16x1x32x4, .* 1\.\.2x16x1\.\.3x4\.\.16x4\.\.16\. .*--height .*32\.\.128",
        ),
        ({"width": 16}, r"--width \(width=\), which was 32\.\.128"),
        ({"frames": 13}, r"--frames \(frames=\), which was 1\.\.9"),
        ({"tokens": 17}, r"encoder_hidden_states is 1x17x64, .* 1\.\.2x1\.\.16x64\. .*--tokens"),
        ({"batch": 3}, "--batch"),
    ],
)
@pytest.mark.slow
def test_a_size_out_of_range_names_its_flag(changes, message):
    with pytest.raises(trtquant.TrtQuantError, match=message):
        pair("wan")[1].simulate(**call("wan", 0, **changes))


def test_a_size_that_no_flag_can_mend():
    inputs, lowered = call("wan", 0), pair("wan")[1]
    for shape, message in (
        ((1, 16, 1, 5, 4), "axis 3 a multiple of 2"),
        ((1, 8, 1, 4, 4), "model fixes that"),
    ):
        with pytest.raises(trtquant.TrtQuantError, match=message):
            lowered.simulate(**inputs | {"hidden_states": torch.zeros(shape)})


def test_the_module_has_the_models_call_result_and_config():
    (model, lowered), inputs = pair("wan"), call("wan", -1)
    module, expected = lowered.as_module(), eager(model, **inputs | {"timestep": torch.tensor([7, 7])})

    assert isinstance(module, type(denoisers.wan()))
    assert (module.dtype, module.device) == (model.dtype, model.device)
    assert json.loads(module.to_json_string())["patch_size"] == list(model.config.patch_size)
    assert inspect.signature(module.forward) == inspect.signature(model.forward)
    assert sum(x.numel() for x in module.state_dict().values()) == 1
    latents, text = inputs["hidden_states"], inputs["encoder_hidden_states"]
    assert type(module(latents, 7, text)) is type(expected)
    (sample,) = module(latents, torch.tensor(7), text, None, False, attention_kwargs={})
    assert error(sample, expected.sample) < 1e-4
    assert module(latents.half(), 7, text, attention_kwargs={"scale": 1.0}).sample.dtype == torch.float16
    with pytest.raises(trtquant.TrtQuantError, match="set_lora as strength"):
        module(**inputs, attention_kwargs={"scale": 0.5})
    for name in ("load_lora_adapter", "enable_cache", "set_attn_processor", "save_pretrained"):
        with pytest.raises(trtquant.TrtQuantError, match=f"which {name} cannot reach"):
            getattr(module, name)({})


@pytest.mark.slow
def test_what_users_do_with_a_stable_diffusion_pipeline():
    model, lowered = pair("unet")
    vae, scheduler = (
        diffusers.AutoencoderKL().eval(),
        diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
    )
    pipe = diffusers.StableDiffusionPipeline(vae, None, None, model, scheduler, None, None, None, False)
    prompt = {"prompt_embeds": torch.randn(1, 7, 64), "negative_prompt_embeds": torch.randn(1, 7, 64)}

    def draw():
        options = {"num_inference_steps": 2, "generator": torch.manual_seed(0), "output_type": "pt"}
        return pipe(**prompt, height=8, width=16, **options).images

    expected, pipe.unet = draw(), lowered.as_module()
    pipe.unet.fuse_qkv_projections()
    assert diffusers.StableDiffusionImg2ImgPipeline.from_pipe(pipe).unet is pipe.unet
    pipe.enable_model_cpu_offload(device="cpu")
    assert error(draw(), expected) < 1e-4
    with pytest.raises(trtquant.TrtQuantError, match="enable_freeu"):
        pipe.enable_freeu(0.9, 0.2, 1.5, 1.6)


@pytest.mark.slow
def test_bert_takes_a_call_without_the_optional_inputs():
    config = transformers.BertConfig(
        hidden_size=64, num_hidden_layers=1, num_attention_heads=2, vocab_size=50
    )
    model, ids = (
        denoisers.quantized(transformers.BertModel(config).eval(), "int8-weights"),
        torch.randint(50, (2, 5)),
    )
    assert error(trtquant.lower(model, target="sm120").simulate(ids)[0], eager(model, ids)[0]) < 1e-4


def test_any_other_model_has_a_module_too():
    model, x = quantize(mlp(), "nf4"), torch.randn(4, 64).half()
    lowered = trtquant.lower(model, (x,), target="sm120")
    assert error(nn.Sequential(lowered.as_module())(x), eager(model, x)) < LIMITS["nf4"]


@pytest.mark.slow
def test_modelopts_nvfp4_conv3d_keeps_its_weight_and_says_what_differs():
    """ModelOpt's forward needs CUDA, so the expected weight is its own quantizer's, applied as it does."""
    model, x = nn.Sequential(nn.Conv3d(16, 32, (1, 2, 2), (1, 2, 2))).eval(), torch.randn(1, 16, 2, 4, 6)
    with QuantizersInPyTorch(), torch.no_grad():
        layer = mtq.quantize(model, mtq.NVFP4_DEFAULT_CFG, lambda m: m(x))[0]
        weight = layer.weight_quantizer(layer.weight.flatten(1)).view_as(layer.weight)
    shapes = ({4: 2 * Dim("patches", max=8)},)

    for expected, rows in ((weight, [False]), (layer.weight, [])):
        both = nn.Sequential(
            model, nn.Flatten(2), quantize(nn.Linear(12, 4), "nf4") if not rows else nn.Identity()
        )
        lowered = trtquant.lower(both, (x,), dynamic_shapes=shapes if rows else None, target="sm120")
        plain = eager(both[1:], nn.functional.conv3d(x, expected, layer.bias, layer.stride).detach())
        assert error(lowered.simulate(x), plain) < (1e-6 if rows else LIMITS["nf4"])
        assert [row.exact for row in lowered.build().report.layers if row.format == "nvfp4"] == rows
        mtq.disable_quantizer(model, "*")


@pytest.mark.parametrize("format", ["nvfp4", "nf4"])
def test_a_reshape_that_ends_in_minus_one(format):
    x = torch.randn(3, 5, 4, 32).half()
    model = Function(
        lambda m, x: m.layer(x.reshape(*x.shape[:2], -1))[:, -2:], layer=nn.Linear(128, 64).half()
    )
    with QuantizersInPyTorch():
        model = quantize(model, format, x)
    shapes = (({0: Dim("batch", max=8), 1: Dim("length", min=3, max=16)},),)
    lowered, other = (
        trtquant.lower(model, (x,), dynamic_shapes=shapes, target="sm120"),
        torch.randn(7, 9, 4, 32).half(),
    )

    assert error(lowered.simulate(other), eager(model, other)) < LIMITS[format]
    assert [row.fused for row in lowered.build().report.layers] == [format == "nvfp4"]


def tiny_resnet():
    config = transformers.ResNetConfig(embedding_size=16, hidden_sizes=[32, 64], depths=[1, 1], num_labels=16)
    model = transformers.ResNetForImageClassification(config)
    model.train()(torch.randn(8, 3, 32, 32))  # So that the batch norms do something.
    return model.eval()


@pytest.mark.slow
def test_int8_convolutions_calibrate_on_a_file_or_say_that_they_did_not(workplace, run):
    tiny_resnet().save_pretrained("resnet")
    np.savez("pictures.npz", 9 * np.random.default_rng(0).normal(size=(10, 3, 32, 32)))
    line = "resnet --quantize int8 --height 32..48 --width 32 --target sm120"
    reports = [
        json.loads(run(f"build {line} -o {name} --json {flag}")[1])
        for name, flag in (("a", ""), ("b", "--calibration pictures.npz"))
    ]
    assert ["the input is not quantized" in str(report["notes"]) for report in reports] == [True, False]
    assert trtquant.Engine.load("a").plan != trtquant.Engine.load("b").plan
    assert run(f"check {line} --calibration pictures.npz --inputs pictures.npz")[0] == 0

    np.savez("bytes.npz", np.zeros((32, 32, 3), np.uint8))
    assert "Save what the model's processor gives" in run(f"build {line} -o c --calibration bytes.npz")[2]


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (
            lambda: trtquant.lower(mlp(), target="sm120"),
            "infer the inputs of Sequential.* --input input=SHAPE.*encoders",
        ),
        (
            lambda: trtquant.lower(mlp(), torch.ones(1, 64), height=64, target="sm120"),
            "either it or the example",
        ),
        (lambda: trtquant.lower(tiny_resnet(), batch=1.5, target="sm120"), "--batch .* 1.5 is not SIZE"),
        (lambda: trtquant.prepare(mlp(), lora_rank=4, target="sm120"), "Use trtquant.build"),
        (lambda: trtquant.compile(mlp(), kv_cache=True, dryrun=True, target="sm120"), "Use trtquant.build"),
        (lambda: trtquant.check(tiny_resnet(), kv_cache=True, target="sm120"), "no KV cache"),
    ],
)
def test_options_that_do_not_apply(action, message):
    with pytest.raises(trtquant.TrtQuantError, match=message):
        action()

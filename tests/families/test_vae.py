import diffusers
import pytest
import torch
from tiny_pipelines import image_vae, qwen_vae, wan_vae

import trtquant

SIZES = {"height": (8, 16, 32), "width": (8, 16, 48)}


@pytest.mark.slow
def test_a_dense_decoder_builds_and_goes_back_into_a_vae(tmp_path):
    vae = image_vae(scaling_factor=0.25)
    vae.enable_tiling()
    vae.tile_latent_min_size = 4
    lowered = trtquant.lower(vae, target="sm120", **SIZES)
    assert (vae.use_tiling, "forward" in vars(vae)) == (True, False)
    vae.disable_tiling()
    lowered.build().save(tmp_path)
    engine = trtquant.Engine.load(tmp_path)
    assert engine.report.kernels
    assert engine._signature.origin == lowered._signature.origin
    alone, whole = lowered.as_module(), lowered.as_module(vae)
    assert (type(alone), alone.config.scaling_factor, alone.dtype) == (type(vae), 0.25, torch.float32)
    for shape in ((1, 4, 4, 24), (3, 4, 15, 5)):
        expected = vae.decode(z := torch.randn(shape)).sample
        torch.testing.assert_close(alone.decode(z).sample, expected)
        torch.testing.assert_close(whole.decode(z, return_dict=False, generator=None)[0], expected)
    x = torch.randn(1, 3, 8, 8)
    assert torch.equal(whole.encode(x).latent_dist.mean, vae.encode(x).latent_dist.mean)
    assert "decode" not in vars(vae)
    for call, message in (
        (lambda: alone.encode(x), r"as_module\(pipe.vae\)"),
        (whole.enable_tiling, "decodes in one piece"),
        (lambda: whole.decode(torch.randn(1, 4, 17, 8)), "wider.*height"),
        (lambda: lowered.as_module(qwen_vae()), "not a AutoencoderKLQwenImage"),
    ):
        with pytest.raises(trtquant.TrtQuantError, match=message):
            call()


@pytest.mark.slow
def test_a_vae_with_statistics_of_its_latents_needs_the_original():
    vae = image_vae(diffusers.AutoencoderKLFlux2)
    lowered = trtquant.lower(vae, target="sm120", height=10, width=14)
    with pytest.raises(trtquant.TrtQuantError, match=r"bn.running_mean.*as_module\(pipe.vae\)"):
        lowered.as_module()
    module, z = lowered.as_module(vae), torch.randn(1, 4, 5, 7)
    assert module.bn is vae.bn
    torch.testing.assert_close(module.decode(z).sample, vae.decode(z).sample)


@pytest.mark.slow
def test_check_compares_the_decoder():
    assert trtquant.check(image_vae(), target="sm120", height=8, width=8).passed


def test_inspect_takes_a_dense_vae():
    notes = trtquant.inspect(wan_vae(), target="sm120", frames=(1, 9), **SIZES).notes
    assert "The engine would take height 8..32, width 8..48, batch 1, frames 9." in notes


@pytest.mark.parametrize(
    ("make", "sizes", "message"),
    [
        (lambda: image_vae().half(), SIZES, "force_upcast"),
        (image_vae, SIZES | {"frames": 5}, "sets no size of this model"),
        (image_vae, {"height": 512, "width": 512}, "attention would be over"),
        (lambda: diffusers.VQModel(), SIZES, "cannot build the decoder of VQModel"),
    ],
)
def test_what_cannot_work_is_refused(make, sizes, message):
    with pytest.raises(trtquant.TrtQuantError, match=message):
        trtquant.lower(make(), target="sm120", **sizes)

"""What trtquant knows about particular model architectures, with one file for each family. Private.

A family recognizes its models and describes their inputs, so that a user need not give example inputs. The
converters never depend on this package.
"""

from collections.abc import Collection

from torch import nn

from trtquant.families import bert, causal, flux, resnet, unet, vae, vit, wan, whisper
from trtquant.families.diffusion import Denoiser
from trtquant.families.family import Family, unwrapped

DENOISERS: tuple[Denoiser, ...] = (flux.Flux(), wan.Wan(), unet.UNet())
FAMILIES: tuple[Family, ...] = (
    *DENOISERS,
    vae.Vae(),
    whisper.Whisper(),
    causal.Causal(),
    bert.Bert(),
    vit.ViT(),
    resnet.ResNet(),
)


def of(model: nn.Module) -> Family | None:
    return next((family for family in FAMILIES if family.matches(unwrapped(model))), None)


def of_original_keys(keys: Collection[str]) -> tuple[Denoiser, str] | None:
    """The family whose original key names a checkpoint has, and their prefix. EMA weights come last."""
    for family in DENOISERS:
        prefixes = [
            {key.removesuffix(marker) for key in keys if f".{key}".endswith(f".{marker}")}
            for marker in family.marker_keys
        ]
        if found := set.intersection(*prefixes):
            return family, min(found, key=lambda prefix: ("ema" in prefix, prefix))
    return None

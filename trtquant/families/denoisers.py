"""The table of diffusion models. Each row is at the end of its model's file."""

from trtquant.families import flux, flux2, flux3, krea, ltx, minimax, qwen_image, unet, wan, z_image
from trtquant.families.diffusion import Denoiser
from trtquant.families.layout import Layout

DENOISERS: tuple[Denoiser, ...] = (
    minimax.H3,
    ltx.LTX2,
    qwen_image.QWEN_IMAGE,
    qwen_image.QWEN_IMAGE_21,
    z_image.Z_IMAGE,
    wan.VACE,  # Its file has Wan's keys too.
    wan.WAN,
    krea.KREA2,
    flux.FLUX,
    flux2.FLUX2,
    flux3.FLUX3,
    unet.UNET,
)
LAYOUTS: tuple[Layout, ...] = (*DENOISERS, ltx.CONNECTORS)
"""A file that holds several of these models is taken for the first, unless another is asked for."""

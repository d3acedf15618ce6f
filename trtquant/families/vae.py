"""The decoder of a diffusers VAE. It is the one kind of model that is built without being quantized."""

import copy
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from trtquant.core.errors import InputError
from trtquant.core.libraries import is_from
from trtquant.core.options import Options
from trtquant.core.sizes import ELEMENT_LIMIT, SizeRange
from trtquant.core.wording import spelled
from trtquant.families.diffusion import PICTURE, sides
from trtquant.families.family import Axis, Family, Input, SizeOptions
from trtquant.ops.modules import float_type

_VIDEO = SizeRange(256, 480, 832), SizeRange(256, 832, 832)
_FRAMES = {
    "AutoencoderKL": None,
    "AutoencoderKLFlux2": None,
    "AutoencoderKLQwenImage": 1,
    "AutoencoderKLQwenImage21": 1,
    "AutoencoderKLWan": 17,
}
"""The default number of frames, or None if the latents have no such axis. Each video decoder is causal."""
_ENCODING = ("encoder", "quant_conv")


class Vae(Family):
    name = "a VAE's decoder"

    def matches(self, model: Any) -> bool:
        return is_from(model, "diffusers", "ModelMixin") and hasattr(type(model), "decode")

    def part(self, model: Any) -> nn.Module:
        """A VAE of the same class whose ``forward`` decodes in one piece, and that has no encoder."""
        if decodes(model):
            return model  # type: ignore[no-any-return]
        part: nn.Module = copy.copy(model)
        kept = {name: nn.Identity() if name in _ENCODING else x for name, x in model._modules.items()}
        vars(part).update(
            _modules=kept, forward=MethodType(_decode, part), use_tiling=False, use_slicing=False
        )
        vars(part).pop("_hf_hook", None)  # decode would call it, and it would move the weights.
        return part

    def inputs(self, model: Any, asked: SizeOptions) -> dict[str, Input]:
        if (name := next((name for name in _FRAMES if is_from(model, "diffusers", name)), None)) is None:
            raise InputError(
                f"trtquant cannot build the decoder of {type(model).__name__}, only those of "
                f"{', '.join(_FRAMES)}. Leave this VAE in PyTorch."
            )
        config, dtype, frames = model.config, float_type(model), _FRAMES[name]
        if dtype == torch.float16 and config.get("force_upcast"):
            raise InputError(
                "this VAE's configuration has force_upcast, which says that it overflows in float16. Cast it "
                "to bfloat16 or float32, or if it does not, call vae.register_to_config(force_upcast=False)."
            )
        levels = config.block_out_channels if frames is None else config.dim_mult
        pixels = 2 ** (len(levels) - 1) * ((frames and config.get("patch_size")) or 1)
        height, width = sides(asked, _VIDEO if (frames or 1) > 1 else PICTURE, pixels)
        batch = asked.batch(1)
        _refuse_large_attention(batch, height, width)
        if frames is None:
            return {"z": Input((batch, config.latent_channels, height, width), dtype)}
        # The decoder loops over the latent frames, so their number is fixed.
        most = asked.axis("frames", SizeRange(frames, frames, frames)).sizes.high
        count = (most - 1) // 2 ** sum(config.temperal_downsample) + 1
        asked.used["frames"] = SizeRange(most, most, most)
        fixed = Axis(SizeRange(count, count, count), (f"{spelled('frames')}, which was {most}",))
        return {"z": Input((batch, config.z_dim, fixed, height, width), dtype)}

    def notes(self, model: Any, options: Options) -> list[str]:
        return ["The engine is the VAE's decoder. It decodes in one piece, without tiles."]


def decodes(module: nn.Module) -> bool:
    """Whether this is the result of ``Vae.part``, or a copy of one."""
    return getattr(vars(module).get("forward"), "__func__", None) is _decode


def _decode(vae: Any, z: Tensor) -> Any:
    return type(vae).decode(vae, z)


def _refuse_large_attention(batch: Axis, height: Axis, width: Axis) -> None:
    """The middle of a decoder has attention between all latent pixels, with one head too wide to be fused."""
    if batch.sizes.high * (height.sizes.high * width.sizes.high) ** 2 > ELEMENT_LIMIT:
        raise InputError(
            f"at the largest size, the decoder's attention would be over TensorRT's {ELEMENT_LIMIT} "
            f"elements. Narrow {spelled('height')} or {spelled('width')}, or decode in tiles in PyTorch."
        )

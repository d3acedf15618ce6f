"""Makes an engine of a VAE's decoder the ``decode`` of a VAE."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from trtquant.core.errors import InputError, refusing
from trtquant.manifest.provenance import Origin
from trtquant.manifest.signature import Signature

_PARTS = ("encoder", "quant_conv", "post_quant_conv", "decoder")
_KEEP = "Use as_module(pipe.vae), which keeps the rest of that VAE in PyTorch."


def refuse_other_tensors(vae: nn.Module) -> None:
    """Pipelines read such tensors themselves, as FLUX.2's reads the statistics of its latents."""
    if others := [key for key in vae.state_dict() if key.partition(".")[0] not in _PARTS]:
        raise InputError(f"a pipeline needs this VAE's {others[0]}, which is not in the engine. {_KEEP}")


def copy_of(original: object, origin: Origin) -> nn.Module:
    """A new VAE that shares the original's layers."""
    if not (isinstance(original, nn.Module) and origin.name in (c.__name__ for c in type(original).__mro__)):
        raise InputError(
            f"the engine is of an {origin.name}, not a {type(original).__name__}. Pass that VAE."
        )
    vae = copy.copy(original)
    vars(vae).update({key: copy.copy(x) for key, x in vars(original).items() if isinstance(x, dict)})
    return vae


def decoding(
    vae: nn.Module, call: Callable[..., Any], signature: Signature, *, can_encode: bool
) -> nn.Module:
    largest = signature.arguments[0].max_shape

    def decoded(z: Tensor) -> Tensor:
        """A video decoder is causal, so frames of zeros at the end change nothing before them."""
        missing = max(largest[2] - z.shape[2], 0) if z.ndim == len(largest) == 5 else 0
        sample: Tensor = call((functional.pad(z, (0, 0, 0, 0, 0, missing)) if missing else z,), {})["sample"]
        if not missing:
            return sample
        return sample[:, :, : sample.shape[2] - missing * (sample.shape[2] - 1) // (largest[2] - 1)]

    def decode(z: Tensor, return_dict: bool = True, generator: object = None) -> Any:
        from diffusers.models.autoencoders.vae import DecoderOutput

        sample = torch.cat([decoded(part) for part in z.split(largest[0])])
        return DecoderOutput(sample) if return_dict else (sample,)

    vars(vae).update(
        decode=decode,
        forward=refusing("forward", "Call decode."),
        tiled_decode=refusing("tiled_decode", "Call decode, or use the VAE in PyTorch."),
        enable_tiling=refusing("enable_tiling", "The engine decodes in one piece. Use the VAE in PyTorch."),
        **{} if can_encode else {"encode": refusing("encode", _KEEP)},
    )
    return vae

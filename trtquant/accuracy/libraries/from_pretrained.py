"""Reloads a checkpoint through transformers or diffusers, for the libraries that those load correctly.

ModelOpt and FP8 are not among them. transformers silently drops the scales of a ModelOpt export, and on a CPU
it drops the input quantizers of an FP8 checkpoint.
"""

from pathlib import Path
from typing import Any

from trtquant.checkpoints import diffusers, huggingface


def reload(loaded: Any, directory: Path, dtype: Any, device: Any) -> tuple[Any, list[str]]:
    if diffusers.is_model_directory(directory):
        cls, options = type(loaded), {"torch_dtype": dtype}
    else:
        cls = huggingface.model_class(huggingface.configuration(directory, str(directory), trust=False))
        options = {"dtype": dtype, "device_map": str(device), "trust_remote_code": False}
    model, info = cls.from_pretrained(
        str(directory), use_safetensors=True, output_loading_info=True, **options
    )
    return model, sorted(info["missing_keys"])

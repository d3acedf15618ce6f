"""``--quantize``: each recipe is the source library's own."""

import copy
from collections.abc import Callable
from typing import Any, cast

import modelopt.torch.quantization as mtq
import torch
from modelopt.torch.quantization.nn import TensorQuantizer
from torch import nn

from trtquant import readers
from trtquant.cli import huggingface
from trtquant.cli.job import Job
from trtquant.cli.sources import Source
from trtquant.errors import InputError, blaming_input, require
from trtquant.lowered import progress
from trtquant.report import printable, some

_MODELOPT = {"nvfp4": mtq.NVFP4_DEFAULT_CFG, "fp8": mtq.FP8_DEFAULT_CFG}


def check_installed(recipe: str | None) -> None:
    if recipe == "nf4":
        require("bitsandbytes", "--quantize nf4", "bitsandbytes")


def quantize(source: Source, job: Job) -> nn.Module:
    model = source.model
    assert isinstance(model, nn.Module)
    if any(readers.read(name, module) for name, module in model.named_modules()):
        raise InputError(f"{job.source}: it is quantized already. Leave out --quantize.")
    if job.quantize not in _MODELOPT:
        head = model.get_output_embeddings() if job.kind == "huggingface" else None  # type: ignore[operator]
        return _to_nf4(model, keep=head)
    run = _calibration_loop(source, job)
    with blaming_input(f"{job.source}: ModelOpt could not calibrate it"), torch.no_grad():
        quantized: nn.Module = mtq.quantize(model, copy.deepcopy(_MODELOPT[job.quantize]), run)
    if unreached := [
        name
        for name, module in quantized.named_modules()
        if isinstance(module, TensorQuantizer) and module.is_enabled and module.amax is None
    ]:
        progress.info(
            "Disabling the quantizers that calibration did not reach: %s", printable(some(unreached))
        )
        for name in unreached:
            cast(TensorQuantizer, quantized.get_submodule(name)).disable()
    return quantized


def _calibration_loop(source: Source, job: Job) -> Callable[[nn.Module], object]:
    if source.args or source.kwargs:
        return lambda model: model(*source.args, **source.kwargs)
    if not huggingface.takes_text(source.model):
        raise InputError(
            f"{job.source}: --quantize {job.quantize} needs real inputs to calibrate on, and this model "
            "takes no text. Give SOURCE as file.py:function that returns the model and such inputs."
        )
    windows = huggingface.token_windows(job, source.model)

    def run(model: nn.Module) -> None:
        for window in windows:
            model(window)

    return run


def _to_nf4(module: nn.Module, keep: nn.Module | None) -> nn.Module:
    """Like transformers, leaves a language model's head alone: it is often the embedding too."""
    replaced: dict[nn.Module, nn.Module] = {}

    def visit(module: Any) -> nn.Module:
        is_conv1d = type(module).__name__ == "Conv1D"  # GPT-2's linear layer, stored transposed.
        if module is not keep and (type(module) is nn.Linear or is_conv1d):
            if module not in replaced:
                replaced[module] = _linear4bit(module.weight.t() if is_conv1d else module.weight, module.bias)
            return replaced[module]
        for name, child in list(module._modules.items()):
            if child is not None:
                setattr(module, name, visit(child))
        unchanged: nn.Module = module
        return unchanged

    return visit(module)


def _linear4bit(weight: torch.Tensor, bias: nn.Parameter | None) -> nn.Module:
    """NF4 in blocks of 64, with nested scales."""
    layers = require("bitsandbytes", "--quantize nf4", "bitsandbytes").nn
    options = {"compress_statistics": True, "quant_type": "nf4"}
    layer = layers.Linear4bit(weight.shape[1], weight.shape[0], bias=False, device="meta", **options)
    layer.weight = layers.Params4bit(weight.detach().contiguous(), blocksize=64, module=layer, **options)
    layer.bias = bias
    packed: nn.Module = layer.to(weight.device).eval()
    return packed

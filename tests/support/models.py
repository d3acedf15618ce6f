"""Small models, quantized by the source libraries, and those libraries' own results for them."""

import copy

import bitsandbytes as bnb
import modelopt.torch.quantization as mtq
import torch
import transformers
from modelopt.torch.quantization.config import QuantizerAttributeConfig
from modelopt.torch.quantization.nn import TensorQuantizer
from torch import nn

from trtquant.accuracy.modelopt_in_pytorch import QuantizersInPyTorch

FORMATS = ["nvfp4", "fp8", "nf4", "nf4-nested"]
# Relative L2. With quantized activations, 16-bit rounding moves some of them to the next code.
LIMITS = {"nvfp4": 0.11, "fp8": 0.045, "nf4": 0.012, "nf4-nested": 0.012, "weight-only": 0.012}
CONFIGS = {"nvfp4": mtq.NVFP4_DEFAULT_CFG, "fp8": mtq.FP8_DEFAULT_CFG}


def mlp(width=64, dtype=torch.float16):
    return nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, width)).to(dtype).eval()


def quantize(model, format, *inputs, blocksize=64):
    if format in CONFIGS:
        with torch.no_grad():
            return mtq.quantize(model, copy.deepcopy(CONFIGS[format]), lambda m: m(*inputs))
    if isinstance(model, nn.Linear):
        return linear4bit(model, nested=format.endswith("nested"), blocksize=blocksize)
    for name, child in model.named_children():
        if name != "lm_head":
            setattr(model, name, quantize(child, format, blocksize=blocksize))
    return model


@torch.compiler.set_stance("force_eager")
def linear4bit(dense, *, nested=False, blocksize=64, storage=torch.uint8, quant_type="nf4"):
    options = {"compress_statistics": nested, "quant_type": quant_type, "quant_storage": storage}
    layer = bnb.nn.Linear4bit(dense.in_features, dense.out_features, dense.bias is not None, **options)
    layer.weight = bnb.nn.Params4bit(dense.weight.data, blocksize=blocksize, module=layer, **options)
    layer.bias = dense.bias
    layer.support_avx512bf16_for_cpu = False
    return layer.to("cpu").eval()


@torch.compiler.set_stance("force_eager")  # For large blocks it would compile C++.
def bnb_weight(layer):
    """bitsandbytes' own decode, in whole blocks: its AVX512 kernel errs on ones that straddle rows."""
    state = copy.copy(layer.weight.quant_state)
    count, data = state.shape.numel(), layer.weight.data.reshape(-1).view(torch.uint8)
    blocks = -(-count // state.blocksize)
    data = nn.functional.pad(data, (0, blocks * state.blocksize // 2 - len(data)))
    shape, state.shape, dtype, state.dtype = (
        state.shape,
        (blocks, state.blocksize),
        state.dtype,
        torch.float32,
    )
    return bnb.functional.dequantize_4bit(data.view(-1, 1), state).flatten()[:count].view(shape).to(dtype)


def eager(model, *args, **kwargs):
    with torch.no_grad(), QuantizersInPyTorch():
        return model(*args, **kwargs)


def eager_weight_only(model, *args, **kwargs):
    """The reference where the target cannot quantize inputs: the source's weights, an unquantized input."""
    enabled = [m for name, m in model.named_modules() if name.endswith("input_quantizer") and m.is_enabled]
    for quantizer in enabled:
        quantizer.disable()
    result = eager(model, *args, **kwargs)
    for quantizer in enabled:
        quantizer.enable()
    return result


def error(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert expected.any()
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()


def quantizer(format, amax, **changes):
    """A ModelOpt quantizer on its own, for a model whose own code calls it."""
    config = {"num_bits": (4, 3), "axis": None}
    if format == "nvfp4":
        config = {"num_bits": (2, 1), "block_sizes": {-1: 16, "type": "dynamic", "scale_bits": (4, 3)}}
    return TensorQuantizer(QuantizerAttributeConfig(**config | changes), amax=amax)


def exported(model, *args, **options):
    with torch.no_grad():
        return torch.export.export(model, args, **options)


def tiny_llama(dtype=torch.float16, layers=2):
    config = transformers.LlamaConfig(
        vocab_size=300,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=layers,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=64,
        tie_word_embeddings=True,
        initializer_range=0.1,
    )
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


class Function(nn.Module):
    """A model whose forward is ``function(self, *inputs)``."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, member)
        self.eval()

    def forward(self, *inputs):
        return self.function(self, *inputs)

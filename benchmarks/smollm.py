"""SmolLM2-135M as the command line quantizes and calls it: batch 1 to 4, sequence 1 to 512."""

import copy

import torch
import transformers
from torch.export import Dim
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from trtquant.core.libraries import key_of

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def dense(dtype=torch.float16, layers=None):
    """The model and its call. A deeper one repeats the layers, each with weights of its own."""
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype, use_cache=False).eval()
    if layers is not None:
        _set_depth(model, layers)
    sizes = {0: Dim.DYNAMIC(min=1, max=4), 1: Dim.DYNAMIC(min=1, max=512)}
    ids = torch.randint(1000, (2, 128), generator=torch.Generator().manual_seed(0))
    return model, {"inputs": (ids,), "dynamic_shapes": (sizes,)}


def quantized(recipe, dtype=torch.float16, layers=None):
    """It calibrates on the call's tokens. The imports register trtquant's converters, so a peer must not."""
    from trtquant.recipes.calibration_data import Data
    from trtquant.recipes.quantize import Quantization

    model, call = dense(dtype, layers)
    return Quantization(recipe, keeps_head=True).apply(model, Data.of_call(*call["inputs"])), call


def checkpoint_bytes(model, recipe):
    """The tensors that the source library saves, a tied one once. ModelOpt's are packed in place first."""
    if recipe == "w4a8-awq":  # ModelOpt packs that only in whole blocks of 128, and the width is 576.
        return None
    if key_of(recipe) == "modelopt":
        import modelopt.torch.quantization as mtq

        mtq.compress(model)
    state = {key: value for key, value in model.state_dict().items() if not key.endswith("._amax")}
    parts = (part for value in state.values() if torch.is_tensor(value) for part in _plain(value))
    return sum({part.data_ptr(): part.nbytes for part in parts}.values())


def _plain(tensor):
    if not is_traceable_wrapper_subclass(tensor):
        return [tensor]
    return [part for name in tensor.__tensor_flatten__()[0] for part in _plain(getattr(tensor, name))]


def _set_depth(model, count):
    layers = model.model.layers
    model.model.layers = torch.nn.ModuleList(copy.deepcopy(layers[i % len(layers)]) for i in range(count))
    model.config.num_hidden_layers = count
    for layer in model.model.layers[len(layers) :]:  # The builder would store equal weights once.
        for weight in layer.parameters():
            weight.data.mul_(1 + torch.randn_like(weight) / 20)

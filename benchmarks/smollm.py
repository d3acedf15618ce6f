"""SmolLM2-135M as the command line quantizes and calls it: batch 1 to 4, sequence 1 to 512."""

import copy

import torch
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from trtquant.cli import examples, recipes, sources
from trtquant.cli.job import Job
from trtquant.cli.recipe_table import RECIPES

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def load(recipe=None, dtype="float16", layers=None):
    """The model and its call. A deeper one repeats the layers, each with weights of its own."""
    job = Job(MODEL, "build", quantize=recipe, dtype=dtype)
    source = sources.load(job)
    if layers is not None:
        _set_depth(source.model, layers)
    example = examples.call_for(source, [])
    model = source.model if recipe is None else recipes.quantize(source, job)
    model.config.use_cache = False
    return model, {"inputs": tuple(example.args), "dynamic_shapes": example.dynamic_shapes}


def checkpoint_bytes(model, recipe):
    """The tensors that the source library saves, a tied one once. ModelOpt packs a copy first."""
    if recipe is not None and RECIPES[recipe].library == "modelopt":
        model = copy.deepcopy(model)
        recipes.library_of(recipe).compress(model)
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

"""A patcher with its own small sampler. A LoRA is a dict of changes, by the layer's name."""

import copy
import functools

import torch


class BaseModel(torch.nn.Module):
    manual_cast_dtype = None

    def __init__(self, denoiser):
        super().__init__()
        self.diffusion_model = denoiser

    def get_dtype(self):
        return torch.float32

    def memory_required(self, shape):
        return 1000


class ModelPatcher:
    def __init__(self, denoiser):
        self.model = BaseModel(denoiser)
        self.loras, self.object_patches, self.hooks, self.options = [], {}, {}, {}

    def clone(self, disable_dynamic=False):
        new = copy.copy(self)
        new.loras, new.object_patches = list(self.loras), dict(self.object_patches)
        new.hooks, new.options = copy.deepcopy((self.hooks, self.options))
        new.is_dynamic = not disable_dynamic and vars(self).get("is_dynamic", True)
        return new

    def get_model_object(self, name):
        return self.model.get_submodule(name)

    def add_wrapper_with_key(self, kind, key, function):
        self.hooks.setdefault(kind, []).append((key, function))

    def remove_wrappers_with_key(self, kind, key):
        self.hooks[kind] = [hook for hook in self.hooks.get(kind, ()) if hook[0] != key]

    add_callback_with_key, remove_callbacks_with_key = add_wrapper_with_key, remove_wrappers_with_key

    def notify(self, kind, *args):
        for _, callback in self.hooks.get(kind, ()):
            callback(self, *args)

    def wrapped(self, kind, function):
        for _, wrapper in self.hooks.get(kind, ()):
            executor = functools.partial(function)
            executor.class_obj = self.model
            function = functools.partial(wrapper, executor)
        return function

    def detach(self):
        self.notify("on_detach_after", True)

    @torch.inference_mode()
    def sample(self, x, offloaded=(), hook_lora=None):
        """Two passes. The layers in ``offloaded`` keep their weights, and a hook acts in the second pass."""
        denoiser = self.model.diffusion_model
        undo = []

        def load(patcher):
            patcher.detach()  # ComfyUI does this even if the patcher is the one that is loaded.
            return patcher.model.memory_required(x.shape)

        self.required = self.wrapped("prepare_sampling", load)(self)

        def assign(owner, name, value):
            undo.append((owner, name, getattr(owner, name)))
            setattr(owner, name, value)

        for path, value in self.object_patches.items():
            owner, _, name = path.rpartition(".")
            assign(self.model.get_submodule(owner), name, value)
        for name, change in (item for lora in self.loras for item in lora.items()):
            layer = denoiser.get_submodule(name)
            if name in offloaded:
                assign(layer, "weight_function", [*layer.weight_function, change.add])
            else:
                assign(layer, "weight", layer.weight)
                layer.store(layer.floats() + change)
        self.model.current_patcher = self
        self.notify("on_pre_run")
        step = self.wrapped("apply_model", lambda x: denoiser(x, self.options | {"uuids": [object()]}))
        try:
            first = step(x.clone())
            for name, change in (hook_lora or {}).items():
                layer = denoiser.get_submodule(name)
                weight, before = layer.weight, layer.weight.clone()
                layer.store(layer.floats() + change)
                weight.copy_(layer.weight)  # The same tensor, at the same address, now has other values.
                layer.weight = weight
                undo.append((layer, "weight", torch.nn.Parameter(before, requires_grad=False)))
            return torch.stack([first, step(x.clone())])
        finally:
            for owner, name, value in reversed(undo):
                setattr(owner, name, value)

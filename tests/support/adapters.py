"""Models with a LoRA adapter from PEFT."""

import copy

import peft

LIMIT = 0.02
"""The relative error that an adapter's effect may have against PEFT's."""


def adapted(model, **options):
    config = {"r": 4, "lora_alpha": 2, "target_modules": "all-linear", "init_lora_weights": False}
    return peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(**config | options)).eval()


def state_of(tuned):
    return peft.get_peft_model_state_dict(tuned)


def saved_stack(model, directory, **other):
    """A model with two active adapters, then their directories and their strengths, for ``set_lora``."""
    tuned = adapted(model)
    tuned.add_adapter("other", peft.LoraConfig(init_lora_weights=False, **other))
    tuned.save_pretrained(directory)
    tuned.base_model.set_adapter(["default", "other"])
    for layer in tuned.eval().modules():
        if isinstance(layer, peft.tuners.lora.LoraLayer):
            layer.set_scale("other", -0.5)
    return tuned, [directory, directory / "other"], [1.0, -0.5]

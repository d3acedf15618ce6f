"""Models with a LoRA adapter from PEFT."""

import copy

import peft


def adapted(model, **options):
    config = {"r": 4, "lora_alpha": 2, "target_modules": "all-linear", "init_lora_weights": False}
    return peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(**config | options)).eval()

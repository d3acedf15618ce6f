"""What quantize_inputs costs SmolLM2, against the same weights with float inputs. It runs in PyTorch.

.venv/bin/python benchmarks/quantized_inputs.py
"""

import contextlib
import sys

import pretrained
import torch
import transformers

import trtquant
from trtquant.accuracy.error_sums import ErrorSums
from trtquant.recipes.quantize import Quantization

RECIPES = {"fp8": "comfy-fp8", "int8": "quanto-int8", "nvfp4": "comfy-nvfp4"}


def row(format, recipe, ids):
    model = transformers.AutoModelForCausalLM.from_pretrained(pretrained.MODELS["text"], dtype=torch.float32)
    dense = model(ids).logits
    with contextlib.redirect_stdout(sys.stderr):
        Quantization(recipe, keeps_head=True).apply(model)
    source, ours = (
        trtquant.prepare(model, target="sm120", quantize_inputs=f)(ids).logits for f in (None, format)
    )
    cells = []
    for pair in ((ours, source), (source, dense), (ours, dense)):
        (sums := ErrorSums(logits=True)).add(*pair)
        cells.append(f"{sums.figures().top1:.1%}, {sums.figures().kl:.3f}")
    return f"| `{recipe}` | `{format}` | {' | '.join(cells)} |"


if __name__ == "__main__":
    with torch.no_grad():
        for format, recipe in RECIPES.items():
            print(row(format, recipe, pretrained.batches("text")[0, :2]), flush=True)

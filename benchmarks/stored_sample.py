"""What the stored sample costs, and where its limit lies between a right and a wrong result.

.venv/bin/python benchmarks/stored_sample.py [RECIPE...]
"""

import contextlib
import sys

import torch
from measuring import header, row, timed
from smollm import MODEL

import trtquant
from trtquant.accuracy.modelopt_in_pytorch import QuantizersInPyTorch
from trtquant.cli import quantizing, sources
from trtquant.cli.job import Job
from trtquant.manifest import sample
from trtquant.runtime.verification import verify


@torch.no_grad()
def figures(recipe):
    """The source library stands in for a GPU, since it too rounds and adds in its own way."""
    job = Job(MODEL, quantize=recipe)
    with contextlib.redirect_stdout(sys.stderr):
        source = sources.load(job)
        quantizing.quantize(source, job)
    model, lowered = source.model, trtquant.lower(source.model, target="sm120")
    data, seconds = timed(lowered._sample)

    def result(change=lambda y: y):
        def run(inputs):
            return {"logits": change(model(**inputs).logits)}

        return verify(sample.from_bytes(data), lowered._signature, torch.device("cpu"), run).worst[0]

    with QuantizersInPyTorch(is_frozen=True):
        right, shifted = result(), result(lambda y: y.roll(1, -1))
        model.model.layers[15].mlp.register_forward_hook(lambda module, args, y: torch.zeros_like(y))
        errors = right.limit, right.error, result().error, shifted.error
    return f"{seconds:.0f} s", f"{len(data) / 1e6:.1f} MB", *(f"{error:.2g}" for error in errors)


def main():
    header("SmolLM2", "Time", "Size", "Limit", "PyTorch", "With one MLP lost", "With the logits shifted")
    for recipe in sys.argv[1:] or ("nf4", "fp8", "nvfp4"):
        row(f"`{recipe}`", *figures(recipe))


if __name__ == "__main__":
    main()

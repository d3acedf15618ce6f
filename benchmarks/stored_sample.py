"""What the stored sample costs, and where its limit lies between a right and a wrong result.

.venv/bin/python benchmarks/stored_sample.py
"""

import contextlib
import sys
import tempfile
from pathlib import Path

import torch
from measuring import Memory, header, in_new_process, row, timed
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


def flux_cost(directory):
    import flux

    model = flux.load(flux.BLOCKS, directory)
    lowered = trtquant.lower(model, **flux.call(model), target="sm120")
    memory = Memory()
    data, seconds = timed(lowered._sample)
    sample_peak = memory.peak
    Memory()  # The mark starts again, above the same size.
    building = timed(lowered.build, self_check=False, sample=False)[1]
    sizes = f"{len(data) / 1e6:.1f} MB", *(f"{n / 1e9:.2f} GB" for n in (sample_peak, memory.peak))
    return f"{seconds:.0f} s", f"{building:.0f} s", *sizes


def main():
    import flux

    with tempfile.TemporaryDirectory() as directory:
        in_new_process(flux.write_nf4, flux.BLOCKS, Path(directory))
        header("", "Time", "The builder's time", "Size", "Peak", "The builder's peak")
        row("Two FLUX blocks, `nf4`", *in_new_process(flux_cost, Path(directory)))
    header("SmolLM2", "Time", "Size", "Limit", "PyTorch", "With one MLP lost", "With the logits shifted")
    for recipe in ("nf4", "fp8", "nvfp4"):
        row(f"`{recipe}`", *figures(recipe))


if __name__ == "__main__":
    main()

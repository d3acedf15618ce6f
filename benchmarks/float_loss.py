"""What --quantize says that it cost on pretrained models, and whether it calls them ruined.

.venv/bin/python benchmarks/float_loss.py [PATTERN] [--pictures FILE]
"""

import argparse
import contextlib
import re
import sys
import tempfile
from pathlib import Path

import numpy as np
import pretrained

from trtquant.cli import arguments, parse_job, quantizing, sources

VIT = pretrained.MODELS["pictures"] + " --inputs {pictures}"
CASES = {
    pretrained.MODELS["text"]: ("fp8", "nf4", "nvfp4", "quanto-int4", "int4", "mxfp4", "int8", "quanto-int2"),
    VIT: ("fp8", "int8", "nf4", "nvfp4", "int8-smoothquant --calibration {noise}", "quanto-int2"),
    "sentence-transformers/all-MiniLM-L6-v2": ("fp8", "nvfp4", "quanto-int4", "mxfp4", "quanto-int2"),
}


def row(model, recipe, files):
    line = f"check {model} --target sm120 --quantize {recipe}".format(**files)
    job = parse_job.job_of(arguments.parser().parse_args(line.split()))
    with contextlib.redirect_stdout(sys.stderr):
        quantized = quantizing.quantize(sources.load(job), job)
    worst = quantized.comparison.outputs[0]
    return f"| {job.source} | `{recipe}` | {worst} | {'Ruined' if quantized.failures else 'Passes'} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "only", nargs="?", default="", help="a regular expression for the model and the recipe"
    )
    parser.add_argument("--pictures", help="keep the 32 crops in this npz file")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        files = {
            "pictures": args.pictures or Path(folder, "pictures.npz"),
            "noise": Path(folder, "noise.npz"),
        }
        np.savez(files["pictures"], pixel_values=pretrained.batches("pictures")[:4].flatten(0, 1).float())
        np.savez(files["noise"], pixel_values=np.random.default_rng(0).normal(size=(4, 3, 224, 224)))
        for model, recipes in CASES.items():
            for recipe in (recipe for recipe in recipes if re.search(args.only, f"{model} {recipe}")):
                print(row(model, recipe, files), flush=True)


if __name__ == "__main__":
    main()

"""Keys and engines to fill a plan cache with. The plans are made-up bytes, which are never run."""

import dataclasses
import hashlib
from pathlib import Path

import trtquant
from trtquant.backend import installed
from trtquant.core.mapped_files import MappedFile
from trtquant.manifest.engine_json import TensorRT

SAMPLES = Path(__file__).parents[1] / "samples"
SAVED = trtquant.Engine.load(SAMPLES / "format-2")
TRT = installed.tensorrt()
BUILT_BY = TensorRT(installed.flavour_of(TRT), TRT.__version__)
A, B, C, D = (letter * 64 for letter in "abcd")


def engine(plan=b"plan", **changes):
    fields = {"tensorrt": BUILT_BY, "trtquant_version": trtquant.__version__} | changes
    manifest = dataclasses.replace(SAVED._manifest, plan_sha256=hashlib.sha256(plan).hexdigest(), **fields)
    return trtquant.Engine(manifest, {**SAVED._files, "model.plan": MappedFile.holding(plan)})


def names(cache):
    return sorted(path.name for path in cache.directory.iterdir())

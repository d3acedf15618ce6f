"""The smallest faults that ``trtquant.check`` catches in SmolLM2. docs/accuracy.md has the method.

.venv/bin/python benchmarks/planted_faults.py [RECIPE...]
"""

import bisect
import contextlib
import functools
import sys
from unittest.mock import patch

import torch

import trtquant
from trtquant.accuracy import reference
from trtquant.accuracy.layers import LayerChecks
from trtquant.accuracy.noise import Noise
from trtquant.accuracy.output_limits import ExpectedOutput
from trtquant.cli import check_inputs, quantizing, sources
from trtquant.cli.job import Job
from trtquant.compiler import pipeline
from trtquant.network import simulator

MODEL, SHAPE = "HuggingFaceTB/SmolLM2-135M-Instruct", (4, 32)
SIZES = (0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0)
# The layers whose results are too small by one of those shares, and the samples in which they are.
FAULTS = {
    "One branch": ("layers.15.mlp.down_proj", slice(None)),
    "Every branch": (("down_proj", "o_proj"), slice(None)),
    "Every branch, in one sample of four": (("down_proj", "o_proj"), slice(2, 3)),
}


def once(owner, name, key=lambda *_: None):
    """No fault changes the lowering, the reference or its draws, so each is made once."""
    function, kept = getattr(owner, name), {}

    def remembering(*args):
        if key(*args) not in kept:
            kept[key(*args)] = function(*args)
        return kept[key(*args)]

    return patch.object(owner, name, remembering)


def planted(network, fault, size):
    """In the simulated network, and so also in the layers that are cut out of it."""
    (ending, batch), store = FAULTS[fault], simulator._store
    results = {result for name, _, result in network.marks if name.endswith(ending)}
    assert results

    def store_wrong(values, value, data):
        if value in results:
            data = data.clone(memory_format=torch.contiguous_format)
            data.view(SHAPE[0], -1)[batch] *= 1 - size
        store(values, value, data)

    return patch.object(simulator, "_store", store_wrong)


def smallest(is_caught):
    index = bisect.bisect_left(SIZES, True, key=is_caught)
    return SIZES[index] if index < len(SIZES) else None


def rows(recipe):
    job = Job(MODEL, quantize=recipe)
    with contextlib.redirect_stdout(sys.stderr):
        source = sources.load(job)
        quantizing.quantize(source, job)
    model = source.model
    ids = check_inputs.text(job, source)[: SHAPE[0] * SHAPE[1]].view(SHAPE)
    check = functools.partial(trtquant.check, model, (ids,), target="sm120", reference="eager")
    measure, draws = ExpectedOutput._measured, {}

    def measured(expected, output):
        """The entry keeps the tensor, and so its id."""
        if id(output) not in draws:
            draws[id(output)] = output, measure(expected, output)
        return draws[id(output)][1]

    with (
        once(pipeline, "lower"),
        once(reference, "make"),
        once(Noise, "draw", lambda noise, sample, seed: seed),
        patch.object(ExpectedOutput, "_measured", measured),
    ):
        right, network = check(), pipeline.lower()[0]._layers
        assert right.passed, right
        error = f"{right.outputs[0].relative_l2:.1%}"

        def fails(fault, size, *, layers):
            unwatched = patch.object(LayerChecks, "watching", lambda *_: contextlib.nullcontext())
            with planted(network, fault, size), contextlib.nullcontext() if layers else unwatched:
                result = check()
            print(fault, size, layers, *result.failures[:1], file=sys.stderr)
            return not result.passed

        for fault in FAULTS:
            found = [smallest(functools.partial(fails, fault, layers=layers)) for layers in (False, True)]
            cells = ["Not caught" if size is None else f"{size:.0%}" for size in found]
            yield f"| `{recipe}` | {error} | {fault} | {' | '.join(cells)} |"


if __name__ == "__main__":
    print("| Recipe | Error with no fault | Fault | Smallest caught by the outputs | With the layers too |")
    print("| --- | --- | --- | --- | --- |")
    for name in sys.argv[1:] or ["nf4", "fp8", "nvfp4"]:
        for row in rows(name):
            print(row, flush=True)

"""Peak memory from files to a saved engine, for FLUX.1's transformer, beside stock Torch-TensorRT.

.venv/bin/python benchmarks/memory.py [--small]

The whole model needs 20 GB of disk under TMPDIR. Stock builds only the small one, which fits in memory.
"""

import sys
import tempfile
from pathlib import Path

from measuring import Memory, header, in_new_process, row, timed

SMALL = {"num_layers": 2, "num_single_layers": 3}


def write(is_full, directory):
    import flux

    return flux.write_nf4(flux.FULL if is_full else SMALL, directory)


def ours(is_full, directory):
    import flux

    from trtquant import build, inspect

    def run():
        model = flux.load(flux.FULL if is_full else SMALL, directory)
        stated = inspect(model, target="sm120").build_memory_bytes
        engine = build(model, **flux.call(model), target="sm120", sample=False)
        engine.save(directory / "engine")
        return stated, engine.report

    memory = Memory()
    (stated, report), seconds = timed(run)
    return memory.peak, seconds, stated, report


def smollm_peak():
    """The model is in memory before the count starts, so its size is added."""
    import smollm

    from trtquant import build, inspect

    model, call = smollm.quantized("nf4")
    size, stated = smollm.checkpoint_bytes(model, "nf4"), inspect(model, target="sm120").build_memory_bytes
    memory = Memory()
    engine, seconds = timed(build, model, **call, target="sm120", sample=False)
    return size, size + memory.peak, seconds, engine.report, stated


def peer():
    import flux
    import stock

    memory = Memory()
    model, call = flux.dense(SMALL)
    report, seconds = timed(stock.build, model, **flux.largest(call))
    return sum(weight.nbytes for weight in model.parameters()), memory.peak, seconds, report


def show(name, size, peak, seconds, report, stated=None):
    cells = [n and f"{n / 1e9:.2f} GB" for n in (size, peak, stated, report.plan_bytes, report.scratch_bytes)]
    row(name, *cells[:2], f"{peak / size:.2f}", cells[2] or "", *cells[3:], f"{seconds:.0f} s")


def main():
    header("Build", "Model", "Peak", "Peak over it", "`inspect` states", "Plan", "Scratch", "Time")
    show("SmolLM2, NF4", *in_new_process(smollm_peak))
    for is_full in (False,) if "--small" in sys.argv else (False, True):
        with tempfile.TemporaryDirectory() as name:
            weights = in_new_process(write, is_full, Path(name))
            size = sum(file.stat().st_size for file in Path(name).glob("*.safetensors"))
            peak, seconds, stated, report = in_new_process(ours, is_full, Path(name))
        show(f"FLUX, NF4, {weights / 1e9:.1f} billion weights", size, peak, seconds, report, stated)
    show("Stock, the smaller FLUX in bfloat16", *in_new_process(peer))


if __name__ == "__main__":
    main()

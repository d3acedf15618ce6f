"""Times ``trtquant check`` on SmolLM2 beside lowering the same model with the same shapes.

.venv/bin/python benchmarks/check_time.py [RECIPE...]
"""

import contextlib
import multiprocessing
import sys
import time

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def seconds(function, recipe):
    """The model and its inputs are those of the command. Imports, loading and quantizing are not counted."""
    import torch

    import trtquant
    from trtquant.cli import check_inputs, quantizing, sources
    from trtquant.cli.job import Job

    torch.set_num_threads(1)
    with contextlib.redirect_stdout(sys.stderr):
        job, work = Job(MODEL, quantize=recipe), getattr(trtquant, function)
        source = sources.load(job)
        quantizing.quantize(source, job)
        text = {"_text": check_inputs.text(job, source)} if function == "check" else {}
        start = time.process_time()
        result = work(source.model, target="sm120", **text)
        assert function == "lower" or result.passed, result
        return time.process_time() - start


if __name__ == "__main__":
    print("| Recipe | Lower | Check | Ratio |\n| --- | --- | --- | --- |")
    # Each figure comes from a new process, as a command's would.
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for name in sys.argv[1:] or ["nvfp4", "fp8", "nf4", "quanto-int4"]:
            lower, check = (pool.apply(seconds, (function, name)) for function in ("lower", "check"))
            print(f"| `{name}` | {lower:.0f} s | {check:.0f} s | {check / lower:.2f} |", flush=True)

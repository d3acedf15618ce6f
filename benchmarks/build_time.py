"""Seconds from a loaded SmolLM2 to a plan, beside stock Torch-TensorRT, and at ten times the layers.

.venv/bin/python benchmarks/build_time.py [RECIPE...]
"""

import sys

from measuring import header, in_new_process, row, timed

DEPTHS = (6, 60)


def stock_seconds(fp8):
    import stock

    return timed(stock.smollm_build(fp8=fp8))[1]


def our_seconds(recipe, layers=None):
    """Of lowering, and of the builder with the self-check. As for the peer, importing is not counted."""
    import smollm

    from trtquant import lower

    model, call = smollm.quantized(recipe, layers=layers)
    lowered, lowering = timed(lower, model, **call, target="sm120")
    return lowering, timed(lowered.build, sample=False)[1]


def main(recipes):
    fp16, fp8 = (in_new_process(stock_seconds, is_fp8) for is_fp8 in (False, True))
    header("Build", "Lowering", "Builder", "In all", "Stock fp16 over it", "Stock FP8 over it")
    row("Stock, fp16", "", "", f"{fp16:.0f} s", "", "")
    row("Stock, ModelOpt FP8", "", "", f"{fp8:.0f} s", "", "")
    for recipe in recipes:
        parts = in_new_process(our_seconds, recipe)
        times = [f"{seconds:.0f} s" for seconds in (*parts, sum(parts))]
        row(f"`{recipe}`", *times, *(f"{peer / sum(parts):.1f}" for peer in (fp16, fp8)))
    header(f"`{recipes[0]}`", "Lowering", "Builder", "In all", "For each layer")
    for layers in DEPTHS:
        parts = in_new_process(our_seconds, recipes[0], layers)
        times = [f"{seconds:.0f} s" for seconds in (*parts, sum(parts))]
        row(f"{layers} layers", *times, f"{sum(parts) / layers:.2f} s")


if __name__ == "__main__":
    main(sys.argv[1:] or ["fp8", "nvfp4", "nf4"])

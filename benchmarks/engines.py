"""What the builder makes of SmolLM2 in each format, and of FLUX's blocks, beside stock Torch-TensorRT.

.venv/bin/python benchmarks/engines.py [formats | RECIPE | trade | depth | flux]...
"""

import sys

from measuring import header, in_new_process, row

from trtquant.core.libraries import RECIPES

TRADES = [
    {"prefer": "speed"},
    {"requantize": "int8"},
    {"requantize": "int4"},
    {"quantize_embeddings": "int4"},
]
FLUX_RECIPES = ("nvfp4", "fp8", "int8", "int4", "nf4")


def stock_smollm(fp8, layers=None):
    import stock

    return stock.smollm_build(fp8=fp8, layers=layers)()


def our_smollm(recipe, options=None, layers=None):
    """The report, and the checkpoint's size."""
    import smollm

    import trtquant

    model, call = smollm.quantized(recipe, layers=layers)
    report = trtquant.build(model, **call, target="sm120", **options or {}).report
    return report, smollm.checkpoint_bytes(model, recipe)


def flux_blocks(recipe):
    import flux
    import stock

    import trtquant

    if recipe is None:
        model, call = flux.dense(flux.BLOCKS)
        return stock.build(model, **flux.largest(call))
    model, call = flux.quantized(recipe, flux.BLOCKS)
    return trtquant.build(model, **call, target="sm120").report


def megabytes(*sizes):
    return [f"{size / 1e6:.1f}" for size in sizes]


def sizes(report):
    return *megabytes(report.plan_bytes, report.weight_bytes, report.scratch_bytes), report.kernels


def fused(report):
    flags = [layer.fused for layer in report.layers if layer.bytes_read is not None]
    return f"{flags.count(True)}/{len(flags)}"


def formats(recipes):
    header(
        "Build",
        "Plan",
        "Weights",
        "Scratch",
        "Kernels",
        "Fused",
        "Checkpoint",
        "Weights over it",
        "Plan over it",
    )
    for name, is_fp8 in (("Stock, fp16", False), ("Stock, ModelOpt FP8", True)):
        row(name, *sizes(in_new_process(stock_smollm, is_fp8)), "", "", "", "")
    for recipe in recipes:
        report, saved = in_new_process(our_smollm, recipe)
        ratios = [f"{size / saved:.3f}" if saved else "" for size in (report.weight_bytes, report.plan_bytes)]
        row(f"`{recipe}`", *sizes(report), fused(report), megabytes(saved)[0] if saved else "", *ratios)


def trade():
    header(
        "`nf4` with",
        "Plan",
        "Weights",
        "Scratch",
        "Kernels",
        "Fused",
        "Read",
        "Written",
        "fp16",
        "Worst error",
    )
    for options in ({}, *TRADES):
        report, _ = in_new_process(our_smollm, "nf4", options)
        name = "".join(f'`{key}="{value}"`' for key, value in options.items()) or "Nothing"
        worst = max(layer.weight_error for layer in report.layers)
        row(name, *sizes(report), fused(report), *megabytes(*report.traffic.values()), f"{worst:.2%}")


def depth():
    header("Layers", "Scratch, stock fp16", "Scratch, `nf4`")
    for layers in (3, 9):
        reports = (
            in_new_process(stock_smollm, False, layers),
            in_new_process(our_smollm, "nf4", None, layers)[0],
        )
        row(layers, *megabytes(*(report.scratch_bytes for report in reports)))


def flux():
    header("Build", "Plan", "Weights", "Scratch", "Kernels", "Fused")
    for recipe in FLUX_RECIPES:
        report = in_new_process(flux_blocks, recipe)
        row(f"`{recipe}`", *sizes(report), fused(report))
    row("Stock, bfloat16", *sizes(in_new_process(flux_blocks, None)), "")


if __name__ == "__main__":
    parts = sys.argv[1:] or ["formats", "trade", "depth", "flux"]
    if recipes := [name for name in RECIPES if name in parts or "formats" in parts]:
        formats(recipes)
    for table in (trade, depth, flux):
        if table.__name__ in parts:
            table()

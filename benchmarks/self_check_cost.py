"""What the self-check adds to a build's time and peak memory.

.venv/bin/python benchmarks/self_check_cost.py
"""

from measuring import Memory, header, in_new_process, row, timed


def cost(name):
    import flux
    import smollm

    from trtquant import lower

    model, call = smollm.quantized("nvfp4") if name == "SmolLM2" else flux.quantized("nvfp4", flux.BLOCKS)
    lowered, lowering = timed(lower, model, **call, target="sm120")
    memory = Memory()
    result, checking = timed(lowered._self_check)
    peak = memory.peak
    Memory()  # The mark starts again, above the same size.
    building = timed(lowered.build, self_check=False, sample=False)[1]
    return result, checking, lowering + building, peak, memory.peak


def main():
    header("`nvfp4`", "Verified", "Self-check", "Lowering and builder", "Self-check's peak", "Builder's peak")
    for name in ("SmolLM2", "FLUX blocks"):
        result, checking, rest, *peaks = in_new_process(cost, name)
        times = (f"{seconds:.1f} s" for seconds in (checking, rest))
        row(name, f"{result.verified} of {result.distinct}", *times, *(f"{n / 1e9:.2f} GB" for n in peaks))


if __name__ == "__main__":
    main()

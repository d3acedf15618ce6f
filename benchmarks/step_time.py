"""Seconds per denoising step and to the first picture on a GPU: blocks, PyTorch, and torch.compile.

.venv/bin/python benchmarks/step_time.py [CHECKPOINT | --format nf4|fp8|int8|nvfp4] [--offload GB]

CHECKPOINT is a denoiser that trtquant.load reads. Without one, a FLUX.1 with random weights is written to
TMPDIR. Each row is a new process. Its clock starts once the weights are in host memory, and the first picture
is done after --steps calls of the denoiser. No text encoder or VAE runs, since every row has the same.
The second run of a row finds the first's plans and kernels in the cache.
"""

import argparse
import gc
import os
import statistics
import sys
import tempfile
import time
import traceback
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

from measuring import header, in_new_process, row, settle

BLOCKS, EAGER, COMPILED = "trtquant blocks", "PyTorch", "torch.compile"
GOAL = 1.3
CACHE_VARIABLES = ("TRTQUANT_CACHE", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")
TINY = {
    "num_layers": 0,
    "num_single_layers": 2,
    "num_attention_heads": 2,
    "joint_attention_dim": 64,
    "pooled_projection_dim": 64,
}


@dataclass(frozen=True)
class Run:
    first_picture: float
    step: float
    output: object
    """Of the last step, as a NumPy array."""


def skeleton(args):
    import flux
    import torch

    return flux.skeleton(TINY, torch.float32) if args.dry_run else flux.skeleton(flux.FULL)


def write(args, file):
    import random_files

    random_files.write(skeleton(args), args.format, file)


def example(model, args):
    import qwen_image
    import torch

    from trtquant.core.options import Options
    from trtquant.families.example_inputs import infer
    from trtquant.ops.modules import float_type

    torch.manual_seed(0)
    if isinstance(model, qwen_image.QwenImageTransformer2DModel):
        return qwen_image.step(model, args.size // 16, args.tokens, float_type(model))
    sizes = {"height": args.size, "width": args.size, "tokens": args.tokens, "frames": args.frames}
    return infer(model, Options.of("build", **sizes)).values()


def in_its_library(model, args, device):
    """A diffusers directory is loaded again by diffusers, which calls the library that quantized it."""
    import library_layers

    from trtquant.ops.modules import float_type

    if args.checkpoint and (args.checkpoint / "config.json").is_file():
        return type(model).from_pretrained(args.checkpoint, torch_dtype=float_type(model)).eval()
    return library_layers.restore(model, device)


def ready(contender, model, args, device):
    import trtquant

    if contender == BLOCKS:
        options = {"target": "sm120", "simulate": True} if args.dry_run else {}
        offload = False if args.offload is None else int(args.offload * 1e9)
        return trtquant.compile_blocks(model, offload=offload, **options).to(device)
    if args.offload is None:
        model.to(device)
    else:
        model.enable_group_offload(device, num_blocks_per_group=1, use_stream=device.type == "cuda")
    if contender == COMPILED:  # Inductor would need a C++ compiler for a CPU.
        model.compile_repeated_blocks(backend="aot_eager" if args.dry_run else "inductor")
    return model


def run(contender, args, file):
    import torch
    from torch.utils import _pytree as pytree

    import trtquant.api

    device = torch.device("cpu") if args.dry_run else torch.device("cuda", torch.cuda.current_device())
    model = trtquant.load(file, into=None if args.checkpoint else skeleton(args))
    kwargs = pytree.tree_map_only(torch.Tensor, lambda x: x.to(device), example(model, args))
    model = model if contender == BLOCKS else in_its_library(model, args, device)

    def now():
        torch.get_device_module(device).synchronize()
        return time.perf_counter()

    start = now()
    model, ends = ready(contender, model, args, device), []
    with torch.no_grad():
        for _ in range(2 * args.steps):
            output = model(**kwargs)[0]
            ends.append(now())
    del model
    gc.collect()  # An engine saves its kernels when it is freed.
    second_picture = [ends[i] - ends[i - 1] for i in range(args.steps, len(ends))]
    return Run(ends[args.steps - 1] - start, statistics.median(second_picture), output.float().cpu().numpy())


def gpu_name():
    import torch

    return torch.cuda.is_available() and f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}"


def both_runs(launch, contender, args, file):
    """With empty caches and with filled ones, or else the error."""
    with tempfile.TemporaryDirectory() as home:
        caches = {name: str(Path(home) / name) for name in CACHE_VARIABLES}
        try:
            with patch.dict(os.environ, caches):
                for part in file.glob("*.safetensors") if file.is_dir() else [file]:
                    settle(part, is_cold=False)
                return [launch(run, contender, args, file) for _ in range(2)]
        except Exception as error:  # One peer's failure must not cost the other rows.
            traceback.print_exc()
            return error


def show(results, *, is_timed):
    def seconds(value, digits):
        return f"{value:.{digits}f} s" if is_timed else "ran"

    done = {name: runs for name, runs in results.items() if isinstance(runs, list)}
    header("Runs on", "Step", "First picture, empty cache", "Filled cache", "Distance from PyTorch's result")
    for name, runs in results.items():
        if name not in done:
            row(name, f"Failed: {type(runs).__name__}", "", "", "")
            continue
        distance = ""
        if EAGER in done:
            actual, expected = runs[1].output, done[EAGER][1].output
            distance = f"{(((actual - expected) ** 2).sum() / (expected**2).sum()) ** 0.5:.1%}"
        row(name, seconds(runs[1].step, 3), *(seconds(one.first_picture, 1) for one in runs), distance)
    steps = {name: runs[1].step for name, runs in done.items()}
    if (ours := steps.pop(BLOCKS, None)) and steps:
        peer = min(steps, key=steps.get)
        ratio = f"{steps[peer] / ours:.2f} ({peer})" if is_timed else "not measured in a dry run"
        print(f"\nThe faster peer's step / that of blocks: {ratio}. The goal is {GOAL}.")
    return len(done) == len(results)


def main(argv=None, launch=in_new_process):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    source = parser.add_mutually_exclusive_group()
    source.add_argument("checkpoint", nargs="?", type=Path, metavar="CHECKPOINT")
    source.add_argument("--format", choices=("nf4", "fp8", "int8", "nvfp4"), default="fp8")
    parser.add_argument(
        "--offload",
        type=float,
        metavar="GB",
        help="GPU memory for the blocks' weights. The peers get diffusers' group offloading, which holds\n"
        "two blocks there, so a budget of about two blocks compares like with like.",
    )
    parser.add_argument("--steps", type=int, help="calls for one picture (default: 28)")
    parser.add_argument("--size", type=int, help="the picture's side in pixels (default: 1024)")
    parser.add_argument("--tokens", type=int, help="the prompt's length (default: 512)")
    parser.add_argument("--frames", type=int, help="for a video model")
    parser.add_argument(
        "--dry-run", action="store_true", help="try this script on the CPU, with a tiny model and no times"
    )
    is_dry = parser.parse_args(argv).dry_run
    steps, size, tokens = (1, 64, 8) if is_dry else (28, 1024, 512)
    parser.set_defaults(steps=steps, size=size, tokens=tokens)
    args = parser.parse_args(argv)
    if args.steps < 1:
        parser.error("--steps must be at least 1")
    if not (machine := "the CPU simulator" if is_dry else launch(gpu_name)):
        parser.error("there is no GPU. To try the script without one, pass --dry-run.")
    with tempfile.TemporaryDirectory() as directory:
        if (file := args.checkpoint) is None:
            launch(write, args, file := Path(directory) / "flux.safetensors")
        results = {name: both_runs(launch, name, args, file) for name in (BLOCKS, EAGER, COMPILED)}
    subject = args.checkpoint or f"A random FLUX in {args.format.upper()}"
    offload = "" if args.offload is None else f", offloaded to {args.offload:g} GB"
    call = f"{args.size} x {args.size}, {args.tokens} tokens, {args.steps} steps"
    print(f"{subject}, {call}{offload}, on {machine}.")
    return 0 if show(results, is_timed=not is_dry) else 1


if __name__ == "__main__":
    sys.exit(main())

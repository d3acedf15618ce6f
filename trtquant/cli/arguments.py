"""The command line's grammar."""

import argparse
from pathlib import Path
from typing import NoReturn

from trtquant.accuracy import limits
from trtquant.accuracy.result import REFERENCES
from trtquant.cli.recipe_table import RECIPES
from trtquant.errors import InputError
from trtquant.options import EMBEDDING_FORMATS, FUSED_FORMATS, PREFERENCES
from trtquant.version import __version__

DTYPES = ("float16", "bfloat16", "float32")
_SOURCE = (
    "a transformers or diffusers directory or id, a diffusion model's .safetensors, file.py:function, "
    "module:function or .pt2"
)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See {self.prog} --help.")


def parser() -> argparse.ArgumentParser:
    top = _Parser(prog="trtquant", description="TensorRT engines from quantized models, still packed.")
    top.add_argument("--version", action="version", version=f"trtquant {__version__}")
    commands = top.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, help: str, *parents: _Parser) -> argparse.ArgumentParser:
        # An abbreviation that works today could turn ambiguous when a flag is added.
        new = commands.add_parser(name, parents=parents, allow_abbrev=False, help=help, description=help)
        new.add_argument(
            "--json", action="store_true", help="print JSON, and nothing else on standard output"
        )
        new.add_argument(
            "-v", "--verbose", action="store_true", help="show the libraries' output and TensorRT's log"
        )
        return new

    model = _model_parser()
    build = command("build", "build and save an engine", model)
    build.add_argument("-o", "--output", required=True, metavar="DIR", help="the directory for the engine")
    command("inspect", "show how a model would be lowered, or a saved engine", model)
    _check_options(command("check", "compare the engine, or its simulated network, with eager", model))
    generate = command("generate", "continue a prompt, on a saved engine or on the simulator", model)
    _generate_options(generate)
    for builds in (build, generate):
        builds.add_argument(
            "--no-self-check",
            dest="self_check",
            action="store_false",
            help="do not compare each op with PyTorch before building",
        )
    onnx = command("onnx", "write an ONNX file whose weights stay packed", model)
    onnx.add_argument("-o", "--output", required=True, metavar="FILE", help="such as model.onnx")
    _bench_options(command("bench", "time a saved engine on its GPU"))
    _triton_options(command("triton", "write a saved engine into a Triton model repository"))
    command("doctor", "show what this installation can build and run, and the cure for each problem")
    return top


def spelled_out(args: argparse.Namespace) -> list[str]:
    """SOURCE and the options that say what to build, for a message. It never suggests --trust."""
    words = [f"./{args.source}" if args.source.startswith("-") else args.source]
    for action in _model_parser()._actions:
        value = getattr(args, action.dest)
        if action.dest not in ("source", "target", "trust") and value != action.default:
            flag, values = action.option_strings[-1], value if isinstance(value, list) else [value]
            words += [flag if item is True else f"{flag}={item}" for item in values]
    return words


def _model_parser() -> _Parser:
    shared = _Parser(add_help=False)
    add = shared.add_argument
    add("source", metavar="SOURCE", help=_SOURCE)
    add("--target", help="the GPU: sm120, sm89, rtx5090, h100... (default: the one in this machine)")
    add(
        "--input",
        action="append",
        default=[],
        metavar="SPEC",
        help="an input as [NAME=]SHAPE[:DTYPE], such as input_ids=1..4x1..512:int64; repeat for more",
    )
    _loading_options(shared)
    _size_options(shared)
    _trade_options(shared)
    return shared


def _loading_options(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add(
        "--quantize",
        type=str.lower,
        choices=RECIPES,
        metavar="RECIPE",
        help=f"quantize a float model with its source library first: {', '.join(RECIPES)}",
    )
    add("--weights", metavar="FILE", help="a safetensors checkpoint to load into the model of SOURCE")
    add("--prefix", help="what the model's keys start with in that checkpoint (default: found)")
    add(
        "--ignore",
        action="append",
        metavar="PATTERN",
        help="leave out the checkpoint's tensors that match, if the model has no place for them",
    )
    add(
        "--calibration",
        type=Path,
        metavar="FILE",
        help="for a recipe that calibrates: text, or inputs as .safetensors or .npz",
    )
    add("--dtype", choices=DTYPES, help="the type of the model's floats (default: the model's own)")
    add("--trust", action="store_true", help="allow .pt2 files, pickled weights and a model's remote code")


def _bench_options(bench: argparse.ArgumentParser) -> None:
    add = bench.add_argument
    add("engine", metavar="DIR", help="a saved engine")
    add("--source", metavar="SOURCE", help="the model that it came from, to time in PyTorch beside it")
    add("--shape", choices=("min", "opt", "max"), default="opt", help="of each input (default: opt)")
    add("--input", action="append", default=[], metavar="NAME=SHAPE", help="another shape; repeat for more")
    add("--warmup", type=int, default=10, metavar="COUNT", help="calls that are not timed (default: 10)")
    add("--runs", type=int, default=100, metavar="COUNT", help="calls that are timed (default: 100)")
    add("--cuda-graphs", action="store_true", help="run the engine as a CUDA graph")
    _loading_options(bench)


def _triton_options(triton: argparse.ArgumentParser) -> None:
    add = triton.add_argument
    add("engine", metavar="DIR", help="a saved engine, built by standard TensorRT")
    add("-o", "--output", required=True, metavar="REPOSITORY", help="the directory of the model repository")
    add("--name", help="the model's name (default: that of DIR)")
    add("--no-batching", dest="batching", action="store_false", help="never take the first axis for a batch")


def _size_options(shared: argparse.ArgumentParser) -> None:
    group = shared.add_argument_group(
        "inputs of known models", "A RANGE is SIZE, MIN..MAX or MIN..USUAL..MAX, and replaces --input."
    )
    add = group.add_argument
    add("--batch", metavar="RANGE", help="rows in a call")
    add("--tokens", metavar="RANGE", help="the text's or prompt's length; with --kv-cache, the whole context")
    add("--height", metavar="RANGE", help="of the picture or video, in pixels")
    add("--width", metavar="RANGE", help="of the picture or video, in pixels")
    add("--frames", metavar="RANGE", help="of the video")
    add("--kv-cache", action="store_true", help="give a language model a key-value cache, to generate text")
    add = shared.add_argument_group("LoRA").add_argument
    add("--lora-rank", type=int, metavar="RANK", help="take adapters up to this rank, with no rebuild")
    add("--lora-layers", action="append", metavar="PATTERN", help="only these layers do; repeat for more")


def _generate_options(generate: argparse.ArgumentParser) -> None:
    add = generate.add_argument
    add("--prompt", action="append", required=True, metavar="TEXT", help="repeat for a batch")
    add("--system", metavar="TEXT", help="a system message for the chat template")
    add(
        "--chat",
        action=argparse.BooleanOptionalAction,
        help="use the chat template (default: if there is one)",
    )
    add("--simulate", action="store_true", help="run SOURCE's network on the CPU (default target: sm120)")
    add("--max-new-tokens", type=int, metavar="COUNT", help="default: 256, or as many as fit")
    add("--temperature", type=float, help="0 is greedy (default: as the model's generation_config says)")
    add("--top-p", type=float, metavar="P", help="sample from the likeliest tokens that add up to this")
    add("--top-k", type=int, metavar="K", help="sample from this many")
    add("--repetition-penalty", type=float, metavar="FACTOR", help="1 is none")
    add("--seed", type=int, help="makes sampling repeat")
    add("--tokenizer", metavar="DIR", help="a directory or id (default: the one saved with the engine)")
    add("--lora", action="append", default=[], metavar="PATH", help="an adapter; repeat to stack")
    add("--lora-strength", action="append", type=float, default=[], metavar="X", help="one, or one for each")


def _trade_options(shared: argparse.ArgumentParser) -> None:
    add = shared.add_argument_group("size, speed and accuracy").add_argument
    add(
        "--prefer",
        type=str.lower,
        choices=PREFERENCES,
        default="size",
        help="speed spends memory on fused forms, and keeps the weights' values",
    )
    add(
        "--requantize",
        type=str.lower,
        choices=FUSED_FORMATS,
        help="round the layers that would not be fused to this fused format",
    )
    add(
        "--quantize-embeddings",
        type=str.lower,
        choices=EMBEDDING_FORMATS,
        help="round a dense embedding and head to this format",
    )
    add(
        "--max-weight-error",
        type=_fraction,
        metavar="ERROR",
        help="keep a layer as it is if rounding would change it by more, such as 0.01 or 1%%",
    )
    for name, verb in (("include", "only"), ("exclude", "never")):
        add(
            f"--{name}",
            action="append",
            metavar="PATTERN",
            help=f"{verb} round layers with such a name, as in '*.mlp.*'; repeat for more",
        )


def _fraction(text: str) -> float:
    try:
        return float(text.strip().removesuffix("%")) / (100 if "%" in text else 1)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not like 0.01 or 1%") from None


def _check_options(check: argparse.ArgumentParser) -> None:
    add = check.add_argument
    add("--engine", metavar="DIR", help="check this saved engine, which needs its GPU")
    add("--inputs", dest="samples", metavar="FILE", help="real samples, as safetensors or npz")
    add(
        "--limit",
        action="append",
        type=_limit,
        default=[],
        metavar="NAME=VALUE",
        help=f"override a limit; repeat for more: {', '.join(limits.NAMES)}",
    )
    add("--reference", choices=("auto", *REFERENCES), default="auto", help="what to compare with")
    add("--logits", action="store_true", help="take the first output for logits, whatever its name")
    add("--baseline", metavar="FILE", help="also fail if a figure is worse than in this file")
    add("--save-baseline", metavar="FILE", help="if the check passes, save its figures")
    add("--html", metavar="FILE", help="write a page with the error and size of each layer")


def _limit(text: str) -> tuple[str, float]:
    name, _, value = text.partition("=")
    try:
        return name.strip().lower().replace("-", "_").replace("top_1", "top1"), float(value)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not like relative_l2=0.05") from None

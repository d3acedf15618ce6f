"""The ``trtquant`` command. Exit status: 0 done, 1 the build failed, 2 the input or the call is wrong."""

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from trtquant.cli import calibration, child
from trtquant.cli.job import DTYPES, Job
from trtquant.cli.recipe_table import RECIPES
from trtquant.engine import storage
from trtquant.errors import InputError, TrtQuantError
from trtquant.report import Report, printable
from trtquant.version import __version__


def main(argv: Sequence[str] | None = None) -> int:
    try:
        _run(_parser().parse_args(argv))
    except TrtQuantError as error:
        print(f"trtquant: {printable(str(error))}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        print("trtquant: interrupted.", file=sys.stderr)
        return 130
    return 0


def _run(args: argparse.Namespace) -> None:
    if args.output == "":
        raise InputError("-o is empty. Name the directory for the engine.")
    job = Job(
        source=args.source,
        output=args.output,
        target=args.target,
        quantize=args.quantize,
        weights=args.weights,
        prefix=args.prefix,
        calibration=args.calibration and calibration.read_text(args.calibration.expanduser()),
        inputs=tuple(args.input),
        dtype=args.dtype,
        trust=args.trust,
        verbose=args.verbose,
    )
    job.check()
    if job.kind == "engine":
        manifest, _ = storage.load(job.path)
        signature, built = manifest.signature, manifest.tensorrt
        details = [f"Built by TensorRT {built.version} ({built.flavour})"]
        for role, bindings in (("Input", signature.inputs), ("Output", signature.outputs)):
            details += [f"{role} {b.name}: {b.describe()} {b.dtype}" for b in bindings]
        _show(manifest.report, details, as_json=args.json)
    else:
        _show(child.run(job), [f"Saved to {job.output}"] if job.output else [], as_json=args.json)


def _show(report: Report, details: Sequence[str], *, as_json: bool) -> None:
    if as_json:
        print(json.dumps(report.to_dict(), indent=2))
    else:
        text = "\n".join([str(report), *([""] if details else []), *map(printable, details)])
        print(text.encode(sys.stdout.encoding, "backslashreplace").decode(sys.stdout.encoding))


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See {self.prog} --help.")


def _parser() -> argparse.ArgumentParser:
    shared = _Parser(add_help=False)
    add = shared.add_argument
    add(
        "source",
        metavar="SOURCE",
        help="a Hugging Face directory or id, file.py:function, module:function or .pt2; "
        "inspect also takes .safetensors",
    )
    add("--target", help="the GPU: sm120, sm89, rtx5090, h100... (default: the one in this machine)")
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
        "--calibration",
        type=Path,
        metavar="FILE",
        help="text for a recipe that calibrates (default: built in)",
    )
    add(
        "--input",
        action="append",
        default=[],
        metavar="SPEC",
        help="an input as [NAME=]SHAPE[:DTYPE], such as input_ids=1..4x1..512:int64; repeat for more",
    )
    add("--dtype", choices=DTYPES, help="the type of the model's floats (default: the model's own)")
    add("--trust", action="store_true", help="allow .pt2 files, pickled weights and a model's remote code")
    add("--json", action="store_true", help="print the report as JSON, and nothing else on standard output")
    add("-v", "--verbose", action="store_true", help="show the libraries' output and TensorRT's log")

    parser = _Parser(prog="trtquant", description="TensorRT engines from quantized models, still packed.")
    parser.add_argument("--version", action="version", version=f"trtquant {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    # An abbreviation that works today could turn ambiguous when a flag is added.
    build = commands.add_parser(
        "build", parents=[shared], allow_abbrev=False, help="build and save an engine"
    )
    build.add_argument("-o", "--output", required=True, metavar="DIR", help="the directory for the engine")
    inspect = commands.add_parser(
        "inspect",
        parents=[shared],
        allow_abbrev=False,
        help="show how a model would be lowered, or a saved engine",
    )
    inspect.set_defaults(output=None)
    return parser

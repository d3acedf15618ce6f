"""What each command does with its arguments, and what it prints."""

import argparse
import dataclasses
import json
import shlex
import sys
from collections.abc import Sequence
from typing import Any

from pydantic import TypeAdapter

from trtquant import writing
from trtquant.accuracy import baseline, limits
from trtquant.accuracy.result import CheckResult
from trtquant.cli import calibration, child
from trtquant.cli.job import Job
from trtquant.engine import storage
from trtquant.errors import InputError
from trtquant.options import Keywords
from trtquant.paths import expanded
from trtquant.report import Report, printable
from trtquant.signature import Binding
from trtquant.target import Target


def run(args: argparse.Namespace) -> int:
    """Returns the exit status."""
    return (_check if args.command == "check" else _convert)(_job(args), args)


def _job(args: argparse.Namespace) -> Job:
    given: dict[str, Any] = vars(args) | {
        "calibration": args.calibration and calibration.read_text(expanded(args.calibration)),
        "inputs": tuple(args.input),
        "options": {name: vars(args)[name] for name in Keywords.__annotations__},
        "limits": limits.checked(dict(vars(args).get("limit", ()))),
    }
    if given.get("output") == "" and args.command == "build":
        raise InputError("-o is empty. Name the directory for the engine.")
    job = Job(**{field.name: given[field.name] for field in dataclasses.fields(Job) if field.name in given})
    job.check()
    return job


def _convert(job: Job, args: argparse.Namespace) -> int:
    if job.kind == "engine":
        manifest, _ = storage.load(job.path)
        report, signature, built = manifest.report, manifest.signature, manifest.tensorrt
        details = [f"Built by TensorRT {built.version} ({built.flavour})"]
        for role, bindings in (("Input", signature.inputs), ("Output", signature.outputs)):
            details += [f"{role} {b.name}: {b.describe()} {b.dtype}" for b in bindings]
    else:
        data = child.run(job)
        report, details = TypeAdapter(Report).validate_python(data), []
        if job.output is not None:
            details.append(f"Saved to {job.output}")
        if job.command == "onnx":
            details.append(
                f"To build it: {_trtexec(str(job.output), [Binding(**b) for b in data['inputs']])}"
            )
    _show(report, details, as_json=args.json)
    return 0


def _trtexec(file: str, inputs: Sequence[Binding]) -> str:
    words = ["trtexec", f"--onnx={expanded(file)}", "--stronglyTyped", "--maxAuxStreams=0"]
    if dynamic := [binding for binding in inputs if binding.min_shape != binding.max_shape]:
        for end in ("min", "opt", "max"):
            shapes = (f"{b.name}:{'x'.join(map(str, getattr(b, f'{end}_shape')))}" for b in dynamic)
            words.append(f"--{end}Shapes={','.join(shapes)}")
    return shlex.join([*words, "--saveEngine=model.plan"])


def _check(job: Job, args: argparse.Namespace) -> int:
    _refuse_overwrites(args)
    saved = None if args.baseline is None else baseline.read(args.baseline)
    if saved is not None and job.target is not None:
        baseline.refuse_other_setup(saved, str(Target.parse(job.target)), saved.ran_on)
    result = TypeAdapter(CheckResult).validate_python(child.run(job))
    result, details = result if saved is None else baseline.gated(result, saved), []
    if args.html is not None:
        result.save_html(args.html)
        details.append(f"Saved the page to {args.html}")
    if args.save_baseline is not None and result.passed:
        result.save_baseline(args.save_baseline)
        details.append(f"Saved the baseline to {args.save_baseline}")
    _show(result, details, as_json=args.json)
    if args.save_baseline is not None and not result.passed:
        print("trtquant: the check failed, so the baseline was not saved.", file=sys.stderr)
    return 0 if result.passed else 1


def _refuse_overwrites(args: argparse.Namespace) -> None:
    """Only a baseline may be both read and written."""
    taken = {expanded(name).resolve() for name in (args.samples, args.weights, args.source) if name}
    for name, read in ((args.save_baseline, None), (args.html, args.baseline)):
        if name is not None:
            file = writing.destination(name).resolve()
            if file in taken or (read and file == expanded(read).resolve()):
                raise InputError(f"{name} is named for two purposes. Give each its own file.")
            taken.add(file)


def _show(result: Report | CheckResult, details: Sequence[str], *, as_json: bool) -> None:
    if as_json:
        print(json.dumps(result.to_dict(), indent=2))
    else:
        text = "\n".join([str(result), *([""] if details else []), *map(printable, details)])
        print(text.encode(sys.stdout.encoding, "backslashreplace").decode(sys.stdout.encoding))

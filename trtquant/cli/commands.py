"""The parent process's side of each command: starts the job, and prints or saves its result."""

import argparse
import os
from collections.abc import Sequence
from pathlib import Path

from pydantic import TypeAdapter

from trtquant.accuracy import baseline
from trtquant.accuracy.result import CheckResult
from trtquant.blocks.cache import is_entry
from trtquant.cli import cache, child, output, recorded_source, streams, trial_table
from trtquant.cli.job import Job
from trtquant.cli.parse_job import job_of
from trtquant.core import atomic_write
from trtquant.core.errors import BuildError, InputError, about
from trtquant.core.paths import expanded, weight_files
from trtquant.manifest import storage
from trtquant.manifest.ownership import PLAN
from trtquant.manifest.report import Report
from trtquant.runtime import triton
from trtquant.runtime.base import NO_CACHE
from trtquant.runtime.engine import NO_SAMPLE
from trtquant.runtime.verification import Verification


def run(args: argparse.Namespace) -> int:
    """Runs the command and returns its exit status."""
    handlers = {"doctor": _doctor, "triton": _triton, "check": _check, "generate": _generate}
    handlers |= {"bench": _bench, "verify": _verify, "cache": cache.run}
    return handlers.get(args.command, _report)(args)


def _doctor(args: argparse.Namespace) -> int:
    # With --gpu the trials replace the self-test, whose crash would end the whole command.
    data = child.run(Job("", "doctor", verbose=args.verbose, self_check=not args.gpu))
    can_try = any(row["build"] and row["run"] for row in data["targets"])
    if args.gpu and can_try:
        data["trials"] = trial_table.run_all(verbose=args.verbose)
    trials = trial_table.lines(data) if "trials" in data else []
    output.show(data, [*output.doctor_lines(data), *trials], as_json=args.json)
    if args.gpu and not data["gpus"]:
        raise InputError("doctor --gpu needs a GPU, and PyTorch sees none. The findings above say why.")
    if args.gpu and not can_try and not data["problems"]:
        raise InputError(
            "doctor --gpu builds engines, which this installation cannot. Install the extra that is named "
            "above, or test a saved engine with trtquant verify."
        )
    return 1 if data["problems"] or any(row["result"] == "FAILED" for row in data.get("trials", ())) else 0


def _verify(args: argparse.Namespace) -> int:
    job = Job(args.engine, "verify", engine=args.engine, verbose=args.verbose)
    job.check()
    if storage.read_manifest(job.path).sample_sha256 is None:
        raise InputError(f"{job.path} cannot be verified: {NO_SAMPLE}")
    result = TypeAdapter(Verification).validate_python(child.run(job))
    _show(result, (), as_json=args.json)
    return 0 if result.passed else 1


def _triton(args: argparse.Namespace) -> int:
    if not args.output:
        raise InputError("-o is empty. Name the directory of the model repository.")
    directory, repository = expanded(args.engine), expanded(args.output)
    manifest, files = storage.load(directory)
    name = Path(os.path.realpath(directory)).name if args.name is None else args.name
    if os.path.realpath(repository / name) == os.path.realpath(directory):
        raise InputError(f"the model would go into {directory} itself. Give -o another directory.")
    with about(directory):
        batch = triton.write(repository, name, manifest, files[PLAN].view(), batching=args.batching)
    version = manifest.tensorrt.version
    data = {"name": name, "path": str(repository / name), "max_batch_size": batch, "tensorrt": version}
    output.show(data, output.triton_lines(repository, name, manifest, batch), as_json=args.json)
    return 0


def _bench(args: argparse.Namespace) -> int:
    data = child.run(job_of(args))
    output.show(data, output.bench_lines(data), as_json=args.json)
    if data["eager_error"] and not args.blocks:
        raise BuildError(data["eager_error"])
    return 0


def _generate(args: argparse.Namespace) -> int:
    job = job_of(args)
    if job.kind == "engine" and not storage.read_manifest(job.path).signature.caches:
        raise InputError(f"{job.path} cannot generate text: {NO_CACHE}")
    data = child.run(job, streams.write)
    if args.json:
        output.show(data, (), as_json=True)
    else:
        texts = [] if job.generation["streams"] else [c["text"] for c in data["completions"]]
        streams.write("\n\n".join(texts) + "\n")
    return 0


def _report(args: argparse.Namespace) -> int:
    """``build``, ``inspect`` and ``onnx``, which all print a report."""
    if args.command == "inspect" and not args.blocks and cache.inspect(args):
        return 0
    job = job_of(args)
    if job.kind == "engine":
        manifest = storage.load(job.path)[0]
        report, details = manifest.report, output.engine_lines(manifest)
        details += [output.ENTRY_NOTE] * is_entry(job.path)
    else:
        if job.command == "onnx":
            _refuse_overwrites(args, (job.output, None))
        data = child.run(job)
        report, details = TypeAdapter(Report).validate_python(data), []
        if job.output is not None:
            details.append(f"Saved to {job.output}")
        if job.blocks:
            details += output.block_lines(job, report)
        if job.command == "onnx":
            details.append(f"To build it: {output.trtexec(args.output, data['inputs'])}")
    _show(report, details, as_json=args.json)
    return 0


def _check(args: argparse.Namespace) -> int:
    if recorded_source.is_asked_for(args):
        args = recorded_source.filled_in(args)
    job = job_of(args)
    _refuse_overwrites(args, (args.save_baseline, None), (args.html, args.baseline))
    saved = None if args.baseline is None else baseline.read(args.baseline)
    if saved is not None and job.options.target is not None:
        baseline.refuse_other_setup(saved, job.options.target, saved.ran_on)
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
        streams.remark("trtquant: the check failed, so the baseline was not saved.\n")
    return 0 if result.passed else 1


def _refuse_overwrites(args: argparse.Namespace, *outputs: tuple[str | None, str | None]) -> None:
    """Refuses an output file that is also an input, or another output.

    Each item of ``outputs`` is a file to write and one more file that it must differ from. That is how the
    baseline is protected from ``--html``, while ``--save-baseline`` may replace it.
    """
    read = [vars(args).get(name) for name in ("samples", "weights", "model_config", "calibration", "source")]
    read += [args.source.rpartition(":")[0]]
    if (source := expanded(args.source)).is_dir():
        read += [source / "config.json", *weight_files(source)]
    taken = {os.path.realpath(expanded(name)) for name in read if name}
    for name, other in outputs:
        if name is not None:
            file = os.path.realpath(atomic_write.destination(name))
            if file in taken or (other and file == os.path.realpath(expanded(other))):
                raise InputError(f"{name} is named for two purposes. Give each output a file of its own.")
            taken.add(file)


def _show(result: Report | CheckResult | Verification, details: Sequence[str], *, as_json: bool) -> None:
    lines = str(result).split("\n")
    output.show(result.to_dict(), [*lines, "", *details] if details else lines, as_json=as_json)

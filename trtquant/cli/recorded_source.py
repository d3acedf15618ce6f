"""``trtquant check DIR``: takes SOURCE and its options from the engine's ``engine.json``.

That file may come from anyone. So only the options that say what to build are read from it, ``--trust`` comes
only from the user, and a function that the file names is never imported.
"""

import argparse
import os
from pathlib import PureWindowsPath

from trtquant.cli import streams
from trtquant.cli.arguments import model_parser
from trtquant.cli.source_kind import kind_of
from trtquant.core import shell_commands
from trtquant.core.errors import InputError, about
from trtquant.core.libraries import CALIBRATING
from trtquant.core.paths import expanded
from trtquant.core.target import Target
from trtquant.manifest import storage
from trtquant.manifest.ownership import MANIFEST

_THE_USERS = ("source", "target", "trust")
_NO_COMPARISON = "--no-float-comparison"
_NOT_FOR_CHECK = ("--kv-cache", "--weight-streaming", _NO_COMPARISON)


def is_asked_for(args: argparse.Namespace) -> bool:
    return not args.blocks and kind_of(args.source, takes_engine=False) == "engine"


def filled_in(args: argparse.Namespace) -> argparse.Namespace:
    """The arguments of the check that the user would otherwise type, with ``built`` set to the directory."""
    directory, parser = expanded(args.source), model_parser()
    manifest = storage.read_manifest(directory)
    actions = [action for action in parser._actions if action.dest not in _THE_USERS]
    if typed := [a.option_strings[-1] for a in actions if getattr(args, a.dest) != a.default]:
        raise InputError(
            f"{typed[0]} cannot change {directory}, which is checked with the options that it was built "
            "with. Leave it out, or give the model as SOURCE."
        )
    if not manifest.arguments or "--blocks" in manifest.arguments:
        raise InputError(
            f"{directory} records no model to compare with, since the command line did not build it as a "
            "whole model. Give the model as SOURCE, with --engine and this directory, or with --blocks."
        )
    if args.target is not None and str(Target.parse(args.target)) != manifest.target:
        raise InputError(f"the engine is for {manifest.target}, not {args.target}. Leave out the target.")
    words = [word for word in manifest.arguments if word not in _NOT_FOR_CHECK]
    with about(directory / MANIFEST):
        recorded = _parsed(words, parser)
    line = shell_commands.from_here(words)
    if kind_of(recorded.source, takes_engine=False) == "function":
        where = ["--target", manifest.target]
        engine = "" if manifest.signature.caches else " To run the saved plan too, add --engine DIR."
        raise InputError(
            f"{directory / MANIFEST} names Python code as its source, which runs only if you name it.{engine}"
            f" If you trust that code, run: {shell_commands.command(['trtquant', 'check', *line, *where])}"
        )
    streams.remark(f"trtquant: {directory} was built from {shell_commands.command(line)}\n")
    values = vars(args) | {action.dest: getattr(recorded, action.dest) for action in actions}
    # A loss that was accepted for the build does not fail the check, unless the user sets a limit.
    if _NO_COMPARISON in manifest.arguments and args.max_loss is None:
        values["float_comparison"] = False
    if recorded.quantize not in CALIBRATING and (args.samples or not values["float_comparison"]):
        values["calibration"] = None  # It served only to compare with the float model.
    return argparse.Namespace(
        **values | {"source": recorded.source, "target": manifest.target, "built": args.source}
    )


def _parsed(words: list[str], parser: argparse.ArgumentParser) -> argparse.Namespace:
    if any("\0" in word for word in words):
        raise InputError("its arguments hold a null character. Give the model as SOURCE.")
    recorded, unknown = parser.parse_known_args(words)
    if unknown or recorded.trust or recorded.target:
        raise InputError("its arguments are not ones that a build records. Give the model as SOURCE.")
    # Windows signs in to the host of a share as soon as the path is looked at.
    for name in (recorded.source, recorded.weights, recorded.model_config, recorded.calibration):
        if PureWindowsPath(name or "").drive.startswith("\\\\"):
            raise InputError(f"it names {name}, which is on another machine. Give the model as SOURCE.")
    # Data that came through a pipe is gone, and reading that name again could wait for ever.
    if (data := recorded.calibration) and not (os.path.isfile(data) or os.path.isdir(data)):  # noqa: PTH112, PTH113
        raise InputError(f"the calibration data {data} is gone. Put it back, or give the model as SOURCE.")
    try:
        kind_of(recorded.source, takes_engine=False)
    except InputError as error:
        raise InputError(
            f"the model {recorded.source} is gone. Give it as SOURCE, and the engine with --engine."
        ) from error
    return recorded

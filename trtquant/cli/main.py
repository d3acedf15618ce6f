"""The entry point of the ``trtquant`` command, which turns errors into messages and exit statuses.

The status is 0 for success, 1 if the build or the check failed, and 2 for bad input.
"""

from collections.abc import Sequence

from trtquant.cli import arguments, streams
from trtquant.core.errors import InputError, TrtQuantError, blaming_paths, summary


def main(argv: Sequence[str] | None = None) -> int:
    try:
        with blaming_paths():
            return _run(argv)
    except TrtQuantError as error:
        return _failing(str(error), 2 if isinstance(error, InputError) else 1)
    except BrokenPipeError:  # The next program in the pipe, such as head, has stopped reading.
        return 141
    except OSError as error:
        return _failing(f"{summary(error)}.", 1)
    except KeyboardInterrupt:
        return _failing("interrupted.", 130)


def _run(argv: Sequence[str] | None) -> int:
    try:
        args = arguments.parser().parse_args(argv)
    except SystemExit:
        streams.write("")  # Flushes the text of --help here, where a write error can be reported.
        raise
    from trtquant.cli import commands  # Imported late, since it would double the time of --help.

    return commands.run(args)


def _failing(message: str, status: int) -> int:
    streams.remark(f"trtquant: {streams.visible(message)}\n")
    return status

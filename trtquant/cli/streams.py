"""Writes to standard output and standard error, which may be a terminal, closed or on a full disk."""

import errno
import os
import re
import sys
from contextlib import suppress
from typing import TextIO

from trtquant.core.errors import BuildError
from trtquant.core.shell_commands import shows_as_itself
from trtquant.core.wording import printable


def visible(line: str) -> str:
    """Escapes control characters. Unusual spaces stay, so that a printed command still names its file."""
    return "".join(c if shows_as_itself(c) else printable(c) for c in line)


def write(text: str) -> None:
    """Writes to standard output. Control characters are escaped, since a model's text could hold any."""
    text = re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: printable(found[0]), text)
    try:
        _put(sys.stdout, text)
    except OSError as error:
        if error.errno in (errno.EPIPE, errno.EINVAL):  # Windows gives the second for a closed pipe.
            raise BrokenPipeError from error
        message = f"standard output cannot be written ({error.strerror}). Send it elsewhere."
        raise BuildError(message) from error


def remark(text: str) -> None:
    """Writes to standard error. Failures are ignored, so that a build never fails over a progress line."""
    with suppress(OSError):
        _put(sys.stderr, text)


def _put(stream: TextIO | None, text: str) -> None:
    if stream is None:
        return
    try:
        encoding = stream.encoding or "utf-8"
        stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
        stream.flush()
    except OSError:  # Otherwise Python would flush the stream again at exit, and change the exit status.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        raise

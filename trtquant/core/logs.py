"""The logger for progress and warnings. The command line shows its latest message as the current step."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from trtquant.core.wording import printable

progress = logging.getLogger("trtquant.progress")


@contextmanager
def showing_progress(subject: str) -> Iterator[None]:
    """Prints the steps to standard error, for a wait that the user did not ask for.

    It does nothing if the application shows them already, or has given the logger a level.
    """
    if progress.level or progress.isEnabledFor(logging.INFO):
        yield
        return
    handler, propagates = logging.StreamHandler(), progress.propagate
    handler.setFormatter(
        logging.Formatter("trtquant: %(about)s: %(message)s", defaults={"about": printable(subject)})
    )
    progress.addHandler(handler)
    progress.setLevel(logging.INFO)
    progress.propagate = False
    try:
        yield
    finally:
        progress.removeHandler(handler)
        progress.setLevel(logging.NOTSET)
        progress.propagate = propagates

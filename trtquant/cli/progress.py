"""Shows the current step of a command on standard error."""

import sys
import time

from trtquant.cli.streams import remark


class Progress:
    """On a terminal, shows each step with a running count of seconds.

    With ``-v`` it prints one plain line for each step. Otherwise it prints only warnings.
    """

    def __init__(self, *, verbose: bool) -> None:
        self._verbose, self._live = verbose, not verbose and sys.stderr is not None and sys.stderr.isatty()
        self._step: str | None = None
        self._started = 0.0

    def start(self, step: str) -> None:
        self.finish()
        self._step, self._started = step, time.monotonic()
        if self._verbose:
            remark(f"{step}...\n")
        self.tick()

    def warn(self, text: str) -> None:
        step = self._step
        self.finish()
        remark(f"trtquant: {text}\n")
        self._step = step

    def tick(self) -> None:
        if self._live and self._step:
            remark(f"\r{self._step}... {time.monotonic() - self._started:.0f} s")

    def finish(self) -> None:
        if self._live and self._step:
            self.tick()
            remark("\n")
        self._step = None

"""Shows the step that is under way, on standard error."""

import sys
import time


class Progress:
    """On a terminal the line counts seconds in place; anywhere else each step is one line."""

    def __init__(self, *, live: bool) -> None:
        self._live = live and sys.stderr.isatty()
        self._step: str | None = None
        self._started = 0.0

    def start(self, step: str) -> None:
        self.finish()
        self._step, self._started = step, time.monotonic()
        if not self._live:
            print(f"{step}...", file=sys.stderr, flush=True)
        self.tick()

    def tick(self) -> None:
        if self._live and self._step:
            print(
                f"\r{self._step}... {time.monotonic() - self._started:.0f} s",
                end="",
                file=sys.stderr,
                flush=True,
            )

    def finish(self) -> None:
        if self._live and self._step:
            self.tick()
            print(file=sys.stderr)
        self._step = None

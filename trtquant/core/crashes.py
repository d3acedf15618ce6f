"""Words why a child process ended without giving its result."""

import locale
import signal
from typing import IO

_LOG_TAIL = 1 << 16
_SIGKILL = 9
_WINDOWS_ERRORS = 0xC0000000
"""Windows gives a crashed process the exception's code as its exit status. Those codes start here."""
_WINDOWS_CAUSES = {
    0xC0000005: "Access violation",
    0xC0000006: "A mapped file could not be read",
    0xC0000017: "Out of memory",
    0xC000001D: "Illegal instruction",
    0xC00000FD: "Stack overflow",
    0xC000012D: "Out of memory",
    0xC0000135: "A DLL was not found",
    0xC0000374: "Heap corruption",
    0xC0000409: "Aborted",
}


def exit_message(status: int, log: IO[bytes], during: str, way_out: str) -> str:
    """``log`` is the process's standard error, and ``during`` says what it was doing."""
    if status == -_SIGKILL:
        return f"the builder's process was killed {during}. The usual cause is a lack of memory."
    log.seek(max(0, log.seek(0, 2) - _LOG_TAIL))
    text = log.read().decode(locale.getpreferredencoding(False), "replace").strip()
    if cause := _crash(status, text):
        return f"the builder's process crashed ({cause}) {during}. {way_out}"
    last = text.rpartition("\n")[2][-400:]
    return f"the builder's process exited with status {status} {during}. {last or way_out}"


def _crash(status: int, log: str) -> str | None:
    if status < 0:
        return signal.strsignal(-status)
    if status >= _WINDOWS_ERRORS:
        return _WINDOWS_CAUSES.get(status, f"0x{status:X}")
    # On Windows, abort() may end a process with an ordinary status.
    return "Aborted" if "Fatal Python error: Aborted" in log else None

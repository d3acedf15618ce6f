"""The script that ``child_builder.py`` starts. It builds one network, and exits.

It imports trtquant, NumPy and TensorRT only once the request has said where the parent found them.
"""

import ctypes
import json
import logging
import os
import signal
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from typing import IO, Any

REPLY = b"\ntrtquant reply "
CANNOT_REPLY = 74
_PR_SET_PDEATHSIG = 1
_LEVELS = {
    "INTERNAL_ERROR": logging.CRITICAL,
    "ERROR": logging.ERROR,
    "WARNING": logging.WARNING,
    "INFO": logging.INFO,
    "VERBOSE": logging.DEBUG,
}


class _AsInParent:
    """Finds the parent's copy of a package, whatever an application did to ``sys.path`` to get it."""

    def __init__(self, homes: dict[str, str]) -> None:
        self._homes = homes

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return PathFinder.find_spec(name, [self._homes[name]]) if name in self._homes else None


def main() -> None:
    # The two streams move to descriptors of their own, so that no library reads or prints there.
    requests, plan = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    plan.seek(0)
    plan.truncate()  # A .pth file may print as Python starts.
    if sys.platform == "linux":  # The pipe alone would stay open in any process that the parent has forked.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    request = json.loads(requests.readline())
    buffers = [requests.read(size) for size in request["sizes"]]
    threading.Thread(target=_exit_with_parent, args=(requests.fileno(),), daemon=True).start()
    sys.path += [entry for entry in request["path"] if entry not in sys.path]
    sys.meta_path.insert(0, _AsInParent(request["homes"]))
    reply = json.dumps(_answer(request, buffers, plan)).encode()
    # Unloading TensorRT takes time, and there is nothing left to save.
    with suppress(OSError):
        with os.fdopen(os.dup(2), "wb") as messages:
            messages.write(REPLY + reply + b"\n")
        os._exit(0)
    os._exit(CANNOT_REPLY)


def _exit_with_parent(pipe: int) -> None:
    with suppress(OSError):
        os.read(pipe, 1)  # The parent sends nothing more, so this returns when it has ended.
    os._exit(1)


def _answer(request: dict[str, Any], buffers: Sequence[bytes], plan: IO[bytes]) -> dict[str, Any]:
    from trtquant.backend import installed, plan_stream
    from trtquant.core.errors import TrtQuantError
    from trtquant.network.to_tensorrt import rebuild

    trt, log = installed.tensorrt(request["tensorrt"][0]), list[tuple[int, str]]()
    if [installed.flavour_of(trt), trt.__version__] != request["tensorrt"]:
        return {"error": f"TensorRT has changed to {trt.__version__} since this program started. Restart it."}

    class Logger(trt.ILogger):  # type: ignore[name-defined,misc]
        def log(self, severity: Any, text: str) -> None:
            log.append((_LEVELS[severity.name], text))

    logger = Logger()
    builder = trt.Builder(logger)
    try:
        network, config = rebuild(trt, builder, request["description"], buffers)
    except TrtQuantError as error:
        return {"error": str(error)}
    log.clear()  # The parent has had these messages, when it defined the network.
    try:
        is_built = plan_stream.build(trt, builder, network, config, plan.write)
        plan.flush()
    except OSError as error:
        return {"errno": error.errno, "strerror": error.strerror}
    return {"is_built": is_built, "log": log}


if __name__ == "__main__":
    main()

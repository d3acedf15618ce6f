"""A script that imports every module of trtquant with only what Python has on Windows.

Other libraries still see the real system, since their builds for Linux need it. It prints, as JSON, the
error of each module that failed and of each argument, which is run as if it were a line of trtquant.
"""

import builtins
import ctypes
import importlib
import json
import sys
from pathlib import Path
from types import ModuleType

import trtquant

MODULES = {"crypt", "curses", "fcntl", "grp", "posix", "pty", "pwd", "readline", "resource", "termios", "tty"}
NAMES = {
    "os": "O_CLOEXEC O_DIRECTORY O_NOFOLLOW O_NONBLOCK O_TMPFILE chown fchmod fdatasync fork getegid geteuid "
    "getgid getloadavg getuid killpg lockf memfd_create mkfifo nice pathconf posix_fadvise pread pwrite "
    "register_at_fork sched_getaffinity sendfile setsid statvfs sync sysconf uname",
    "signal": "SIGALRM SIGBUS SIGCHLD SIGHUP SIGKILL SIGPIPE SIGQUIT SIGSTOP SIGUSR1 SIGUSR2 alarm pause "
    "pthread_kill pthread_sigmask setitimer",
    "mmap": "MADV_DONTNEED MADV_WILLNEED MAP_ANONYMOUS MAP_PRIVATE MAP_SHARED PROT_READ PROT_WRITE",
    "socket": "AF_UNIX",
}
REPLACED = {"sys": {"platform": "win32"}, "ctypes": {"CDLL": lambda name: ctypes.CDLL(name + "")}}
real_import = builtins.__import__


def as_on_windows(module):
    def look_up(name):
        if name in NAMES.get(module.__name__, "").split():
            raise AttributeError(f"Windows has no {module.__name__}.{name}")
        return getattr(module, name)

    view = ModuleType(f"{module.__name__} on Windows")
    vars(view).update(REPLACED.get(module.__name__, {}), __getattr__=look_up)
    return view


def restricted_import(name, globals=None, locals=None, fromlist=(), level=0):
    is_ours = (globals or {}).get("__name__", "").partition(".")[0] == "trtquant"
    if is_ours and name in MODULES:
        raise ModuleNotFoundError(f"Windows has no {name}")
    module = real_import(name, globals, locals, fromlist, level)
    return as_on_windows(module) if is_ours and module.__name__ in NAMES | REPLACED else module


def module_names():
    root = Path(trtquant.__file__).parents[1]
    for folder, start in (("trtquant", ()), ("converters", ("trtquant",))):
        for path in sorted((root / folder).rglob("*.py")):
            if path.stem != "__main__":
                parts = path.relative_to(root).with_suffix("").parts
                yield ".".join((*start, *parts)).removesuffix(".__init__")


def error_of(function, *args):
    try:
        function(*args)
    except Exception as error:
        return repr(error)
    return None


if __name__ == "__main__":
    names = list(module_names())
    for name in sys.modules.keys() & names:
        del sys.modules[name]
    builtins.__import__ = restricted_import
    errors = {name: error_of(importlib.import_module, name) for name in names}
    errors |= {line: error_of(exec, line, {"__name__": "trtquant.planted"}) for line in sys.argv[1:]}
    print(json.dumps(errors))

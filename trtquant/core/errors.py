"""Every error that trtquant raises. A message names the layer or file, the cause, and what to do."""

import importlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import NoReturn

from trtquant.core import shell_commands


class TrtQuantError(Exception):
    """The base of every error that trtquant raises."""


class InputError(TrtQuantError):
    """The model, a file or the call is wrong. The command line exits with 2."""


class BuildError(TrtQuantError):
    """The input was acceptable, but no engine came of it. The command line exits with 1."""


class RunError(TrtQuantError):
    """TensorRT could not load or run a plan. The command line exits with 1."""


class SimulationError(TrtQuantError):
    """The simulator does not know a layer, or the network breaks one of TensorRT's rules."""


@contextmanager
def about(subject: object) -> Iterator[None]:
    """Puts a layer's or file's name in front of the message of any TrtQuantError that is raised inside."""
    try:
        yield
    except TrtQuantError as error:
        error.args = (f"{subject}: {error}",)
        raise


@contextmanager
def blaming_input(failure: str, way_out: str = "Add -v to see where.") -> Iterator[None]:
    """Turns any exception from the user's code or another library's loader into an InputError."""
    try:
        yield
    except (TrtQuantError, MemoryError):
        raise
    except (Exception, SystemExit) as error:
        raise InputError(f"{failure} ({summary(error)}). {way_out}") from error


@contextmanager
def blaming_paths(way_out: str = "Check the path.") -> Iterator[None]:
    """Turns an OSError about a path into an InputError.

    Even ``Path.exists`` raises one if the name is too long or a folder cannot be searched.
    """
    try:
        yield
    except OSError as error:
        if error.filename is None:
            raise
        raise InputError(f"{error.filename}: {error.strerror}. {way_out}") from error


def refusing(name: str, way_out: str) -> Callable[..., NoReturn]:
    """A method that only raises, for a model's method that cannot work on ``as_module()``'s result."""

    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise InputError(f"this module runs a built engine, which {name} cannot reach. {way_out}")

    return refuse


def summary(error: BaseException, lines: int = 3) -> str:
    """The type and the first lines of another library's exception, on one line."""
    text = [line.strip() for line in str(error).splitlines() if line.strip()]
    return f"{type(error).__name__}: {' '.join(text[:lines])}"


def require(library: str, purpose: str, extra: str) -> ModuleType:
    """Imports an optional library, or raises an error that says which extra installs it."""
    try:
        return importlib.import_module(library)
    except ImportError as error:
        state = "is not installed" if error.name == library else f"does not import ({summary(error)})"
        raise InputError(
            f"{purpose} needs {library}, which {state}. Run: {shell_commands.install([extra])}"
        ) from error

"""The errors that quiree raises."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import msgspec

T = TypeVar("T")


class Error(Exception):
    """The base of every error that quiree raises."""


class ArgumentError(Error, ValueError):
    """An argument, or a file that it names, is not what was needed."""


class BundleError(ArgumentError):
    """A bundle is damaged, or was built for another version."""


class OutOfContextError(ArgumentError):
    """A sequence is longer than the context that its model was compiled for."""


class OutOfPagesError(Error):
    """A model's KV cache has too few free pages."""


class TargetError(Error):
    """A target can't run on this machine, or its device failed."""


class CheckError(Error):
    """A device gave a wrong answer to a check case."""


class CompileError(Error):
    """A program could not be compiled for a target."""


def suggestion(name: object, valid: Iterable[str]) -> str:
    """The nearest valid name in any case, to append to a message, or nothing."""
    spellings = {choice.lower(): choice for choice in valid}
    nearest = difflib.get_close_matches(str(name).lower(), spellings, n=1)
    return f" (did you mean {spellings[nearest[0]]!r}?)" if nearest else ""


def unknown_name(kind: str, name: object, valid: Iterable[str]) -> ArgumentError:
    """The error for a name that is not among `valid`, with the nearest one that is."""
    names = list(valid)
    listed = ", ".join(names[:24]) + (f" and {len(names) - 24} more" if len(names) > 24 else "")
    return ArgumentError(f"unknown {kind} {name!r}{suggestion(name, names)}; valid: {listed or 'none'}")


def converted(content: object, kind: type[T]) -> T:
    """Checks what a JSON file held against a type. An error names the field."""
    try:
        return msgspec.convert(content, kind)
    except msgspec.ValidationError as error:
        problem, _, field = str(error).replace("`", "").partition(" - at $.")
        raise ArgumentError(f"{field}{': ' * bool(field)}{problem[:1].lower()}{problem[1:]}") from None


@contextmanager
def about(subject: object) -> Iterator[None]:
    """Puts `subject` in front of the message of an argument error raised inside."""
    try:
        yield
    except ArgumentError as error:
        raise type(error)(f"{subject}: {str(error).removeprefix(f'{subject}: ')}") from error.__cause__


@contextmanager
def explaining(problem: str) -> Iterator[None]:
    """Turns whatever a user's own code raises into a one-line error. The original stays as its cause."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise ArgumentError(f"{problem}: {type(error).__name__}: {cause}") from error


@contextmanager
def needs_extra(extra: str, purpose: str) -> Iterator[None]:
    """Turns a failed import into the command that installs the extra."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise Error(
            f"{purpose} needs {error.name}, which is not installed; "
            f"in quiree's source folder, run: pip install '.[{extra}]'"
        ) from None

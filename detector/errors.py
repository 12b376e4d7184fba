"""Mistakes that a user can mend. The command line prints them with no traceback and exits 2."""

import difflib
import importlib
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from types import ModuleType

from detector.text import one_line


class UserError(Exception):
    """A problem with the input, worded for the person who gave it."""


class BadFile(UserError):
    def __init__(self, file: object, cause: str, line: int = 0) -> None:
        super().__init__(f"{file}:{line}: {cause}" if line else f"{file}: {cause}")
        self.file, self.cause, self.line = str(file), cause, line


@contextmanager
def blaming(file: object) -> Iterator[None]:
    """Name `file` in a mistake that doesn't name one."""
    try:
        yield
    except UserError as error:
        raise (error if isinstance(error, BadFile) else BadFile(file, str(error))) from None


def suggest(word: object, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known word, or else lists the choices."""
    choices = sorted(known)
    if nearest := difflib.get_close_matches(str(word), choices, n=1):
        return f"Did you mean '{nearest[0]}'?"
    return f"Choose from: {abridge(choices, 30)}." if choices else "There is nothing to choose here."


def check_name(what: str, name: str, known: Collection[str]) -> None:
    if name not in known:
        raise UserError(f"Unknown {what} '{name}'. {suggest(name, known)}")


def abridge(words: Iterable[str], limit: int = 8) -> str:
    words = list(map(one_line, words))
    return ", ".join(words[:limit]) + (f" and {len(words) - limit} more" if len(words) > limit else "")


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        advice = f'In the detector checkout, run: pip install ".[{extra}]"'
        raise UserError(f"This needs {error.name}, which is not installed. {advice}") from error

"""Errors that a plugin's author meets, worded with the line of their code and the cure."""

import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from detector.errors import UserError
from detector.registry import is_users_file

_FRAME = re.compile(r'File "(.+)", line (\d+), in (.+)\n(.*)')


@contextmanager
def naming_view_errors() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if "view size is not compatible" not in str(error):
            raise
        cure = "Maps here lie in memory with their channels last, so `.view` cannot regroup them. Use `.reshape`."
        raise UserError(f"{place_of(error)}{cure}") from error


def place_of(error: BaseException) -> str:
    """The innermost line of the user's own code that led to an error, ready to begin a message. It may be empty."""
    return place_in("".join(traceback.format_tb(error.__traceback__)))


def place_in(stack: str) -> str:
    """The same for a stack as Python prints it. A script or a notebook cell that only made the call is passed over."""
    frames = [frame for frame in _FRAME.findall(stack) if is_users_file(frame[0]) and frame[2] != "<module>"]
    if not frames:
        return ""
    file, line, _, code = frames[-1]
    return f"{file}:{line}: `{code.strip()}`\n"


def first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')[:300]}"

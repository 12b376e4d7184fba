"""Names from users' files, made safe to show. A name can hold a terminal's escape codes or a line break."""

import logging
import os
import re
import shlex

# Control characters, the line and paragraph separators, and the marks that reverse the direction of text.
_CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")


def one_line(text: str) -> str:
    """The text with each control character spelled out, as in `\\r`."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


def printable(text: str) -> str:
    """The same for a text of several lines."""
    return "\n".join(map(one_line, text.split("\n")))


def command_line(*words: object) -> str:
    """A `detector` command, quoted for the user's shell."""
    if os.name == "posix":
        return shlex.join(["detector", *map(str, words)])
    return " ".join(
        word if re.fullmatch(r"[\w.:=/\\-]+", word) else f'"{word}"' for word in map(str, ("detector", *words))
    )


def make_printable(record: logging.LogRecord) -> bool:
    """A filter for a logger."""
    record.msg, record.args = printable(record.getMessage()), None
    return True

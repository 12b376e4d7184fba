"""The `detector` command: a user's mistake exits 2 with a short message, and an interruption 130 or 143."""

import io
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Sequence

from detector import log
from detector.cli.arguments import parse
from detector.errors import UserError


class _Terminated(KeyboardInterrupt):
    pass


def _terminate(*_: object) -> None:
    raise _Terminated


def main(argv: Sequence[str] | None = None) -> int:
    started = time.monotonic()
    arguments = parse(argv)
    os.environ.setdefault("OPENCV_LOG_LEVEL", "SILENT")  # we report unreadable files ourselves
    os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a console may lack a class name's letters
    progress, problems = logging.StreamHandler(sys.stdout), logging.StreamHandler(sys.stderr)
    progress.addFilter(lambda record: record.levelno < logging.WARNING)
    problems.setLevel(logging.WARNING)
    log.handlers, log.propagate = [progress, problems], False
    log.setLevel(logging.INFO)
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, _terminate)
    try:
        from detector.cli import commands

        commands.run(arguments, started)
    except (UserError, OSError) as error:
        log.error("\n".join([f"error: {error}", *getattr(error, "__notes__", [])]))
        return 2
    except KeyboardInterrupt as interrupt:
        log.error("\n".join(["Interrupted.", *getattr(interrupt, "__notes__", [])]))
        return 143 if isinstance(interrupt, _Terminated) else 130
    return 0

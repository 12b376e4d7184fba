"""Settings of the whole process. The command line owns its process; the library leaves its host's alone."""

import atexit
import ctypes
import gc
import io
import logging
import os
import platform
import signal
import sys
import threading
import warnings
from typing import TextIO

from detector import log
from detector.machine import cores

_YOUNG_OBJECTS = 50_000  # between two collections
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_MMAP_THRESHOLDS = (256 << 20, 32 << 20)  # glibc 2.34 and older refuse anything above the second


class Terminated(KeyboardInterrupt):
    """SIGTERM, which ends a command as tidily as Ctrl-C does."""


def silence(stream: TextIO) -> None:
    """For a stream whose reader has left, as `head` does: the command finishes its work, and writes to nowhere."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


class _Console(logging.StreamHandler[TextIO]):
    def handleError(self, record: logging.LogRecord) -> None:
        if isinstance(sys.exception(), BrokenPipeError):
            silence(self.stream)
        else:
            super().handleError(record)


def set_up_process() -> None:
    os.environ.setdefault("OPENCV_LOG_LEVEL", "SILENT")  # we report unreadable files ourselves
    warnings.filterwarnings("ignore", "Image size .* decompression bomb")  # we have a limit of our own
    if cores() < (os.cpu_count() or 1):  # PyTorch would start a thread for each of the machine's cores.
        os.environ.setdefault("OMP_NUM_THREADS", str(max(cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)), 1)))
    _log_to_console()
    keep_freed_memory()
    # Importing torch makes half a million lasting objects, which each full collection and the exit would go through.
    gc.set_threshold(_YOUNG_OBJECTS)
    atexit.register(gc.freeze)
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, _terminate)


def keep_freed_memory() -> None:
    """Ask glibc to reuse large blocks. Otherwise each step maps its activations afresh, a page fault at a time."""
    if platform.libc_ver()[0] != "glibc":
        return
    mallopt = ctypes.CDLL(None).mallopt
    # Setting the trim threshold stops glibc from raising the other by itself, so it must not be set alone.
    if any(mallopt(_M_MMAP_THRESHOLD, threshold) for threshold in _MMAP_THRESHOLDS):
        mallopt(_M_TRIM_THRESHOLD, (1 << 31) - 1)


def _log_to_console() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a console may lack a class name's letters
    progress, problems = _Console(sys.stdout), _Console(sys.stderr)
    progress.addFilter(lambda record: record.levelno < logging.WARNING)
    problems.setLevel(logging.WARNING)
    log.handlers, log.propagate = [progress, problems], False
    log.setLevel(logging.INFO)
    logging.getLogger("timm").setLevel(logging.ERROR)  # it warns that a backbone has no use for the classifier


def _terminate(*_: object) -> None:
    raise Terminated

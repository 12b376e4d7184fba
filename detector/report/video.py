"""Writing a video that plays, or none."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import cv2
import numpy as np

from detector.errors import BadFile
from detector.files import replacing

_BLOCK = 1 << 16


@contextmanager
def writing_video(path: Path, fps: float) -> Iterator[Callable[[np.ndarray], None]]:
    """Yield a function that takes RGB frames. Ctrl-C, or a source that breaks off, leaves a video of those so far."""
    writer, frames, stopped = cv2.VideoWriter(), 0, None

    def write(frame: np.ndarray) -> None:
        nonlocal frames
        if not frames and not writer.open(str(scratch), cv2.VideoWriter.fourcc(*"mp4v"), fps, frame.shape[1::-1]):
            raise BadFile(path, "cannot be written")
        writer.write(cv2.cvtColor(frame, cv2.COLOR_RGB2BGR))
        frames += 1

    with replacing(path) as scratch:
        try:
            yield write
        except (KeyboardInterrupt, BadFile) as error:
            if not frames:
                raise
            stopped = error
        finally:
            writer.release()  # this writes the index, without which the video won't play
        if not _holds(scratch, frames):
            raise BadFile(path, "could not be written whole. Is the disk full?")
    if stopped:
        raise stopped


def _holds(path: Path, frames: int) -> bool:
    """OpenCV reports no failed write, so the file is read back: packet by packet, with no decoding."""
    capture, packets = cv2.VideoCapture(str(path), cv2.CAP_FFMPEG, [cv2.CAP_PROP_FORMAT, -1]), 0
    while capture.grab():
        packets += 1
    capture.release()
    return packets >= frames and _had_room(path)


def _had_room(path: Path) -> bool:
    """A file that lacks only the end of its index still gives every packet. Then it cannot grow by a block."""
    size = path.stat().st_size
    try:
        with open(path, "ab") as file:
            file.write(bytes(_BLOCK))
    except OSError:
        return False
    os.truncate(path, size)
    return True

"""Knowing an image again: by its content, whatever it is called and wherever it lies."""

import hashlib
import os
import zlib
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from detector.data.cache import MIN_IMAGES, cached_arrays

KEY_BYTES = 7  # a key fits a signed 64-bit integer
_STAMP_BYTES = 1 << 14


class Keys(NamedTuple):
    """What tells N images apart. A checkpoint records content keys, from which no name or pixel can be recovered."""

    content: np.ndarray  # (N,) a hash of the whole file; −1 where the file is missing
    stamps: np.ndarray  # (N,) str: the name, the size and a checksum, for noticing that a dataset has changed

    def among(self, recorded: Collection[int]) -> np.ndarray:
        """(N,): whether a checkpoint's record holds each image. A record begun in format 1 holds hashed stamps."""
        if not len(recorded):
            return np.zeros(len(self.content), bool)
        known = np.fromiter(recorded, np.int64)
        return np.isin(self.content, known) | np.isin(hash_stamps(self.stamps.tolist()), known)


def image_keys(files: np.ndarray) -> Keys:
    """Every file is read whole, so the keys of a large split are cached for as long as its files are unchanged."""
    names = files.tolist()
    if len(names) < MIN_IMAGES:
        return _read_all(names)
    return Keys(**cached_arrays("keys", names, lambda: _read_all(names)._asdict()))


def _read_all(files: list[str]) -> Keys:
    with ThreadPoolExecutor() as pool:
        found = list(pool.map(_read_keys, files))
    return Keys(np.array([content for content, _ in found], np.int64), np.array([stamp for _, stamp in found], str))


def hash_stamps(stamps: Sequence[str]) -> list[int]:
    return [int.from_bytes(hashlib.blake2b(os.fsencode(stamp), digest_size=6).digest()) for stamp in stamps]


def _read_keys(file: str) -> tuple[int, str]:
    if not os.path.isfile(file):
        return -1, ""
    with open(file, "rb", buffering=0) as stream:
        data = stream.read()
    middle = max(len(data) - _STAMP_BYTES, 0) // 2
    checksum = zlib.crc32(data[middle : middle + _STAMP_BYTES])
    content = int.from_bytes(hashlib.sha256(data).digest()[:KEY_BYTES])
    return content, f"{os.path.basename(file)} {len(data)}-{checksum:08x}"

"""The one rule for what commands write: nothing is replaced unless the user asks for it, and an input never is."""

import os
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from detector.errors import BadFile
from detector.files import PathLike


def check_outputs(outputs: Iterable[PathLike | None], inputs: Iterable[PathLike | None], overwrite: bool) -> None:
    """Refuse, before any work is done, to write the files or folders `outputs`.

    A folder among `inputs` protects all that is in it. Links and other spellings of a path are seen through.
    """
    paths = [Path(output) for output in outputs if output is not None]
    for place, uses in Counter(path.resolve() for path in paths).items():
        if uses > 1:
            raise BadFile(place, "would be written twice. Give each output its own name.")
    existing = [path for path in paths if os.path.lexists(path)]
    if not existing:
        return
    read = {Path(given).resolve() for given in inputs if given}
    read_identities = {_identity(given) for given in read} - {None}
    for path in existing:
        place = path.resolve()
        is_input = any(_identity(own) in read_identities for own in (place, *place.parents))
        if is_input or (place.is_dir() and any(given.is_relative_to(place) for given in read)):
            raise BadFile(path, "is among the inputs, which are never replaced. Choose another place.")
    if not overwrite:
        raise BadFile(existing[0], "exists already. Choose another place, or add --overwrite to replace it.")


def _identity(path: Path) -> tuple[int, int] | Path | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return (status.st_dev, status.st_ino) if status.st_ino else path

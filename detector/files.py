"""Reading users' text files with errors that name them, and writing files whole or not at all."""

import gc
import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

import yaml

from detector.errors import BadFile

PathLike = str | os.PathLike[str]
Paths = PathLike | Iterable[PathLike]  # one, or several

_SPREADSHEET_ERRORS = ("#VALUE!", "#REF!", "#N/A", "#DIV/0!", "#NAME?", "#NUM!", "#NULL!")
MAX_YAML_BYTES = 1 << 20
MAX_YAML_ALIASES = 8  # nested aliases multiply, so a few lines could stand for gigabytes


def one_or_many(given: PathLike | Iterable[Any]) -> list[Any]:
    return [given] if isinstance(given, str | os.PathLike) else list(given)


def short_names(paths: Sequence[Path]) -> list[str]:
    """What tells the paths apart: each without the folders that all begin with, and the names that all end with."""
    parts = [list(path.resolve().parts) for path in paths]
    for end in (0, -1):
        while all(len(own) > 1 for own in parts) and len({own[end] for own in parts}) == 1:
            for own in parts:
                del own[end]
    return ["/".join(own) for own in parts]


def numbered_folder(name: str, parent: Path = Path("runs")) -> Path:
    """Make the next of runs/train1, runs/train2 and so on. Making it keeps two commands from choosing the same."""
    endings = [path.name.removeprefix(name) for path in parent.glob(f"{name}*")]
    for number in count(max((int(ending) for ending in endings if ending.isdecimal()), default=0) + 1):
        with suppress(FileExistsError):
            (path := parent / f"{name}{number}").mkdir(parents=True)
            break
    return path


def is_used(folder: Path) -> bool:
    """Whether anything but hidden files is there."""
    return folder.exists() and (not folder.is_dir() or any(not own.name.startswith(".") for own in folder.iterdir()))


def free_name(stem: str, suffix: str, is_taken: Callable[[str], bool]) -> str:
    """The first of a.jpg, a-2.jpg, a-3.jpg and so on that is not taken."""
    names = (f"{stem}-{number}{suffix}" if number > 1 else stem + suffix for number in count(1))
    return next(name for name in names if not is_taken(name))


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "detector"


def read_bytes(path: PathLike) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read()
    except OSError as error:
        raise BadFile(path, error.strerror or str(error)) from error


def read_lines(path: PathLike, comment: str | None = "#") -> list[tuple[int, str]]:
    """Numbered and stripped lines, without blank lines and comment lines."""
    try:
        text = read_bytes(path).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise BadFile(path, "not UTF-8 text; save it as UTF-8") from error
    lines = enumerate(map(str.strip, text.splitlines()), 1)
    return [(number, line) for number, line in lines if line and not _is_comment(line, comment)]


def _is_comment(line: str, mark: str | None) -> bool:
    return mark is not None and line.startswith(mark) and not line.startswith(_SPREADSHEET_ERRORS)


def read_json(path: PathLike) -> Any:
    try:
        return json.loads(read_bytes(path))
    except json.JSONDecodeError as error:
        near = error.doc[max(error.pos - 60, 0) : error.pos + 20].strip()
        cause = f"broken or truncated JSON: {error.msg}, column {error.colno}, near {near!r}"
        raise BadFile(path, cause, error.lineno) from error
    except (ValueError, RecursionError) as error:
        raise BadFile(path, f"not readable as JSON: {error}") from error


def read_yaml(path: PathLike, *, as_text: bool = False) -> dict[str, Any]:
    """A YAML mapping. With `as_text` every scalar stays a string, so classes can be called `no` or `007`."""
    data = read_bytes(path)
    if len(data) > MAX_YAML_BYTES:
        raise BadFile(path, f"larger than the limit of {MAX_YAML_BYTES:,} bytes for a YAML file")
    try:
        if sum(isinstance(event, yaml.AliasEvent) for event in yaml.parse(data)) > MAX_YAML_ALIASES:
            raise BadFile(path, f"holds more than the limit of {MAX_YAML_ALIASES} YAML aliases")
        _refuse_repeated_keys(path, yaml.compose(data, yaml.BaseLoader), set())
        content = yaml.load(data, yaml.BaseLoader if as_text else yaml.SafeLoader) or {}
        content = json.loads(json.dumps(content, default=str))  # plain data: no cycles, no shared nodes
    except (yaml.YAMLError, ValueError, TypeError, RecursionError) as error:
        raise BadFile(path, f"not valid YAML: {' '.join(str(error).split())}") from error
    if not isinstance(content, dict):
        raise BadFile(path, "expected `key: value` lines")
    return content


def _refuse_repeated_keys(path: PathLike, node: yaml.Node | None, visited: set[int]) -> None:
    """PyYAML would keep the last of them without a word."""
    if not isinstance(node, yaml.CollectionNode) or id(node) in visited:
        return
    visited.add(id(node))
    children = node.value
    if isinstance(node, yaml.MappingNode):
        children, seen = [value for _, value in node.value], set()
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode) and key.value != "<<"):
            if key.value in seen:
                raise BadFile(path, f"the key '{key.value}' is given twice", key.start_mark.line + 1)
            seen.add(key.value)
    for child in children:
        _refuse_repeated_keys(path, child, visited)


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yield a scratch path that takes the place of `path` once the block has succeeded."""
    scratch = _scratch_beside(Path(path))
    try:
        yield scratch
        os.replace(scratch, path)
    finally:
        scratch.unlink(missing_ok=True)


@contextmanager
def replacing_folder(path: Path) -> Iterator[Path]:
    """Yield an empty scratch folder that takes the place of `path` once the block has succeeded."""
    scratch = _scratch_beside(path)
    try:
        scratch.mkdir()
        yield scratch
        if path.is_dir():
            shutil.rmtree(path)
        os.replace(scratch, path)
    except OSError as error:
        raise BadFile(path, f"cannot be written: {error.strerror}") from error
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _scratch_beside(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.with_name(f".{os.getpid()}.partial.{path.name}")


def write_bytes(path: PathLike, data: bytes) -> None:
    try:
        with replacing(path) as scratch, open(scratch, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        raise BadFile(path, f"cannot be written: {error.strerror}") from error


def write_text(path: PathLike, text: str) -> None:
    write_bytes(path, text.encode(errors="backslashreplace"))


def write_json(path: PathLike, content: Any, indent: int | None = 2) -> None:
    write_text(path, json.dumps(content, indent=indent, allow_nan=False) + "\n")


@contextmanager
def paused_collection() -> Iterator[None]:
    """Pause the cycle collector. For one, it doubles the time taken to parse a million small objects."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()

"""Write the pages in docs/reference from the code: python docs/make_reference.py"""

import argparse
import ast
import dataclasses
import inspect
import pkgutil
import re
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import detector.training.run  # noqa: F401 (registers every shipped piece)
from detector.cli.arguments import build_parsers
from detector.cli.examples import EXAMPLES
from detector.config import BASE_MODEL, BASE_RECIPE, key_types
from detector.registry import PIECES

FOLDER = Path(__file__).parent / "reference"
NOTICE = "<!-- Written by docs/make_reference.py. Change the code, and run `make docs`. -->"

PUBLIC_NAMES = {
    "Using models": """
        detector.train detector.resume detector.evaluate detector.export detector.load detector.UserError
        detector.engine.predictor.Predictor detector.engine.result.NamedDetections
        detector.engine.checkpoint.load_checkpoint detector.engine.checkpoint.Checkpoint""",
    "Writing blocks, heads and losses": """
        detector.register detector.blocks.Conv detector.model.Detector
        detector.model.heads.Head detector.model.heads.DecoupledHead detector.model.heads.BoxOutput
        detector.model.heads.ClassOutput detector.model.heads.gather_predictions
        detector.loss.branch.BranchLoss detector.loss.branch.DistributionLoss detector.boxes.boxes_around""",
    "Tensor bundles": """
        detector.structures.Labels detector.structures.Sample detector.structures.Targets detector.structures.Batch
        detector.structures.Predictions detector.structures.Candidates detector.structures.Assignment""",
    "Writing a dataset reader": """
        detector.data.index.Layout detector.data.index.Record detector.data.index.Box
        detector.data.index.build_split""",
}

# For each kind of piece, its place in a config and the arguments that the package gives it.
_SLOT = {"channels", "in_channels", "out_channels", "depth", "shortcut", "lateral_channels"}
_PART = {"scale", "levels", "classes", "initialise", "channels"}
KINDS = {
    "down": ("a stage's `down`", _SLOT),
    "up": ("a top-down node's `up`", _SLOT),
    "join": ("a neck node's `join`", _SLOT),
    "block": ("a stage's `block`", _SLOT),
    "attention": ("a stage's `attention`", _SLOT),
    "sppf": ("`model.backbone.sppf`", _SLOT),
    "activation": ("`model.activation`", _SLOT),
    "backbone": ("`model.backbone`", _PART),
    "neck": ("`model.neck`", _PART),
    "head": ("`model.head`", _PART),
    "iou": ("`loss.iou`", set()),
    "class_loss": ("`loss.classes`", set()),
    "assigner": ("`loss.assigner`", set()),
    "overlap": ("`loss.assigner.overlap`", set()),
    "augmentation": ("`augment.extra`", set()),
    "optimizer": ("`optimizer`", {"model", "precision"}),
}


def table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines)


def commands() -> Iterator[str]:
    yield "# Commands"
    yield (
        "`python train.py`, `python evaluate.py` and `python export.py` equal `detector train`, `detector evaluate` "
        "and `detector export`. `python -m detector` works too. A mistake in the input exits with 2."
    )
    for name, parser in build_parsers()[1].items():
        yield f"## detector {name}"
        summary = f"{parser.description}."
        yield summary[0].upper() + summary[1:]
        actions = [action for action in parser._actions if action.dest != "help"]
        rows = [[f"`{_usage(own)}`", "yes" if own.required else "", own.help or ""] for own in actions]
        yield table(["flag", "required", "meaning"], rows)
        yield f"```bash{textwrap.dedent(EXAMPLES[name])}\n```"


def _usage(action: argparse.Action) -> str:
    value = "|".join(action.choices) if action.choices else str(action.metavar or action.dest.upper())
    words = [", ".join(action.option_strings), "" if action.nargs == 0 else value, "..." if action.nargs == "+" else ""]
    return " ".join(filter(None, words))


def config() -> Iterator[str]:
    yield "# Config keys"
    yield (
        "Set a key in a YAML file, or as `a.b.c=value` on the command line; see [Configuration](../configuration.md). "
        "A span is a number of epochs, such as `3`, or a share of the run, such as `5%`. `5% or 3` is the longer of "
        "the two. A run from weights has [other defaults](../fine-tuning.md#how-the-rates-are-chosen) for a few keys."
    )
    written = _written_keys(BASE_MODEL) | _written_keys(BASE_RECIPE)
    groups: dict[str, list[list[str]]] = {}
    for key, kind in key_types():
        if not dataclasses.is_dataclass(kind):
            default, meaning = written[key]
            groups.setdefault(key.partition(".")[0], []).append([f"`{key}`", f"`{default}`", _range(kind), meaning])
    for group, rows in groups.items():
        yield f"## {group}"
        yield table(["key", "default", "range", "meaning"], rows)

    yield "## Pieces"
    yield "A piece is a name, or a mapping with `type` and options, such as `{type: cbam, reduction: 8}`."
    rows = []
    for kind, (place, offered) in KINDS.items():
        for name, factory in PIECES[kind].items():
            if factory.__module__.startswith("detector."):
                options = [own for own in inspect.signature(factory).parameters.values() if own.name not in offered]
                summary = (inspect.getdoc(factory) or "").partition("\n")[0]
                rows.append([place, f"`{name}`", ", ".join(map(_option, options)), summary])
    yield table(["for", "name", "options", "is"], rows)


def _written_keys(path: Path) -> dict[str, tuple[str, str]]:
    """Each dotted key's value as the file writes it, and the comment on its line, which YAML parsers drop."""
    keys, parents = {}, list[str]()
    for indent, name, value, comment in re.findall(r"(?m)^( *)(\w+):([^#\n]*)#?(.*)", path.read_text("utf-8")):
        parents[len(indent) // 2 :] = [name]
        keys[".".join(parents)] = value.strip(), comment.strip()
    return keys


def _range(kind: Any) -> str:
    for low, high in getattr(kind, "__metadata__", ()):
        return f"{low} or more" if high == float("inf") else f"{low} to {high}"
    return ""


def _option(parameter: inspect.Parameter) -> str:
    if parameter.default in (parameter.empty, None):
        return f"`{parameter.name}`"
    return f"`{parameter.name}: {str(parameter.default).lower()}`"


def python() -> Iterator[str]:
    yield "# Python"
    yield (
        "These are the public names. Boxes are xyxy pixels. In shapes, B is the batch, A anchor points, G boxes, "
        "D detections, K classes and R bins."
    )
    for title, names in PUBLIC_NAMES.items():
        yield f"## {title}"
        for name in names.split():
            yield f"### {name}"
            yield f"```python\n{_outline(pkgutil.resolve_name(name))}\n```"


def _outline(thing: Any) -> str:
    """A function's or a class's source, without the bodies of functions and without private members."""
    source = textwrap.dedent(inspect.getsource(thing))
    lines, definition = source.splitlines(), ast.parse(source).body[0]
    hidden: set[int] = set()
    for node in definition.body if isinstance(definition, ast.ClassDef) else [definition]:
        if not isinstance(node, ast.FunctionDef):
            continue
        end = node.end_lineno or node.lineno
        first = node.decorator_list[0].lineno if node.decorator_list else node.lineno
        is_private = node.name.startswith("_") and node.name not in ("__init__", "__call__")
        if is_private or node.body[0].lineno == node.lineno:  # The second is an overload, which is one line.
            hidden.update(range(first, end + 1))
        elif ast.get_docstring(node):
            hidden.update(range((node.body[0].end_lineno or 0) + 1, end + 1))
        else:
            start = node.body[0].lineno
            lines[start - 1] = " " * node.body[0].col_offset + "..."
            hidden.update(range(start + 1, end + 1))
    kept = "\n".join(line for number, line in enumerate(lines, 1) if number not in hidden)
    return re.sub(r"\n{3,}", "\n\n", kept).strip()


def pages() -> dict[Path, str]:
    return {
        FOLDER / f"{page.__name__}.md": "\n\n".join([NOTICE, *page()]) + "\n" for page in (commands, config, python)
    }


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8", newline="\n")

"""Writing a model in each format, and checking the file against PyTorch."""

import io
import logging
import traceback
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from pathlib import Path
from typing import Any

import torch
import yaml
from torch import Tensor

from detector.deploy.exportable import Exportable, choose
from detector.engine.info import KEY, ModelInfo
from detector.engine.runtimes import TENSORRT_MAX_BATCH, ExportRuntime, onnxruntime, openvino
from detector.errors import BadFile, UserError, require
from detector.model import to_input
from detector.schema import MAX_IMGSZ, SIZE_STEP
from detector.traps import first_line, place_in, place_of

SUFFIXES = {"onnx": ".onnx", "openvino": ".xml", "pt2": ".pt2", "tensorrt": ".engine"}
OPSET = 18
SIDECAR = "metadata.yaml"  # where YOLOv8's consumers look for what an OpenVINO folder holds
_AXES = {"images": "batch colour height width", "output0": "batch field points", "detections": "count field"}
_FIXES_A_SIZE = (
    "A block fixes the batch or a map's size, as `int`, `len` and `range` do. Use `x.shape`, or add --fixed."
)


def require_format(format: str) -> None:
    """Fail at once, not after the slow part, if a format's libraries are missing."""
    if format != "pt2":
        require("onnxscript", format)
        onnxruntime()
    if format == "openvino":
        openvino()
    if format == "tensorrt":
        if not torch.cuda.is_available():
            raise UserError("TensorRT builds its engine on the GPU that will run it, and there is none here.")
        require("tensorrt", "tensorrt")


def output_files(path: Path) -> list[Path]:
    """Every file that an export to `path` writes."""
    if path.suffix != SUFFIXES["openvino"]:
        return [path]
    files = [path, path.with_suffix(".bin")]
    # Ultralytics opens only folders of this name, and takes any model in them for the one that the sidecar describes.
    if path.resolve().parent.name.endswith("_openvino_model"):
        if others := sorted(set(path.parent.glob("*.xml")) - {path}):
            raise BadFile(path.parent, f"holds {others[0].name}, and such a folder is for one model. Choose another.")
    elif path.stem != "model":  # A folder has one sidecar, so a model with a name of its own leaves it alone.
        return files
    return [*files, path.with_name(SIDECAR)]


def consumer_metadata(info: ModelInfo) -> dict[str, Any]:
    """What programs that were written for YOLOv8's exports read."""
    width, height = info.imgsz
    names = dict(enumerate(info.classes))
    return {"task": "detect", "stride": SIZE_STEP, "batch": 1, "channels": 3, "imgsz": [height, width], "names": names}


def write_sidecar(info: ModelInfo, path: Path) -> None:
    path.write_text(yaml.safe_dump(consumer_metadata(info), sort_keys=False), encoding="utf-8")


def trace(graph: Exportable, info: ModelInfo) -> torch.export.ExportedProgram:
    rows, columns = (torch.export.Dim(name, min=1, max=MAX_IMGSZ // SIZE_STEP) for name in ("rows", "columns"))
    shapes = {0: torch.export.Dim("batch", min=1, max=4096), 2: SIZE_STEP * rows, 3: SIZE_STEP * columns}
    example = torch.zeros(1, 3, *info.imgsz[::-1]) if info.fixed else torch.zeros(2, 3, 96, 160)
    try:
        with quiet():
            return torch.export.export(graph, (example,), dynamic_shapes=None if info.fixed else (shapes,))
    except Exception as error:  # Its errors share no narrower base.
        raise UserError(f"The model cannot be exported.\n{place_of(error)}{_cure(error)}") from error


def _cure(error: Exception) -> str:
    text = str(error)
    if "data-dependent" in text.lower():
        return "An export cannot branch on a tensor's values, or take a size from them. Use `torch.where` or a mask."
    if "Constraints violated" in text or "specialized" in text or "SymInt" in text:
        return _FIXES_A_SIZE
    if "numpy" in text:
        return "An export holds only PyTorch's operators, so this cannot go through NumPy."
    return first_line(error)


def _without_onnx_form(error: BaseException) -> str:
    """The exporter was at a node of the graph when it failed, and that node knows the line which made it."""
    for frame, _ in traceback.walk_tb((error.__cause__ or error).__traceback__):
        if isinstance(node := frame.f_locals.get("node"), torch.fx.Node):
            cure = f"ONNX has no form for {node.target}. Write it with other operators, or use --format pt2."
            return place_in(node.meta.get("stack_trace", "")) + cure
    return f"{first_line(error.__cause__ or error)}\n--format pt2 takes any of PyTorch's operators."


def write_pt2(program: torch.export.ExportedProgram, info: ModelInfo, path: Path) -> None:
    program.example_inputs, program._guards_code = None, []  # a pickle and Python source, which we refuse to load
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # paths on this machine
    torch.export.save(program, buffer := io.BytesIO(), extra_files={KEY: info.to_json()})
    path.write_bytes(buffer.getvalue())


def write_onnx(program: torch.export.ExportedProgram, info: ModelInfo, path: Path) -> None:
    names: dict[str, Any] = {"input_names": ["images"], "output_names": ["output0"]}
    if info.nms:
        names["output_names"].insert(0, "detections")
    try:
        with quiet():
            exported: Any = torch.onnx.export(program, opset_version=OPSET, verbose=False, **names)
    except torch.onnx.OnnxExporterError as error:
        raise UserError(f"The model cannot be exported.\n{_without_onnx_form(error)}") from error
    model = exported.model_proto
    for node in (*model.graph.node, *model.graph.value_info, model.graph):
        del node.metadata_props[:]  # stack traces, with paths on this machine
    for value in (*model.graph.input, *model.graph.output):
        for dimension, name in zip(value.type.tensor_type.shape.dim, _AXES[value.name].split(), strict=True):
            if dimension.dim_param:
                dimension.dim_param = name
    model.metadata_props.add(key=KEY, value=info.to_json())
    for key, entry in consumer_metadata(info).items():
        model.metadata_props.add(key=key, value=str(entry))  # They read Python's literals, not JSON.
    path.write_bytes(model.SerializeToString())


def convert(source: Path, info: ModelInfo, path: Path) -> None:
    """From an ONNX file to the format that `path` names."""
    if path.suffix == SUFFIXES["openvino"]:
        model = openvino().Core().read_model(source)
        model.set_rt_info(info.to_json(), [KEY])
        try:
            openvino().save_model(model, path, compress_to_fp16=False)
        except RuntimeError as error:
            raise UserError(f"OpenVINO could not write {path.name}. Is the disk full?") from error
    else:
        path.write_bytes(source.read_bytes() if path.suffix == SUFFIXES["onnx"] else _tensorrt_engine(source, info))


def _tensorrt_engine(source: Path, info: ModelInfo) -> bytes:
    library: Any = require("tensorrt", "tensorrt")
    logger = library.Logger(library.Logger.WARNING)
    builder = library.Builder(logger)
    network = builder.create_network(1 << int(library.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser, settings = library.OnnxParser(network, logger), builder.create_builder_config()
    settings.clear_flag(library.BuilderFlag.TF32)  # It is on by default, and rounds float32 to 10 bits.
    if not parser.parse(source.read_bytes()):
        raise UserError(f"TensorRT cannot read the model: {parser.get_error(0)}")
    if not info.fixed:
        profile, full = builder.create_optimization_profile(), (3, *info.imgsz[::-1])
        profile.set_shape("images", (1, 3, SIZE_STEP, SIZE_STEP), (1, *full), (TENSORRT_MAX_BATCH, *full))
        settings.add_optimization_profile(profile)
    engine, header = builder.build_serialized_network(network, settings), info.to_json().encode()
    if engine is None:
        raise UserError("TensorRT could not build an engine; its log is above.")
    return len(header).to_bytes(4, "little") + header + bytes(engine)


@torch.inference_mode()
def verify(runtime: ExportRuntime, reference: Exportable, batches: Sequence[Tensor], half: bool) -> float:
    """Fail unless the runtime agrees with the unfused model. Returns the largest difference of a box, in pixels."""
    box_limit, score_limit = (8.0, 0.03) if half else (0.5, 0.002)
    worst = 0.0
    for images in batches:
        try:
            *detections, points = (output.cpu() for output in runtime.run(images))
        except Exception as error:  # Each runtime has errors of its own. A size that a block has fixed shows only here.
            cure = "" if runtime.info.fixed else f"\nIt may not take other sizes. {_FIXES_A_SIZE}"
            raise UserError(f"The export does not run. {first_line(error)}{cure}") from error
        expected = reference(to_input(images))[-1]
        if points.shape != expected.shape:
            raise UserError(f"The export gives the shape {list(points.shape)}, and PyTorch {list(expected.shape)}.")
        box, score = (float(part.max()) for part in (points - expected).abs().tensor_split([4], 1))
        if not (box <= box_limit and score <= score_limit):
            raise UserError(f"The export differs from PyTorch by {box:.3g} px in a box and {score:.3g} in a score.")
        if reference.selection:
            ours = choose(points, reference.selection, reference.needs_nms)[:, 5].sort().values
            theirs = detections[0][:, 5].sort().values
            if ours.shape != theirs.shape or not torch.allclose(ours, theirs):
                raise UserError("The export's NMS keeps other boxes than PyTorch's.")
        worst = max(worst, box)
    return worst


@contextmanager
def quiet() -> Iterator[None]:
    """The exporter's remarks are about its own internals."""
    before = logging.root.manager.disable
    logging.disable(max(before, logging.WARNING))
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(before)

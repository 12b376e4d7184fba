"""The runtimes: PyTorch for a checkpoint, and one for each format of export."""

import math
import os
import re
import sys
import zipfile
from functools import lru_cache, partial
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from detector import log
from detector.boxes import from_centre_size
from detector.engine.cuda_graphs import Graphed
from detector.engine.fast.packed import for_inference
from detector.engine.fast.sparse import confident_candidates
from detector.engine.inference import InputBatch, Runtime
from detector.engine.info import KEY, ModelInfo
from detector.engine.selection import by_image, confident
from detector.errors import BadFile, UserError, check_name, require
from detector.files import read_bytes
from detector.hardware import autocast, choose_device, choose_precision, using
from detector.model import Detector, to_input
from detector.structures import Candidates

TENSORRT_MAX_BATCH = 16
_MOST_GRAPHED_BYTES = 1 << 24  # of a batch. A larger one keeps the GPU busy by itself.
_OPENVINO_TYPES = {"float32": "f32", "bfloat16": "bf16", "float16": "f16"}


def onnxruntime() -> ModuleType:
    """The library, with its telemetry off."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    library = require("onnxruntime", "onnx")
    library.disable_telemetry_events()
    return library


def openvino() -> ModuleType:
    # Importing it reports to Intel, unless this package is missing.
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    return require("openvino", "openvino")


class ModelRuntime(Runtime):
    """The runtime of a checkpoint or an exported file."""

    def __init__(self, info: ModelInfo, device: torch.device) -> None:
        super().__init__(device, info.needs_nms, most_per_batch=1 if info.fixed else None)
        self.info = info


class TorchRuntime(ModelRuntime):
    def __init__(
        self, model: Detector, info: ModelInfo, device: torch.device, precision: str, graphed: bool | None
    ) -> None:
        """With None for `graphed`, a GPU replays small batches if the model allows that."""
        super().__init__(info, device)
        self.unfused = model
        self.precision = choose_precision(precision, device)
        self.model = for_inference(model, device, self.precision)
        if graphed and device.type != "cuda":
            raise UserError("cuda_graph needs a GPU.")
        self._graphed, self._most_graphed = None, math.inf if graphed else _MOST_GRAPHED_BYTES
        if device.type == "cuda" and graphed is not False:
            with using(device):
                self._graphed = Graphed(partial(_detect, self.model), trusted=bool(graphed))

    def __call__(self, batch: InputBatch, confidence: float) -> list[Candidates]:
        images = batch.images.to(self.device)
        with autocast(self.device, self.precision):
            if self._graphed and images.nbytes <= self._most_graphed:
                return confident(self._graphed(images), confidence)
            return confident_candidates(self.model, to_input(images), confidence)


def _detect(model: Detector, images: Tensor) -> Candidates:
    return model.detect(to_input(images))


class ExportRuntime(ModelRuntime):
    """Reads the outputs that `deploy/exportable.py` gives every export."""

    def __call__(self, batch: InputBatch, confidence: float) -> list[Candidates]:
        output = self.run(batch.images)[0]
        if self.info.nms:  # The rows are (image, x1, y1, x2, y2, score, class).
            output = output.cpu()
            scores = F.one_hot(output[:, 6].long(), len(self.info.classes)) * output[:, 5:6]
            return by_image(output[:, 0], Candidates(output[:, 1:5], scores), len(batch.images))
        points = output.transpose(1, 2)  # (B, A, 4 + K)
        return confident(Candidates(from_centre_size(points[..., :4]), points[..., 4:]), confidence)

    def run(self, images: Tensor) -> list[Tensor]:
        """The graph's own outputs for (B, H, W, 3) uint8 RGB images."""
        raise NotImplementedError


def _settle_for_cpu(device: str, cause: str) -> None:
    """A device that the user has named is never swapped for another."""
    if device != "auto":
        raise UserError(f"{cause}. To go on without the device, use --device cpu.")
    log.warning("%s. This runs on the CPU.", cause)


class OnnxRuntime(ExportRuntime):
    def __init__(self, path: Path, device: str) -> None:
        library = onnxruntime()
        options = library.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
        options.add_session_config_entry("session.force_spinning_stop", "1")  # NMS needs the cores next
        providers: list[object] = ["CPUExecutionProvider"]
        chosen, data = choose_device(device), read_bytes(path)
        if chosen.type == "cuda" and "CUDAExecutionProvider" in library.get_available_providers():
            providers.insert(0, ("CUDAExecutionProvider", {"device_id": chosen.index}))
        try:
            self.session = library.InferenceSession(data, options, providers=providers)
        except Exception as error:  # its errors share no narrower base
            raise BadFile(path, f"ONNX Runtime cannot load it: {error}") from error
        # It falls back to the CPU by itself when it was built without CUDA, or cannot load CUDA's libraries.
        if chosen.type != "cpu" and "CUDAExecutionProvider" not in self.session.get_providers():
            _settle_for_cpu(device, f"ONNX Runtime cannot use {chosen}. For CUDA, it needs the onnxruntime-gpu package")
        metadata = self.session.get_modelmeta().custom_metadata_map.get(KEY)
        super().__init__(ModelInfo.from_json(metadata, path), torch.device("cpu"))

    def run(self, images: Tensor) -> list[Tensor]:
        planes = np.ascontiguousarray(images.numpy().transpose(0, 3, 1, 2)) * np.float32(1 / 255)
        return [torch.from_numpy(output) for output in self.session.run(None, {"images": planes})]


class OpenVinoRuntime(ExportRuntime):
    """Compiles the model for each input shape, which runs much faster than one compiled for any shape."""

    def __init__(self, path: Path, device: str, precision: str = "float32") -> None:
        check_name("precision", precision, ["auto", *_OPENVINO_TYPES])
        if device not in ("auto", "cpu"):
            _settle_for_cpu(device, "An OpenVINO model runs on the CPU")
        library = openvino()
        core = library.Core()
        try:
            model = core.read_model(path)
        except RuntimeError as error:
            raise BadFile(path, "OpenVINO cannot load it; it needs its .bin file beside it") from error
        metadata = model.get_rt_info([KEY]).astype(str) if model.has_rt_info([KEY]) else None
        super().__init__(ModelInfo.from_json(metadata, path), torch.device("cpu"))
        steps = library.preprocess.PrePostProcessor(model)
        steps.input().tensor().set_element_type(library.Type.u8).set_layout(library.Layout("NHWC"))
        steps.input().model().set_layout(library.Layout("NCHW"))
        steps.input().preprocess().convert_element_type(library.Type.f32).scale(255.0)
        model = steps.build()

        @lru_cache(maxsize=16)
        def request_for(shape: tuple[int, ...]) -> Any:
            model.reshape(list(shape))
            settings: dict[str, Any] = {"INFERENCE_NUM_THREADS": torch.get_num_threads()}
            if precision != "auto":  # Left alone it chooses bfloat16 on some CPUs, which is faster and moves boxes.
                settings["INFERENCE_PRECISION_HINT"] = _OPENVINO_TYPES[precision]
            return core.compile_model(model, "CPU", settings).create_infer_request()

        self.request_for = request_for

    def run(self, images: Tensor) -> list[Tensor]:
        outputs = []
        for index, image in enumerate(images.numpy()[:, None]):
            outputs.append(list(map(torch.from_numpy, self.request_for(image.shape).infer(image).to_tuple())))
            if self.info.nms:
                outputs[-1][0][:, 0] = index
        return [torch.cat(parts) for parts in zip(*outputs, strict=True)]


class ProgramRuntime(ExportRuntime):
    """A `torch.export` program."""

    def __init__(self, path: Path, device: str) -> None:
        from torch.export.passes import move_to_device_pass

        try:
            super().__init__(ModelInfo.from_json(_vetted_metadata(path), path), choose_device(device))
            self.module = move_to_device_pass(torch.export.load(path), self.device).module()
        except (zipfile.BadZipFile, RuntimeError) as error:
            raise BadFile(path, "not a .pt2 file that this version of PyTorch can load") from error

    def run(self, images: Tensor) -> list[Tensor]:
        return list(self.module(to_input(images.to(self.device))))


def _vetted_metadata(path: Path) -> bytes | None:
    """PyTorch unpickles, executes or links parts of a .pt2 file as it loads. Ours have no such parts."""
    with zipfile.ZipFile(path) as archive:
        members = {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}
    for name, data in members.items():
        described_code = name.endswith(".json") and re.search(rb'"use_pickle":\s*true|"guards_code":\s*\[\s*"', data)
        if described_code or (data and re.search(r"\.pt$|aotinductor|_obj_", name)):
            raise BadFile(path, f"refused, because loading its part '{name}' could run code")
    return members.get(f"extra/{KEY}")


class TensorRtRuntime(ExportRuntime):
    """An engine, behind four bytes that give the length of the JSON that follows them."""

    def __init__(self, path: Path, device: str) -> None:
        library, data = require("tensorrt", "tensorrt"), read_bytes(path)
        end = 4 + int.from_bytes(data[:4], "little")
        super().__init__(ModelInfo.from_json(data[4:end], path), choose_device("cuda" if device == "auto" else device))
        self.runtime = library.Runtime(library.Logger(library.Logger.WARNING))
        with using(self.device):
            self.engine = self.runtime.deserialize_cuda_engine(data[end:])
            if self.engine is None:
                raise BadFile(path, "TensorRT cannot load it; an engine only runs on the GPU and version that built it")
            self.context = self.engine.create_execution_context()

    def run(self, images: Tensor) -> list[Tensor]:
        outputs = []
        for planes in to_input(images.to(self.device)).contiguous().split(TENSORRT_MAX_BATCH):
            if not self.context.set_input_shape("images", tuple(planes.shape)):
                raise UserError("This engine takes images of up to {}×{}.".format(*self.info.imgsz))
            outputs.append(planes.new_empty(tuple(self.context.get_tensor_shape("output0"))))
            self.context.set_tensor_address("images", planes.data_ptr())
            self.context.set_tensor_address("output0", outputs[-1].data_ptr())
            if not self.context.execute_async_v3(torch.cuda.current_stream(self.device).cuda_stream):
                raise UserError("TensorRT could not run the engine; its log is above.")
        return [torch.cat(outputs)]


_BY_SUFFIX = {".onnx": OnnxRuntime, ".xml": OpenVinoRuntime, ".pt2": ProgramRuntime, ".engine": TensorRtRuntime}


def is_exported(path: Path) -> bool:
    return path.suffix.lower() in _BY_SUFFIX or (path.is_dir() and any(path.glob("*.xml")))


def open_exported(path: Path, device: str = "auto", precision: str = "float32") -> ExportRuntime | None:
    """The runtime for an exported file or an OpenVINO folder, or None if `path` is neither."""
    if path.is_dir():
        models = sorted(path.glob("*.xml"))
        if len(models) != 1:
            raise BadFile(path, "is a folder; give a checkpoint such as best.pt, or an exported model")
        path = models[0]
    runtime = _BY_SUFFIX.get(path.suffix.lower())
    if runtime and not path.exists():
        raise BadFile(path, "no such file")
    if runtime is OpenVinoRuntime:  # The other formats have their precision in the file.
        return OpenVinoRuntime(path, device, precision)
    return runtime(path, device) if runtime else None

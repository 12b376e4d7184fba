"""Importing the optional runtimes with their telemetry off."""

import os
import sys
from types import ModuleType

from detector.errors import require


def onnxruntime() -> ModuleType:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    library = require("onnxruntime", "onnx")
    library.disable_telemetry_events()
    return library


def openvino() -> ModuleType:
    # Importing it reports to Intel, unless this package is missing.
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    return require("openvino", "openvino")

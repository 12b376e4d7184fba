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
    return require("openvino", "openvino")

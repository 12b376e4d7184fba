"""INT8, as one quantised ONNX graph that ONNX Runtime runs and OpenVINO converts."""

import importlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from detector.deploy.exporters import quiet
from detector.errors import require


class _Calibration:
    def __init__(self, images: Iterable[np.ndarray]) -> None:
        self.images = iter(images)

    def get_next(self) -> dict[str, np.ndarray] | None:
        image = next(self.images, None)
        return None if image is None else {"images": image}


def quantise(source: Path, target: Path, images: Iterable[np.ndarray], runtime: str) -> None:
    """Quantise the convolutions that feed an activation. Output layers, gates and box decoding stay in float."""
    tools: Any = importlib.import_module("onnxruntime.quantization")
    graph = require("onnx", "onnx").load(source).graph
    multiplied = {name for node in graph.node if node.op_type == "Mul" for name in node.input}
    squashed = {node.input[0] for node in graph.node if node.op_type == "Sigmoid"}
    before_silu = multiplied & squashed
    convolutions = [node.name for node in graph.node if node.op_type == "Conv" and node.output[0] in before_silu]
    # OpenVINO fuses the activation into an integer convolution. ONNX Runtime only has one with an integer output.
    options = {"OpTypesToExcludeOutputQuantization": ["Conv"], "QuantizeBias": False} if runtime == "openvino" else {}
    with quiet():
        tools.quantize_static(
            source,
            target,
            _Calibration(images),
            per_channel=True,
            reduce_range=True,  # 7-bit weights: CPUs without VNNI overflow on 8
            activation_type=tools.QuantType.QUInt8,
            weight_type=tools.QuantType.QInt8,
            op_types_to_quantize=["Conv"],
            nodes_to_quantize=convolutions,
            extra_options=options,
        )

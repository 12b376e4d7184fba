"""INT8, as one quantised ONNX graph that ONNX Runtime runs and OpenVINO converts."""

from collections.abc import Iterable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from detector.deploy.exporters import quiet
from detector.errors import require

_ACTIVATIONS = ("Relu", "LeakyRelu", "HardSwish", "Mish", "Softplus")


def quantise(source: Path, target: Path, images: Iterable[np.ndarray], runtime: str) -> None:
    """Quantise the convolutions that feed an activation. Output layers, gates and box decoding stay in float."""
    tools: Any = require("onnxruntime.quantization", "onnx")
    graph = require("onnx", "onnx").load(source).graph
    multiplied = {name for node in graph.node if node.op_type == "Mul" for name in node.input}
    squashed = {node.input[0] for node in graph.node if node.op_type == "Sigmoid"}
    activated = {node.input[0] for node in graph.node if node.op_type in _ACTIVATIONS} | (multiplied & squashed)  # SiLU
    convolutions = [node.name for node in graph.node if node.op_type == "Conv" and node.output[0] in activated]
    # OpenVINO fuses the activation into an integer convolution. ONNX Runtime only has one with an integer output.
    options = {"OpTypesToExcludeOutputQuantization": ["Conv"], "QuantizeBias": False} if runtime == "openvino" else {}
    feeds = ({"images": image} for image in images)
    calibration = SimpleNamespace(get_next=lambda: next(feeds, None))
    types = {"activation_type": tools.QuantType.QUInt8, "weight_type": tools.QuantType.QInt8, "per_channel": True}
    which = {"op_types_to_quantize": ["Conv"], "nodes_to_quantize": convolutions, "extra_options": options}
    with quiet():  # reduce_range makes the weights 7-bit, since CPUs without VNNI overflow on 8
        tools.quantize_static(source, target, calibration, reduce_range=True, **types, **which)

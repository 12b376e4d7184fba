"""Object detection in plain PyTorch.

    import detector
    model = detector.load("runs/demo/best.pt")
    print(list(model("photo.jpg")))

Names are imported when first used, so that `--help` and scoring a results file never wait for torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from detector.errors import UserError

if TYPE_CHECKING:
    from detector.engine.evaluate import evaluate
    from detector.engine.export import export
    from detector.engine.predictor import load
    from detector.engine.train import resume, train
    from detector.registry import register

__version__ = "0.1.0"
__all__ = ["UserError", "evaluate", "export", "load", "register", "resume", "train"]

_HOMES = {
    "evaluate": "engine.evaluate",
    "export": "engine.export",
    "load": "engine.predictor",
    "register": "registry",
    "resume": "engine.train",
    "train": "engine.train",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'detector' has no attribute '{name}'")
    return getattr(importlib.import_module(f"detector.{_HOMES[name]}"), name)

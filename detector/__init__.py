"""Object detection in plain PyTorch.

    import detector
    model = detector.load("runs/demo/best.pt")
    print(list(model("photo.jpg")))

Names are imported when first used, so that `--help` and scoring a results file never wait for torch.
"""

import importlib
import logging
from typing import TYPE_CHECKING, Any

from detector.errors import UserError
from detector.text import make_printable

if TYPE_CHECKING:
    from detector.engine.evaluate import evaluate
    from detector.engine.export import export
    from detector.engine.predictor import load
    from detector.engine.train import resume, train
    from detector.registry import register

__version__ = "0.1.1"
__all__ = ["UserError", "evaluate", "export", "load", "register", "resume", "train"]

log = logging.getLogger("detector")
log.addFilter(make_printable)


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'detector' has no attribute '{name}'")
    home = {"load": "engine.predictor", "register": "registry", "resume": "engine.train"}.get(name, f"engine.{name}")
    return getattr(importlib.import_module(f"detector.{home}"), name)

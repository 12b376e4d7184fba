"""Whole commands, from the interpreter's start to its exit."""

import shutil
from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np
import yaml

from benchmarks.common import Bench, Row, versus, write_yolo
from detector.data.class_names import match_names
from detector.data.dataset import Dataset
from detector.data.images import read_image
from detector.data.index import numbered

_TURNS, _FRAMES = 3, 300
_THREADS = "import torch, os; n = int(os.environ['OMP_NUM_THREADS']); "
_THREADS += "[m.add_callback(e, lambda _: torch.set_num_threads(n)) for e in ('on_predict_start', 'on_val_start')]"


def _write_video(path: Path, pictures: list[str]) -> None:
    """Slow pans across photographs, as 1080p H.264."""
    import av

    with av.open(path, "w") as file:
        stream = file.add_stream("libx264", 30, {"preset": "veryfast"})
        stream.cctx.width, stream.cctx.height = 1920, 1080
        for picture in pictures:
            large = cv2.resize(read_image(picture), (2100, 1180), interpolation=cv2.INTER_CUBIC)
            for step in range(_FRAMES // len(pictures)):
                frame = np.ascontiguousarray(large[step : step + 1080, 3 * step : 3 * step + 1920], np.uint8)
                file.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        file.mux(stream.encode(None))


def _voc_in_classes_of(bench: Bench, weights: Path) -> Path:
    """The peer matches classes by number."""
    from detector.engine.checkpoint import load_checkpoint

    names, split, folder = (
        load_checkpoint(weights).classes,
        Dataset(bench.data / "voc").split("val"),
        bench.work / "voc-80",
    )
    write_yolo(split.with_classes(numbered(names), match_names(split.names, names, {})), folder, "val")
    described = {"path": str(folder), "train": "images/val", "val": "images/val", "names": names}
    (folder / "data.yaml").write_text(yaml.safe_dump(described))
    return folder / "data.yaml"


def whole_commands(bench: Bench) -> list[Row]:
    """Both sides run the COCO weights. The peer is called from Python, with nothing else imported."""
    weights = shutil.copyfile(bench.data / "weights/ultralytics-yolov8n-coco.pt", bench.work / "coco.pt")
    files, out = Dataset(bench.data / "coco").split("val").images.file.tolist(), bench.work / "out"
    _write_video(video := bench.work / "clip.mp4", files[:10])
    shutil.copytree(Path(files[0]).parent, folder := bench.work / "photos")

    def ours(*words: object) -> Callable[[], float]:
        return lambda: bench.run("-m", "detector", *words, "--weights", weights, "--device", "cpu")[0]

    def peer(call: str) -> Callable[[], float]:
        return lambda: bench.run("-c", f"from ultralytics import YOLO; m = YOLO({str(weights)!r}); {_THREADS}; {call}")[
            0
        ]

    def predicting(source: object) -> tuple[Callable[[], float], Callable[[], float]]:
        call = f"for _ in m.predict({str(source)!r}, device='cpu', save=True, stream=True, project={str(out)!r}): pass"
        return ours("predict", source, "--out", out), peer(f"exec({call!r})")

    voc = _voc_in_classes_of(bench, weights)
    place = f"data={str(voc)!r}, project={str(out)!r}, device='cpu', plots=False"
    cases = {
        "predict, one picture, drawn": (_TURNS, *predicting(files[1])),
        "predict, 50 pictures, drawn": (_TURNS, *predicting(folder)),
        f"predict, {_FRAMES} frames of 1080p, file to file": (1, *predicting(video)),
        "evaluate, 1,000 images of voc at 320 px": (
            2,
            ours("evaluate", "--data", voc, "--imgsz", 320, "--multi-label"),
            peer(f"m.val({place}, imgsz=320)"),
        ),
    }
    rows = []
    for what, (turns, *sides) in cases.items():
        own, other = np.min([[side() for side in sides] for _ in range(turns)], 0).tolist()
        rows.append(versus(what, own, other, "s"))
    return rows

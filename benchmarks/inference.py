"""Inference on the CPU, array in to boxes out; the exports' parity; and the gain from tiles."""

import shutil
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import cv2
import numpy as np

from benchmarks.accuracy import TUNED, peer_training
from benchmarks.common import Bench, Row, median_ms, peer_model, versus, write_yolo
from detector.data.dataset import Dataset
from detector.data.images import encode_image, read_image

MODELS = ("yolov8n", "enhanced-yolov8n", "lsod-yolov8n")


def _cases(data: str, names: list[str]) -> dict[str, tuple[list[np.ndarray], int]]:
    """Pictures with cells at about the size that the models were trained on, and the imgsz for each case."""
    files = Dataset(data).split("val").images.file[:16].tolist()
    small = [cv2.resize(read_image(file), (320, 240)) for file in files]
    four = np.vstack([np.hstack(small[:2]), np.hstack(small[2:4])])
    cases = {
        "one 640 px image": ([read_image(files[0])], 640),
        "a crowded image": ([four], 640),
        "batch 16": ([read_image(file) for file in files], 640),
        "1280 px": ([np.vstack([np.hstack(small[start : start + 4]) for start in range(0, 16, 4)])], 1280),
    }
    return {name: cases[name] for name in names}


def _time_cases(call: Callable[[list[np.ndarray], int], Any], data: str, cases: list[str]) -> list[float]:
    own = _cases(data, cases).values()
    return [median_ms(partial(call, images, imgsz), 5 if len(images) > 1 else 25, 2) for images, imgsz in own]


def ours(weights: str, data: str, cases: list[str], **options: Any) -> list[float]:
    import detector

    models = {imgsz: detector.load(weights, imgsz=imgsz, **options) for imgsz in (640, 1280)}
    return _time_cases(lambda images, imgsz: models[imgsz](images), data, cases)


def peer(weights: str, data: str, cases: list[str], **options: Any) -> list[float]:
    model, flipped = peer_model(weights), {}

    def call(images: list[np.ndarray], imgsz: int) -> None:
        if id(images) not in flipped:  # it takes BGR; turning the array is not its cost
            flipped[id(images)] = [image[..., ::-1].copy() for image in images]
        [
            result.boxes.data.cpu()
            for result in model.predict(flipped[id(images)], imgsz=imgsz, **{"conf": 0.25} | options)
        ]

    return _time_cases(call, data, cases)


def peer_export(weights: str, format: str) -> str:
    return str(
        peer_model(weights).export(format=format, imgsz=(480, 640), **({"simplify": False} if format == "onnx" else {}))
    )


def peer_exported(weights: str, data: str) -> float:
    model, image = (peer_model(weights), _cases(data, ["one 640 px image"])["one 640 px image"][0][0][..., ::-1].copy())
    return median_ms(lambda: model.predict(image, imgsz=(480, 640), conf=0.25), 25)


def _peer_p2(bench: Bench) -> str:
    path = bench.out / "peer-p2.pt"
    if not path.exists():
        place = {"data": str(bench.yolo_copy("bccd")), "project": str(bench.work / "peer")}
        bench.out.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(bench.apart(peer_training, **place, epochs=5, settings=TUNED, start="yolov8n-p2.yaml")[1], path)
    return str(path)


def speed(bench: Bench) -> list[Row]:
    """Both sides run the same weights, which the peer trained."""
    import detector

    data, weights, rows = str(bench.data / "bccd"), str(bench.peer_weights), []
    with_p2 = _peer_p2(bench)
    first, peer_times = ["one 640 px image"], []
    for name, file, cases, options in (
        ("yolov8n", weights, [*first, "a crowded image", "batch 16", "1280 px"], {}),
        ("yolov8n, confidence 0.001", weights, first, {"conf": 0.001}),
        ("yolov8n-p2", with_p2, first, {}),
    ):
        own, other = (
            bench.apart(side, weights=file, data=data, cases=cases, device="cpu", **options)[1] for side in (ours, peer)
        )
        rows += [versus(f"PyTorch, {name}, {case}", a, b, "ms") for case, a, b in zip(cases, own, other, strict=True)]
        peer_times.append(other[0])
    default = peer_times[0]
    mixed = bench.apart(ours, weights=weights, data=data, cases=first, device="cpu", precision="auto")[1][0]
    rows.append(versus("PyTorch, --precision auto; the peer's default", mixed, default, "ms"))
    for format, suffix in (("onnx", "onnx"), ("openvino", "xml")):
        for int8 in (False, True):
            path = detector.export(
                weights, bench.work / f"speed-{int8}.{suffix}", format, int8=int8, data=data, overwrite=True
            )
            own = bench.apart(ours, weights=str(path), data=data, cases=first, device="cpu")[1]
            rows.append(versus(f"{format}{', INT8' * int8}; the peer's default", own[0], default, "ms"))
        # `auto` lets OpenVINO choose its precision, as the peer does.
        path = bench.work / f"speed-False.{suffix}"
        own = bench.apart(ours, weights=str(path), data=data, cases=first, device="cpu", precision="auto")[1]
        exported = bench.apart(peer_export, weights=weights, format=format)[1]
        other = bench.apart(peer_exported, weights=exported, data=data)[1]
        rows.append(versus(f"{format}, --precision auto; the peer's own export", own[0], other, "ms"))
    return rows


def sparse(bench: Bench) -> list[Row]:
    """What computing boxes only at confident points gains, end to end, over computing them everywhere."""
    import detector

    rows, cases = [], _cases(str(bench.data / "bccd"), ["one 640 px image", "a crowded image"])
    for name, weights in (("yolov8n", bench.peer_weights), ("yolov8n-p2", _peer_p2(bench))):
        model = detector.load(weights, imgsz=640, device="cpu")
        for case, (images, _) in cases.items():
            times = []
            for _ in range(10):
                with patch("detector.engine.fast.sparse._has_stock_head", return_value=False):
                    dense = median_ms(partial(model, images), 5, 1)
                times.append((median_ms(partial(model, images), 5, 1), dense))
            own, dense = np.median(times, 0).tolist()
            rows.append(versus(f"{name}, {case}; ourselves with the whole box branch", own, dense, "ms"))
    return rows


def exports(bench: Bench) -> list[Row]:
    """AP on bccd val, and the largest difference of a confident box on its images lying wide and standing tall."""
    import detector

    data, rows = bench.data / "bccd", []
    wide = [read_image(file) for file in Dataset(data).split("val").images.file[:4].tolist()]
    images = [*wide, *(np.ascontiguousarray(image.transpose(1, 0, 2)) for image in wide)]
    for config in MODELS:
        weights = bench.trained(config)
        expected, row = (
            detector.load(weights)(images),
            {"model": config, "PyTorch AP": detector.evaluate(data, weights=weights)["map"]},
        )
        for format, suffix, int8 in (
            ("onnx", "onnx", False),
            ("openvino", "xml", False),
            ("pt2", "pt2", False),
            ("onnx", "onnx", True),
            ("openvino", "xml", True),
        ):
            path = detector.export(
                weights, bench.work / f"parity.{suffix}", format, int8=int8, data=data, overwrite=True
            )
            change = detector.evaluate(data, weights=path)["map"] - row["PyTorch AP"]
            row[format + " INT8" * int8] = f"{change:+.4f}"
            if not int8:
                pairs = zip(detector.load(path)(images), expected, strict=True)
                row[format] += (
                    f", {max(np.abs(a.boxes[:, None] - b.boxes).max(2).min(0).max() for a, b in pairs):.3f} px"
                )
        rows.append(row)
    return rows


def stitch(data: Path, folder: Path, across: int) -> Path:
    """Large pictures of across × across of bccd's validation images, in the YOLO layout."""
    dataset, count = Dataset(data), across * across
    split = dataset.split("val")
    split = split.take(np.arange(len(split)) < len(split) // count * count)
    folder.mkdir()
    files = [str(folder / f"{index}.jpg") for index in range(len(split) // count)]
    for file, group in zip(files, split.images.file.reshape(-1, across, across), strict=True):
        Path(file).write_bytes(encode_image(np.vstack([np.hstack([read_image(own) for own in row]) for row in group])))
    image, cell = np.divmod(split.boxes.image, count)
    corners = np.stack([cell % across, cell // across], 1) * split.images.size[0]
    boxes = split.boxes._replace(image=image, xyxy=split.boxes.xyxy + np.tile(corners, 2))
    images = split.images._replace(file=np.array(files), size=split.images.size[: len(files)] * across)
    write_yolo(replace(split, images=images, boxes=boxes), folder, "val")
    (folder / "data.yaml").write_text(f"val: images/val\nnames: {split.names}\n")
    return folder


def tiles(bench: Bench) -> list[Row]:
    import detector

    weights, rows = bench.trained("yolov8n"), []
    for across in (3, 4):
        data = stitch(bench.data / "bccd", bench.work / f"stitched-{across}", across)
        whole, tiled = (detector.evaluate(data, weights=weights, tile=tile, max_det=1000) for tile in (None, 640))
        row: Row = {
            "pictures": f"{640 * across}×{480 * across}",
            "AP, whole": whole["map"],
            "AP, --tile 640": tiled["map"],
        }
        rows.append(row | {"ms, whole": round(whole["ms_per_image"]), "ms, tiled": round(tiled["ms_per_image"])})
        shutil.rmtree(data)
    return rows

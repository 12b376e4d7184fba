"""The parts of a training step on the CPU. Heavy imports are local, since each side runs in its own process."""

import statistics
import time
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np

from benchmarks.common import Bench, Row, median_ms, peer_model, time_peer_training, versus

_LOADER_BATCHES = 157  # an epoch of voc


def our_parts(data: str, configs: list[str], overrides: list[str], device: str = "cpu") -> tuple[Any, Any]:
    """Batches and a step, put together as training does."""
    import torch

    from detector.cli.process import keep_freed_memory
    from detector.config import load_config
    from detector.data.dataset import Dataset
    from detector.data.splits import training_data
    from detector.loader.batches import Batches
    from detector.loader.store import ImageStore
    from detector.loss import pack_targets
    from detector.model import Detector
    from detector.training.processes import World
    from detector.training.step import Step

    keep_freed_memory()
    config = load_config(configs, overrides)
    split = training_data(Dataset(data), config.data, 0).train
    model = Detector(config.model, len(split.classes))
    pack = partial(pack_targets, strides=model.strides, tiny_boxes=True)
    batches = Batches(
        split, ImageStore(split.images, config.train.imgsz, np.inf), config, pack, range(config.train.batch)
    )
    step = Step(model, config, World(torch.device(device)), config.train.batch)
    step.prepare_update(0.1)
    return batches, step


def our_loader(data: str, stored: bool) -> tuple[float, float]:
    """Images a second, and decodes a sample."""
    import cv2
    import torch

    from detector.cli.process import keep_freed_memory
    from detector.config import load_config
    from detector.data.dataset import Dataset
    from detector.loader.batches import Request
    from detector.loss import pack_targets
    from detector.training.feed import Feed
    from detector.training.processes import World

    keep_freed_memory()
    config = load_config([], [] if stored else ["data.store_gb=0"])
    pack = partial(pack_targets, strides=[8, 16, 32], tiny_boxes=True)
    batches = Feed(Dataset(data).split("train"), config, pack, World(torch.device("cpu"))).source
    cv2.setNumThreads(0)
    with patch.object(batches.store, "_decode", wraps=batches.store._decode) as decode:
        began = time.perf_counter()
        for step in range(_LOADER_BATCHES):
            batches[Request(step // batches.steps, step % batches.steps, 640, True)]
    return 16 * _LOADER_BATCHES / (time.perf_counter() - began), decode.call_count / 16 / _LOADER_BATCHES


def peer_loader(data: str, stored: bool) -> float:
    import cv2
    import torch
    from ultralytics.cfg import get_cfg
    from ultralytics.data import build_yolo_dataset
    from ultralytics.data.utils import check_det_dataset

    described = check_det_dataset(data)
    settings: Any = get_cfg(overrides={"imgsz": 640, "cache": "ram" if stored else False})
    dataset: Any = build_yolo_dataset(settings, described["train"], 16, described)
    cv2.setNumThreads(0)
    torch.set_num_threads(1)
    order = np.resize(np.random.default_rng(0).permutation(len(dataset)), (_LOADER_BATCHES, 16))
    began = time.perf_counter()
    for members in order.tolist():
        dataset.collate_fn([dataset[index] for index in members])
    return order.size / (time.perf_counter() - began)


def loader(bench: Bench) -> list[Row]:
    data, rows = str(bench.yolo_copy("voc")), []
    for stored in (True, False):
        (ours, decodes), peer = (bench.apart(side, data=data, stored=stored)[1] for side in (our_loader, peer_loader))
        where = "from RAM" if stored else f"from files, with {decodes:.2f} decodes a sample"
        rows.append(versus(f"mosaic loader on voc, 640 px, one core, {where}", ours, peer, "images/s"))
    return rows


def _random_boxes(count: int) -> np.ndarray:
    """(8, count, 4) centres and sizes, with sides from 8 to 200 px, evenly in the logarithm."""
    rng = np.random.default_rng(0)
    sizes = np.exp(rng.uniform(np.log(8), np.log(200), (8, count, 2)))
    return np.concatenate([rng.uniform(sizes / 2, 640 - sizes / 2), sizes], 2).astype(np.float32)


def our_loss(config: str, counts: list[int]) -> list[float]:
    import torch

    from detector.boxes import from_centre_size
    from detector.cli.process import keep_freed_memory
    from detector.config import load_config
    from detector.loss import Criterion, pack_targets
    from detector.model import Detector
    from detector.structures import Labels

    keep_freed_memory()
    settings = load_config([config])
    model, images = Detector(settings.model, 20), torch.rand(8, 3, 640, 640)
    criterion = Criterion(settings.loss, model.loss_name, model.neck_channels)
    features, predictions = model.features_and_predictions(images)

    def timed(count: int) -> float:
        boxes = from_centre_size(torch.from_numpy(_random_boxes(count))).numpy()
        labels = [Labels(own, np.arange(count) % 20, np.zeros(count, bool)) for own in boxes]
        # Packing runs in the loader, but it is part of assigning, so it counts here.
        return median_ms(
            lambda: criterion(predictions, pack_targets(labels, (640, 640), model.strides, True), images, features)
        )

    return list(map(timed, counts))


def peer_loss(config: str, counts: list[int]) -> list[float]:
    import torch
    from ultralytics.cfg import get_cfg
    from ultralytics.nn.tasks import DetectionModel

    model: Any = DetectionModel(f"{config}.yaml", nc=20, verbose=False).train()
    model.args, images = get_cfg(), torch.rand(8, 3, 640, 640)
    predictions = model(images)

    def timed(count: int) -> float:
        batch = {"img": images, "bboxes": torch.from_numpy(_random_boxes(count)).flatten(0, 1) / 640}
        batch["batch_idx"] = torch.arange(8.0).repeat_interleave(count)
        batch["cls"] = (torch.arange(count) % 20).repeat(8)[:, None].float()
        return median_ms(lambda: model.loss(batch, predictions), 5, 1)

    return list(map(timed, counts))


def loss(bench: Bench) -> list[Row]:
    rows = []
    for config, counts in (("yolov8n", [10, 100, 400]), ("yolov8n-p2", [100])):
        ours, peer = (bench.apart(side, config=config, counts=counts)[1] for side in (our_loss, peer_loss))
        for count, *times in zip(counts, ours, peer, strict=True):
            what = f"loss with assigner, {config}, batch 8, 640 px, {count} boxes an image"
            rows.append(versus(what, times[0], times[1], "ms"))
    return rows


def our_steps(data: str, variants: list[list[str]], imgsz: int) -> list[float]:
    """Each variant is a config and its overrides. They take turns, so that drift touches all alike."""
    from detector.loader.batches import Request

    parts = [our_parts(data, own[:1], [*own[1:], "train.batch=8", f"train.imgsz={imgsz}"]) for own in variants]
    times = [
        [median_ms(partial(step, batches[Request(0, index, imgsz, True)]), 1, 0) for batches, step in parts]
        for index in range(8)
    ]
    return np.median(times[2:], 0).tolist()


def peer_step(data: str, project: str) -> float:
    settings = {"batch": 8, "nbs": 8, "optimizer": "SGD", "channels_last": True, "device": "cpu"}
    seconds, _ = time_peer_training(peer_model("yolov8n.yaml"), "batch", 9, data=data, project=project, **settings)
    return 1000 * statistics.median(seconds[2:])


def step(bench: Bench) -> list[Row]:
    data = str(bench.yolo_copy("bccd"))
    peer = bench.apart(peer_step, data=data, project=str(bench.work / "peer"))[1]
    ours = bench.apart(our_steps, data=data, variants=[["yolov8n"], ["yolov8n", "train.precision=float32"]], imgsz=640)[
        1
    ]
    what = "whole step, batch 8, 640 px, {} precision; the peer with channels-last"
    return [versus(what.format(name), own, peer, "ms") for name, own in zip(("default", "float32"), ours, strict=True)]


def blocks(bench: Bench) -> list[Row]:
    import torch
    from torchvision.ops import deform_conv2d as reference

    from detector.blocks.deformable import deform_conv2d

    rows, names = [], ["yolov8n-p2", "enhanced-yolov8n", "lsod-yolov8n"]
    for imgsz in (320, 640):
        base, *others = bench.apart(
            our_steps, data=str(bench.data / "bccd"), variants=[[n] for n in names], imgsz=imgsz
        )[1]
        for name, own in zip(names[1:], others, strict=True):
            what = f"step of {name}, batch 8, {imgsz} px, as a multiple of yolov8n-p2's"
            rows.append(versus(what, own, base, "ms") | {"ratio": f"{own / base:.2f}×"})
    shapes = ((16, 128, 20, 20), (16, 18, 20, 20), (16, 9, 20, 20), (128, 128, 3, 3), (128,))
    x, offsets, masks, weight, bias = (torch.randn(shape, requires_grad=True) for shape in shapes)
    ours = median_ms(lambda: deform_conv2d(x, offsets, masks, weight, bias).sum().backward())
    theirs = median_ms(lambda: reference(x, offsets, weight, bias, padding=1, mask=masks).sum().backward(), 3, 1)
    return [*rows, versus("deformable convolution, 16×128×20×20, both passes; torchvision's", ours, theirs, "ms")]

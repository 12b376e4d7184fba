"""Time to accuracy: whole commands, from scratch, at 320 px, scored by pycocotools with one class a point."""

import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.common import Bench, Row, peer_model, pycocotools_ap
from detector.data.dataset import Dataset
from detector.records import Split
from detector.report.plots import new_figure, save_figure

DEFAULTS: dict[str, Any] = {"batch": 16}
TUNED: dict[str, Any] = {"batch": 8, "nbs": 8, "optimizer": "AdamW", "lr0": 0.003, "warmup_epochs": 0.5}
TUNED |= {"warmup_bias_lr": 0, "close_mosaic": 3, "channels_last": True, "cache": "ram", "val": False}


def peer_training(
    data: str, project: str, epochs: int, settings: dict[str, Any], start: str = "yolov8n.yaml", imgsz: int = 320
) -> str:
    model, pretrained = peer_model(start), start.endswith(".pt")
    place = {"data": data, "project": project, "device": "cpu", "plots": False}
    model.train(**place, epochs=epochs, imgsz=imgsz, pretrained=pretrained, **settings)
    return str(model.trainer.best)


def our_detections(weights: Path, split: Split, imgsz: int = 320) -> Iterator[Any]:
    import detector
    from detector.evaluation.detect_split import detect_split

    own = detect_split(detector.load(weights, conf=0.001, max_det=300, imgsz=imgsz), split)[0]
    return zip(own.image.tolist(), own.classes.tolist(), own.score.tolist(), own.xyxy.tolist(), strict=True)


def peer_detections(weights: str, files: str, imgsz: int = 320, **options: Any) -> list[Any]:
    model, found = peer_model(weights), []
    for image, file in enumerate(Path(files).read_text().splitlines()):
        boxes = model.predict(file, imgsz=imgsz, conf=0.001, **options)[0].boxes
        found += [
            (image, *own)
            for own in zip(boxes.cls.int().tolist(), boxes.conf.tolist(), boxes.xyxy.tolist(), strict=True)
        ]
    return found


class _Race:
    def __init__(self, bench: Bench, name: str) -> None:
        self.bench, self.name, self.rows = bench, name, list[Row]()
        dataset = Dataset(bench.data / name)
        self.val = dataset.split("val").with_classes(dataset.classes())

    def peer(self, label: str, epochs: int, settings: dict[str, Any]) -> float:
        bench, files = self.bench, self.bench.work / "files.txt"
        place = {"data": str(bench.yolo_copy(self.name)), "project": str(bench.work / "peer")}
        seconds, weights = bench.apart(peer_training, **place, epochs=epochs, settings=settings)
        bench.out.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(weights, bench.out / f"peer-{self.name}.pt")
        files.write_text("\n".join(self.val.images.file))
        self._note(
            label, f"{epochs} epochs", seconds, bench.apart(peer_detections, weights=weights, files=str(files))[1]
        )
        return seconds

    def ours(self, *flags: object) -> None:
        run = self.bench.work / f"{self.name}-{len(self.rows)}"
        seconds = self.bench.run(
            "train.py", "--data", self.bench.data / self.name, "--out", run, "--imgsz", 320, "--device", "cpu", *flags
        )[0]
        self._note("detector", " ".join(map(str, flags)), seconds, our_detections(run / "best.pt", self.val))

    def _note(self, trainer: str, length: str, seconds: float, detections: Any) -> None:
        ap, ap50 = pycocotools_ap(self.val, detections)
        self.rows.append({"trainer": trainer, "run": length, "seconds": round(seconds), "AP": ap, "AP50": ap50})
        print(json.dumps(self.rows[-1]), flush=True)

    def finish(self) -> list[Row]:
        figure, (axes,) = new_figure(1, 1, (6.5, 4))
        for trainer in dict.fromkeys(row["trainer"] for row in self.rows):
            points = [(row["seconds"], row["AP"]) for row in self.rows if row["trainer"] == trainer]
            axes.plot(*zip(*points, strict=True), "o", label=trainer)
        axes.set(
            title=f"{self.name}, 320 px, from scratch: each point is a whole run", xlabel="seconds", ylabel="AP", xlim=0
        )
        axes.legend(loc="lower right")
        save_figure(figure, self.bench.out / f"{self.name}.png")
        return self.rows


def whole_minutes(seconds: float) -> float:
    return int(seconds / 0.6) / 100


def bccd(bench: Bench) -> list[Row]:
    race = _Race(bench, "bccd")
    race.peer("peer, defaults", 30, DEFAULTS)
    race.ours("--epochs", 30, "--batch", 16)
    tuned = race.peer("peer, tuned", 50, TUNED)
    for seed in range(3):
        race.ours("--minutes", whole_minutes(tuned / 4), "--seed", seed)
    return race.finish()


def voc(bench: Bench) -> list[Row]:
    race = _Race(bench, "voc")
    tuned = race.peer("peer, tuned", 8, TUNED | {"batch": 16, "nbs": 16, "warmup_epochs": 1})
    race.ours("--minutes", whole_minutes(tuned / 4))
    return race.finish()

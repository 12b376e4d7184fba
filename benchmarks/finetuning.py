"""Fine-tuning from COCO weights at 256 px: whole commands on one core each, scored by pycocotools."""

import statistics
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import yaml

from benchmarks.accuracy import DEFAULTS, TUNED, our_detections, peer_detections, peer_training, whole_minutes
from benchmarks.common import Bench, Row, pycocotools_ap, write_yolo
from benchmarks.lanes import code_digest, on_one_core_each, remembered
from detector.data.dataset import Dataset
from detector.records import Split

IMGSZ = 256
SEEDS = (1, 2, 3)  # the recipe was tuned on seed 0
PEER_RECIPES = {"default": DEFAULTS, "tuned": TUNED | {"lr0": 0.001}}
PEER_RECIPES["gentle"] = TUNED | {"batch": 16, "nbs": 16, "lr0": 0.0005, "close_mosaic": 1}


class Case(NamedTuple):
    epochs: int
    peer_recipe: str  # the best of the three on this set at that length


CASES = {"voc500": Case(4, "default"), "cards": Case(8, "gentle"), "aerial": Case(10, "tuned")}
CASES["cable"] = Case(6, "gentle")

Result = dict[str, float]  # seconds, and the AP of `best` and `last`


class _Runs:
    """Trains and scores either side. Results are kept for as long as the code is unchanged."""

    def __init__(self, bench: Bench, *names: str) -> None:
        self.bench, self.weights = bench, bench.data / "weights/ultralytics-yolov8n-coco.pt"
        self.data = {name: _write_set(bench, name) for name in names}
        self.val = {name: Dataset(path).split("val") for name, path in self.data.items()}

    def peer(self, name: str, epochs: int, recipe: str) -> Result:
        def train() -> Result:
            folder = Path(tempfile.mkdtemp(dir=self.bench.work))
            start = folder / "start.pt"
            start.write_bytes(self.weights.read_bytes())
            settings = {"data": str(self.data[name]), "project": str(folder), "epochs": epochs, "imgsz": IMGSZ}
            seconds, best = self.bench.apart(peer_training, **settings, settings=PEER_RECIPES[recipe], start=str(start))
            (files := folder / "files.txt").write_text("\n".join(self.val[name].images.file))
            found = self.bench.apart(peer_detections, weights=best, files=str(files), imgsz=IMGSZ)[1]
            return {"seconds": seconds, "best": pycocotools_ap(self.val[name], found)[0]}

        return remembered(self._place(f"peer {name} {epochs} {recipe}.json"), train)

    def ours(self, name: str, seed: int, *flags: object, from_coco: bool = True) -> Result:
        def train() -> Result:
            words = ["--data", self.data[name], "--imgsz", IMGSZ, "--device", "cpu", "--seed", seed, *flags]
            words += ["--weights", self.weights] if from_coco else []
            with tempfile.TemporaryDirectory(dir=self.bench.work) as run:
                seconds = self.bench.run("train.py", "--out", run, *words)[0]
                result = {"seconds": seconds}
                for which in ("best", "last"):
                    result[which] = self.score(Path(run, f"{which}.pt"), self.val[name])
                self.checkpoint(name, seed, *flags).write_bytes(Path(run, "best.pt").read_bytes())
            return result

        return remembered(self.checkpoint(name, seed, *flags).with_suffix(".json"), train)

    def checkpoint(self, name: str, seed: int, *flags: object) -> Path:
        return self._place(f"detector {name} {' '.join(map(str, flags))} seed {seed}.pt")

    def score(self, weights: Path, split: Split) -> float:
        return pycocotools_ap(split, our_detections(weights, split, IMGSZ))[0]

    def seeds(self, name: str, *flags: object, from_coco: bool = True) -> list[Callable[[], Result]]:
        return [partial(self.ours, name, seed, *flags, from_coco=from_coco) for seed in SEEDS]

    def _place(self, name: str) -> Path:
        folder = self.bench.out / f"finetuning-{code_digest()}"
        folder.mkdir(parents=True, exist_ok=True)
        return folder / name


def _write_set(bench: Bench, name: str) -> Path:
    """A copy in the peer's layout. `voc500` and `cards30` are parts of `voc` and `cards`."""
    folder, dataset = bench.work / f"{name}-part", Dataset(bench.data / name.rstrip("0123456789"))
    if not folder.exists():
        for part in ("train", "val"):
            split = dataset.split(part).with_classes(dataset.classes())
            index = np.arange(len(split))
            if name == "voc500":
                split = split.take(index < 500)
            elif name == "cards30" and part == "train":
                split = split.take(np.isin(index, np.linspace(0, len(split) - 1, 30).astype(int)))
            write_yolo(split, folder, part)
        content = {"path": str(folder), "train": "images/train", "val": "images/val", "names": list(dataset.classes())}
        (folder / "data.yaml").write_text(yaml.safe_dump(content))
    return folder / "data.yaml"


def _row(what: str, results: Sequence[Result], which: str = "best") -> Row:
    each = ", ".join(f"{result[which]:.3f}" for result in results) if len(results) > 1 else None
    ap, seconds = (statistics.mean(result[key] for result in results) for key in (which, "seconds"))
    return {"run": what, "AP": f"{ap:.3f}", "by seed": each, "seconds": round(seconds)}


def equal_epochs(bench: Bench) -> list[Row]:
    runs, rows = _Runs(bench, *CASES), []
    for name, (epochs, recipe) in CASES.items():
        peer, *ours = on_one_core_each(
            [partial(runs.peer, name, epochs, recipe), *runs.seeds(name, "--epochs", epochs)]
        )
        rows += [
            _row(f"{name}, {epochs} epochs: peer, {recipe}", [peer]),
            _row(f"{name}, {epochs} epochs", ours, "last"),
        ]
    return rows


def quarter_time(bench: Bench) -> list[Row]:
    names = ("cable", "cards", "aerial")
    runs, rows = _Runs(bench, *names), []
    peers = on_one_core_each([partial(runs.peer, name, 30, CASES[name].peer_recipe) for name in names])
    for name, peer in zip(names, peers, strict=True):
        ours = on_one_core_each(runs.seeds(name, "--minutes", whole_minutes(peer["seconds"] / 4)))
        rows.append(_row(f"{name}, 30 epochs: peer, {CASES[name].peer_recipe}", [peer]))
        rows.append(_row(f"{name}, a quarter of that time", ours, "last"))
    return rows


def known_classes(bench: Bench) -> list[Row]:
    runs = _Runs(bench, "voc500")
    rows = [_row("voc500, untouched", [{"best": runs.score(runs.weights, runs.val["voc500"]), "seconds": 0}])]
    for epochs in (4, 20):
        rows.append(
            _row(f"voc500, {epochs} epochs", on_one_core_each(runs.seeds("voc500", "--epochs", epochs)), "last")
        )
    return rows


def long_run(bench: Bench) -> list[Row]:
    runs = _Runs(bench, "cable")
    jobs = [partial(runs.peer, "cable", 100, "gentle"), partial(runs.ours, "cable", SEEDS[0], "--epochs", 100)]
    peer, ours = on_one_core_each(jobs)
    return [_row("cable, 100 epochs: peer, gentle", [peer]), _row("cable, 100 epochs", [ours], "last")]


def few_images(bench: Bench) -> list[Row]:
    runs = _Runs(bench, "cards30")
    (peer,) = on_one_core_each([partial(runs.peer, "cards30", 50, "tuned")])
    ours = on_one_core_each(runs.seeds("cards30", "--minutes", whole_minutes(peer["seconds"])))
    return [_row("30 images of cards, 50 epochs: peer, tuned", [peer]), _row("the same time", ours, "last")]


def kept_classes(bench: Bench) -> list[Row]:
    runs, flags = _Runs(bench, "cards"), ("--epochs", CASES["cards"].epochs)
    plain, kept = (on_one_core_each(runs.seeds("cards", *own)) for own in (flags, (*flags, "--keep-classes")))
    models = [runs.weights, runs.checkpoint("cards", SEEDS[0], *flags, "--keep-classes")]
    coco = Dataset(bench.data / "coco").split("val")
    pictures = [*coco.images.file[:8].tolist(), *runs.val["cards"].images.file[:8].tolist()]
    latencies = [
        bench.apart(latencies_ms, weights=list(map(str, models)), files=pictures, imgsz=imgsz)[1]
        for imgsz in (IMGSZ, 640)
    ]
    rows = [_row("cards, plain", plain, "last"), _row("cards, --keep-classes", kept, "last")]
    for index, title in enumerate(("coco, untouched", "coco, --keep-classes")):
        times = ", ".join(f"{own[index]:.1f}" for own in latencies)
        rows.append({"run": title, "AP": f"{runs.score(models[index], coco):.3f}", f"ms at {IMGSZ} and 640 px": times})
    return rows


def latencies_ms(weights: list[str], files: list[str], imgsz: int) -> list[float]:
    """Each model's mean time for a picture. They take turns, so that drift touches all alike."""
    import detector
    from benchmarks.common import median_ms
    from detector.data.images import read_image

    models: list[Any] = [detector.load(own, imgsz=imgsz, device="cpu") for own in weights]
    times = [[median_ms(partial(model, image), 5) for model in models] for image in map(read_image, files)]
    return np.mean(times, 0).tolist()


def imagenet_start(bench: Bench) -> list[Row]:
    runs = _Runs(bench, "voc500")
    started = on_one_core_each(runs.seeds("voc500", "--config", "yolov8n-mobilenetv4", "--epochs", 20, from_coco=False))
    minutes = whole_minutes(statistics.mean(result["seconds"] for result in started))
    scratch = on_one_core_each(runs.seeds("voc500", "--minutes", minutes, from_coco=False))
    return [_row("voc500, MobileNetV4, 20 epochs", started, "last"), _row("YOLOv8n, the same time", scratch, "last")]

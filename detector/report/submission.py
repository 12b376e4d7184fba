"""Writing detections as the benchmarks' servers take them, with the dataset's own ids."""

import re
from collections import Counter, defaultdict
from pathlib import Path

from detector.data.folders import stem
from detector.errors import UserError, check_name
from detector.files import replacing_folder, write_json
from detector.records import Detections, Split

_KITTI_ROW = "{} -1 -1 -10 {:.3f} {:.3f} {:.3f} {:.3f} -1 -1 -1 -1000 -1000 -1000 -10 {!r}\n"


def results_path(format: str, out: Path) -> Path:
    """The file or folder that a format is saved as."""
    check_name("format to save", format, ("coco", "voc", "kitti"))
    return out / ("detections.json" if format == "coco" else f"{format}_results")


def write_detections(format: str, out: Path, split: Split, split_name: str, detections: Detections) -> Path:
    path = results_path(format, out)
    ids = split.images.id.tolist() if format == "coco" else list(map(stem, split.images.file.tolist()))
    if repeated := [id for id, uses in Counter(ids).items() if uses > 1]:
        raise UserError(f"Several images are called {repeated[0]!r}, so a results file could not tell them apart.")
    image, boxes, classes, scores = (column.tolist() for column in detections[:4])
    listed = zip(map(ids.__getitem__, image), map(split.names.__getitem__, classes), scores, boxes, strict=True)
    if format == "coco":
        entries = [
            {"image_id": id, "category_id": split.classes[name], "bbox": [x1, y1, x2 - x1, y2 - y1], "score": score}
            for id, name, score, (x1, y1, x2, y2) in listed
        ]
        write_json(path, entries, indent=None)
        return path
    files = defaultdict[str, list[str]](list)
    for id, name, score, (x1, y1, x2, y2) in listed:
        if format == "voc":
            files[name].append(f"{id} {score!r} {x1 + 1:.3f} {y1 + 1:.3f} {x2:.3f} {y2:.3f}\n")
        else:
            files[id].append(_KITTI_ROW.format("_".join(name.split()), x1, y1, x2, y2, score))
    prefix = f"comp3_det_{re.sub('[^a-z]', '', split_name.lower()) or 'val'}_" if format == "voc" else ""
    if format == "voc" and (unfit := [name for name in split.classes if re.search(r'[/\\:*?"<>|\x00-\x1f]', name)]):
        raise UserError(f"VOC results are named after their classes, and '{unfit[0]}' cannot be a file's name.")
    with replacing_folder(path) as folder:  # whole, since files of an earlier split would be scored along with these
        for name in split.classes if format == "voc" else ids:
            (folder / f"{prefix}{name}.txt").write_text("".join(files[name]), encoding="utf-8")
    return path

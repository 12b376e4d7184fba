"""Generate a small dataset of circles, squares and triangles, in the YOLO layout: shapes.py FOLDER"""

import sys
from pathlib import Path

import cv2
import numpy as np

CLASSES = ("circle", "square", "triangle")


def draw_picture(rng: np.random.Generator, width: int, height: int) -> tuple[np.ndarray, list[str]]:
    """A picture, and its label rows."""
    clouds = rng.integers(0, 110, (5, 6, 3), dtype=np.uint8)
    image, rows = cv2.resize(clouds, (width, height), interpolation=cv2.INTER_CUBIC), []
    placed: list[tuple[int, int, int]] = []
    for _ in range(rng.integers(2, 8)):
        radius = int(rng.integers(height // 16, height // 5))
        x, y = (int(rng.integers(radius, side - radius)) for side in (width, height))
        if any(max(abs(x - a), abs(y - b)) < 0.8 * (radius + r) for a, b, r in placed):
            continue
        placed.append((x, y, radius))
        kind, colour = int(rng.integers(3)), rng.permutation([255, *rng.integers(40, 256, 2)]).tolist()
        left, top, right, bottom = x - radius, y - radius, x + radius, y + radius
        if CLASSES[kind] == "circle":
            cv2.circle(image, (x, y), radius, colour, -1, cv2.LINE_AA)
        elif CLASSES[kind] == "square":
            cv2.rectangle(image, (left, top), (right, bottom), colour, -1)
        else:
            cv2.fillPoly(image, [np.array([(x, top), (right, bottom), (left, bottom)])], colour, cv2.LINE_AA)
        side = 2 * radius + 1
        rows.append(f"{kind} {(x + 0.5) / width:.6f} {(y + 0.5) / height:.6f} {side / width:.6f} {side / height:.6f}\n")
    return image, rows


def make_shapes(folder: Path, train: int = 800, val: int = 60, size: tuple[int, int] = (320, 240)) -> Path:
    rng = np.random.default_rng(0)
    for split, count in (("train", train), ("val", val)):
        for kind in ("images", "labels"):
            (folder / kind / split).mkdir(parents=True)
        for index in range(count):
            image, rows = draw_picture(rng, *size)
            cv2.imencode(".jpg", image)[1].tofile(folder / "images" / split / f"{split}{index:04}.jpg")
            (folder / "labels" / split / f"{split}{index:04}.txt").write_text("".join(rows))
    (folder / "data.yaml").write_text(f"train: images/train\nval: images/val\nnames: [{', '.join(CLASSES)}]\n")
    return folder


if __name__ == "__main__":
    make_shapes(Path(sys.argv[1]))

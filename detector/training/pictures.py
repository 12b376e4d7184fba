"""The pictures in a run's folder: what the model was shown, and what it makes of the validation images."""

from contextlib import suppress
from pathlib import Path

import numpy as np

from detector.data.images import encode_image, read_image
from detector.engine.confidence import USUAL_CONFIDENCE
from detector.errors import BadFile
from detector.files import write_bytes
from detector.records import rows
from detector.report.drawing import grid, panel, sample_sheet
from detector.training.loop import Trainer

_MOST_SAMPLES, _VALIDATION_PAIRS = 16, 8


def draw_first_batch(trainer: Trainer, path: Path) -> None:
    images, labels = trainer.feed.source.samples(trainer.schedule.request(0, 0))
    sheet = sample_sheet(list(images.numpy()[:_MOST_SAMPLES]), labels[:_MOST_SAMPLES], trainer.validator.split.names)
    write_bytes(path, encode_image(sheet))


def draw_validation(trainer: Trainer, path: Path) -> None:
    """Images from all through the split: the labels beside the detections of the last epoch."""
    split, found, pairs = trainer.validator.split, trainer.validator.found, []
    if found is None:
        return
    for index in np.unique(np.linspace(0, len(split) - 1, _VALIDATION_PAIRS).astype(int)):
        with suppress(BadFile):  # The run is done, and must not fail for a file that has gone since.
            image = read_image(split.images.file[index], trainer.config.data.pixel_range)
            truth = panel(image, rows(split.boxes, split.boxes.image == index), split.names)
            own = panel(image, rows(found, (found.image == index) & (found.score > USUAL_CONFIDENCE)), split.names)
            name = Path(split.images.file[index]).name
            pairs += [(f"labels of {name}", truth), (f"last.pt, at confidence {USUAL_CONFIDENCE}", own)]
    if pairs:
        write_bytes(path, encode_image(grid([pairs[start : start + 4] for start in range(0, len(pairs), 4)])))

"""What is being scored, a model or a results file, with the split that it is scored on."""

from typing import TYPE_CHECKING, Any

import numpy as np

from detector.data.clean import refuse_errors
from detector.data.dataset import Dataset
from detector.data.identity import image_keys
from detector.data.index import BAD_IMAGE, numbered
from detector.data.results import read_detections
from detector.data.splits import HOLDOUT, digest, scoring_split
from detector.data.unread import missed_labels
from detector.errors import BadFile
from detector.files import PathLike
from detector.records import Detections, Split

if TYPE_CHECKING:
    from detector.engine.predictor import Predictor


def open_split(dataset: Dataset, name: str, split: Split, needs_pixels: bool, whole_numbering: bool) -> Split:
    """The split, once it is known to be fit for scoring. Results files go by the whole dataset's numbering."""
    if not len(split):
        raise BadFile(dataset.path, f"the split '{name}' is empty")
    refuse_errors(error for error in split.errors if needs_pixels or error.kind != BAD_IMAGE)
    refuse_errors(missed_labels(dataset, split))
    if (whole_numbering or not split.classes) and dataset.layout.name != "coco":
        return split.with_classes(dataset.classes())
    return split


def _refuse_other_holdout(export: PathLike, usual: Split, recorded: str) -> None:
    if digest(np.unique(image_keys(usual.images.file).content).tolist()) != recorded:
        cause = "its run held out other images than a new run on this dataset would, so it may have trained on those"
        raise BadFile(export, f"{cause}. Score its checkpoint, or a dataset of the images in the run's holdout.txt.")


class ResultsFile:
    """This never imports torch."""

    def __init__(self, dataset: Dataset, path: PathLike, split: str | None) -> None:
        self.path, self.layout = path, dataset.layout.name
        self.split_name, chosen = scoring_split(dataset, split)
        self.split = open_split(dataset, self.split_name, chosen, needs_pixels=False, whole_numbering=True)

    def detect(self) -> tuple[Detections, dict[str, Any]]:
        """The detections, and the facts that go beside their scores."""
        return read_detections(self.path, self.split, self.layout), {"notes": []}


class Model:
    def __init__(
        self,
        dataset: Dataset,
        weights: PathLike,
        split: str | None,
        max_det: int | None = None,
        multi_label: bool | None = None,
        whole_numbering: bool = False,
        **predictor_options: Any,
    ) -> None:
        from detector.engine.predictor import load
        from detector.engine.selection import scoring_selection

        self.predictor: Predictor = load(weights, **predictor_options)
        info = self.predictor.info
        self.split_name, chosen = scoring_split(dataset, split, info.val_split, info.held_out)
        if self.split_name == HOLDOUT and info.holdout_checksum:
            _refuse_other_holdout(weights, chosen, info.holdout_checksum)
        self.split = open_split(dataset, self.split_name, chosen, needs_pixels=True, whole_numbering=whole_numbering)
        if not self.split.classes:  # Unlabelled photos have none of their own.
            self.split = self.split.with_classes(numbered(info.classes))
        multi_label = info.multi_label if multi_label is None else multi_label
        self.predictor.selection = scoring_selection(chosen, max_det, multi_label)

    def detect(self) -> tuple[Detections, dict[str, Any]]:
        from detector.evaluation.detect_split import caveats, detect_split

        predictor, selection = self.predictor, self.predictor.selection
        found, ms_per_image = detect_split(predictor, self.split)
        facts = predictor.cost() | {"ms_per_image": ms_per_image, "multi_label": selection.multi_label}
        notes = list(caveats(predictor, self.split, self.split_name))
        return found, facts | {"kept_per_image": selection.max_det, "notes": notes}
